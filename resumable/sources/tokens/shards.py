"""Token files as shards that are read in ranges, which is how remote ones are read."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch

from resumable.sources.tokens.token_file import OpenTokens, TokenFile
from resumable.state.fingerprints import bytes_digest
from resumable.storage.retry import Retrier
from resumable.streams.packing.packers import IGNORED_LABEL
from resumable.streams.rows.views import Data, RowDecoder
from resumable.streams.shards.shard import Chunk, Request, Shard

CHUNK_BYTES = 1 << 20  # part of the state format


class TokenShard(Shard):
    seekable = True
    _opened: OpenTokens

    def __init__(self, file: TokenFile, name: str, length: int, number: int, has_labels: bool = False) -> None:
        self.tokens = file
        self.name = name
        self.length = length
        self.number = number
        self.file = (file.location.url, str(file.digest))
        self.rows = file.tokens // length
        self.url = file.location.url if file.location.remote else ""
        self.on_hub = file.location.on_hub
        self.reads_ahead = file.location.remote
        self._has_labels = has_labels

    @contextmanager
    def opened(self, retrier: Retrier) -> Iterator[Shard]:
        shard = copy.copy(self)
        with self.tokens.opened(retrier) as shard._opened:
            yield shard

    def read(self, request: Request) -> Iterator[Chunk]:
        step = max(1, CHUNK_BYTES // (self.length * self.tokens.dtype.itemsize))
        for start in range(request.row - request.row % step, self.count(), step):
            span = start * self.length, min(step, self.count() - start) * self.length
            data = self._opened.read(*span)
            matrix = np.frombuffer(data, self.tokens.dtype).reshape(-1, self.length)
            if self._has_labels:
                matrix = np.hstack([matrix, self._opened.read_mask(*span).reshape(matrix.shape)])
            yield Chunk(matrix, start, bytes_digest(data))


class MaskedTokenRows(RowDecoder):
    """Decodes a matrix in which each row's tokens are followed by their loss mask."""

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        batch = self.batch(data, index)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def batch(self, data: Data, index: np.ndarray) -> Any:
        tokens, mask = torch.from_numpy(data.take(index, axis=0).astype(np.int64)).chunk(2, dim=1)
        return {"input_ids": tokens.contiguous(), "labels": tokens.masked_fill(mask == 0, IGNORED_LABEL)}


class TokenRows(RowDecoder):
    """Decodes a matrix of tokens."""

    def matrix(self, data: Data, index: np.ndarray) -> np.ndarray:
        return cast(np.ndarray, data.take(index, axis=0).astype(np.int64))

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        return [{"input_ids": row} for row in torch.from_numpy(self.matrix(data, index))]

    def batch(self, data: Data, index: np.ndarray) -> Any:
        return {"input_ids": torch.from_numpy(self.matrix(data, index))}
