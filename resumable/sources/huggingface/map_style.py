"""A map-style Dataset. Shuffled, it is one permutation of all its rows; until format 4, ranges in a buffer."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.formatting import query_table
from datasets.iterable_dataset import FormattingConfig

from resumable.order.assignment import cut
from resumable.order.rng import digest
from resumable.sources.base import Options, Source, shuffle_settings
from resumable.sources.huggingface.decoding import Formatting
from resumable.sources.huggingface.names import describe_table, sample_of_tables
from resumable.sources.huggingface.nodes import NodeTraits
from resumable.sources.huggingface.shards import TABLE_ROWS, TableShard
from resumable.sources.map_style import ByIndex, Indices
from resumable.state.settings import Contents, Settings
from resumable.streams.base import Plan
from resumable.streams.rows.views import RowDecoder
from resumable.streams.shards.shard import UNCHECKED, Chunk, Clipped, Request
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded

# Part of the state format. With many ranges, a window has rows from all over the dataset.
RANGES = 256
LEAST_SLICED_ROWS = 8  # shorter runs are quicker to gather row by row


class _Gathered(Indices):
    """Stored rows in the epoch's order. Only those of one chunk are in memory."""

    has_files = False
    indices_at_once = TABLE_ROWS

    def __init__(self, dataset: Dataset, seed: int | None, described: str) -> None:
        super().__init__(len(dataset), seed, described)
        self._dataset = dataset

    def rows_at(self, indices: np.ndarray) -> pa.Table:
        table = self._dataset._data
        mapping = self._dataset._indices
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1) if self._seed is None else []
        if not 0 < len(runs) * LEAST_SLICED_ROWS <= len(indices):
            return query_table(table, indices.tolist(), mapping).combine_chunks()
        slices = [query_table(table, slice(int(run[0]), int(run[-1]) + 1), mapping) for run in runs]
        return slices[0] if len(slices) == 1 else pa.concat_tables(slices).combine_chunks()


class _Indices(TableShard):
    """Yields indices, for a Dataset with a transform, selected columns or format arguments, which only it can apply."""

    def read(self, request: Request) -> Iterator[Chunk]:
        for start in range(request.row - request.row % TABLE_ROWS, self.count(), TABLE_ROWS):
            yield Chunk(np.arange(start, min(start + TABLE_ROWS, self.count())), start, UNCHECKED)


def adapt_map_style(dataset: Dataset, options: Options) -> Source:
    chosen = dataset.format
    overrides = type(dataset).__getitem__ is not Dataset.__getitem__
    plain = not chosen["format_kwargs"] and chosen["columns"] == dataset.column_names and not overrides
    formatting = chosen["type"] and FormattingConfig(chosen["type"])
    decoder: RowDecoder = Formatting(NodeTraits(True, False, None), dataset.features, formatting, {})
    if not plain:
        decoder = ByIndex(dataset)
        # As in torch, a transform gets the whole batch.
        decoder.takes_whole_batch = chosen["type"] == "custom" and not overrides
    datasets = (dataset,) if overrides else ()
    if options.rules.deals_indexed_batches:
        seed = options.seed_or(0)
        contents = Contents(len(dataset), "rows", digest(describe_table(dataset)))
        arguments = seed if options.shuffle_buffer else None, str(contents)
        shard = _Gathered(dataset, *arguments) if plain else Indices(len(dataset), *arguments)
        samples = (sample_of_tables([dataset]),)
        settings = Settings(seed, contents, shuffle=bool(options.shuffle_buffer), samples=samples)
        return Source(Decoded(Sharded([Entry(shard)]), decoder), seed, 1, settings, datasets=datasets)
    whole = (TableShard if plain else _Indices)(dataset, "dataset")
    shuffle = options.shuffle()
    seed = options.seed_or(0)
    parts = min(RANGES if shuffle else 1, len(dataset))
    bounds = [cut(len(dataset), part, parts) for part in range(parts)] + [len(dataset)]
    plan: Plan = Sharded([Entry(Clipped(whole, *bounds[part : part + 2])) for part in range(parts)], shuffle)
    plan = Shuffled(plan, shuffle.buffer, seed, decoder) if shuffle else plan
    settings = shuffle_settings(seed, shuffle, Contents(len(dataset), "rows", digest(whole.identity())))
    settings = settings._replace(samples=(sample_of_tables([dataset]),))
    return Source(Decoded(plan, decoder), seed, parts, settings, datasets=datasets)
