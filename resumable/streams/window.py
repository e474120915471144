"""The shuffle buffer: one window of rows is given out in random order while the next is read."""

from dataclasses import dataclass, replace

from resumable.order.chance import permutation
from resumable.order.steps import BadRow
from resumable.streams import snapshot
from resumable.streams.base import Context, Cursor, Stream, Wrapping
from resumable.streams.rows import NO_ROWS, Rows

# Reading ahead waits until it can ask for this many rows, or a sixteenth of a smaller window.
READ_AHEAD_ROWS = 256


@dataclass
class Shuffled(Wrapping):
    size: int
    seed: int

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _WindowStream(self, context, cursor or {"window": 0, "given": 0, "from": None})


class _WindowStream:
    """Its cursor names the window, the rows given from it, and the inner cursor at its start."""

    def __init__(self, plan: Shuffled, context: Context, cursor: Cursor) -> None:
        self._plan, self._context = plan, context
        self._number, self._given, self._origin = cursor["window"], cursor["given"], cursor["from"]
        self._saved: bytes | None = cursor.get("saved") if context.keep_rows else None
        held = snapshot.decode(self._saved) if self._saved else cursor.get("held")
        # An outer window's snapshot covers the windows inside it.
        inner_context = replace(context.inside("window"), keep_rows=False)
        self._inner = plan.inner.open(inner_context, held["inner"] if held else self._origin)
        self._window: Rows | None = held["window"] if held else None
        self._next_origin = held["next_from"] if held else self._origin
        self._ahead: list[Rows] = [held["ahead"]] if held else []
        self._ahead_bad: list[BadRow] = [BadRow(*bad) for bad in held["bad"]] if held else []
        self._missing = plan.size - sum(map(len, self._ahead))
        self._owed = 0.0
        self._error: Exception | None = None

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        self._read_ahead()
        taken = []
        while count:
            if self._window is None or self._given >= len(self._window):
                if not self._turn(bad_rows):
                    break
                continue
            rows = self._window[self._given : self._given + count]
            # A row in for a row out. After a resume the rate is higher, to be done by the window's end.
            self._owed += len(rows) * (self._missing - self._owed) / (len(self._window) - self._given)
            self._given += len(rows)
            count -= len(rows)
            taken.append(rows)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        cursor = {"window": self._number, "given": self._given, "from": self._origin}
        if by_value:
            cursor["held"] = self._held()
        elif self._saved:
            cursor["saved"] = self._saved
        elif self._window is not None and self._given >= len(self._window):
            return {"window": self._number + 1, "given": 0, "from": self._next_origin}
        return cursor

    def _held(self) -> Cursor:
        return {
            "window": self._window,
            "next_from": self._next_origin,
            "ahead": Rows.join(self._ahead),
            "bad": [tuple(bad) for bad in self._ahead_bad],
            "inner": self._inner.cursor(by_value=True),
        }

    def _read_ahead(self) -> None:
        if self._owed >= min(READ_AHEAD_ROWS, self._plan.size / 16, self._missing) and not self._error:
            try:
                self._read(min(int(self._owed), self._missing))
            except Exception as error:
                # It belongs to the next window, so it is raised at the same step however the run was cut.
                self._error = error

    def _read(self, count: int) -> None:
        if count:
            rows = self._inner.take(count, self._ahead_bad)
            self._ahead.append(rows)
            self._missing = self._missing - count if len(rows) == count else 0
            self._owed = max(0.0, self._owed - count) if self._missing else 0.0

    def _turn(self, bad_rows: list[BadRow]) -> bool:
        if self._error:
            raise self._error
        self._read(self._missing)
        if self._window is not None:
            self._number, self._given, self._origin = self._number + 1, 0, self._next_origin
        if not self._given:  # else they were reported when the window was first read
            bad_rows += self._ahead_bad
        rows, self._window, self._saved = Rows.join(self._ahead), NO_ROWS, None
        self._ahead, self._ahead_bad, self._missing, self._owed = [], [], self._plan.size, 0.0
        self._next_origin = self._inner.cursor()
        if not len(rows):
            return False
        key = (self._plan.seed, *self._context.key("window", self._number))
        self._window = rows.compact()[permutation(len(rows), key)]
        if self._context.keep_rows:
            self._saved = snapshot.encode(self._held())
        return True
