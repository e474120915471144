"""Adapts a source that contains only one rank's data."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

from torch.utils.data import IterableDataset


class OwnPart(IterableDataset[Any]):
    """Presents one rank's `ResumableDataset` as a user's class, since it cannot be the source of another directly."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def __iter__(self) -> Iterator[Any]:
        return cast(Iterator[Any], iter(self._part))

    def set_epoch(self, epoch: int) -> None:
        self._part.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return cast(dict[str, Any], self._part.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._part.load_state_dict(state_dict)
