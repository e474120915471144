"""Where the weights from `set_weights` begin in one lane."""

import math
from collections.abc import Iterable

from resumable.order.recipes import Weights
from resumable.state.lanes import Switch


class Steering:
    """A lane and its outermost mixture share it. A resume reads a packer's rows again, under the same switches."""

    def __init__(self, switches: Iterable[Switch] = ()) -> None:
        self.switches = tuple(switches)
        self.rows = 0  # that the mixture has given

    def follow(self, weights: Weights | None) -> None:
        """Make these hold from the mixture's next row."""
        if weights and not (self.switches and self.switches[-1].weights == weights):
            self.switches = (*(each for each in self.switches if each.rows < self.rows), Switch(self.rows, weights))

    def in_force(self) -> Weights | None:
        """Those under which the mixture gave its latest row."""
        return next((each.weights for each in reversed(self.switches) if each.rows < self.rows), None)

    def due(self) -> Weights | None:
        """Those that begin with the mixture's next row."""
        return next((each.weights for each in self.switches if each.rows == self.rows), None)

    def rows_to_next_switch(self) -> float:
        return next((each.rows - self.rows for each in self.switches if each.rows > self.rows), math.inf)

    def forget_before(self, rows: int) -> None:
        """No resume will open the mixture before it had given so many."""
        passed = sum(each.rows < rows for each in self.switches)
        self.switches = self.switches[max(0, passed - 1) :]
