"""Walks a plan from its shards up. A plan that has no method here is run on a sample of its input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, singledispatchmethod
from typing import Any

import numpy as np

from resumable.changes.changeable import Changeable
from resumable.estimate.expected import PASS_POINTS, Counted, Expected, NoLengthError, Portion, Sampled
from resumable.estimate.mixtures import Flow
from resumable.estimate.shards import lane_rows, sample_of, shard_sizes, take_all
from resumable.order.recipes import Recipe
from resumable.sources.iterable.plan import Iterated
from resumable.streams.base import Plan, Wrapping
from resumable.streams.context import Context
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.mixing.sequence import Sequential
from resumable.streams.rows.costs import Cost, measured
from resumable.streams.rows.views import NO_ROWS, Rows
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled

SAMPLED_ROWS = 16_384  # of one source
SAMPLED_ROWS_IN_ALL = 131_072
LEAST_SAMPLED_ROWS = 512


class Estimator:
    """Estimates plans. It keeps its samples, so that a later epoch of the same run reads nothing again."""

    def __init__(self, sources: int, most_footers: float = math.inf) -> None:
        """A list of more than `most_footers` Parquet files is sampled, and not counted."""
        self._most_footers = most_footers
        self._sampled_rows = max(LEAST_SAMPLED_ROWS, min(SAMPLED_ROWS, SAMPLED_ROWS_IN_ALL // max(1, sources)))
        self._known: dict[str, Expected] = {}  # by the key of a source
        self._sampled: dict[tuple[int, int], tuple[Plan, object, Callable[[], Any]]] = {}

    @singledispatchmethod
    def of(self, plan: Plan, context: Context) -> Expected:
        raise NotImplementedError

    @of.register
    def _of_shuffle(self, plan: Shuffled, context: Context) -> Expected:
        return self.of(plan.inner, plan.inner_context(context))

    @of.register
    def _of_source(self, plan: Changeable, context: Context) -> Expected:
        key = plan.key
        layout = (context.reading.layout.sources or {})[plan.key]
        if key not in self._known:
            expected = self.of(plan.body(layout, len(plan.stages)), plan.segment_context(layout, context))
            stand_in = Counted(expected.rows) if expected.exact else None
            self._known[key] = Expected(expected.portions, expected.exact, stand_in)
        return self._known[key]

    @of.register
    def _of_shards(self, plan: Sharded, context: Context) -> Expected:
        shards = plan.view(context.reading)
        sizes, is_exact = shard_sizes(shards, context, self._most_footers)
        rows = lane_rows(shards, sizes, context)
        sample = cache(partial(sample_of, shards, sizes, self._sampled_rows, context))
        if not shards.keeps_count:
            made, taken = sample()
            rows = rows * len(made) / max(1, taken)
        # How a file that cannot seek is divided among lanes shows only when it is read.
        is_exact = is_exact and shards.keeps_count and (shards.seekable or context.lanes == 1)
        return Expected([Portion(rows, lambda: sample()[0])], is_exact and not context.services.exclusions)

    @of.register
    def _of_class(self, plan: Iterated, context: Context) -> Expected:
        raise NoLengthError(
            f"The rows of a {type(plan.dataset).__name__} cannot be estimated. Set the length of the run in steps."
        )

    @of.register
    def _of_sequence(self, plan: Sequential, context: Context) -> Expected:
        if plan.parts is None:
            raise NoLengthError("This data repeats without end, so an epoch has no length. Give the run's in steps.")
        portions = [Portion(np.zeros(context.lanes), lambda: NO_ROWS)]
        is_exact = True
        known: dict[int, Expected] = {}
        for number in range(plan.parts):
            part, inside = plan.part(number, context)
            expected = known[id(part)] = known.get(id(part)) or self.of(
                part, inside._replace(repetitions=context.repetitions)
            )
            turned = inside.assignment - context.assignment
            portions += (portion._replace(rows=np.roll(portion.rows, -turned)) for portion in expected.portions)
            is_exact = is_exact and expected.exact
        return Expected(_merged(portions), is_exact)

    @of.register
    def _by_sample(self, plan: Wrapping, context: Context) -> Expected:
        """Estimate a plan over one other plan. Unless it keeps the row count, it runs on a sample of its input."""
        inner = self.of(plan.inner, plan.inner_context(context))
        keeps_count = replace(plan, inner=Counted(np.ones(1))).count(0, 1) is not None
        portions = []
        for rows, sample in inner.portions:
            made = self._once(plan, sample, partial(_run, plan, sample, context))
            portions.append(
                Portion(rows if keeps_count or not rows.any() else rows * len(made()) / max(1, len(sample())), made)
            )
        return (
            inner._replace(portions=portions)
            if keeps_count
            else inner._replace(portions=portions, exact=False, stand_in=None)
        )

    @of.register
    def _of_mixture(self, plan: Mixed, context: Context) -> Expected:
        firsts = [plan.passes(name, context)[0] for name in plan.plans]
        members = [self.of(*first) for first in firsts]
        first_pass = np.column_stack([self._amounts(plan, member, context) for member in members])
        position = context.reading.balance(plan.number).position
        mixture = plan.layout
        weights = context.reading.layout.live_weights
        if weights and context.reading.is_outermost:
            mixture = mixture._replace(recipe=mixture.recipe.steered(weights))
        flow = Flow(mixture, first_pass, position, extends=context.consumer.ending == "job")
        sizes = first_pass.sum(axis=0).clip(1e-300)
        portions = [
            Portion(flow.given[:, place] / sizes[place] * portion.rows.sum(), portion.sample)
            for place, member in enumerate(members)
            for portion in member.portions
        ]
        history = np.array(flow.history)
        amounts = history.sum(axis=1)
        passes = {
            name: np.interp(PASS_POINTS * amounts[-1], amounts, history[:, place] / sizes[place])
            for place, name in enumerate(plan.plans)
        }
        stand_ins = {name: member.stand_in for name, member in zip(plan.plans, members, strict=True) if member.stand_in}
        stand_in = (
            replace(plan, plans=stand_ins, repeats=None) if len(stand_ins) == len(members) and not plan.by else None
        )
        times = _times_given(plan, mixture.recipe)
        is_exact = bool(times) and all(member.exact for member in members)
        if is_exact:
            portions = [
                portion._replace(rows=_over_passes(portion.rows, count))
                for member, count in zip(members, times, strict=True)
                for portion in member.portions
            ]
        shares = dict(zip(plan.plans, (history[-1] / max(amounts[-1], 1e-300)).tolist(), strict=True))
        return Expected(portions, is_exact, stand_in, passes, float(amounts[-1]), shares)

    def _amounts(self, plan: Mixed, member: Expected, context: Context) -> np.ndarray:
        """Return the size of a member's first pass in each lane, in rows or in the mixture's cost."""
        if not plan.by:
            return member.rows
        amounts = np.zeros(context.lanes)
        for rows, sample in member.portions:
            if rows.any():
                mean = self._once(plan, sample, partial(_mean_cost, plan.by, sample, context))
                amounts += rows * mean()
        return amounts

    def _once(self, plan: Plan, sample: object, work: Callable[[], Any]) -> Callable[[], Any]:
        # The plan and the sample are kept, so that nothing else gets their ids.
        return self._sampled.setdefault((id(plan), id(sample)), (plan, sample, cache(work)))[-1]


def _times_given(plan: Mixed, recipe: Recipe) -> list[int]:
    """Return how often an epoch reads each member fully. The list is empty if that depends on the weights."""
    caps = [1 if plan.until == "each" else recipe.cap(name) or 0 for name in plan.plans]
    reaches_caps = plan.until != "all" or max(caps) == 1
    return caps if all(caps) and reaches_caps and not recipe.later and not recipe.paused else []


def _over_passes(rows: np.ndarray, passes: int) -> np.ndarray:
    """Return each lane's rows over several passes. Each pass takes the next lane's share."""
    cycles, rest = divmod(passes, len(rows))
    return sum((np.roll(rows, -turn) for turn in range(rest)), np.full(len(rows), cycles * rows.sum()))


def _run(plan: Wrapping, sample: Callable[[], Rows], context: Context) -> Rows:
    return take_all(replace(plan, inner=Sampled(sample())).open(context, None))


def _mean_cost(cost: Cost, sample: Callable[[], Rows], context: Context) -> float:
    _, costs = measured(sample(), cost, context, (context.seed, "estimate"))
    return sum(costs) / max(1, len(costs))


def _merged(portions: Sequence[Portion]) -> list[Portion]:
    """Merge the portions that share a sample."""
    rows: dict[Callable[[], Rows], np.ndarray] = {}
    for portion in portions:
        rows[portion.sample] = rows.get(portion.sample, 0) + portion.rows
    return [Portion(summed, sample) for sample, summed in rows.items()]
