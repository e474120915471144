"""A few rows as a dataset, for a library that insists on the types of `datasets`."""

from typing import Any

from datasets import IterableDataset
from datasets.iterable_dataset import ExamplesIterable


class _Sample(IterableDataset):
    def __len__(self) -> int:
        return 1


def sample_dataset(rows: list[Any]) -> Any:
    return _Sample(ExamplesIterable(lambda: enumerate(rows), {}))
