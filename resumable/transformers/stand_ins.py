"""Placeholders for a `ResumableDataset` in a Trainer's constructor, which needs a length or a `datasets` type."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from resumable.interface import (
    ResumableDataset,
)
from resumable.sources.huggingface.samples import PreparedSample


class _Sized(IterableDataset[Any]):
    def __init__(self, dataset: ResumableDataset) -> None:
        self.stands_for = dataset

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stands_for)


def stand_in(dataset: Any, for_trl: bool) -> Any:
    if type(dataset) is dict:
        return {name: stand_in(member, for_trl) for name, member in dataset.items()}
    if not isinstance(dataset, ResumableDataset):
        return dataset
    if not for_trl:
        return _Sized(dataset)
    sample = PreparedSample(first_row(dataset) or [{"input_ids": [0]}])
    sample.stands_for = dataset
    return sample


def first_row(dataset: ResumableDataset) -> list[Any]:
    """Return a list with the dataset's first row, or an empty list if it has none."""
    return [cell for row in islice(dataset, 1) for cell in (row[:1] if isinstance(row, list) else [row])]


def real(dataset: Any) -> Any:
    if type(dataset) is dict:
        return {name: real(member) for name, member in dataset.items()}
    return dataset if (found := getattr(dataset, "stands_for", None)) is None else found
