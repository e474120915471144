"""Reading a block of rows ahead, as every stream that buffers rows does.

Such a stream's cursor stores the inner cursor at the block's start, how much of the block was yielded, and a `Check`.
It never stores the rows. A resume reads the block again, verifies it, and skips what was yielded.
"""

from typing import NamedTuple

from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import Stream
from resumable.streams.context import Context
from resumable.streams.rows import checks
from resumable.streams.rows.checks import Check
from resumable.streams.rows.verdicts import Verdicts
from resumable.streams.rows.views import Rows


class HeldBlock(NamedTuple):
    start: Cursor | None  # the inner stream's cursor before these rows
    rows: Rows
    verdicts: Verdicts  # what the inner filters dropped while these rows were read


class BlockReader:
    """Reads the blocks of one stream's input."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._verdicts: Verdicts = {}

    def inner_context(self, context: Context) -> Context:
        """Return the context for opening the inner stream, so that its filters report to this reader."""
        return context.consumed(verdicts=self._verdicts)

    def read(self, inner: Stream, count: int, bad_rows: list[BadRow]) -> HeldBlock:
        start = inner.cursor()
        return self.block_of(start, inner.take(count, bad_rows))

    def block_of(self, start: Cursor | None, rows: Rows) -> HeldBlock:
        """Describe all the rows that were taken since the last block, in any number of calls."""
        verdicts = dict(self._verdicts)
        self._verdicts.clear()
        self.pass_on(verdicts)
        return HeldBlock(start, rows, verdicts)

    def pass_on(self, verdicts: Verdicts) -> None:
        """Forward the filters' verdicts to the next outer stream that buffers rows."""
        if self._context.consumer.verdicts is not None:
            self._context.consumer.verdicts.update(verdicts)

    def verified(self, inner: Stream, block: HeldBlock, saved: Check | None, shape: object = None) -> Check:
        """Return the check to store in the cursor. Raises if the cursor being restored has a different one."""
        first_chunks = inner.pop_first_chunks()
        origins = block.rows.origins
        check = checks.check_of(origins, first_chunks, shape, block.verdicts)
        checks.verify(saved, check, origins, first_chunks, self._context)
        return check
