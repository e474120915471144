"""Local token files are mapped and shuffled as a whole. Remote ones are shards that are read in ranges."""

import copy
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import IO, Any, cast

import numpy as np
import torch

from resumable.errors import ResumableError
from resumable.order.rng import permute
from resumable.order.windows import Shuffle
from resumable.sources.tokens.headers import TokenFile
from resumable.state.fingerprints import bytes_digest
from resumable.storage.retry import Retrier
from resumable.streams.reading_list import Files
from resumable.streams.rows.views import Data, RowDecoder
from resumable.streams.shards.shard import Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry, ShardList
from resumable.streams.shards.sharded import Sharded

# Both are part of the state format.
CHUNK_BYTES = 1 << 20
GROUP_SHUFFLE = Shuffle(buffer=64, seed=0, open_shards=16, strict=True)

PLACES_AT_ONCE = 4096
MOST_MAPPED = 256  # each takes a file descriptor


class TokenShard(Shard):
    seekable = True
    _opened: IO[bytes]

    def __init__(self, file: TokenFile, name: str, length: int, number: int) -> None:
        self.tokens, self.name, self.length, self.number = file, name, length, number
        self.file, self.rows = (file.location.url, str(file.digest)), file.tokens // length
        self.url = file.location.url if file.location.remote else ""
        self.reads_ahead = file.location.remote

    @contextmanager
    def opened(self, retrier: Retrier) -> Iterator[Shard]:
        shard = copy.copy(self)
        shard._opened, _ = self.tokens.location.open(retrier, limit=0)
        with shard._opened:
            yield shard

    def read(self, request: Request) -> Iterator[Chunk]:
        row_bytes = self.length * self.tokens.dtype.itemsize
        step = max(1, CHUNK_BYTES // row_bytes)
        for start in range(request.row - request.row % step, self.count(), step):
            size = min(step, self.count() - start) * row_bytes
            self._opened.seek(self.tokens.offset + start * row_bytes)
            if len(data := self._opened.read(size)) < size:
                raise _shortened(self.tokens)
            yield Chunk(np.frombuffer(data, self.tokens.dtype).reshape(-1, self.length), start, bytes_digest(data))


def _shortened(file: TokenFile) -> ResumableError:
    return ResumableError(f"{file.location.url} has become shorter since it was opened. Restore it, and resume.")


class TokenRows(RowDecoder):
    """From a matrix of tokens."""

    def matrix(self, data: Data, index: np.ndarray) -> np.ndarray:
        return data[index].astype(np.int64)

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        return [{"input_ids": row} for row in torch.from_numpy(self.matrix(data, index))]

    def batch(self, data: Data, index: np.ndarray) -> Any:
        return {"input_ids": torch.from_numpy(self.matrix(data, index))}


class MappedRows(TokenRows):
    """From pairs of a file's number and a row's number in it."""

    def __init__(self, files: Sequence[TokenFile], length: int) -> None:
        self._files, self._length = files, length
        self._one_dtype = len({file.dtype for file in files}) == 1
        self._mapped = lru_cache(MOST_MAPPED)(lambda number: _mapped(files[number]))

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedRows, (self._files, self._length)

    def matrix(self, data: Data, index: np.ndarray) -> np.ndarray:
        mapped, length = self._mapped, self._length
        files, numbers = data.take(index, axis=0).T.tolist()
        rows = [mapped(file)[row * length : (row + 1) * length] for file, row in zip(files, numbers, strict=True)]
        if not self._one_dtype:
            return np.array(rows, np.int64)
        # Joining views of memory is the quickest copy.
        return np.frombuffer(b"".join(rows), self._files[0].dtype).astype(np.int64).reshape(-1, length)


def _mapped(file: TokenFile) -> memoryview:
    with open(file.location.url.removeprefix("file://"), "rb") as opened:
        memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    if len(memory) < file.offset + file.tokens * file.dtype.itemsize:
        raise _shortened(file)
    return np.frombuffer(memory, file.dtype, file.tokens, file.offset).data


class _Places(Shard):
    """The places in the epoch's order of some files' rows. Those of a removed file are left out."""

    name = "token files"
    seekable = True

    def __init__(self, entries: Sequence[Entry], removed: Sequence[bool], seed: int | None) -> None:
        self._starts = np.cumsum([0, *(entry.shard.count() for entry in entries)])
        self.rows, self._seed = int(self._starts[-1]), seed
        shards = [entry.shard if isinstance(entry.shard, TokenShard) else None for entry in entries]
        self._present = np.array([bool(shard) and not gone for shard, gone in zip(shards, removed, strict=True)])
        self._files = np.array([shard.number if shard else 0 for shard in shards])
        self._numbers = np.array([entry.number for entry in entries])

    def read(self, request: Request) -> Iterator[Chunk]:
        for start in range(request.row - request.row % PLACES_AT_ONCE, self.count(), PLACES_AT_ONCE):
            places = np.arange(start, min(start + PLACES_AT_ONCE, self.count()))
            if self._seed is not None:
                places = permute(places, self.count(), (self._seed, *request.key))
            files = np.searchsorted(self._starts, places, side="right") - 1
            rows = places - self._starts[files]
            origins = np.column_stack([self._numbers[files], rows])
            yield Chunk(
                np.column_stack([self._files[files], rows]), start, origins=origins, present=self._present[files]
            )


@dataclass
class MappedFiles(Sharded):
    """Its entries are the files. A lane reads a range of one order over all that came with the same change."""

    seed: int | None = None  # None leaves the rows in their order

    interleaves_files = True

    def outline(self) -> list[Any]:
        return ["token files", self.seed, cast(TokenShard, self.entries[0].shard).length]

    def _reordered(self, files: Files) -> ShardList:
        entries, removed = super()._reordered(files).entries, set(files.absent)
        bounds = [0, *(count for count in files.table.earlier_counts if count < files.size), files.size]
        groups = [
            Entry(_Places(entries[start:stop], [file in removed for file in range(start, stop)], self.seed))
            for start, stop in pairwise(bounds)
        ]
        return ShardList(groups, GROUP_SHUFFLE if len(groups) > 1 and self.seed is not None else None)
