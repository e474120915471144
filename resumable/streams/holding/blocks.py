"""Runs the user's stages on fixed blocks, so that neither the batch size nor a resume moves a block's bounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.state import codec
from resumable.state.cursors import Cursor, rewind
from resumable.streams.base import Plan, Stream, Wrapping
from resumable.streams.context import Context
from resumable.streams.holding.reader import BlockReader
from resumable.streams.rows import checks
from resumable.streams.rows.checks import Check
from resumable.streams.rows.origins import LABEL
from resumable.streams.rows.verdicts import Verdicts, stream_id
from resumable.streams.rows.views import NO_ROWS, Rows

MARKS = 999

Opener = Callable[[Context, Cursor | None], Stream]


class Stage(Protocol):
    """A stage of a wrapped library's pipeline, such as a `map` of `datasets`.

    It assigns each row the origins of the row that it was made from, or else of its batch's last row.
    """

    name: str  # of the user's function, for `profile()`
    block_rows: int  # a multiple of `batch_rows`
    batch_rows: int  # 1 for a stage that works row by row
    drops_short_batch: bool
    keeps_count: bool
    never_adds_rows: bool
    is_filter: bool
    uses_rng: bool

    def settings(self) -> list[Any]: ...

    def __call__(self, rows: Rows) -> Rows: ...


def through(stages: Sequence[Stage], context: Context, opener: Opener) -> Callable[[Cursor | None], Stream]:
    """Return a function that opens these stages over another stream, at a cursor.

    Each batched stage forms its own blocks, so it gets full batches even after a filter.
    """
    groups: list[list[Stage]] = []
    for stage in stages:
        if groups and stage.batch_rows == groups[-1][0].batch_rows == 1:
            groups[-1].append(stage)
        else:
            groups.append([stage])
    for depth, group in enumerate(groups):
        opener = partial(BlockStream, group, depth, opener)
    return partial(opener, context)


@dataclass
class Staged(Wrapping):
    """Stages of a wrapped library, over another plan."""

    stages: list[Stage]
    # A change of the stages must leave the order beneath them alone, so a layout can overrule what they imply.
    marks_path: bool = True
    runs: tuple[int, bool] | None = None

    def own_runs(self) -> tuple[int, bool] | None:
        stage = next((stage for stage in self.stages if stage.batch_rows > 1), None)
        return (stage.batch_rows, stage.drops_short_batch) if stage else None

    def inner_context(self, context: Context) -> Context:
        context = context.consumed(runs=self.runs or self.own_runs() or context.consumer.runs)
        return context.inside("staged") if self.marks_path else context

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return through(self.stages, context, lambda inner, at: self.inner.open(self.inner_context(inner), at))(cursor)

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.inner.count(assignment, lanes) if all(stage.keeps_count for stage in self.stages) else None

    def outline(self) -> list[Any]:
        return [stage.settings() for stage in self.stages]


def split_stages(plan: Plan) -> tuple[Plan, Sequence[Stage]]:
    """Return the plan beneath the wrapped library's last stages, and those stages."""
    return (plan.inner, plan.stages) if isinstance(plan, Staged) else (plan, ())


def staged(plan: Plan, stage: Stage) -> Plan:
    inner, stages = split_stages(plan)
    return Staged(inner, [*stages, stage])


@dataclass
class BlockCursor(Cursor, tag="s"):
    number: int = 0
    start: Cursor | None = None  # the inner stream's, at the block's start
    taken: int = 0  # rows of the block's result
    used: int | None = None  # the input rows that those came from; None where that cannot be told
    check: Check | None = None
    mark: int = 0  # a short check, for a block beneath a window, whose own covers only the rows that it has taken
    held: Any = field(
        default=None, metadata=codec.UNWRITTEN
    )  # the rest of the result, and the inner cursor after the block

    def rewound(self) -> tuple[Cursor, int]:
        start, rows = rewind(self.start)
        return BlockCursor(self.number, start), rows + (self.used or self.taken)

    def without_stages(self, in_pieces: bool) -> tuple[Cursor | None, int | None]:
        return self.start, self.used if self.taken else 0


