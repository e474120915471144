"""The shards of a pipeline's leaf, read by the leaf's own function."""

import copy
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, lru_cache
from typing import IO, Any, Self, cast

import pyarrow as pa
from datasets import Dataset
from datasets.formatting import query_table

from resumable.order.assignment import Piece
from resumable.sources import generated
from resumable.sources.huggingface import names
from resumable.sources.huggingface.nodes import Node
from resumable.state.fingerprints import table_digest
from resumable.storage.files import Location
from resumable.storage.remote import RemoteFile, UnknownSizeError
from resumable.storage.retry import Retrier
from resumable.streams.shards.shard import Chunk, Request, Shard, numbered

TABLE_ROWS = 1024  # part of the state format: the rows that one digest covers


def builder_of(leaf: Node) -> Any:
    return getattr(getattr(leaf, "generate_tables_fn", None) or leaf.generate_examples_fn, "__self__", None)


@lru_cache(64)
def schema_of(builder: Any) -> pa.Schema | None:
    """Return the Arrow schema of a builder's features. Computing it takes longer than parsing a small file."""
    features = builder.info.features
    return None if features is None else features.arrow_schema


def is_generator(builder: Any) -> bool:
    return type(builder).__name__ == "Generator"


def ordered_arguments(leaf: Node) -> dict[str, Any]:
    """Return a leaf's arguments, with each set of a packaged builder sorted.

    A set's order differs between processes.
    """
    if is_generator(builder_of(leaf)):
        return cast(dict[str, Any], leaf.kwargs)
    sets = {name: value for name, value in leaf.kwargs.items() if isinstance(value, set | frozenset)}
    return cast(dict[str, Any], leaf.kwargs | {name: tuple(sorted(value, key=repr)) for name, value in sets.items()})


class LeafShard(Shard):
    """One element of the leaf's lists, read from its start."""

    stored_size = 0  # it goes into every digest, so that a file that has grown or shrunk is noticed

    def __init__(self, leaf: Node, builder: Any, index: int, name: str, path: str | None, described: str = "") -> None:
        self.leaf = leaf
        self.builder = builder
        self._index = index
        self._path = path
        self.name = name
        # The compiler sets these later. Python takes longer to add an attribute than to change one.
        self.reading = ""
        self.samplers = ()
        self._described = described  # its own arguments in words, unless it is one file
        self.url = path if path and "://" in path else ""
        self.maybe_endless = self.is_generated = is_generator(builder)
        self.may_vary = not leaf.iter_arrow
        self.has_files = not self.is_generated
        self.reads_ahead = bool(self.url) and not self.may_vary and self.runs_no_user_code
        if self.maybe_endless:
            self.file = path or "", described
        elif path:
            self.file = path, str(self.identity()[1])

    @property
    def runs_no_user_code(self) -> bool:
        packaged = type(self.builder).__module__.startswith("datasets.packaged_modules.")
        return packaged and not getattr(self.builder.config, "converters", None)

    def identity(self) -> Any:
        if self._path and not self.maybe_endless:
            return [self.name, self.arguments().get("row_groups_list", [None])[0]]
        return self.recorded_name or self.name, self._described

    def size_stamp(self) -> int:
        return 1 + os.path.getsize(self._path) % 9973 if self._path and os.path.isfile(self._path) else 0

    def read(self, request: Request) -> Iterator[Chunk]:
        if self.leaf.iter_arrow:
            return numbered((table, table_digest(table, self.stored_size)) for table in self.tables())
        return generated.chunks_of(self.examples(), request)

    def examples(self) -> Iterator[dict[str, Any]]:
        return (dict(example) for _, example in self.leaf.generate_examples_fn(**self.arguments()))

    def arguments(self) -> dict[str, Any]:
        return {
            name: [value[self._index]] if isinstance(value, list) and value else value
            for name, value in ordered_arguments(self.leaf).items()
        }

    def tables(self, file: Any = None) -> Iterator[Any]:
        """Yield the tables that the builder parses from this shard, or from `file` in its place."""
        arguments = self.arguments()
        if file is not None:
            arguments["files_iterables" if "files_iterables" in arguments else "files"] = [[file]]
        return (table for _, table in self.leaf.generate_tables_fn(**arguments))


