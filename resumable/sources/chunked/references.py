"""Shards whose rows are references into chunks. A row is decoded, and its chunk fetched, only if it is yielded."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from resumable.order.rng import entropy, permute
from resumable.sources.chunked.reader import ROW_BITS, ChunkFile
from resumable.streams.shards.shard import UNCHECKED, Chunk, Request, Shard

REFERENCES_AT_ONCE = 4096


class References(Shard):
    """All the rows of one chunk."""

    seekable = True

    def __init__(self, number: int, chunk: ChunkFile) -> None:
        self.name = chunk.name
        self.first_row = chunk.start
        self.rows = chunk.stop - chunk.start
        self.file = chunk.name, ""
        self.first = (number << ROW_BITS) + chunk.start

    def read(self, request: Request) -> Iterator[Chunk]:
        for start in range(request.row, self.count(), REFERENCES_AT_ONCE):
            stop = min(start + REFERENCES_AT_ONCE, self.count())
            yield Chunk(list(range(self.first + start, self.first + stop)), start, UNCHECKED)


class ChunkSample:
    """Samples `size` rows from some chunks: one at random from each of `size` equal ranges."""

    def __init__(self, chunks: Sequence[References], size: int, seed: int, fixed: bool) -> None:
        self.chunks = chunks
        self.size = size
        self._seed = seed
        self._fixed = fixed
        self._starts = np.cumsum([0, *(chunk.count() for chunk in chunks)])
        self._firsts = np.array([chunk.first for chunk in chunks])
        self.numbers = np.zeros(0, int)  # of the chunks, in the dataset's `ShardNames`

    def shards(self) -> list[Shard]:
        """Split the sample into about one shard for each chunk, so that a window needs few chunks."""
        total = int(self._starts[-1])
        bounds = sorted({-(-start * self.size // total) for start in self._starts.tolist()})
        return [_Sampled(self, start, stop) for start, stop in pairwise(bounds)]

    def rows(self, start: int, stop: int, epoch: int | str) -> Chunk:
        total = int(self._starts[-1])
        key = (self._seed, 0 if self._fixed else epoch, self.chunks[0].first, "sample")
        first, rest = divmod(start * total + entropy(key) % self.size, self.size)
        bounds = first + (np.arange(stop - start + 1) * total + rest) // self.size
        rows = bounds[:-1] + permute(np.arange(start, stop), 1 << 48, key) % np.diff(bounds)
        chunks = np.searchsorted(self._starts, rows, side="right") - 1
        references = self._firsts[chunks] + rows - self._starts[chunks]
        rows = references % (1 << ROW_BITS)
        shards = self.numbers[chunks]
        return Chunk(references.tolist(), 0, UNCHECKED, origin_rows=rows, origin_shards=shards)


class _Sampled(Shard):
    seekable = True

    def __init__(self, sample: ChunkSample, start: int, stop: int) -> None:
        self._sample = sample
        self._start = start
        self.rows = stop - start
        self.name = f"sample from {start}"

    def identity(self) -> object:
        return (
            self._start,
            self.rows,
            [] if self._start else [(chunk.name, chunk.rows) for chunk in self._sample.chunks],
        )

    def register(self, number_of: Callable[[Shard], int]) -> int:
        if not self._start:
            self._sample.numbers = np.array([number_of(chunk) for chunk in self._sample.chunks])
        return int(self._sample.numbers[0])

    def read(self, request: Request) -> Iterator[Chunk]:
        _, epoch, *_ = request.key
        for start in range(request.row, self.count(), REFERENCES_AT_ONCE):
            stop = min(start + REFERENCES_AT_ONCE, self.count())
            yield self._sample.rows(self._start + start, self._start + stop, epoch)._replace(row=start)
