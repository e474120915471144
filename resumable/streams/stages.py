"""The user's stages, run on fixed slices so that no batch size or cut moves a boundary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from resumable.order.steps import BadRow
from resumable.state.cursors import Check, Cursor, SliceCursor, require
from resumable.streams import checks
from resumable.streams.base import Context, Plan, Stream, Wrapping
from resumable.streams.origins import LABEL
from resumable.streams.rows import NO_ROWS, Rows

Opener = Callable[[Context, Cursor], Stream]


class Stage(Protocol):
    """It gives each row the origins of the row that it was made from, or else of its batch's last row."""

    slice_rows: int  # a multiple of `batch_rows`
    batch_rows: int  # 1 for a stage that works row by row
    drops_short_batch: bool
    keeps_count: bool
    never_adds_rows: bool
    uses_rng: bool

    def settings(self) -> list[Any]: ...

    def __call__(self, rows: Rows) -> Rows: ...


def through(stages: Sequence[Stage], context: Context, opener: Opener) -> Callable[[Cursor], Stream]:
    """Each batched stage cuts its own slices, so it gets full batches even after a filter."""
    groups: list[list[Stage]] = []
    for stage in stages:
        if groups and stage.batch_rows == groups[-1][0].batch_rows == 1:
            groups[-1].append(stage)
        else:
            groups.append([stage])
    for depth, group in enumerate(groups):
        opener = partial(SliceStream, group, depth, opener)
    return partial(opener, context)


@dataclass
class Staged(Wrapping):
    stages: list[Stage]
    # A change of the stages must leave the order beneath them alone, so a layout can overrule what they imply.
    marks_path: bool = True
    runs: tuple[int, bool] | None = None

    def own_runs(self) -> tuple[int, bool] | None:
        stage = next((stage for stage in self.stages if stage.batch_rows > 1), None)
        return (stage.batch_rows, stage.drops_short_batch) if stage else None

    def inner_context(self, context: Context) -> Context:
        context = context._replace(runs=self.runs or self.own_runs() or context.runs)
        return context.inside("staged") if self.marks_path else context

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return through(self.stages, context, lambda inner, at: self.inner.open(self.inner_context(inner), at))(cursor)

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.inner.count(assignment, lanes) if all(stage.keeps_count for stage in self.stages) else None

    def outline(self) -> list[Any]:
        return [stage.settings() for stage in self.stages]


def staged(plan: Plan, stage: Stage) -> Plan:
    return Staged(plan.inner, [*plan.stages, stage]) if isinstance(plan, Staged) else Staged(plan, [stage])


class SliceStream:
    """A cursor of another kind is taken for the inner stream's, at the start of the first slice."""

    def __init__(self, stages: Sequence[Stage], depth: int, opener: Opener, context: Context, cursor: Cursor) -> None:
        self._stages, self._context = stages, context.inside(depth)
        self._size = min(stage.slice_rows for stage in stages)
        self._by_input = all(stage.never_adds_rows and stage.batch_rows == 1 for stage in stages)
        at = cursor if isinstance(cursor, SliceCursor) else SliceCursor(start=cursor)
        require((at.used or 0) <= self._size, "a slice's input")
        require(at.taken <= self._size or not self._by_input, "the rows taken from a slice")
        self._number, self._start, self._taken, self._used, self._check, held = at
        self._rest: Rows = held[0] if held else NO_ROWS
        self._first_chunks: checks.FirstChunks | None = None if context.in_window else {}
        inner = context if context.in_window else context._replace(first_chunks=self._first_chunks)
        self._inner = opener(inner, held[1] if held else self._start)
        self._last_input = -1
        self._replaying = self._taken > 0 and not held
        if self._replaying:
            context.services.restores.append(self._replay)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or self._load(bad_rows)):
            rows, self._rest = self._rest[:count], self._rest[count:]
            taken.append(rows)
            count -= len(rows)
            self._taken += len(rows)
            if not len(self._rest):
                self._number, self._taken, self._used = self._number + 1, 0, 0
            elif self._by_input:
                self._used = int(rows.origins[-1, LABEL]) + 1
            else:
                last = self._last_input = max(int(rows.origins[:, LABEL].max()), self._last_input)
                self._used = last + 1 if last < self._rest.origins[:, LABEL].min() else None
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        if not self._taken:
            return SliceCursor(self._number, self._inner.cursor(by_value))
        held = (self._rest, self._inner.cursor(by_value)) if by_value and not self._replaying else None
        return SliceCursor(self._number, self._start, self._taken, self._used, self._check, held)

    def _replay(self) -> None:
        if self._replaying and self._load([]) and not len(self._rest):
            self._number, self._taken, self._used = self._number + 1, 0, 0

    def _load(self, bad_rows: list[BadRow]) -> bool:
        replaying, self._replaying = self._replaying, False
        if replaying:
            bad_rows = []  # reported when the slice was first read
        self._start = self._inner.cursor()
        rows = raw = self._inner.take(self._size, bad_rows)
        if self._stages[0].drops_short_batch:
            rows = rows[: len(rows) - len(rows) % self._stages[0].batch_rows]
        any_input = len(rows) > 0
        rows, context = rows.with_column(LABEL, np.arange(len(rows))), self._context
        for number, stage in enumerate(self._stages):
            key = (context.seed, *context.key(self._number, number)) if stage.uses_rng else None
            rows = context.services.bad_rows.run(stage, rows, key, bad_rows)[0] or NO_ROWS
        if self._first_chunks is not None:
            self._renew_check(raw, () if self._by_input else [len(rows)], self._check if replaying else None)
        if replaying and self._by_input and self._used is not None:  # exact even if a filter has changed
            self._rest = rows[int(np.searchsorted(rows.origins[:, LABEL], self._used)) :]
        else:
            self._rest = rows[self._taken :]
        self._last_input = int(rows.origins[: self._taken, LABEL].max(initial=-1)) if replaying else -1
        return any_input

    def _renew_check(self, raw: Rows, shape: object, saved: Check | None) -> None:
        assert self._first_chunks is not None
        self._check = checks.check_of(raw.origins, self._first_chunks, shape)
        checks.verify(saved, self._check, raw.origins, self._first_chunks, self._context.services.names)
        self._first_chunks.clear()
