"""The rows at which the weights from `set_weights` start to apply in one lane."""

import math
from collections.abc import Iterable

from resumable.order.recipes import Weights
from resumable.state.lanes import Switch


class Steering:
    """The calls of `set_weights` in one lane. The lane and its outermost mixture share this object.

    A resume reads a packer's rows again, and must switch the weights at the same rows as before.
    """

    def __init__(self, switches: Iterable[Switch] = ()) -> None:
        self.switches = tuple(switches)
        self.rows = 0  # how many the mixture has yielded
        self.has_ended = False  # whether the mixture has ended, so that new weights cannot apply

    def follow(self, weights: Weights | None) -> None:
        """Use these weights from the mixture's next row."""
        if weights and not self.has_ended and not (self.switches and self.switches[-1].weights == weights):
            self.switches = (
                *(switch for switch in self.switches if switch.rows < self.rows),
                Switch(self.rows, weights),
            )

    def in_force(self) -> Weights | None:
        """Return the weights that applied to the mixture's latest row."""
        return next((switch.weights for switch in reversed(self.switches) if switch.rows < self.rows), None)

    def due(self) -> Weights | None:
        """Return the weights that start to apply at the mixture's next row, if any."""
        return next((switch.weights for switch in self.switches if switch.rows == self.rows), None)

    def rows_to_next_switch(self) -> float:
        return next((switch.rows - self.rows for switch in self.switches if switch.rows > self.rows), math.inf)

    def forget_before(self, rows: int) -> None:
        """Drop the switches that no resume needs, since none will open the mixture before this row."""
        passed = sum(switch.rows < rows for switch in self.switches)
        self.switches = self.switches[max(0, passed - 1) :]
