"""Sources with an index of counted chunks.

Their windows hold references to rows. A row is decoded, and its chunk fetched, only if it is to be given.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath

from resumable.errors import OptionError, UnsupportedSourceError
from resumable.order.chance import Key, digest
from resumable.order.steps import BadRow
from resumable.order.windows import USUAL_OPEN_SHARDS
from resumable.sources import cache
from resumable.sources.base import Options, Source, shuffle_settings
from resumable.sources.cache import Cache
from resumable.sources.chunk_reader import ROW_BITS, Chunk, ChunkReader, Library
from resumable.streams.base import Context, Cursor, Plan, Stream, Wrapping
from resumable.streams.rows import Data, Rows
from resumable.streams.sequence import Chained, Repeated
from resumable.streams.shard import Shard
from resumable.streams.sharded import Entry, Sharded
from resumable.streams.window import Shuffled

LARGEST_DEFAULT_BUFFER = 10_000
REFERENCES_AT_ONCE = 4096
FURTHEST_LOOK = 100_000  # rows


def origin_of(folder: str, name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise UnsupportedSourceError(
            f"The index of {folder} names the chunk {name!r}, which lies outside the dataset. Write it again."
        )
    return os.path.join(folder, name)


def cache_for(library: Library, options: Options, folder: str | None, size: int | None) -> Cache:
    root = Path(options.cache_dir or folder or cache.default_folder()).expanduser().resolve() / cache.FOLDER
    for source in {os.path.dirname(chunk.origin) for chunk in library.chunks if not chunk.in_place}:
        if "://" not in source and root.is_relative_to(Path(source).resolve()):
            raise OptionError(f"The cache {root} lies inside the source {source}. Pass a cache_dir outside it.")
    return Cache(root, options.cache_size or size)


def chunked_source(
    library: Library,
    numbers: Sequence[int],
    store: Cache,
    options: Options,
    shuffled: bool,
    seed: int,
    rows_an_epoch: int | None = None,
) -> Source:
    """A source over some of a library's chunks. It repeats or leaves out rows to give `rows_an_epoch`."""
    chunks = [library.chunks[number] for number in numbers]
    total = sum(chunk.stop - chunk.start for chunk in chunks)
    typical = -(-total // max(1, len(chunks)))
    # A larger window would only hold more chunks in the cache at once.
    own_buffer = min(LARGEST_DEFAULT_BUFFER, typical * (options.open_shards or USUAL_OPEN_SHARDS))
    shuffle, seed = options.shuffle(own_buffer if shuffled else 0, seed), options.seed_or(seed)
    entries = [Entry(_References(number, chunk)) for number, chunk in zip(numbers, chunks, strict=True)]
    plan: Plan = Sharded(entries, shuffle, widens=False)  # each open chunk takes room in the cache
    wanted = total if rows_an_epoch is None else rows_an_epoch
    if wanted != total:
        plan = Chained([Repeated(plan, wanted // total), Sharded(entries, shuffle, wanted % total, widens=False)])
    if shuffle:
        plan = Shuffled(plan, shuffle.buffer, seed)
    look = min(FURTHEST_LOOK, max(typical, shuffle.buffer if shuffle else 0))
    layout = [(chunk.name, chunk.start, chunk.stop, chunk.size) for chunk in chunks]
    settings = {**shuffle_settings(seed, shuffle), "source": f"{wanted} rows, {digest(layout)}"}
    return Source(_Chunked(plan, library, store, look), seed, len(chunks), settings)


class _References(Shard):
    seekable = True

    def __init__(self, number: int, chunk: Chunk) -> None:
        self.name, self.first_row, self.rows = chunk.name, chunk.start, chunk.stop - chunk.start
        self._first = (number << ROW_BITS) + chunk.start

    def read(self, start: int, key: Key) -> Iterator[Data]:
        references = range(self._first + start, self._first + self.count())
        for offset in range(0, len(references), REFERENCES_AT_ONCE):
            yield list(references[offset : offset + REFERENCES_AT_ONCE])


@dataclass
class _Chunked(Wrapping):
    library: Library
    cache: Cache
    look: int  # how many rows ahead chunks are fetched

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if id(self) not in context.resources:  # one reader serves all laps
            context.resources[id(self)] = ChunkReader(self.library, self.cache)
            context.cleanup.callback(context.resources[id(self)].close)
        scout = self.inner.open(replace(context, keep_rows=False), cursor)
        return _ChunkedStream(self.inner.open(context, cursor), scout, context.resources[id(self)], self.look)


class _ChunkedStream:
    """A second stream from the same cursor runs ahead, and shows which chunks are needed until when."""

    def __init__(self, inner: Stream, scout: Stream, reader: ChunkReader, look: int) -> None:
        self._inner, self._scout, self._reader, self._look = inner, scout, reader, look
        self._taken = self._scouted = 0
        self._needed_until: dict[int, int] = {}
        self._next_release = 0

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        if self._scouted < self._taken + count + self._look:
            self._look_ahead(count + self._look + self._look // 4 + self._taken - self._scouted)
        if self._taken >= self._next_release:
            for chunk in [chunk for chunk, until in self._needed_until.items() if until <= self._taken]:
                del self._needed_until[chunk]
                self._reader.let_go(chunk)
            self._next_release = min(self._needed_until.values(), default=0)
        self._taken += count
        return self._inner.take(count, bad_rows).finished_by(self._reader)

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._inner.cursor(by_value)

    def _look_ahead(self, count: int) -> None:
        references = chain.from_iterable(self._scout.take(count, []).runs())
        seen = {each >> ROW_BITS: place for place, each in enumerate(references, self._scouted + 1)}
        for chunk in seen:
            self._reader.expect(chunk)
        self._needed_until |= seen
        self._scouted += count
        self._next_release = 0
