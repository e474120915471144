"""What a dataset's processes must all see. It lies in shared memory, as persistent workers are forked only once."""

import torch
from torch.utils.data import get_worker_info

_EPOCH, _CHOICES, _CHOICES_USED, _WARNED, _READ_ELSEWHERE = range(5)


class SharedChoices:
    """The epoch that `ResumableDataset.set_epoch` chose, who reads it, and whether its set-up has been warned of."""

    def __init__(self) -> None:
        self.__setstate__((torch.zeros(5, dtype=torch.int64, device="cpu"),))

    def __getstate__(self) -> tuple[torch.Tensor]:
        return (self._tensor,)

    def __setstate__(self, state: tuple[torch.Tensor]) -> None:
        self._tensor = state[0].share_memory_()
        self._slots = self._tensor.numpy().data

    @property
    def epoch(self) -> int:
        return self._slots[_EPOCH]

    @property
    def count(self) -> int:
        """How often an epoch was chosen."""
        return self._slots[_CHOICES]

    def choose_epoch(self, epoch: int) -> None:
        self._slots[_EPOCH] = epoch
        self._slots[_CHOICES] += 1

    def set_loaded_epoch(self, epoch: int) -> None:
        """Take the epoch of a loaded state, unless the user has chosen one since the last pass began."""
        if self._slots[_CHOICES] == self._slots[_CHOICES_USED]:
            self._slots[_EPOCH] = epoch

    def note_pass_began(self) -> None:
        self._slots[_CHOICES_USED] = self._slots[_CHOICES]

    @property
    def is_read_elsewhere(self) -> bool:
        """Whether the latest pass is a loader's or a worker's, of which the dataset in this process knows nothing."""
        return bool(self._slots[_READ_ELSEWHERE]) and not get_worker_info()

    def note_reader(self, is_elsewhere: bool) -> None:
        self._slots[_READ_ELSEWHERE] = is_elsewhere

    def claim_warning(self) -> bool:
        """True for the first caller only."""
        is_first, self._slots[_WARNED] = not self._slots[_WARNED], 1
        return is_first
