"""A map-style Dataset, as ranges of its rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import Dataset
from datasets.iterable_dataset import FormattingConfig

from resumable.order.chance import Key, digest
from resumable.order.dealing import cut
from resumable.sources.base import Options, Source, shuffle_settings
from resumable.sources.huggingface.finishing import Formatting
from resumable.sources.huggingface.nodes import Traits
from resumable.sources.huggingface.shards import TABLE_ROWS, TableShard
from resumable.streams.base import Finished, Plan
from resumable.streams.rows import Data, Finisher, select
from resumable.streams.shard import Clipped
from resumable.streams.sharded import Entry, Sharded
from resumable.streams.window import Shuffled

# Part of the state format. With many ranges, a window draws from all over the dataset.
RANGES = 256


class _Indices(TableShard):
    def read(self, start: int, key: Key) -> Iterator[Data]:
        for offset in range(start, self.count(), TABLE_ROWS):
            yield list(range(offset, min(offset + TABLE_ROWS, self.count())))


class _ByIndex(Finisher):
    """For what only the Dataset itself can do: a transform, chosen columns, or format arguments."""

    draws = True

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        return [self._dataset[row] for row in select(data, index)]


def adapt_map_style(dataset: Dataset, options: Options) -> Source:
    chosen = dataset.format
    plain = not chosen["format_kwargs"] and chosen["columns"] == dataset.column_names
    plain = plain and type(dataset).__getitem__ is Dataset.__getitem__
    formatting = chosen["type"] and FormattingConfig(chosen["type"])
    finisher = Formatting(Traits(True, False, None), dataset.features, formatting, {}) if plain else _ByIndex(dataset)
    whole = (TableShard if plain else _Indices)(dataset, "dataset")
    shuffle, seed = options.shuffle(), options.seed_or(0)
    parts = min(RANGES if shuffle else 1, len(dataset))
    bounds = [cut(len(dataset), part, parts) for part in range(parts)] + [len(dataset)]
    plan: Plan = Sharded([Entry(Clipped(whole, *bounds[part : part + 2])) for part in range(parts)], shuffle)
    plan = Shuffled(plan, shuffle.buffer, seed, finisher) if shuffle else plan
    settings = {
        **shuffle_settings(seed, shuffle),
        "source": f"{len(dataset)} rows, {digest(whole.identity())}",
    }
    return Source(Finished(plan, finisher), seed, parts, settings)
