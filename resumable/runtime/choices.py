"""Values that all of a dataset's processes must see.

They are in shared memory, since persistent workers fork only once.
"""

from typing import cast

import torch
from torch.utils.data import get_worker_info

_EPOCH, _CHOICES, _CHOICES_USED, _READ_ELSEWHERE, _SOURCE_EPOCHS, _ORDER = _SLOTS = range(6)


class SharedChoices:
    """Stores the epoch that `ResumableDataset.set_epoch` chose, who reads the dataset, and the run's order rules."""

    def __init__(self, source_epochs: tuple[int, ...] = ()) -> None:
        self.__setstate__((torch.zeros(len(_SLOTS), dtype=torch.int64, device="cpu"),))
        self._slots[_SOURCE_EPOCHS] = hash(source_epochs)

    def __getstate__(self) -> tuple[torch.Tensor]:
        return (self._tensor,)

    def __setstate__(self, state: tuple[torch.Tensor]) -> None:
        self._tensor = state[0].share_memory_()  # type: ignore[no-untyped-call]
        self._slots = self._tensor.numpy().data

    @property
    def epoch(self) -> int:
        return cast(int, self._slots[_EPOCH])

    @property
    def count(self) -> int:
        """How often an epoch was chosen."""
        return cast(int, self._slots[_CHOICES])

    def choose_epoch(self, epoch: int) -> None:
        self._slots[_EPOCH] = epoch
        self._slots[_CHOICES] += 1

    def has_followed(self, epochs: tuple[int, ...]) -> bool:
        return cast(int, self._slots[_SOURCE_EPOCHS]) == hash(epochs)

    def follow_sources(self, epochs: tuple[int, ...], epoch: int) -> None:
        """Switch to the epoch that the sources were set to, unless another process has already done so."""
        if not self.has_followed(epochs):
            self.choose_epoch(epoch)
            self._slots[_SOURCE_EPOCHS] = hash(epochs)

    def set_loaded_epoch(self, epoch: int) -> None:
        """Take the epoch of a loaded state, unless the user has chosen one since the last pass began."""
        if self._slots[_CHOICES] == self._slots[_CHOICES_USED]:
            self._slots[_EPOCH] = epoch

    def note_pass_began(self) -> None:
        self._slots[_CHOICES_USED] = self._slots[_CHOICES]

    @property
    def is_read_elsewhere(self) -> bool:
        """Whether a loader or a worker ran the latest pass, so this process's dataset lacks the position."""
        return bool(self._slots[_READ_ELSEWHERE]) and not get_worker_info()

    def note_reader(self, is_elsewhere: bool) -> None:
        self._slots[_READ_ELSEWHERE] = is_elsewhere

    @property
    def loaded_order(self) -> int:
        """The `order_id` of a loaded state, or 0."""
        return cast(int, self._slots[_ORDER])

    def note_loaded_order(self, order: int) -> None:
        self._slots[_ORDER] = order
