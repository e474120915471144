"""Token files as shards that are read in ranges, which is how remote ones are read."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import torch

from resumable.errors import ResumableError
from resumable.sources.tokens.headers import TokenFile
from resumable.state.fingerprints import bytes_digest
from resumable.storage.retry import Retrier
from resumable.streams.rows.views import Data, RowDecoder
from resumable.streams.shards.shard import Chunk, Request, Shard

CHUNK_BYTES = 1 << 20  # part of the state format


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
                raise shortened(self.tokens)
            yield Chunk(np.frombuffer(data, self.tokens.dtype).reshape(-1, self.length), start, bytes_digest(data))


def shortened(file: TokenFile) -> ResumableError:
    return ResumableError(f"{file.location.url} has become shorter since it was opened. Restore it, and resume.")


class TokenRows(RowDecoder):
    """From a matrix of tokens."""

    def matrix(self, data: Data, index: np.ndarray) -> np.ndarray:
        return data.take(index, axis=0).astype(np.int64)

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        return [{"input_ids": row} for row in torch.from_numpy(self.matrix(data, index))]

    def batch(self, data: Data, index: np.ndarray) -> Any:
        return {"input_ids": torch.from_numpy(self.matrix(data, index))}
