"""A lane: one independent stream of batches or rows, with a cursor that travels as text."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate, default_convert

from resumable.errors import ResumableError
from resumable.failures import locate
from resumable.order.steps import BadRow, Slot
from resumable.streams.base import Context, Cursor, Pace, Plan, Stream
from resumable.streams.collation import advice, collate
from resumable.streams.cursors import CursorWriter, load_cursor
from resumable.streams.guard import Guard
from resumable.streams.randomness import seeded
from resumable.streams.rows import Rows

ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to run any lane of a dataset."""

    plan: Plan
    seed: int
    max_bad_rows: int
    keep_rows: bool


@dataclass(frozen=True)
class Batching:
    size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]


class Lane:
    def __init__(
        self, recipe: Recipe, epoch: int, index: int, lanes: int, cursor: str, buffers: tuple[bytes, ...]
    ) -> None:
        self._plan = recipe.plan
        self._context = Context(recipe.seed, epoch, index, lanes, Guard(recipe.max_bad_rows), recipe.keep_rows)
        start = load_cursor(cursor, buffers) if cursor else {}
        self.rows: int = start.get("rows", 0)
        self._done: bool = bool(start.get("done"))
        self._at: Cursor = start.get("at")
        self._into: int = start.get("into", 0)  # rows given past `_at`, when read row by row
        self._size = recipe.plan.count(index, lanes) or 0
        self._writer = CursorWriter()

    def cursor(self) -> tuple[str, tuple[bytes, ...]]:
        at, buffers = self._writer.write(self._at)
        return f'{{"rows":{self.rows},"of":{self._size},"done":{self._done:d},"into":{self._into},"at":{at}}}', buffers

    def set_room(self, rows: int) -> None:
        """Say how many rows the queue to the loop holds.

        Filling it comes before reading ahead: it then has enough in hand to hide a slow block or a window's turn.
        """
        pace = self._context.pace
        pace.rows, pace.lag = min(Pace.rows, max(1, rows // 4)), rows // 2

    def batches(self, batching: Batching) -> Generator[Slot, None, None]:
        """A slot for each batch, then one with no rows."""
        size, lane = batching.size or 1, self._context.lane
        sent: tuple[bytes, ...] | None = None
        with self._context.cleanup:
            stream = None if self._done else self._plan.open(self._context, self._at)
            while True:
                bad_rows: list[BadRow] = []
                count, batch = 0, None
                if stream and not self._done:
                    count, batch = self._batch(stream, batching, bad_rows)
                    self.rows += count
                    self._at, self._done = stream.cursor(), count < size
                cursor, buffers = self.cursor()
                yield Slot(lane, count, cursor, bad_rows, None, None if buffers == sent else buffers, batch)
                sent = buffers
                if not count:
                    return

    def single_rows(self, report: Callable[[BadRow], None]) -> Generator[Any, None, None]:
        """The rows one at a time, for a loader that does its own batching."""
        self._context.pace.rows = ROWS_AT_ONCE  # such a loader queues only a few batches
        with self._context.cleanup:
            stream = None if self._done else self._plan.open(self._context, self._at)
            while stream and not self._done:
                bad_rows: list[BadRow] = []
                self._at = stream.cursor()
                rows = stream.take(ROWS_AT_ONCE, [] if self._into else bad_rows)
                # A row that may draw or be skipped is finished alone, so that no cut can change it.
                stride = 1 if rows.draws or self._context.guard.max_bad_rows else ROWS_AT_ONCE
                for start in range(self._into, len(rows), stride):
                    finished = self._finish(rows[start : start + stride], bad_rows)
                    while bad_rows:
                        report(bad_rows.pop(0))
                    self._into += not finished
                    for row in finished:
                        self._into += 1
                        self.rows += 1
                        yield row
                for bad_row in bad_rows:
                    report(bad_row)
                self._at, self._into, self._done = stream.cursor(), 0, len(rows) < ROWS_AT_ONCE

    def _batch(self, stream: Stream, batching: Batching, bad_rows: list[BadRow]) -> tuple[int, Any]:
        size = batching.size or 1
        least = size if batching.drop_last else 1
        rows = stream.take(size, bad_rows)
        if len(rows) < least:
            return 0, None
        stock = batching.collate is (default_collate if batching.size else default_convert)
        if stock and batching.size and not rows.draws:
            try:
                return len(rows), rows.collate()
            except ResumableError:
                raise
            except Exception:
                pass  # the slower way below tells a bad row from rows that cannot be collated
        finished = self._finish(rows, bad_rows)
        first, refills = rows, 0
        while len(finished) < size and len(rows := stream.take(size - len(finished), bad_rows)):
            refills += 1
            finished += self._finish(rows, bad_rows, refills)
        if len(finished) < least:
            return 0, None
        key = None if stock else (self._context.seed, *self._context.key("collate", self.rows))
        try:
            with seeded(key):
                if not batching.size:
                    return 1, batching.collate(finished[0])
                return len(finished), (collate if stock else batching.collate)(finished)
        except Exception as error:
            locate(error, f"while collating {first.place()}")
            if stock and batching.size:
                error.add_note(advice(finished))
            raise

    def _finish(self, rows: Rows, bad_rows: list[BadRow], attempt: int = 0) -> list[Any]:
        context = self._context
        key = (context.seed, *context.key("finish", self.rows, self._into, attempt)) if rows.draws else None
        return context.guard.run(Rows.finish, rows, key, bad_rows) or []
