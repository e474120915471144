"""Estimates how much a mixture yields of each member, by treating rows as a continuous flow."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from resumable.state.layout import MixtureLayout

# These keep the work about the same for any number of points and of members.
RAMP_STEPS = 256
LEAST_RAMP_STEPS = 8  # for all of a schedule's ramps, and for each one
FINEST_STEP = 1e-4
COARSEST_STEP = 1e-2  # of the amount so far; what runs out within such a step is taken together
MEMBERS_AT_FINEST_STEP = 10


class Flow:
    """Runs a mixture to its end. Its arrays are by lane and member, in rows or in cost."""

    def __init__(self, mixture: MixtureLayout, first_pass: np.ndarray, position: float, extends: bool) -> None:
        self._mixture = mixture
        self._first_pass = first_pass
        self._position = position
        recipe = mixture.recipe
        names = self._names = recipe.names
        caps = list(map(recipe.cap, names))
        self._points = np.array([self._in_order(point) for point in (recipe.weights, *recipe.coming(0))])
        self._has_weight_from = np.logical_or.accumulate(self._points[::-1] > 0)[::-1]  # by point and member
        self._ramp_steps = max(LEAST_RAMP_STEPS, RAMP_STEPS // max(1, len(recipe.later)))
        self._least_step = min(COARSEST_STEP, FINEST_STEP * max(1, len(names) / MEMBERS_AT_FINEST_STEP))
        self._enders = np.array([mixture.until == "first" and cap is None for cap in caps])
        repeats = np.array(
            [(cap or math.inf) - 1 if mixture.repeats(name) else 0 for name, cap in zip(names, caps, strict=True)]
        )
        mean = first_pass.mean(axis=0)  # each repetition takes another lane's share
        self._limit = first_pass + np.where(mean > 0, repeats, 0) * mean
        self.given = np.zeros_like(first_pass)
        self.history = [self.given.sum(axis=0)]  # what the job has yielded of each member, step by step
        self._clock = 0.0
        self._run(drains=False)
        if extends and self._enders.any():
            self._run(drains=True)

    def _run(self, drains: bool) -> None:
        lanes = len(self.given)
        recipe = self._mixture.recipe
        while not (drains and (self._is_exhausted().all(axis=0) & self._enders).any()):
            position = self._position + self._clock * lanes
            weights, end = recipe.stretch(position, lanes, self._ramp_steps)
            rates = self._rates(self._in_order(weights), recipe.points_passed(position) + 1, drains)
            if not rates.any():
                return
            targets = np.where(self._is_exhausted(), self._limit, self._first_pass)
            until_next = ((targets - self.given)[rates > 0] / rates[rates > 0]).min()
            step = min(max(until_next, self._clock * self._least_step), max(1e-6, (end - position) / lanes))
            self.given = np.minimum(self.given + step * rates, self._limit)
            self._clock += step
            self.history.append(self.given.sum(axis=0))

    def _is_exhausted(self) -> np.ndarray:
        return cast(np.ndarray, self.given >= self._first_pass * (1 - 1e-9))

    def _in_order(self, weights: Mapping[str, float]) -> np.ndarray:
        return np.fromiter(map(weights.__getitem__, self._names), float)

    def _rates(self, weights: np.ndarray, next_point: int, drains: bool) -> np.ndarray:
        """Return each member's share in each lane.

        A lane whose weighted members are exhausted uses a later point's weights.
        """
        is_live = self.given < self._limit * (1 - 1e-9)
        is_awaited = (weights > 0) | self._has_weight_from[next_point : next_point + 1].any(axis=0)
        rates = weights * is_live
        for later in self._points[next_point:]:
            is_idle = ~rates.any(axis=1) & (is_live & is_awaited).any(axis=1)
            if not is_idle.any():
                break
            rates[is_idle] = (later * is_live)[is_idle]
        exhausted = self._is_exhausted()
        if self._mixture.until != "first":
            rates[(exhausted | ~is_awaited).all(axis=1)] = 0
        elif not drains:
            rates[(exhausted & self._enders & (weights > 0)).any(axis=1)] = 0
        return cast(np.ndarray, rates / rates.sum(axis=1, keepdims=True).clip(1e-300))
