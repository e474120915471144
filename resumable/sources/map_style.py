"""Any dataset with `__len__` and `__getitem__`. Shuffled, it is one permutation of all its rows."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from resumable.errors import UnsupportedSourceError
from resumable.order.rng import permute
from resumable.sources.base import Options, Source
from resumable.state.fingerprints import rows_digest
from resumable.state.samples import MOST_ROWS_LISTED, UNREADABLE, Reading, Sample, sample_of, sample_of_indices, spread
from resumable.state.settings import Contents, Settings
from resumable.storage.retry import Retrier, is_transient
from resumable.streams.rows.randomness import seeded, worker_shown
from resumable.streams.rows.sampling import SAMPLE_KEY, Sampler
from resumable.streams.rows.views import Data, RowDecoder, detached
from resumable.streams.shards.shard import UNCHECKED, Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.stages.decoding import Decoded

INDICES_AT_ONCE = 4096
SAMPLED_ROWS = 8
MOST_ROWS_HASHED = 1 << 17  # of a list; a longer one is sampled evenly
_CONTAINERS = (list, tuple, range, np.ndarray, TensorDataset)  # indexing one runs no code of the user's


def is_map_style(source: Any) -> bool:
    by_name = isinstance(source, Mapping) or hasattr(source, "iloc")  # their index picks a split or a column
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return indexed and not by_name and not isinstance(source, str | bytes | type | IterableDataset)


def adapt(dataset: Any, options: Options) -> Source:
    size = len(dataset)
    seed = options.seed_or(0)
    shuffled = bool(options.shuffle_buffer)
    contents = Contents(size, "rows")
    if type(dataset) in _CONTAINERS and size:
        rows = [dataset[row] for row in (0, size // 2, size - 1)]
        contents = Contents(size, "rows", f"{rows_digest(rows, options.rules.sampled_text):x}")
    shard = Indices(size, seed if shuffled else None, str(contents))
    decoder = ByIndex(dataset)
    if size and not contents.digest:
        shard.samplers = (_SpreadRows(decoder, size),)
    settings = Settings(seed, contents, shuffle=shuffled, samples=stored_samples(dataset))
    datasets = () if type(dataset) in _CONTAINERS else (dataset,)
    plan = Decoded(Sharded([Entry(shard)]), decoder)
    return Source(plan, seed, 1, settings, watches=(partial(_require_size, dataset, size),), datasets=datasets)


def _require_size(dataset: Any, size: int) -> None:
    if len(dataset) != size:
        raise UnsupportedSourceError(
            f"The {type(dataset).__name__} had {size} rows when it was wrapped, and now has {len(dataset)}. Pass it to "
            "ResumableDataLoader without a ResumableDataset, which reads its length again in each epoch."
        )


def stored_samples(dataset: Any) -> tuple[Sample, ...]:
    """Sample the parts of a dataset that can be compared without running the user's code."""
    if type(dataset) in (list, tuple):
        stride = 1 + len(dataset) // MOST_ROWS_HASHED
        return (sample_of(Reading(dataset[::stride]), is_whole=stride == 1),)
    if type(dataset) in _CONTAINERS:
        return (sample_of(Reading(dataset[row] for row in spread(len(dataset), MOST_ROWS_LISTED).tolist())),)
    if isinstance(dataset, Subset):
        return (sample_of_indices(dataset.indices), *stored_samples(dataset.dataset))
    members = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
    return tuple(sample for member in members for sample in stored_samples(member))


class Indices(Shard):
    """A shard whose rows are the dataset's indices, in the epoch's order."""

    name = "dataset"
    seekable = True
    is_indexed = True
    indices_at_once = INDICES_AT_ONCE

    def __init__(self, size: int, seed: int | None, described: str) -> None:
        self.rows = size
        self._seed = seed
        self._described = described

    def identity(self) -> Any:
        return [self._described, self._seed]

    def read(self, request: Request) -> Iterator[Chunk]:
        size = self.count()
        for start in range(request.row - request.row % self.indices_at_once, size, self.indices_at_once):
            indices = np.arange(start, min(start + self.indices_at_once, size))
            if request.dealing:
                indices = request.dealing.positions(indices, size)
            if self._seed is not None:
                indices = permute(indices, size, (self._seed, *request.key))
            yield Chunk(self.rows_at(indices), start, UNCHECKED, origin_rows=indices)

    def rows_at(self, indices: np.ndarray) -> Data:
        return indices


class ByIndex(RowDecoder):
    """Loads rows by index. Like torch's DataLoader, it uses `__getitems__` if the dataset has that."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.takes_whole_batch = bool(getattr(dataset, "__getitems__", None))
        self.uses_rng = type(dataset) not in _CONTAINERS

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        with worker_shown():
            return self._load(data[index].tolist())

    def _load(self, indices: list[int]) -> list[Any]:
        dataset = self._dataset
        if not self.takes_whole_batch:
            rows = [dataset[row] for row in indices]
            # A collator may change its rows in place, and the source is read-only.
            return list(map(detached, rows)) if type(dataset) in (list, tuple) else rows
        rows = dataset.__getitems__(indices)
        if not isinstance(rows, list | tuple) or len(rows) != len(indices):
            raise UnsupportedSourceError(
                f"{type(dataset).__name__}.__getitems__ must return a list with one row for each index. Collate in "
                "the loader's collate_fn."
            )
        return list(rows)


class _SpreadRows(Sampler):
    """Samples a few rows from all over a dataset."""

    def __init__(self, decoder: ByIndex, size: int) -> None:
        self._decoder = decoder
        self._indices = spread(size, SAMPLED_ROWS)

    def take(self, retrier: Retrier) -> Sample:
        return sample_of(Reading(self._rows(retrier)), Reading(self._rows(retrier)))

    def _rows(self, retrier: Retrier) -> Iterator[Any]:
        for place in range(len(self._indices)):
            try:
                with seeded((*SAMPLE_KEY, place)):
                    (row,) = retrier.call(partial(self._decoder.rows, self._indices, np.array([place])))
            except Exception as error:
                if is_transient(error):
                    raise
                row = UNREADABLE  # it may be fixed before the resume, which must not count as other data
            yield row
