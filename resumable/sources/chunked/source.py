"""The plan over a list of chunks, which fetches each ahead of its rows and lets it go after them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from resumable.errors import OptionError, UnsupportedSourceError
from resumable.order.rng import digest
from resumable.order.steps import BadRow
from resumable.order.windows import USUAL_OPEN_SHARDS
from resumable.sources.base import Appended, Options, Source, shuffle_settings
from resumable.sources.chunked.reader import ROW_BITS, ChunkFormat, ChunkReader
from resumable.sources.chunked.references import References, Sample
from resumable.state.cursors import ChunksCursor, Cursor
from resumable.storage import cache
from resumable.storage.cache import Cache
from resumable.streams import checks
from resumable.streams.base import Context, Decoding, Plan, Stream, WindowPace
from resumable.streams.open_pieces import Entry
from resumable.streams.rows import Rows
from resumable.streams.sequence import Chained, Repeated
from resumable.streams.sharded import Sharded
from resumable.streams.window import Shuffled

LARGEST_DEFAULT_BUFFER = 10_000
FURTHEST_LOOK = 100_000  # rows


class EpochSize(NamedTuple):
    """Rows are repeated or left out to give so many. With `fixed`, each epoch leaves out the same."""

    rows: int
    fixed: bool = False


def origin_of(folder: str, name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise UnsupportedSourceError(
            f"The index of {folder} names the chunk {name!r}, which lies outside the dataset. Write it again."
        )
    return os.path.join(folder, name)


def cache_for(chunk_format: ChunkFormat, options: Options, folder: str | None, size: int | None) -> Cache:
    root = Path(options.cache_dir or folder or cache.default_folder()).expanduser().resolve() / cache.FOLDER
    for source in {os.path.dirname(chunk.origin) for chunk in chunk_format.chunks if not chunk.in_place}:
        if os.path.isdir(source) and root.is_relative_to(Path(source).resolve()):
            raise OptionError(f"The cache {root} lies inside the source {source}. Pass a cache_dir outside it.")
    return Cache(root, options.cache_size or size or cache.default_size(root))


def chunked_source(
    chunk_format: ChunkFormat,
    numbers: Sequence[int],
    store: Cache,
    options: Options,
    shuffled: bool,
    seed: int,
    epoch_size: EpochSize | None = None,
) -> Source:
    """A source over some of a format's chunks."""
    chunks = [chunk_format.chunks[number] for number in numbers]
    total = sum(chunk.stop - chunk.start for chunk in chunks)
    typical = -(-total // max(1, len(chunks)))
    # A larger window would only hold more chunks in the cache at once.
    own_buffer = min(LARGEST_DEFAULT_BUFFER, typical * (options.open_shards or USUAL_OPEN_SHARDS))
    shuffle, seed = options.shuffle(own_buffer if shuffled else 0, seed), options.seed_or(seed)
    derived = options.shuffle_buffer is None
    shards = [References(number, chunk) for number, chunk in zip(numbers, chunks, strict=True)]
    sharded = partial(Sharded, shuffle=shuffle, widens=False, derives_buffer=derived)  # an open chunk takes cache room
    plan: Plan = sharded(list(map(Entry, shards)))
    wanted, fixed = epoch_size or EpochSize(total)
    if wanted != total:
        rest = sharded(list(map(Entry, shards)), limit=wanted % total)
        if options.rules.samples_across_shards and wanted % total:
            rest = sharded(list(map(Entry, Sample(shards, wanted % total, seed, fixed).shards())))
        plan = Chained([Repeated(plan, wanted // total), rest])
    if shuffle:
        plan = Shuffled(plan, shuffle.buffer, seed, derives_size=derived)
    look = min(FURTHEST_LOOK, max(typical, shuffle.buffer if shuffle else 0))
    layout = [(chunk.name, chunk.start, chunk.stop, chunk.size) for chunk in chunks]
    settings = {**shuffle_settings(seed, shuffle), "source": f"{wanted} rows, {digest(layout)}"}
    samples = bool(total and wanted % total)
    if samples and fixed and options.rules.samples_across_shards:
        settings["sampling"] = "fixed"
    return Source(
        _Chunked(plan, chunk_format, store, look),
        seed,
        len(chunks),
        settings,
        differs_in_format_1=samples,
        appended_since=partial(_appended_since, layout) if wanted == total else None,
    )


def _appended_since(layout: list[tuple[str, int, int, int]], settings: Mapping[str, Any]) -> Appended | None:
    saved = str(settings.get("source"))
    for count, rows in enumerate(accumulate(stop - start for _, start, stop, _ in layout), 1):
        if saved.startswith(f"{rows} rows") and saved.endswith(digest(layout[:count])):
            return Appended(len(layout) - count)
    return None


@dataclass
class _Chunked(Decoding):
    chunk_format: ChunkFormat
    cache: Cache
    look: int  # how many rows ahead chunks are fetched

    def open(self, context: Context, cursor: Cursor) -> Stream:
        services, key = context.services, id(self.chunk_format)
        if key not in services.shared:  # one reader serves all repetitions
            services.shared[key] = ChunkReader(self.chunk_format, self.cache, services.retrier)
            services.cleanup.callback(services.shared[key].close)
        at = cursor if isinstance(cursor, ChunksCursor) else ChunksCursor(cursor)  # format 1 had no digests
        return _ChunkedStream(self, context, at, services.shared[key])


class _ChunkedStream:
    """A second stream from the same cursor runs ahead, and shows which chunks are needed until when."""

    def __init__(self, plan: _Chunked, context: Context, at: ChunksCursor, reader: ChunkReader) -> None:
        self._plan, self._reader, self._look = plan, reader, plan.look
        self._inner = plan.inner.open(context, at.at)
        unrecorded = replace(context.services, restores=[], opened=None, refuses_removed=False, pace=WindowPace())
        self._scout = plan.inner.open(context._replace(services=unrecorded, keep_rows=False, first_chunks=None), at.at)
        self._taken = self._scouted = self._next_release = 0
        self._needed_until: dict[int, int] = {}
        self._digests, self._openings = at.digests, reader.openings
        if at.digests and context.services.opened is None:
            context.services.restores.append(self._verify)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        if self._scouted < self._taken + count + self._look:
            self._look_ahead(count + self._look + self._look // 4 + self._taken - self._scouted)
        if self._taken >= self._next_release:
            for chunk in [chunk for chunk, until in self._needed_until.items() if until <= self._taken]:
                del self._needed_until[chunk]
                self._reader.let_go(chunk)
            self._next_release = min(self._needed_until.values(), default=0)
        self._taken += count
        return self._inner.take(count, bad_rows).decoded_by(self._reader)

    def cursor(self, by_value: bool = False) -> Cursor:
        if self._openings != self._reader.openings:
            digests = {
                self._key(chunk): each for chunk, each in self._reader.digests.items() if chunk in self._needed_until
            }
            self._digests, self._openings = checks.packed_digests(digests), self._reader.openings
        return ChunksCursor(self._inner.cursor(by_value), self._digests)

    def _key(self, chunk: int) -> int:
        return checks.short_hash(self._plan.chunk_format.chunks[chunk].name)

    def _verify(self) -> None:
        """Check the chunks that were being read, as far as they are still needed."""
        self._look_ahead(self._look)
        for chunk in self._needed_until:
            key = self._key(chunk)
            if checks.holds(self._digests, key) and checks.differs(self._digests, key, self._reader.digest(chunk)):
                raise checks.other_data(f"shard {self._plan.chunk_format.chunks[chunk].name!r}")

    def _look_ahead(self, count: int) -> None:
        references = chain.from_iterable(self._scout.take(count, []).runs())
        seen = {each >> ROW_BITS: place for place, each in enumerate(references, self._scouted + 1)}
        for chunk in seen:
            self._reader.expect(chunk)
        self._needed_until |= seen
        self._scouted += count
        self._next_release = 0
