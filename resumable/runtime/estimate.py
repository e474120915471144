"""Estimates an epoch's steps and the passes over each source, without reading the epoch."""

from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypedDict, cast

import numpy as np
from torch.utils.data import default_collate, default_convert

from resumable.estimate.estimator import Estimator
from resumable.estimate.expected import PASS_POINTS, NoLengthError
from resumable.order.steps import LastStep, count_steps
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.epoch_pass import EpochPass
from resumable.runtime.lane_group import LaneGroup, Seconds
from resumable.runtime.running_totals import RunningTotals
from resumable.state.lanes import read_lane
from resumable.state.layout import LONE_SOURCE, Balance
from resumable.state.saved import Position
from resumable.streams.context import Context
from resumable.streams.lane import Batching, PipelineSpec
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.mixing.sequence import total
from resumable.streams.mixing.stream import MixtureCursor
from resumable.streams.reading_list import ReadingList
from resumable.support import diagnostics
from resumable.support.diagnostics import Announcer, Notice

MOST_REHEARSED_BATCHES = 50_000
MOST_REHEARSED_TURNS = 2_000_000  # batches times members, since a cursor is written for each batch
MOST_FOOTERS_WHEN_QUICK = 256
MOST_SCHEDULED_EPOCHS = 200  # later ones are taken to be like the last of these


class SourcePasses(TypedDict):
    passes: float


class Estimate(TypedDict):
    """What `loader.estimate()` returns."""

    steps: int
    exact: bool
    sources: dict[str, SourcePasses]


class EpochEstimate(NamedTuple):
    steps: int
    exact: bool
    passes: dict[str, np.ndarray]  # by source, at `PASS_POINTS`
    amount: float  # what the outermost mixture yields
    shares: dict[str, float]  # of that amount


class StepShape(NamedTuple):
    """How the lanes' rows become this rank's steps."""

    lanes: int
    batching: Batching
    last_step: LastStep
    group: DataParallelGroup


def estimate(spec: PipelineSpec, start: Position, shape: StepShape, steps: int | None, most_footers: float) -> Estimate:
    """Implement `loader.estimate`. `start` is the start of an epoch, from which `steps` are counted."""
    layout = start.layout.value
    estimator = Estimator(len(layout.sources or {}), most_footers)
    with _sampling(spec, start, shape) as (sampling, context):
        first = epoch = _epoch(estimator, sampling, context, start, shape)
        passes = Counter[str]()
        left = first.steps if steps is None else steps
        epochs = 0
        is_scheduled = any(recipe.later for recipe in layout.recipes.values())
        while epoch.steps and left > epoch.steps:
            alike = 1 if is_scheduled and epochs < MOST_SCHEDULED_EPOCHS else (left - 1) // epoch.steps
            passes.update({name: alike * curve[-1] for name, curve in epoch.passes.items()})
            left -= alike * epoch.steps
            epochs += alike
            if is_scheduled and epochs <= MOST_SCHEDULED_EPOCHS:
                context = _after(context, epoch.amount)
                epoch = _epoch(estimator, sampling, context, None, shape)
    passes.update(
        {name: np.interp(left / max(1, epoch.steps), PASS_POINTS, curve) for name, curve in epoch.passes.items()}
    )
    idle = (layout.mixtures or {})[""].recipe.weights if "" in (layout.mixtures or {}) else ()
    sources = {name: SourcePasses(passes=float(passes[name])) for name in (*idle, *passes)}
    return {"steps": first.steps, "exact": first.exact and not spec.max_bad_rows, "sources": sources}


def estimate_by_length(loader: Sized, is_exact: bool, steps: int | None) -> Estimate:
    """Estimate from `len(loader)`, which is all that is known of the user's sampler or `IterableDataset`."""
    try:
        length = len(loader)
    except TypeError:
        raise NoLengthError(
            "The steps of an epoch cannot be estimated: the sampler or the IterableDataset has no __len__. Set the "
            "length of the run in steps."
        ) from None
    passes = 1.0 if steps is None else steps / max(1, length)
    return {"steps": length, "exact": is_exact, "sources": {LONE_SOURCE: SourcePasses(passes=passes)}}


