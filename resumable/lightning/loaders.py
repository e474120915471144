"""Finding our loaders among those that a hook returns, and standing in for them."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from resumable.dataset import ResumableDataset
from resumable.lightning.internals import combined_mode
from resumable.loader import ResumableDataLoader, as_resumable, control_of
from resumable.order.steps import LastStep
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.torch_internals import tree_map


def replace_ours(
    loaders: Any, group: DataParallelGroup, last_step: LastStep | None, stand_in: Callable[[ResumableDataLoader], Any]
) -> Any:
    """The same collection, with a stand-in for each loader over a ResumableDataset."""

    def replace(loader: Any) -> Any:
        if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, ResumableDataset):
            return loader
        ours = as_resumable(loader, last_step)
        control_of(ours).default_group, control_of(ours).is_saved_by_trainer = group, True
        return stand_in(ours)

    if type(loaders).__name__ == "CombinedLoader":
        # A copy: the user may return the same object again, and it must then hold their own loaders.
        return type(loaders)(tree_map(replace, loaders.iterables), combined_mode(loaders))
    return tree_map(replace, loaders)


class Parked:
    """Shows Lightning a train loader's length, but no batch to fetch before the position is restored."""

    def __init__(self, loader: ResumableDataLoader) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class FromTheStart:
    """An evaluation loader: every pass gives the same batches."""

    def __init__(self, loader: ResumableDataLoader) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("loader", "sampler"):  # Lightning would try to replace a sampler
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self.loader.last_step == "uneven":  # a rank must read on to the end: the others wait for its report
            raise TypeError("With last_step='uneven', the ranks' lengths differ.")
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0)
        return iter(self.loader)
