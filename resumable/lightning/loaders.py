"""Finding our loaders among those that a hook returns, and standing in for them."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable.dataset import ResumableDataset
from resumable.distributed.team import Team
from resumable.engine.workers import WORKER_OPTIONS
from resumable.errors import OptionError
from resumable.loader import ResumableDataLoader, tracker_of
from resumable.order.steps import LastStep


def replace_ours(
    loaders: Any, team: Team, last_step: LastStep | None, stand_in: Callable[[ResumableDataLoader], Any]
) -> Any:
    """The same collection, with a stand-in for each loader over a ResumableDataset."""

    def replace(loader: Any) -> Any:
        if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, ResumableDataset):
            return loader
        ours = _as_ours(loader, last_step)
        tracker_of(ours).default_team = team
        return stand_in(ours)

    if type(loaders).__name__ == "CombinedLoader":
        # A copy: the user may return the same object again, and it must then hold their own loaders.
        return type(loaders)(tree_map(replace, loaders.iterables), loaders._mode)
    return tree_map(replace, loaders)


def _as_ours(loader: DataLoader[Any], last_step: LastStep | None) -> ResumableDataLoader:
    if isinstance(loader, ResumableDataLoader):
        return loader
    if type(loader).__iter__ not in (DataLoader.__iter__, StatefulDataLoader.__iter__):
        raise OptionError(f"{type(loader).__name__} overrides __iter__, which would never run. Use a plain DataLoader.")
    names = ("dataset", "batch_size", "drop_last", "collate_fn", *WORKER_OPTIONS)
    return ResumableDataLoader(**{name: getattr(loader, name) for name in names}, last_step=last_step)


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