class BlockStream(Stream):
    """Runs one group of stages. A cursor of another kind is the inner stream's, at the start of the first block."""

    def __init__(
        self, stages: Sequence[Stage], depth: int, opener: Opener, context: Context, cursor: Cursor | None
    ) -> None:
        self._stages = stages
        self._context = context.inside(depth)
        self._size = min(stage.block_rows for stage in stages)
        # Whether each result comes from one input row, in their order.
        self._by_input = all(stage.never_adds_rows and stage.batch_rows == 1 for stage in stages)
        at = cursor if isinstance(cursor, BlockCursor) else BlockCursor(start=cursor)
        require((at.used or 0) <= self._size, "a block's input")
        require(at.taken <= self._size or not self._by_input, "the rows taken from a block")
        self._number = at.number
        self._start = at.start
        self._check = at.check
        self._taken = at.taken
        self._used = at.used
        self._mark = at.mark
        self._rest: Rows
        self._rest, inner_cursor = at.held or (NO_ROWS, at.start)
        self._reader = BlockReader(self._context)
        self._verdicts: Verdicts = {}  # behind the current block
        self.inner = opener(self._reader.inner_context(context), inner_cursor)
        self._last_input = -1
        self._is_held = at.held is not None

    def restore(self) -> None:
        if not self._taken or self._is_held:
            return
        mark = self._mark
        raw, rows = self._run_block([], self._check)  # its bad rows were reported when it was first read
        if mark not in (0, self._mark):
            checks.found_other_rows(self._context)
        if self._by_input and self._used is not None:  # exact even if a filter has changed
            self._rest = rows[int(np.searchsorted(rows.origins[:, LABEL], self._used)) :]
        else:
            self._rest = rows[self._taken :]
        self._last_input = int(rows.origins[: self._taken, LABEL].max(initial=-1))
        if self._has_input(raw) and not len(self._rest):
            self._finish_block()

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or self._load(bad_rows)):
            rows = self._rest[:count]
            self._rest = self._rest[count:]
            taken.append(rows)
            self._reader.pass_on(self._verdicts)
            count -= len(rows)
            self._taken += len(rows)
            if not len(self._rest):
                self._finish_block()
            elif self._by_input:
                self._used = int(rows.origins[-1, LABEL]) + 1
            else:
                last = self._last_input = max(int(rows.origins[:, LABEL].max()), self._last_input)
                self._used = last + 1 if last < self._rest.origins[:, LABEL].min() else None
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        if not self._taken:
            return BlockCursor(self._number, self.inner.cursor(by_value))
        held = (self._rest, self.inner.cursor(by_value)) if by_value else None
        return BlockCursor(self._number, self._start, self._taken, self._used, self._check, self._mark, held)

    def _finish_block(self) -> None:
        self._number += 1
        self._taken = 0
        self._used = 0

    def _load(self, bad_rows: list[BadRow]) -> bool:
        raw, rows = self._run_block(bad_rows)
        self._rest = rows[self._taken :]
        self._last_input = -1
        return self._has_input(raw)

    def _has_input(self, raw: Rows) -> bool:
        first = self._stages[0]
        return len(raw) >= (first.batch_rows if first.drops_short_batch else 1)

    def _run_block(self, bad_rows: list[BadRow], saved: Check | None = None) -> tuple[Rows, Rows]:
        """Read the next block. Return its raw rows, and the stages' output for them."""
        context = self._context
        first = self._stages[0]
        block = self._reader.read(self.inner, self._size, bad_rows)
        self._start = block.start
        self._verdicts = dict(block.verdicts)
        rows = raw = block.rows
        if first.drops_short_batch:
            rows = rows[: len(rows) - len(rows) % first.batch_rows]
        rows = rows.with_column(LABEL, np.arange(len(rows)))
        for number in range(len(self._stages)):
            rows = self._run_stage(number, rows, bad_rows)
        self._reader.pass_on(self._verdicts)
        shape = () if self._by_input else [len(rows)]
        if not context.consumer.in_window:
            block = block if self._by_input else block._replace(verdicts=self._verdicts)
            self._check = self._reader.verified(self.inner, block, saved, shape)
        elif not self._by_input:
            self._mark = checks.check_of(raw.origins, {}, shape).kept % MARKS + 1
        return raw, rows

    def _run_stage(self, number: int, rows: Rows, bad_rows: list[BadRow]) -> Rows:
        context = self._context
        stage = self._stages[number]
        key = (context.seed, *context.key(self._number, number)) if stage.uses_rng else None
        with context.services.profile.of(stage.name):
            made = context.services.bad_rows.run(stage, rows, key, bad_rows)[0] or NO_ROWS
        if not stage.is_filter or not len(rows):
            return made
        block = stream_id(context.key(number)), self._number
        made, dropped = context.reading.verdicts.applied(block, rows, made)
        if dropped is not None:
            self._verdicts[block] = dropped
        return made
