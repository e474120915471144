"""Finds the loaders that a hook returns, and replaces them with resumable ones."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from resumable.interface import (
    DataParallelGroup,
    ResumableDataLoader,
    StackSettings,
    as_resumable,
    stack_loader,
)
from resumable.lightning.internals import combined_mode
from resumable.support.torch_internals import tree_map


def map_loaders(replace: Callable[[Any], Any], loaders: Any) -> Any:
    """Return the same collection with `replace` applied to each loader."""
    if type(loaders).__name__ == "CombinedLoader":
        # A copy: the user may return the same object again, and it must then contain their own loaders.
        return type(loaders)(tree_map(replace, loaders.iterables), combined_mode(loaders))
    return tree_map(replace, loaders)


def taken_over(loader: Any, group: DataParallelGroup, **changes: Any) -> ResumableDataLoader:
    resumable = as_resumable(loader, **changes)
    stack_loader(resumable).configure(StackSettings(saves_state=True, group=group))
    return resumable


class LengthOnly:
    """Shows Lightning a train loader's length, but yields no batch, since the position is not restored yet."""

    def __init__(self, loader: ResumableDataLoader, needs_length: bool) -> None:
        self.loader = loader
        self._needs_length = needs_length

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        try:
            return len(self.loader)
        except TypeError:
            if not self._needs_length:
                raise
        return stack_loader(self.loader).estimate(0)["steps"]

    def __iter__(self) -> Iterator[Any]:
        return iter(())
