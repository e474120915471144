"""The user's stages, run on fixed slices so that no batch size or cut moves a boundary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from resumable.order.steps import BadRow
from resumable.streams.base import Context, Cursor, Plan, Stream, Wrapping
from resumable.streams.rows import NO_ROWS, Rows

Opener = Callable[[Cursor], Stream]


class Stage(Protocol):
    slice_rows: int  # a multiple of `batch_rows`
    batch_rows: int  # 1 for a stage that works row by row
    drops_short_batch: bool
    keeps_count: bool
    draws: bool

    def __call__(self, rows: Rows) -> Rows: ...


def through(stages: Sequence[Stage], context: Context, opener: Opener) -> Opener:
    """Each batched stage cuts its own slices, so it gets full batches even after a filter."""
    groups: list[list[Stage]] = []
    for stage in stages:
        if groups and stage.batch_rows == groups[-1][0].batch_rows == 1:
            groups[-1].append(stage)
        else:
            groups.append([stage])
    for depth, group in enumerate(groups):
        opener = partial(SliceStream, group, context.inside(depth), opener)
    return opener


@dataclass
class Staged(Wrapping):
    stages: list[Stage]

    def open(self, context: Context, cursor: Cursor) -> Stream:
        run_rows = next((stage.batch_rows for stage in self.stages if stage.batch_rows > 1), context.run_rows)
        inner = replace(context.inside("staged"), run_rows=run_rows)
        return through(self.stages, context, partial(self.inner.open, inner))(cursor)

    def count(self, hand: int, lanes: int) -> int | None:
        return self.inner.count(hand, lanes) if all(stage.keeps_count for stage in self.stages) else None


def staged(plan: Plan, stage: Stage) -> Plan:
    return Staged(plan.inner, [*plan.stages, stage]) if isinstance(plan, Staged) else Staged(plan, [stage])


class SliceStream:
    """Its cursor is `[slice number, rows taken from the result, the inner cursor at the slice's start]`.

    By value it adds the rest of the result and the inner cursor at the slice's end.
    """

    def __init__(self, stages: Sequence[Stage], context: Context, opener: Opener, cursor: Cursor) -> None:
        self._stages, self._context = stages, context
        self._size = min(stage.slice_rows for stage in stages)
        cursor = cursor or [0, 0, None]
        self._number, self._taken, self._origin, *held = cursor
        self._rest: Rows = held[0] if held else NO_ROWS
        self._inner = opener(held[1] if held else self._origin)
        self._replaying = self._taken > 0 and not held

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or self._load(bad_rows)):
            rows, self._rest = self._rest[:count], self._rest[count:]
            taken.append(rows)
            count -= len(rows)
            self._taken += len(rows)
            if not len(self._rest):
                self._number, self._taken = self._number + 1, 0
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        if not self._taken:
            return [self._number, 0, self._inner.cursor(by_value)]
        held = [self._rest, self._inner.cursor(by_value)] if by_value and not self._replaying else []
        return [self._number, self._taken, self._origin, *held]

    def _load(self, bad_rows: list[BadRow]) -> bool:
        if self._replaying:
            bad_rows, self._replaying = [], False  # reported when the slice was first read
        self._origin = self._inner.cursor()
        rows = self._inner.take(self._size, bad_rows)
        if self._stages[0].drops_short_batch:
            rows = rows[: len(rows) - len(rows) % self._stages[0].batch_rows]
        if not len(rows):
            return False
        context = self._context
        for number, stage in enumerate(self._stages):
            key = (context.seed, *context.key(self._number, number)) if stage.draws else None
            rows = context.guard.run(stage, rows, key, bad_rows) or NO_ROWS
        self._rest = rows[self._taken :]
        return True
