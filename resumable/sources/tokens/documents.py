"""Files of tokens with an index beside them, as a source of documents."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
import torch

from resumable.errors import ResumableError, UnsupportedSourceError
from resumable.order.rng import digest
from resumable.sources.base import Options, Source, SourceSpec, shuffle_settings
from resumable.sources.names import relative
from resumable.sources.tokens.headers import TokenFile, inspect_file
from resumable.sources.tokens.indexes import document_bounds, stated_beside
from resumable.sources.tokens.shards import shortened
from resumable.sources.tokens.source import Paths, inspected
from resumable.state.fingerprints import bytes_digest
from resumable.state.settings import Contents
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan
from resumable.streams.rows.decoding import Decoded
from resumable.streams.rows.views import Data, RowDecoder, select
from resumable.streams.shards.shard import Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled

# All are part of the state format.
DOCUMENT_BUFFER = 10_000
DOCUMENTS_AT_ONCE = 4096  # whose bounds are read together
DOCUMENT_CHUNK_BYTES = 1 << 20  # a chunk ends with the document that passes a multiple of this


@dataclass(frozen=True)
class DocumentFiles(SourceSpec):
    files: list[TokenFile]
    shuffle: bool
    seed: int

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return f"open_documents({len(self.files)} files)", {}

    def adapt(self, options: Options) -> Source:
        labels = relative([file.location.url for file in self.files])
        entries = [Entry(_DocumentShard(file, label)) for file, label in zip(self.files, labels, strict=True)]
        shuffle, seed = options.shuffle(DOCUMENT_BUFFER if self.shuffle else 0, self.seed), options.seed_or(self.seed)
        plan: Plan = Sharded(entries, shuffle)
        plan = Decoded(Shuffled(plan, shuffle.buffer, seed) if shuffle else plan, _DocumentRows())
        described = [(label, file.digest, file.documents) for label, file in zip(labels, self.files, strict=True)]
        contents = Contents(len(entries), "files", digest(described))
        return Source(plan, seed, len(entries), shuffle_settings(seed, shuffle, contents))


def document_files(paths: Paths, shuffle: bool, seed: int) -> DocumentFiles:
    return DocumentFiles(inspected(paths, None, _inspect_indexed), shuffle, seed)


def _inspect_indexed(url: str, dtype: np.dtype[Any] | None, retrier: Retrier) -> TokenFile:
    if not any(each.documents is not None for each in stated_beside(url, retrier)):
        raise UnsupportedSourceError(
            f"{url} has no index of its documents beside it. Pass Megatron's .bin with its .idx, or datatrove's .ds "
            "with its .ds.index. For other files of tokens, use open_tokens."
        )
    return inspect_file(url, dtype, retrier)


class _DocumentShard(Shard):
    seekable = True
    _opened: IO[bytes]
    _bounds: Callable[[int, int], np.ndarray]

    def __init__(self, file: TokenFile, name: str) -> None:
        self._tokens, self.name, self.rows = file, name, file.documents
        self.file = file.location.url, str(file.digest)
        self.url = file.location.url if file.location.remote else ""
        self.reads_ahead = file.location.remote

    @contextmanager
    def opened(self, retrier: Retrier) -> Iterator[Shard]:
        shard, location = copy.copy(self), self._tokens.location
        shard._opened, _ = location.open(retrier, limit=0)
        with shard._opened, document_bounds(location.url, retrier) as shard._bounds:
            yield shard

    def read(self, request: Request) -> Iterator[Chunk]:
        width = self._tokens.dtype.itemsize
        for first in range(request.row - request.row % DOCUMENTS_AT_ONCE, self.count(), DOCUMENTS_AT_ONCE):
            bounds = self._bounds(first, min(first + DOCUMENTS_AT_ONCE, self.count()))
            if bounds[0] < 0 or bounds[-1] > self._tokens.tokens or (np.diff(bounds) < 0).any():
                raise ResumableError(f"The index beside {self._tokens.location.url} is damaged. Copy it again.")
            cuts = np.flatnonzero(np.diff(bounds[:-1] * width // DOCUMENT_CHUNK_BYTES)) + 1
            for start, stop in pairwise([0, *cuts.tolist(), len(bounds) - 1]):
                if first + stop > request.row:
                    yield self._chunk(first + start, bounds[start : stop + 1])

    def _chunk(self, row: int, bounds: np.ndarray) -> Chunk:
        dtype = self._tokens.dtype
        self._opened.seek(int(bounds[0]) * dtype.itemsize)
        size = int(bounds[-1] - bounds[0]) * dtype.itemsize
        if len(data := self._opened.read(size)) < size:
            raise shortened(self._tokens)
        offsets = bounds - bounds[0]
        documents = pa.LargeListArray.from_arrays(offsets, np.frombuffer(data, dtype))
        return Chunk(pa.table({"input_ids": documents}), row, bytes_digest(data, bytes_digest(offsets)))


class _DocumentRows(RowDecoder):
    keeps_values = True

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        documents = select(data, index)["input_ids"]
        return [{"input_ids": torch.from_numpy(each.values.to_numpy().astype(np.int64))} for each in documents]
