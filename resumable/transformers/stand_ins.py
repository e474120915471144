"""Getting a ResumableDataset past a Trainer's constructor, which wants a length, and in TRL a `datasets` type."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from resumable.dataset import ResumableDataset, runtime_of
from resumable.errors import OptionError
from resumable.sources.huggingface.samples import Sample

_MASKS = ("completion_mask", "assistant_masks")


class _Sized(IterableDataset[Any]):
    def __init__(self, dataset: ResumableDataset) -> None:
        self.stands_for = dataset

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stands_for)


def stand_in(dataset: Any, for_trl: bool) -> Any:
    if type(dataset) is dict:
        return {name: stand_in(each, for_trl) for name, each in dataset.items()}
    if not isinstance(dataset, ResumableDataset):
        return dataset
    if not for_trl:
        return _Sized(dataset)
    rows = [each for row in islice(dataset, 1) for each in (row[:1] if isinstance(row, list) else [row])]
    sample = Sample(rows or [{"input_ids": [0]}])
    sample.stands_for = dataset
    return sample


def real(dataset: Any) -> Any:
    if type(dataset) is dict:
        return {name: real(each) for name, each in dataset.items()}
    return dataset if (found := getattr(dataset, "stands_for", None)) is None else found


def check_prepared(sample: Any, args: Any) -> None:
    """TRL would tokenize, truncate and pack with `map`, which cannot be added to a dataset that is already wrapped."""
    row = next(iter(sample))
    tokenized = any(name.endswith("_ids") for name in row)
    if (
        not tokenized
        or getattr(args, "packing", False)
        or ("labels" not in row and any(each in row for each in _MASKS))
    ):
        raise OptionError(
            "TRL cannot prepare this ResumableDataset. Tokenize the source and build its labels in a map before you "
            "wrap it, and use resumable.pack in place of packing=True. Or give raw rows to a Trainer of resumable.trl."
        )
    if not runtime_of(sample.stands_for).plan.gives_packed_rows:
        runtime_of(sample.stands_for).announcer.warn(
            "TRL does not prepare this ResumableDataset, so its rows are not truncated to max_length or filtered. Do "
            "that in a map before you wrap the source, or give raw rows to a Trainer of resumable.trl."
        )
