"""The shuffle buffer: one window of rows is yielded in random order while the next is read."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.order.windows import window_order
from resumable.state import codec
from resumable.state.cursors import Cursor, SavedRows, rewind
from resumable.streams.base import Stream, Wrapping, restored
from resumable.streams.context import Context
from resumable.streams.holding.reader import BlockReader
from resumable.streams.rows import snapshot
from resumable.streams.rows.checks import Check, FirstChunks, found_other_rows
from resumable.streams.rows.views import NO_ROWS, RowDecoder, Rows
from resumable.streams.shuffling.saved_rows import decode_window

LEAST_READS_A_WINDOW = 16
FRACTION_STEPS = 10_000


@dataclass
class Shuffled(Wrapping):
    """The plan of a shuffle buffer."""

    size: int
    seed: int
    decoder: RowDecoder | None = None  # where it is the next to get the rows
    derives_size: bool = False  # from the sizes of the shards

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _WindowStream(self, context, WindowCursor.expect(cursor) or WindowCursor())

    def inner_context(self, context: Context) -> Context:
        return context.inside("window").consumed(runs=(1, False), in_window=True)

    def outline(self) -> list[Any]:
        return ["window", 0 if self.derives_size else self.size, self.seed]


@dataclass
class WindowCursor(Cursor, tag="w"):
    number: int = 0
    given: int = 0
    start: Cursor | None = None  # the inner stream's, at the window's start
    check: Check | None = None
    saved: SavedRows | None = None
    ahead: int = 0  # how far the rows yielded lie past `start`, in `FRACTION_STEPS` of the lane's share
    held: Any = field(default=None, metadata=codec.UNWRITTEN)  # a `HeldWindow`

    def fraction(self) -> float:
        return super().fraction() + self.ahead / FRACTION_STEPS

    def rewound(self) -> tuple[Cursor, int]:
        start, rows = rewind(self.start)
        return WindowCursor(self.number, start=start), rows + self.given

    def saved_buffers(self) -> list[SavedRows | None]:
        return [self.saved]


class HeldWindow(NamedTuple):
    """The buffered rows of a window stream, which `snapshot="rows"` saves."""

    window: Rows | None
    next_start: Cursor | None
    ahead: Rows
    bad_rows: list[Any]
    inner: Cursor | None


class _WindowStream(Stream):
    def __init__(self, plan: Shuffled, context: Context, at: WindowCursor) -> None:
        self._plan = plan
        self._context = context
        self._size = context.reading.buffer() if plan.derives_size else plan.size
        require(at.given <= self._size, "the rows yielded from a window")
        self._number = at.number
        self._given = at.given
        self._start = at.start
        self._check = at.check
        saves_rows = context.services.saves_rows and not context.consumer.in_window
        self._saved = (at.saved or SavedRows()) if saves_rows else None
        self._error: Exception | None = None
        self._is_filtered = False
        self._reader = BlockReader(context)
        if self._saved and self._saved.rows:
            self._hold(HeldWindow(*decode_window(self._saved.rows, context)))
        elif at.held:
            self._hold(HeldWindow(*at.held))
        else:
            self._hold(HeldWindow(None, at.start, NO_ROWS, [], at.start))
        if self._window is None and self._start is None:
            self._start = self._next_start = self.inner.cursor()

    def restore(self) -> None:
        if self._window is None and self._given:
            self._next_window([])
        elif self._context.services.follows_edits and self._check and self._check.verdicts:
            self._require_same_filters(self._check)

    def _require_same_filters(self, saved: Check) -> None:
        """Raise if a filter was edited since the window's rows were saved. A filter that is random is no edit."""
        rebuilt = self._rebuilt_verdicts()
        if rebuilt != saved.verdicts and rebuilt == self._rebuilt_verdicts():
            found_other_rows(self._context)

    def _rebuilt_verdicts(self) -> bytes:
        context = self._context.apart("survey").consumed(verdicts=None)
        with context.services.resources:
            window = _WindowStream(self._plan, context, WindowCursor(self._number, 1, self._start))
            restored(window)
        return window._check.verdicts if window._check else b""

    def pop_first_chunks(self) -> FirstChunks:
        return {}  # its own check covers them

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        if (due := int(self._owed)) >= min(self._context.services.rows_at_once, self._size / LEAST_READS_A_WINDOW):
            with self._context.services.profile.of("shuffling"):
                self._read_ahead(due)
        taken = []
        while count:
            if self._window is None or (left := len(self._window) - self._given) <= 0:
                with self._context.services.profile.of("shuffling"):
                    if not self._next_window(bad_rows):
                        break
                continue
            size = min(count, left)
            taken.append(self._window[self._given : self._given + size])
            # One row is read for each row yielded. After a resume the rate is higher, to be done by the window's end.
            self._owed += size * (self._missing - self._owed) / left
            self._given += size
            count -= size
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        number = self._number
        given = self._given
        window = self._window
        size = None if window is None else len(window)
        if size == 0:
            return WindowCursor(number, 0, self.inner.cursor(by_value))  # an extended mixture continues from here
        if by_value:
            return WindowCursor(number, given, self._start, self._check, held=tuple(self._held()))
        # Beneath a filter, the next window continues a block that only this window's check describes.
        if size and given >= size and not self._saved and not self._is_filtered:
            return WindowCursor(number + 1, 0, self._next_start)
        ahead = int(self._span * given / size) if size else 0
        return WindowCursor(number, given, self._start, self._check if given else None, self._saved, ahead)

    def _measure_span(self) -> None:
        before, through = (cursor.fraction() if cursor else 0.0 for cursor in (self._start, self._next_start))
        self._span = max(0.0, through - before) * FRACTION_STEPS

    def _held(self) -> HeldWindow:
        bad_rows = [tuple(bad) for bad in self._ahead_bad]
        inner = self.inner.cursor(by_value=True)
        return HeldWindow(self._window, self._next_start, Rows.join(self._ahead), bad_rows, inner)

    def _hold(self, held: HeldWindow) -> None:
        inside = self._reader.inner_context(self._plan.inner_context(self._context))
        self.inner = self._plan.inner.open(inside, held.inner)
        self._window = held.window or None
        self._next_start = held.next_start
        self._measure_span()
        self._ahead: list[Rows] = [held.ahead]
        self._ahead_bad = [BadRow(*bad) for bad in held.bad_rows]
        self._missing = self._size - len(held.ahead)
        self._owed = 0.0

    def _read_ahead(self, count: int) -> None:
        if not self._error and not (self._saved and self._saved.later):
            try:
                self._read(count)
            except Exception as error:
                # It belongs to the next window, so it is raised at the same step wherever the run was interrupted.
                self._error = error

    def _read(self, count: int) -> None:
        if count:
            rows = self.inner.take(count, self._ahead_bad)
            self._ahead.append(rows)
            self._missing = self._missing - count if len(rows) == count else 0
            self._owed = max(0.0, self._owed - count) if self._missing else 0.0

    def _next_window(self, bad_rows: list[BadRow]) -> bool:
        if self._error:
            raise self._error
        if self._window is not None:
            if not len(self._window):
                return False
            self._number += 1
            self._given = 0
            self._start = self._next_start
            self._saved = self._saved and self._saved.next()
            self._check = None
            if self._saved and self._saved.rows:
                self._hold(HeldWindow(*decode_window(self._saved.rows, self._context)))
                restored(self.inner)
                if self._window is not None:
                    return True
        self._window = NO_ROWS
        self._read(self._missing)
        if not self._given:  # else they were reported when the window was first read
            bad_rows += self._ahead_bad
        rows = Rows.join(self._ahead)
        self._ahead = []
        self._ahead_bad = []
        self._missing = self._size
        self._owed = 0.0
        self._next_start = self.inner.cursor()
        self._measure_span()
        block = self._reader.block_of(self._start, rows)
        self._is_filtered = bool(block.verdicts)
        self._check = self._reader.verified(self.inner, block, self._check)
        if len(rows):
            key = (self._plan.seed, *self._context.key("window", self._number))
            self._window = rows.compact(self._plan.decoder)[window_order(len(rows), key)]
            if self._saved:
                self._saved.keep(snapshot.encode(tuple(self._held())))
        return True
