"""A map-style Dataset, as ranges of its rows."""

from collections.abc import Iterator

import numpy as np
from datasets import Dataset
from datasets.iterable_dataset import FormattingConfig

from resumable.order.assignment import cut
from resumable.order.rng import digest
from resumable.sources.base import Options, Source, shuffle_settings
from resumable.sources.huggingface.decoding import Formatting
from resumable.sources.huggingface.names import sample_of_tables
from resumable.sources.huggingface.nodes import Traits
from resumable.sources.huggingface.shards import TABLE_ROWS, TableShard
from resumable.sources.map_style import ByIndex
from resumable.state.settings import Contents
from resumable.streams.base import Plan
from resumable.streams.rows.views import RowDecoder
from resumable.streams.shards.shard import Chunk, Clipped, Request
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded

# Part of the state format. With many ranges, a window draws from all over the dataset.
RANGES = 256


class _Indices(TableShard):
    """For what only the Dataset itself can do: a transform, chosen columns, or format arguments."""

    def read(self, request: Request) -> Iterator[Chunk]:
        for start in range(request.row - request.row % TABLE_ROWS, self.count(), TABLE_ROWS):
            yield Chunk(np.arange(start, min(start + TABLE_ROWS, self.count())), start)


def adapt_map_style(dataset: Dataset, options: Options) -> Source:
    chosen = dataset.format
    overrides = type(dataset).__getitem__ is not Dataset.__getitem__
    plain = not chosen["format_kwargs"] and chosen["columns"] == dataset.column_names and not overrides
    formatting = chosen["type"] and FormattingConfig(chosen["type"])
    decoder: RowDecoder = Formatting(Traits(True, False, None), dataset.features, formatting, {})
    if not plain:
        decoder = ByIndex(dataset)
        decoder.takes_whole_batch = chosen["type"] == "custom" and not overrides  # torch gives a transform the batch
    whole = (TableShard if plain else _Indices)(dataset, "dataset")
    shuffle, seed = options.shuffle(), options.seed_or(0)
    parts = min(RANGES if shuffle else 1, len(dataset))
    bounds = [cut(len(dataset), part, parts) for part in range(parts)] + [len(dataset)]
    plan: Plan = Sharded([Entry(Clipped(whole, *bounds[part : part + 2])) for part in range(parts)], shuffle)
    plan = Shuffled(plan, shuffle.buffer, seed, decoder) if shuffle else plan
    settings = shuffle_settings(seed, shuffle, Contents(len(dataset), "rows", digest(whole.identity())))
    settings = settings._replace(samples=(sample_of_tables([dataset]),))
    return Source(Decoded(plan, decoder), seed, parts, settings)
