"""Finding our loaders among those that a hook returns, and standing in for them."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader

from resumable.dataset import ResumableDataset
from resumable.lightning.internals import combined_mode
from resumable.loader import ResumableDataLoader, as_resumable, control_of, estimate_of_epoch
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.support.torch_internals import tree_map


def replace_ours(loaders: Any, group: DataParallelGroup, stand_in: Callable[[ResumableDataLoader], Any]) -> Any:
    """The same collection, with a stand-in for each loader over a ResumableDataset."""

    def replace(loader: Any) -> Any:
        if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, ResumableDataset):
            return loader
        ours = as_resumable(loader)
        control_of(ours).default_group, control_of(ours).is_saved_by_trainer = group, True
        return stand_in(ours)

    if type(loaders).__name__ == "CombinedLoader":
        # A copy: the user may return the same object again, and it must then hold their own loaders.
        return type(loaders)(tree_map(replace, loaders.iterables), combined_mode(loaders))
    return tree_map(replace, loaders)


class LengthOnly:
    """Shows Lightning a train loader's length, but no batch to fetch before the position is restored."""

    def __init__(self, loader: ResumableDataLoader, needs_length: bool) -> None:
        self.loader, self._needs_length = loader, needs_length

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        try:
            return len(self.loader)
        except TypeError:
            if not self._needs_length:
                raise
        return estimate_of_epoch(self.loader, 0)["steps"]

    def __iter__(self) -> Iterator[Any]:
        return iter(())
