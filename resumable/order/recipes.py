"""A mixture's weights, and how they move over a run."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple

from resumable.order.quota import WEIGHT_STEPS, whole_weights

STEPS_A_RAMP = 4096  # part of the state format: interpolated weights change in this many steps between two points

Weights = dict[str, int]  # they add up to about `WEIGHT_STEPS`


class Recipe(NamedTuple):
    """How a mixture chooses among its members. A *position* is what the whole job has yielded, in rows or in cost."""

    weights: Weights  # at position 0
    staggered: bool = False  # whether the lanes follow `order.shares`, and not `order.quota`
    later: tuple[tuple[float, Weights], ...] = ()  # a schedule's other points
    interpolates: bool = False
    max_passes: dict[str, int] | None = None
    paused: tuple[str, ...] = ()  # members to which `set_weights` has assigned no weight

    @property
    def names(self) -> list[str]:
        """The members that have any weight at any time."""
        if all(self.weights.values()):
            return list(self.weights)
        ever = {name for weights in (self.weights, *self.coming(0)) for name, weight in weights.items() if weight}
        ever.update(self.paused)
        return [name for name in self.weights if name in ever]

    def steered(self, weights: Weights) -> "Recipe":
        """Return the recipe with these weights in place of its own weights and its schedule."""
        paused = tuple(name for name in self.names if not weights[name])
        return Recipe(weights, staggered=True, max_passes=self.max_passes, paused=paused)

    def cap(self, name: str) -> int | None:
        return (self.max_passes or {}).get(name)

    def stretch(self, position: float, least: float, steps: int | None = None) -> tuple[Mapping[str, float], float]:
        """Return the weights that apply from this position, and the position at which they end.

        Interpolated weights stay constant for at least `least`.
        """
        place = self.points_passed(position)
        start, before = self.later[place - 1] if place else (0.0, self.weights)
        if place == len(self.later):
            return before, math.inf
        stop, after = self.later[place]
        if not self.interpolates or before == after:
            return before, stop
        end = min(stop, position + max(least, (stop - start) / (steps or STEPS_A_RAMP)))
        middle = ((position + end) / 2 - start) / (stop - start)
        return {name: weight + middle * (after[name] - weight) for name, weight in before.items()}, end

    def points_passed(self, position: float) -> int:
        """Return how many of the `later` points lie at or before this position."""
        return bisect_right(self.later, position, key=itemgetter(0))

    def coming(self, position: float) -> Iterator[Weights]:
        """Return the weights of the points after this position."""
        return (self.later[place][1] for place in range(self.points_passed(position), len(self.later)))


def scaled(weights: Mapping[str, float]) -> Weights:
    """Convert weights to integers, sorted by name and including those that are 0."""
    return dict.fromkeys(sorted(weights), 0) | whole_weights(weights)


def fixed_recipe(weights: Mapping[str, float]) -> Recipe:
    return Recipe(scaled(weights), staggered=True)


def shares_of(weights: Weights) -> dict[str, float]:
    return {name: weight / WEIGHT_STEPS for name, weight in weights.items()}
