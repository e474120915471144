"""The shards of a pipeline's leaf. `datasets` parses every format; Parquet and Arrow can also seek."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import count, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from datasets.formatting import query_table
from datasets.utils.file_utils import is_local_path

from resumable.order.chance import Key
from resumable.sources.huggingface import names
from resumable.sources.huggingface.nodes import Node
from resumable.streams.randomness import seeded
from resumable.streams.rows import Data
from resumable.streams.shard import Shard, after

EXAMPLES_AT_ONCE = 64  # part of the state format: draws are seeded once for so many
TABLE_ROWS = 1024
READ_BYTES = 4 << 20


def leaf_shards(leaf: Node, order: list[int]) -> list[Shard]:
    """The leaf's shards, in the given order of its lists."""
    function = getattr(leaf, "generate_tables_fn", None) or leaf.generate_examples_fn
    if function is Dataset._generate_tables_from_shards:
        return [TableShard(leaf.kwargs["shards"][each], f"part {place}") for place, each in enumerate(order)]
    lists = [values for values in leaf.kwargs.values() if isinstance(values, list) and values]
    lists = lists or [[value] for value in leaf.kwargs.values()]
    located = ([names.location(values[each]) for each in order] for values in lists)
    paths: list[Any] = next((paths for paths in located if all(paths)), [None] * len(order))
    labels = names.relative(paths) if all(paths) else [f"part {place}" for place in range(len(order))]
    builder = getattr(function, "__self__", None)
    shard = ParquetShard if _is_plain_parquet(builder) and all(paths) else LeafShard
    return [shard(leaf, builder, *each) for each in zip(order, labels, paths, strict=True)]


def shared_arguments(leaf: Node) -> list[str]:
    """For the fingerprint: those arguments of a generator that all its shards get."""
    if not _is_generator(getattr(getattr(leaf, "generate_examples_fn", None), "__self__", None)):
        return []
    return [names.describe({name: value for name, value in leaf.kwargs.items() if not isinstance(value, list)})]


def _is_generator(builder: Any) -> bool:
    return type(builder).__name__ == "Generator"


def _is_plain_parquet(builder: Any) -> bool:
    """Whether a row's number in the file is its number in the stream."""
    if getattr(getattr(builder, "_generate_tables", None), "__qualname__", "") != "Parquet._generate_tables":
        return False
    config = builder.config
    unusual = config.filters is not None or getattr(config, "fragment_scan_options", None) is not None
    return not unusual and getattr(config, "on_bad_files", "error") == "error"


def example_lists(examples: Iterator[tuple[Any, Any]], key: Key) -> Iterator[Data]:
    for number in count():
        rows: list[Any] = []
        try:
            with seeded((*key, number)):
                # Copied, as a generator may fill the same dict again.
                for _, example in islice(examples, EXAMPLES_AT_ONCE):
                    rows.append(dict(example))
        except Exception:
            yield rows  # so that the error names the row that failed
            raise
        if not rows:
            return
        yield rows


class LeafShard(Shard):
    """One element of the leaf's lists, read from its start by the leaf's own function."""

    def __init__(self, leaf: Node, builder: Any, index: int, name: str, path: str | None) -> None:
        self._leaf, self._builder, self._index, self._path = leaf, builder, index, path
        self.name = name
        self.remote = path is not None and "://" in path
        self.maybe_endless = _is_generator(builder)

    def identity(self) -> Any:
        if self._path and not self.maybe_endless:
            return [self.name, self._arguments().get("row_groups_list", [None])[0]]
        own = {name: value for name, value in self._arguments().items() if isinstance(value, list)}
        return [self.name, names.describe(own)]

    def stamp(self) -> int:
        return 1 + os.path.getsize(self._path) % 9973 if self._path and os.path.isfile(self._path) else 0

    def read(self, start: int, key: Key) -> Iterator[Data]:
        if self._leaf.iter_arrow:
            return after(start, (table for _, table in self._leaf.generate_tables_fn(**self._arguments())))
        return after(start, example_lists(iter(self._leaf.generate_examples_fn(**self._arguments())), key))

    def _arguments(self) -> dict[str, Any]:
        return {
            name: [value[self._index]] if isinstance(value, list) and value else value
            for name, value in self._leaf.kwargs.items()
        }


class ParquetShard(LeafShard):
    """Seeks by row group, and decodes a few megabytes at a time however large the group is."""

    seekable = True
    _count: int | None = None

    def count(self) -> int:
        if self._count is None:
            with self._open() as file:
                self._count = self._rows_in(pq.read_metadata(file))
        return self._count

    def read(self, start: int, key: Key) -> Iterator[Data]:
        with self._open() as file:
            metadata = pq.read_metadata(file)
            self._count = self._rows_in(metadata)
            for group in self._groups(metadata):
                rows = metadata.row_group(group).num_rows
                if start < rows:
                    yield from map(self._builder._cast_table, after(start, self._tables(file, metadata, group)))
                start = max(0, start - rows)

    def _tables(self, file: Any, metadata: pq.FileMetaData, group: int) -> Iterator[pa.Table]:
        info, columns = metadata.row_group(group), self._builder.config.columns
        if info.total_byte_size <= READ_BYTES and info.num_rows <= TABLE_ROWS:
            # No reader stays open, with its buffers, while the other shards have their turns.
            yield pq.ParquetFile(file, metadata=metadata, pre_buffer=False).read_row_group(group, columns, False)
            return
        # Reading in pieces costs a copy, which pays only where a group is large.
        piece = READ_BYTES if info.total_byte_size > 4 * READ_BYTES else 0
        parquet = pq.ParquetFile(file, metadata=metadata, buffer_size=piece, pre_buffer=False)
        rows = min(TABLE_ROWS, 1 + READ_BYTES * info.num_rows // max(1, info.total_byte_size))
        for batch in parquet.iter_batches(rows, [group], columns, use_threads=False):
            yield pa.Table.from_batches([batch])

    def _rows_in(self, metadata: pq.FileMetaData) -> int:
        return sum(metadata.row_group(group).num_rows for group in self._groups(metadata))

    def _groups(self, metadata: pq.FileMetaData) -> list[int]:
        chosen = self._arguments().get("row_groups_list", [None])[0]  # set by `reshard`
        return list(range(metadata.num_row_groups) if chosen is None else chosen)

    def _open(self) -> AbstractContextManager[Any]:
        (file,) = self._arguments()["files"]
        path = file if isinstance(file, str) else file.args[0]
        if "::" not in path and is_local_path(path):
            return pa.OSFile(str(path))
        # `datasets` gives the builder's module an `open` that knows the token and the storage options.
        return sys.modules[self._builder._generate_tables.__module__].open(path, "rb")


class TableShard(Shard):
    """A map-style Dataset, in memory or mapped from disk."""

    seekable = True

    def __init__(self, dataset: Dataset, name: str) -> None:
        self._dataset, self.name, self.rows = dataset, name, len(dataset)

    def identity(self) -> Any:
        return names.describe_table(self._dataset)

    def read(self, start: int, key: Key) -> Iterator[Data]:
        dataset = self._dataset
        for offset in range(start, len(dataset), TABLE_ROWS):
            rows = slice(offset, min(offset + TABLE_ROWS, len(dataset)))
            yield query_table(dataset._data, rows, dataset._indices)
