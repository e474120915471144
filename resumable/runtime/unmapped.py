"""A copy of a pipeline that has the same position at every step, but does not map or decode the rows.

`skip_steps` and `resumable show` use it to skip batches. A map is kept if any later stage reads its results.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from resumable.changes.changeable import Changeable
from resumable.sources.chunked.fetching import Chunked, ChunksCursor
from resumable.state.cursors import Cursor
from resumable.streams.base import PassingOn, Plan, Stream
from resumable.streams.context import Context
from resumable.streams.holding.blocks import Stage, Staged
from resumable.streams.lane import PipelineSpec
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.mixing.sequence import Chained, Repeated
from resumable.streams.rows.views import Data, RowDecoder, Rows
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded
from resumable.streams.stages.rowwise import RowByRow
from resumable.streams.stages.threaded import Threaded


def unmapped(spec: PipelineSpec) -> PipelineSpec:
    """Return that copy. With `max_bad_rows`, the real functions stay, since they decide which rows are skipped."""
    return replace(spec, plan=spec.plan if spec.max_bad_rows else _unmapped(spec.plan), saves_rows=False)


def no_batch(rows: Any) -> int:
    """The `collate_fn` for such a pipeline."""
    return 0


class _Blank(RowDecoder):
    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        return [0] * len(index)


class _Unfetched(PassingOn, is_stateless=True):
    """Replaces a `Chunked` plan. Like that plan, it also accepts the cursor of the plan beneath it."""

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return Decoded(self.inner, _Blank()).open(context, cursor.at if isinstance(cursor, ChunksCursor) else cursor)


class _Idle:
    """Replaces a stage that keeps every row. It uses the same block size."""

    batch_rows = 1
    keeps_count = never_adds_rows = True
    drops_short_batch = is_filter = uses_rng = False

    def __init__(self, stage: Stage) -> None:
        self.name = stage.name
        self.block_rows = stage.block_rows
        self._settings = stage.settings()

    def settings(self) -> list[Any]:
        return self._settings

    def __call__(self, rows: Rows) -> Rows:
        return rows


def _idle_at_end(stages: Sequence[Stage]) -> list[Stage]:
    needed = max((place + 1 for place, stage in enumerate(stages) if not stage.keeps_count), default=0)
    return [*stages[:needed], *map(_Idle, stages[needed:])]


@singledispatch
def _unmapped(plan: Plan) -> Plan:
    """Strip the maps from a plan. A plan without a registered function may read its rows, so it stays unchanged."""
    return plan


@_unmapped.register
def _beneath(plan: Shuffled | Repeated) -> Plan:
    return replace(plan, inner=_unmapped(plan.inner))


@_unmapped.register
def _chain(plan: Chained) -> Plan:
    return replace(plan, plans=list(map(_unmapped, plan.plans)))


@_unmapped.register
def _mixture(plan: Mixed) -> Plan:
    if plan.by:
        return plan
    firsts = {name: _unmapped(member) for name, member in plan.plans.items()}
    repeats = plan.repeats and {name: _unmapped(repeat) for name, repeat in plan.repeats.items()}
    return replace(plan, plans=firsts, repeats=repeats)


@_unmapped.register
def _own_stage(plan: RowByRow | Threaded) -> Plan:
    if isinstance(plan, RowByRow) and plan.filters:
        return plan
    return replace(plan, inner=_unmapped(plan.inner), function=bool)


@_unmapped.register
def _decoding(plan: Decoded) -> Plan:
    return replace(plan, inner=_unmapped(plan.inner), decoder=_Blank())


@_unmapped.register
def _chunks(plan: Chunked) -> Plan:
    return _Unfetched(plan.inner)


@_unmapped.register
def _stages(plan: Staged | Changeable) -> Plan:
    inner = _unmapped(plan.inner) if all(stage.keeps_count for stage in plan.stages) else plan.inner
    return replace(plan, inner=inner, stages=_idle_at_end(plan.stages))


@_unmapped.register
def _shards(plan: Sharded) -> Plan:
    idle = {stages: tuple(_idle_at_end(stages)) for stages in {entry.stages for entry in plan.entries}}
    return replace(plan, entries=[entry._replace(stages=idle[entry.stages]) for entry in plan.entries])
