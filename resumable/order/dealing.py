"""Dividing one sequence of indices: among lanes batch by batch, and among ranks as the training stacks do."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Literal, NamedTuple, TypeVar, cast

import numpy as np

Unit = TypeVar("Unit")


class Dealing(NamedTuple):
    """The batches of a sequence go to the lanes in turn, as torch's DataLoader deals them to its workers.

    Each lane still reads one range of *places*. `positions` maps those to the sequence.
    """

    batch_size: int
    lanes: int

    def bounds(self, rows: int) -> np.ndarray:
        """Return the first place of each lane, followed by the end of the last lane."""
        batches = -(-rows // self.batch_size)
        counts = (batches // self.lanes + (np.arange(self.lanes) < batches % self.lanes)) * self.batch_size
        counts[(batches - 1) % self.lanes] -= batches * self.batch_size - rows
        return np.concatenate([[0], np.cumsum(counts)])

    def positions(self, places: np.ndarray, rows: int) -> np.ndarray:
        bounds = self.bounds(rows)
        lanes = np.searchsorted(bounds, places, side="right") - 1
        batches, in_batch = np.divmod(places - bounds[lanes], self.batch_size)
        return cast(np.ndarray, (batches * self.lanes + lanes) * self.batch_size + in_batch)


class Division(NamedTuple):
    """How the ranks share a sampler's sequence. A *unit* is an index, or a whole batch of a batch sampler.

    With "none", each rank's sampler is its own. "interleaved" is the rule of `DistributedSampler`, where rank `r` takes
    every `world_size`-th unit from `r` on. "consecutive" is Accelerate's, where each rank takes a run of units.
    """

    kind: Literal["none", "interleaved", "consecutive"] = "none"
    fills: bool = True  # whether the last step is filled from the sequence's start, so that all ranks get as much

    def last_step_size(self, units: int, size: int, ranks: int, drop_last: bool) -> int:
        """Return how many units the ranks share in an incomplete last step. `size` is one rank's full share."""
        if self.kind == "consecutive":
            return 0 if drop_last or not units else size * ranks if self.fills else units
        share = -(-units // ranks) if self.fills else units // ranks
        return 0 if drop_last and share < size else share * ranks

    def share(
        self, units: Sequence[Unit], first_units: Sequence[Unit], size: int, rank: int, ranks: int, drop_last: bool
    ) -> Sequence[Unit]:
        """Return one rank's part of a step's units."""
        if len(units) < size * ranks:
            wanted = self.last_step_size(len(units), size, ranks, drop_last)
            units = [*units, *islice(cycle(first_units), max(0, wanted - len(units)))][:wanted]
        return units[rank * size : (rank + 1) * size] if self.kind == "consecutive" else units[rank::ranks]

    def steps(self, units: int, size: int, rank: int, ranks: int, drop_last: bool) -> int:
        """Return the steps that one rank takes over this many units."""
        whole, rest = divmod(units, size * ranks)
        return whole + bool(self.share(range(rest), [0], size, rank, ranks, drop_last))