def quick_estimate(spec: PipelineSpec, start: Position, shape: StepShape) -> EpochEstimate:
    """Estimate one epoch, in a time that does not grow with the number of files."""
    estimator = Estimator(len(start.layout.value.sources or {}), MOST_FOOTERS_WHEN_QUICK)
    with _sampling(spec, start, shape) as (sampling, context):
        epoch = _epoch(estimator, sampling, context, start, shape)
    return epoch._replace(exact=epoch.exact and not spec.max_bad_rows)


@contextmanager
def _sampling(spec: PipelineSpec, start: Position, shape: StepShape) -> Iterator[tuple[PipelineSpec, Context]]:
    # Bad rows in a sample are left out, however many there are.
    spec = replace(spec, max_bad_rows=spec.max_bad_rows and MOST_REHEARSED_BATCHES, saves_rows=False, verifies=False)
    context = spec.context(start.layout.value, start.epoch, 0, shape.lanes, "job")
    with context.services.resources, diagnostics.Collector():  # the run itself shows any warnings
        yield spec, context


def _after(context: Context, amount: float) -> Context:
    """Return the context of the next epoch, in which any schedule has advanced by `amount`."""
    layout = context.reading.layout
    scheduled = [key for key, recipe in layout.recipes.items() if recipe.later]
    balances = {key: Balance((layout.balances or {}).get(key, Balance()).position + amount) for key in scheduled}
    return context._replace(reading=ReadingList(layout._replace(balances=balances)))


def _epoch(
    estimator: Estimator, spec: PipelineSpec, context: Context, start: Position | None, shape: StepShape
) -> EpochEstimate:
    expected = estimator.of(spec.plan, context)
    passes = expected.passes or {LONE_SOURCE: PASS_POINTS}
    size = shape.batching.size or 1
    group = shape.group
    rows = np.round(expected.rows).astype(np.int64)
    batches = rows // size if shape.batching.drop_last else -(-rows // size)
    shares = expected.shares or {LONE_SOURCE: 1.0}
    is_short = batches.sum() <= min(MOST_REHEARSED_BATCHES, MOST_REHEARSED_TURNS // len(passes))
    if start and not expected.exact and expected.stand_in and is_short:
        steps, given = _rehearse(replace(spec, plan=expected.stand_in), start, shape)
        passes = _ending_at(passes, given, cast(Mixed, expected.stand_in), shape.lanes)
        return EpochEstimate(steps, True, passes, expected.amount, shares)
    steps = count_steps(batches.tolist(), group.world_size, group.rank, shape.last_step)
    return EpochEstimate(steps, expected.exact, passes, expected.amount, shares)


def _rehearse(spec: PipelineSpec, start: Position, shape: StepShape) -> tuple[int, Counter[str]]:
    """Run a mixture's epoch on blank rows. Returns this rank's steps, and the rows of each member."""
    collate = default_collate if shape.batching.size else default_convert
    batching = replace(shape.batching, collate=collate, is_trained_on=False)
    start_lanes = partial(LaneGroup, spec, batching)
    epoch = EpochPass(
        start, shape.lanes, spec, start_lanes, shape.group, None, shape.last_step, _Silent(), Seconds(), RunningTotals()
    )
    steps = sum(1 for _ in iter(epoch.next_step, None))
    given = Counter[str]()
    for text in epoch.position.cursors:
        mixture = MixtureCursor.expect(read_lane(text).at) or MixtureCursor({})
        given.update({name: member.rows for name, member in mixture.members.items()})
    return steps, given


def _ending_at(passes: dict[str, np.ndarray], given: Counter[str], mixture: Mixed, lanes: int) -> dict[str, np.ndarray]:
    """Scale each source's curve of passes so that it ends at the rows that were counted."""
    scaled = dict(passes)
    for name, plan in mixture.plans.items():
        if (size := total([plan.count(lane, lanes) for lane in range(lanes)])) and passes[name][-1]:
            scaled[name] = passes[name] / passes[name][-1] * (given[name] / size)
    return scaled


class _Silent(Announcer):
    def show(self, notices: list[Notice]) -> None:
        pass
