"""Files of tokens with an index beside them, as a source of documents."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from resumable.errors import ResumableError, UnsupportedSourceError
from resumable.order.rng import digest
from resumable.sources.base import Options, Source, SourceSpec, shuffle_settings
from resumable.sources.names import relative
from resumable.sources.tokens.headers import inspect_file
from resumable.sources.tokens.indexes import document_bounds, stated_beside
from resumable.sources.tokens.source import Paths, inspected, with_index_traits
from resumable.sources.tokens.token_file import OpenTokens, TokenFile
from resumable.state.fingerprints import bytes_digest
from resumable.state.settings import Contents
from resumable.storage.files import Location
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan
from resumable.streams.packing.packers import IGNORED_LABEL
from resumable.streams.rows.views import Data, RowDecoder, select
from resumable.streams.shards.shard import Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded

# All are part of the state format.
DOCUMENT_BUFFER = 10_000
DOCUMENTS_AT_ONCE = 4096  # whose bounds are read together
DOCUMENT_CHUNK_BYTES = 1 << 20  # a chunk ends with the document that passes a multiple of this


@dataclass(frozen=True)
class DocumentFiles(SourceSpec):
    files: list[TokenFile]
    shuffle: bool
    seed: int | None

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return f"open_documents({len(self.files)} files)", {}

    def adapt(self, options: Options) -> Source:
        labels = relative([file.location.url for file in self.files])
        files = self.files if options.rules.reads_whole_indexes else [file.without_extras() for file in self.files]
        has_labels = any(file.loss_mask for file in files)
        entries = [Entry(_DocumentShard(file, label, has_labels)) for file, label in zip(files, labels, strict=True)]
        shuffle = options.shuffle(DOCUMENT_BUFFER if self.shuffle else 0, self.seed or 0)
        seed = options.seed_or(self.seed or 0)
        plan: Plan = Sharded(entries, shuffle)
        plan = Decoded(Shuffled(plan, shuffle.buffer, seed) if shuffle else plan, _DocumentRows())
        described = [(label, file.digest, file.documents) for label, file in zip(labels, self.files, strict=True)]
        contents = Contents(len(entries), "files", digest(described))
        source = Source(
            plan, seed, len(entries), shuffle_settings(seed, shuffle, contents), names_seed=self.seed is not None
        )
        return with_index_traits(source, self.files)


def document_files(paths: Paths, shuffle: bool, seed: int | None) -> DocumentFiles:
    return DocumentFiles(inspected(paths, None, _inspect_indexed), shuffle, seed)


def _inspect_indexed(location: Location, dtype: np.dtype[Any] | None, retrier: Retrier) -> TokenFile:
    url = location.on_hub.url if location.on_hub else location.url
    if not any(stated.documents is not None for stated in stated_beside(url, retrier)):
        raise UnsupportedSourceError(
            f"{location.url} has no index of its documents beside it. Pass Megatron's .bin with its .idx, or "
            "datatrove's .ds with its .ds.index. For other files of tokens, use open_tokens."
        )
    return inspect_file(location, dtype, retrier)


class _DocumentShard(Shard):
    seekable = True
    _opened: OpenTokens
    _bounds: Callable[[int, int], np.ndarray]

    def __init__(self, file: TokenFile, name: str, has_labels: bool) -> None:
        self._tokens = file
        self.name = name
        self.rows = (file.documents or 0) + file.loose_sequences
        self.file = file.location.url, str(file.digest)
        self.url = file.location.url if file.location.remote else ""
        self.on_hub = file.location.on_hub
        self.reads_ahead = file.location.remote
        self._has_labels = has_labels

    @contextmanager
    def opened(self, retrier: Retrier) -> Iterator[Shard]:
        shard = copy.copy(self)
        file = self._tokens
        with file.opened(retrier) as shard._opened, document_bounds(file.stored_url, retrier) as shard._bounds:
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
        span = (int(bounds[0]), int(bounds[-1] - bounds[0]))
        offsets = bounds - bounds[0]
        data = self._opened.read(*span)
        columns = {"input_ids": np.frombuffer(data, self._tokens.dtype)}
        if self._has_labels:
            columns["labels"] = np.where(self._opened.read_mask(*span), columns["input_ids"], np.int64(IGNORED_LABEL))
        table = pa.table({name: pa.LargeListArray.from_arrays(offsets, column) for name, column in columns.items()})
        return Chunk(table, row, bytes_digest(data, bytes_digest(offsets)))


class _DocumentRows(RowDecoder):
    keeps_values = True

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        table = select(data, index)
        columns = [
            [torch.from_numpy(chunk.values.to_numpy().astype(np.int64)) for chunk in column] for column in table.columns
        ]
        return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]
