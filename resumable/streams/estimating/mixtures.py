"""How much a mixture gives of each member, worked out for amounts that flow and not row by row."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from resumable.state.layout import MixtureLayout

RAMP_STEPS = 256
FINEST_STEP = 1e-4  # of the amount so far; lanes that run out within such a step are taken together


class Flow:
    """All arrays are by lane and member, in what the mixture counts."""

    def __init__(self, mixture: MixtureLayout, first_pass: np.ndarray, position: float, extends: bool) -> None:
        self._mixture, self._first_pass, self._position = mixture, first_pass, position
        names, caps = mixture.recipe.names, [mixture.recipe.cap(name) for name in mixture.recipe.names]
        self._enders = np.array([mixture.until == "first" and cap is None for cap in caps])
        repeats = np.array(
            [(cap or math.inf) - 1 if mixture.repeats(name) else 0 for name, cap in zip(names, caps, strict=True)]
        )
        mean = first_pass.mean(axis=0)  # each repetition takes another lane's share
        self._limit = first_pass + np.where(mean > 0, repeats, 0) * mean
        self.given = np.zeros_like(first_pass)
        self.history = [self.given.sum(axis=0)]  # what the job has given of each member, step by step
        self._clock = 0.0
        self._run(drains=False)
        if extends and self._enders.any():
            self._run(drains=True)

    def _run(self, drains: bool) -> None:
        lanes, recipe = len(self.given), self._mixture.recipe
        while not (drains and (self._is_exhausted().all(axis=0) & self._enders).any()):
            position = self._position + self._clock * lanes
            weights, end = recipe.stretch(position, lanes, RAMP_STEPS)
            rates = self._rates([weights, *recipe.coming(position)], drains)
            if not rates.any():
                return
            targets = np.where(self._is_exhausted(), self._limit, self._first_pass)
            until_next = ((targets - self.given)[rates > 0] / rates[rates > 0]).min()
            step = min(max(until_next, self._clock * FINEST_STEP), max(1e-6, (end - position) / lanes))
            self.given = np.minimum(self.given + step * rates, self._limit)
            self._clock += step
            self.history.append(self.given.sum(axis=0))

    def _is_exhausted(self) -> np.ndarray:
        return self.given >= self._first_pass * (1 - 1e-9)

    def _rates(self, weights: Sequence[Mapping[str, float]], drains: bool) -> np.ndarray:
        """Each member's share in each lane. `weights` are those of now, and then the schedule's later ones."""
        table = np.array([[each[name] for name in self._mixture.recipe.names] for each in weights], float)
        rates, is_live = np.zeros_like(self.given), self.given < self._limit * (1 - 1e-9)
        for row in table:
            rates = np.where(rates.any(axis=1, keepdims=True), rates, row * is_live)
        exhausted = self._is_exhausted()
        if self._mixture.until != "first":
            rates[(exhausted | ~table.any(axis=0)).all(axis=1)] = 0
        elif not drains:
            rates[(exhausted & self._enders & (table[0] > 0)).any(axis=1)] = 0
        return rates / rates.sum(axis=1, keepdims=True).clip(1e-300)
