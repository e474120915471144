"""The shuffle buffer: one window of rows is given out in random order while the next is read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from resumable.order.steps import BadRow
from resumable.order.windows import window_order
from resumable.state import format1
from resumable.state.cursors import Cursor, SavedRows, WindowCursor, expect, require
from resumable.streams import checks, snapshot
from resumable.streams.base import Context, Stream, Wrapping
from resumable.streams.rows import NO_ROWS, RowDecoder, Rows

LEAST_READS_A_WINDOW = 16


@dataclass
class Shuffled(Wrapping):
    size: int
    seed: int
    decoder: RowDecoder | None = None  # where it is the next to get the rows
    derives_size: bool = False  # from the sizes of the shards

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _WindowStream(self, context, expect(cursor, WindowCursor) or WindowCursor())

    def inner_context(self, context: Context) -> Context:
        # This window's snapshot and check cover the streams inside it.
        return context.inside("window")._replace(keep_rows=False, runs=(1, False), in_window=True)

    def outline(self) -> list[Any]:
        return ["window", 0 if self.derives_size else self.size, self.seed]


class HeldWindow(NamedTuple):
    """All that a window stream has in hand, for `snapshot="rows"`."""

    window: Rows | None
    next_start: Cursor
    ahead: Rows
    bad_rows: list[Any]
    inner: Cursor


class _WindowStream:
    def __init__(self, plan: Shuffled, context: Context, at: WindowCursor) -> None:
        self._plan, self._context = plan, context
        self._size = context.source.buffer if plan.derives_size and context.source else plan.size
        require(at.given <= self._size, "the rows given from a window")
        self._number, self._given, self._start, self._check = at[:4]
        self._saved = (at.saved or SavedRows()) if context.keep_rows else None
        self._error: Exception | None = None
        self._first_chunks: checks.FirstChunks = {}
        if self._saved and self._saved.rows:
            self._restore(self._decoded(self._saved.rows))
        else:
            self._restore(HeldWindow(*at.held) if at.held else HeldWindow(None, at.start, NO_ROWS, [], at.start))
        if self._window is None and self._start is None:
            self._start = self._next_start = self._inner.cursor()
        if self._window is None and self._given:
            context.services.restores.append(lambda: self._window is None and self._next_window([]))

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        pace = self._context.services.pace
        # The lag ends with the window, so that little is left to read when the next is due.
        lag = min(pace.lag, max(0, len(self._window or ()) - self._given))
        if (due := int(self._owed) - lag) >= min(pace.rows, self._size / LEAST_READS_A_WINDOW):
            self._read_ahead(due)
        taken = []
        while count:
            if self._window is None or (left := len(self._window) - self._given) <= 0:
                if not self._next_window(bad_rows):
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
        number, given, window = self._number, self._given, self._window
        if window is not None and not len(window):
            return WindowCursor(number, 0, self._inner.cursor(by_value))  # an extended mixture goes on from here
        if by_value:
            return WindowCursor(number, given, self._start, self._check, held=tuple(self._held()))
        if window is not None and given >= len(window) and not self._saved:
            return WindowCursor(number + 1, 0, self._next_start)
        return WindowCursor(number, given, self._start, self._check if given else None, self._saved)

    def _held(self) -> HeldWindow:
        bad_rows = [tuple(bad) for bad in self._ahead_bad]
        inner = self._inner.cursor(by_value=True)
        return HeldWindow(self._window, self._next_start, Rows.join(self._ahead), bad_rows, inner)

    def _decoded(self, saved: bytes) -> HeldWindow:
        held = snapshot.decode(saved, self._context)
        return HeldWindow(*(format1.held_window(held) if isinstance(held, dict) else held))

    def _restore(self, held: HeldWindow) -> None:
        context = self._plan.inner_context(self._context)._replace(first_chunks=self._first_chunks)
        self._inner = self._plan.inner.open(context, held.inner)
        self._window, self._next_start = held.window or None, held.next_start
        self._ahead: list[Rows] = [held.ahead]
        self._ahead_bad = [BadRow(*bad) for bad in held.bad_rows]
        self._missing = self._size - len(held.ahead)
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

    def _next_window(self, bad_rows: list[BadRow]) -> bool:
        if self._error:
            raise self._error
        if self._window is not None:
            if not len(self._window):
                return False
            self._number, self._given, self._start = self._number + 1, 0, self._next_start
            self._saved, self._check = self._saved and self._saved.next(), None
            if self._saved and self._saved.rows:
                self._restore(self._decoded(self._saved.rows))
                if self._window is not None:
                    return True
        self._window = NO_ROWS
        self._read(self._missing)
        if not self._given:  # else they were reported when the window was first read
            bad_rows += self._ahead_bad
        rows = Rows.join(self._ahead)
        self._ahead, self._ahead_bad, self._missing, self._owed = [], [], self._size, 0.0
        self._next_start = self._inner.cursor()
        saved, self._check = self._check, checks.check_of(rows.origins, self._first_chunks)
        checks.verify(saved, self._check, rows.origins, self._first_chunks, self._context.services.names)
        self._first_chunks.clear()
        if len(rows):
            key = (self._plan.seed, *self._context.key("window", self._number))
            self._window = rows.compact(self._plan.decoder)[window_order(len(rows), key)]
            if self._saved:
                self._saved.keep(snapshot.encode(tuple(self._held())))
        return True
