"""The shuffle buffer: one window of rows is given out in random order while the next is read."""

from dataclasses import dataclass, replace

from resumable.order.steps import BadRow
from resumable.order.windows import window_order
from resumable.streams import snapshot
from resumable.streams.base import Context, Cursor, Stream, Wrapping
from resumable.streams.cursors import Saved
from resumable.streams.rows import NO_ROWS, Finisher, Rows

LEAST_READS_A_WINDOW = 16


@dataclass
class Shuffled(Wrapping):
    size: int
    seed: int
    finisher: Finisher | None = None  # where it is the next to get the rows

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _WindowStream(self, context, cursor or {"window": 0, "given": 0, "from": None})


class _WindowStream:
    """Its cursor names the window, the rows given from it, and the inner cursor at its start."""

    def __init__(self, plan: Shuffled, context: Context, cursor: Cursor) -> None:
        self._plan, self._context = plan, context
        self._number, self._given, self._origin = cursor["window"], cursor["given"], cursor["from"]
        self._saved: Saved | None = (cursor.get("saved") or Saved()) if context.keep_rows else None
        self._error: Exception | None = None
        start = {"window": None, "next_from": self._origin, "ahead": NO_ROWS, "bad": [], "inner": self._origin}
        self._restore(cursor.get("held", start))
        if self._origin is None and self._window is None:
            self._origin = self._next_origin = self._inner.cursor()

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        pace, whole = self._context.pace, self._plan.size
        # The lag ends with the window, so that little is left to read at its turn.
        lag = min(pace.lag, max(0, len(self._window or ()) - self._given))
        if (due := int(self._owed) - lag) >= min(pace.rows, whole / LEAST_READS_A_WINDOW):
            self._read_ahead(due)
        taken = []
        while count:
            if self._window is None or (left := len(self._window) - self._given) <= 0:
                if not self._turn(bad_rows):
                    break
                continue
            size = min(count, left)
            taken.append(self._window[self._given : self._given + size])
            # A row in for a row out. After a resume the rate is higher, to be done by the window's end.
            self._owed += size * (self._missing - self._owed) / left
            self._given += size
            count -= size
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

    def _restore(self, held: Cursor) -> None:
        # This window's snapshot covers the windows inside it.
        context = replace(self._context.inside("window"), keep_rows=False, run_rows=1)
        self._inner = self._plan.inner.open(context, held["inner"])
        self._window: Rows | None = held["window"]
        self._next_origin = held["next_from"]
        self._ahead: list[Rows] = [held["ahead"]]
        self._ahead_bad = [BadRow(*bad) for bad in held["bad"]]
        self._missing = self._plan.size - len(held["ahead"])
        self._owed = 0.0

    def _read_ahead(self, count: int) -> None:
        if not self._error and not (self._saved and self._saved.later):
            try:
                self._read(count)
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
        if self._window is not None:
            if not len(self._window):
                return False
            self._number, self._given, self._origin = self._number + 1, 0, self._next_origin
            self._saved = self._saved and self._saved.next()
        if self._saved and self._saved.rows:
            self._restore(snapshot.decode(self._saved.rows))
            return True
        self._window = NO_ROWS
        self._read(self._missing)
        if not self._given:  # else they were reported when the window was first read
            bad_rows += self._ahead_bad
        rows = Rows.join(self._ahead)
        self._ahead, self._ahead_bad, self._missing, self._owed = [], [], self._plan.size, 0.0
        self._next_origin = self._inner.cursor()
        if len(rows):
            key = (self._plan.seed, *self._context.key("window", self._number))
            self._window = rows.compact(self._plan.finisher)[window_order(len(rows), key)]
        if self._saved:
            self._saved.rows = snapshot.encode(self._held())
        return True
