"""Row-wise maps beneath a small shuffle buffer, which run on a few rows at a time instead of on whole blocks.

Each open shard would otherwise keep a block of results in memory. That is many times the buffer, and a small buffer
suggests large rows. The rows and their random values are the same as those of a `BlockStream`.
"""

from collections.abc import Callable, Sequence
from functools import partial

from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import Stream
from resumable.streams.context import Context
from resumable.streams.holding.blocks import BlockCursor, Opener, Stage, through
from resumable.streams.rows.randomness import RngStates, seeded
from resumable.streams.rows.views import NO_ROWS, Rows

ROWS_IN_A_BLOCK = 64  # only maps with such blocks run stepwise; an async map needs its longer ones


def through_in_steps(
    stages: Sequence[Stage], context: Context, opener: Opener, step_rows: int
) -> Callable[[Cursor | None], Stream]:
    """Like `through`, but with at most `step_rows` results in memory where the stages allow it."""
    services = context.services
    are_plain_maps = all(stage.keeps_count for stage in stages)
    has_usual_blocks = {stage.block_rows for stage in stages if stage.uses_rng} == {ROWS_IN_A_BLOCK}
    # A skipped row makes its whole block run again, and saved rows and changes describe whole blocks.
    needs_blocks = services.bad_rows.limit or services.exclusions or services.saves_rows or services.purpose != "read"
    saves_memory = step_rows < ROWS_IN_A_BLOCK and context.consumer.in_window
    if saves_memory and are_plain_maps and has_usual_blocks and not needs_blocks:
        return partial(_StepwiseMaps, stages, opener, context, step_rows)
    return through(stages, context, opener)


class _StepwiseMaps(Stream):
    def __init__(
        self, stages: Sequence[Stage], opener: Opener, context: Context, step_rows: int, cursor: Cursor | None
    ) -> None:
        at = cursor if isinstance(cursor, BlockCursor) else BlockCursor(start=cursor)
        require(at.taken <= ROWS_IN_A_BLOCK, "the rows taken from a block")
        self._stages = stages
        self._context = context.inside(0)
        self._step_rows = step_rows
        self._number = at.number
        self._start = at.start
        self._taken = at.taken  # the block's rows that were yielded
        self._mapped = 0  # the block's rows that the stages have run on
        self._rest = NO_ROWS
        self._paused: dict[int, RngStates] = {}  # by stage, within a block
        self.inner = opener(context, at.start)

    def restore(self) -> None:
        while self._mapped < self._taken and self._map_more():
            self._rest = self._rest[max(0, len(self._rest) - (self._mapped - self._taken)) :]

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or self._map_more()):
            rows = self._rest[:count]
            self._rest = self._rest[count:]
            taken.append(rows)
            count -= len(rows)
            self._taken += len(rows)
            if self._taken == ROWS_IN_A_BLOCK:
                self._number += 1
                self._taken = 0
                self._mapped = 0
                self._paused = {}
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        if not self._taken:
            return BlockCursor(self._number, self.inner.cursor())
        return BlockCursor(self._number, self._start, self._taken, self._taken)

    def _map_more(self) -> bool:
        """Run the stages on the next few rows. Returns False at the end of the input."""
        if not self._mapped:
            self._start = self.inner.cursor()
        rows = self.inner.take(min(self._step_rows, ROWS_IN_A_BLOCK - self._mapped), [])
        self._mapped += len(rows)
        services = self._context.services
        for number, stage in enumerate(self._stages):
            with services.profile.of(stage.name):
                rows = services.bad_rows.run(partial(self._run_stage, number), rows, None, [])[0] or NO_ROWS
        self._rest = rows
        return bool(len(rows))

    def _run_stage(self, number: int, rows: Rows) -> Rows:
        stage = self._stages[number]
        if not stage.uses_rng:
            return stage(rows)
        with seeded(self._paused.get(number) or (self._context.seed, *self._context.key(self._number, number))):
            made = stage(rows)
            self._paused[number] = RngStates.current()
        return made