class FileShard(LeafShard):
    """One file that `resumable` can open itself. A subclass passes only the wanted bytes to the builder."""

    location: Location
    stored: IO[bytes]

    def at(self, location: Location) -> Self:
        self.location = location
        self.on_hub = location.on_hub
        return self

    def opened(self, retrier: Retrier) -> AbstractContextManager[Shard]:
        return self._opened(retrier)

    @contextmanager
    def _opened(self, retrier: Retrier, from_start: bool = False) -> Iterator[Shard]:
        shard = copy.copy(self)
        try:
            shard.stored, shard.stored_size = self.location.open(retrier, from_start=from_start)
        except (UnknownSizeError, IsADirectoryError):
            if self.seekable:
                raise
            yield LeafShard(self.leaf, self.builder, self._index, self.name, self._path)
            return
        try:
            yield shard
        finally:
            shard.stored.close()

    def read(self, request: Request) -> Iterator[Chunk]:
        """Yield the builder's chunks. It opens the file itself, so the file's version is checked after each one."""
        for chunk in super().read(request):
            if isinstance(self.stored, RemoteFile) and not self._is_at_one_commit:
                self.location.version(self.stored.retrier)
            yield chunk

    @property
    def _is_at_one_commit(self) -> bool:
        return self.on_hub is not None and self.on_hub.url == self.location.url

    def fetch_only(self, start: int, stop: int) -> None:
        """Fetch just these bytes for the next reads, so that a remote file does not read ahead."""
        if isinstance(self.stored, RemoteFile):
            self.stored.fetch(start, stop)

    def span_of(self, start: int, stop: int, piece: Piece) -> tuple[float, float]:
        """Compute `Chunk.span`. Call it right after reading the contents between these two offsets."""
        if self.location.compression:  # the contents' size is not known, so the compressed size is used
            through = self.stored.tell() / max(1, self.stored_size)
            return through * start / max(1, stop), through
        size = max(1, (self.stored_size if piece.stop_byte is None else piece.stop_byte) - piece.first_byte)
        return (start - piece.first_byte) / size, (stop - piece.first_byte) / size

    def contents_from(self, offset: int) -> IO[bytes]:
        """Return the decompressed contents from this offset on. A compressed file is decompressed up to there."""
        if not self.location.compression:
            self.stored.seek(offset)
            return self.stored
        self.stored.seek(0)
        file = self.location.decompressed(self.stored)
        while offset and (passed := len(file.read(min(offset, 1 << 20)))):
            offset -= passed
        return file


class SequentialShard(FileShard):
    """A file that `resumable` reads itself, from front to back."""

    def opened_at_start(self, retrier: Retrier) -> AbstractContextManager[Shard]:
        return self._opened(retrier, from_start=True)


class TableShard(Shard):
    """A map-style Dataset, in memory or mapped from disk."""

    seekable = True
    has_files = False

    def __init__(self, dataset: Dataset, name: str) -> None:
        self._dataset = dataset
        self.name = name
        self.rows = len(dataset)

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @cached_property
    def _described(self) -> str:
        return names.describe_table(self._dataset)

    def identity(self) -> Any:
        return self._described

    def read(self, request: Request) -> Iterator[Chunk]:
        dataset = self._dataset
        for start in range(request.row - request.row % TABLE_ROWS, len(dataset), TABLE_ROWS):
            table = query_table(dataset._data, slice(start, min(start + TABLE_ROWS, len(dataset))), dataset._indices)
            yield Chunk(table, start, 0 if request.rules.checks_on_proof else table_digest(table))
