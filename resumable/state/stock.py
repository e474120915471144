"""Recognizes the states of other libraries, so that they are not reported as damaged."""

from collections.abc import Mapping
from typing import NamedTuple

from resumable.errors import StateMismatchError

# A key that only one library's states have, and the key of the epoch in those.
_MARKS = {
    "examples_iterable": ("a datasets IterableDataset", "epoch"),
    "ex_iterable": ("a datasets IterableDataset", "epoch"),
    "shard_example_idx": ("a datasets IterableDataset", "epoch"),
    "num_samples_yielded": ("litdata", "current_epoch"),
    "latest_worker_idx": ("litdata", "current_epoch"),
    "sample_in_epoch": ("Mosaic", "epoch"),
    "_iterator_finished": ("a plain StatefulDataLoader", "epoch"),
}


class StockState(NamedTuple):
    owner: str
    epoch: int

    @property
    def cause(self) -> str:
        return f"This is the state of {self.owner}, whose position is in another order of the rows than resumable's."

    def refusal(self) -> StateMismatchError:
        return StateMismatchError(
            f"{self.cause} To adopt resumable, finish the epoch without it, then load no state and call set_epoch with "
            'the next one. Or pass on_change="restart" to restart this epoch\'s data.'
        )


def stock_state(saved: object) -> StockState | None:
    if not isinstance(saved, Mapping):
        return None
    for key, (owner, epoch_key) in _MARKS.items():
        if key in saved:
            epoch = saved.get(epoch_key, 0)
            first = epoch_key == "current_epoch"  # litdata counts from 1
            return StockState(owner, max(0, epoch - first) if type(epoch) is int else 0)
    return None
