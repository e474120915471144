"""What a job had already done beyond its saved position, while batches waited for `ack`."""

from typing import NamedTuple

from resumable.order.recipes import Weights

Ticket = tuple[int, int]  # a step's epoch, and `loader.step` after it


class DoneSteps(NamedTuple):
    """Consecutive steps that a resume skips, since they were acknowledged or skipped before."""

    epoch: int
    first: int
    last: int


class WeightChange(NamedTuple):
    """A call of `set_weights` after this step, which a resume makes again."""

    epoch: int
    step: int
    weights: Weights


class Ahead(NamedTuple):
    done: tuple[DoneSteps, ...] = ()
    weight_changes: tuple[WeightChange, ...] = ()
    # Step numbers name the same rows only with these two.
    world_size: int = 0
    batch_size: int = 0
    fetched_epoch: int = 0  # the epoch that the loader had reached, if that is later than the saved position's
