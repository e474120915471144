"""From the index of a list of chunks to a source."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from resumable.errors import OptionError, UnsupportedSourceError
from resumable.order.rng import digest
from resumable.order.windows import USUAL_OPEN_SHARDS
from resumable.sources.base import Appended, Options, Source, shuffle_settings
from resumable.sources.chunked.fetching import Chunked
from resumable.sources.chunked.reader import ChunkFormat
from resumable.sources.chunked.references import ChunkSample, References
from resumable.state.settings import Contents, Settings
from resumable.storage import cache
from resumable.storage.cache import Cache
from resumable.streams.base import Plan
from resumable.streams.mixing.sequence import Chained, Repeated
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled

LARGEST_DEFAULT_BUFFER = 10_000
FURTHEST_LOOK = 100_000  # rows


class EpochSize(NamedTuple):
    """The rows in an epoch, reached by repeating or omitting rows. With `fixed`, each epoch omits the same rows."""

    rows: int
    fixed: bool = False


def origin_of(folder: str, name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise UnsupportedSourceError(
            f"The index of {folder} names the chunk {name!r}, which lies outside the dataset. Write it again."
        )
    path, mark, query = folder.partition("?") if "://" in folder else (folder, "", "")
    return f"{os.path.join(path, name)}{mark}{query}"


def cache_for(chunk_format: ChunkFormat, options: Options, folder: str | None, size: int | None) -> Cache:
    root = Path(options.cache_dir or folder or cache.default_folder()).expanduser().resolve() / cache.FOLDER
    for source in {os.path.dirname(chunk.origin) for chunk in chunk_format.chunks if not chunk.in_place}:
        if os.path.isdir(source) and root.is_relative_to(Path(source).resolve()):
            raise OptionError(f"The cache {root} lies inside the source {source}. Pass a cache_dir outside it.")
    return Cache(root, options.cache_size or size or cache.default_size(root), not (options.cache_dir or folder))


def chunked_source(
    chunk_format: ChunkFormat,
    numbers: Sequence[int],
    store: Cache,
    options: Options,
    shuffled: bool,
    own_seed: int | None,
    epoch_size: EpochSize | None = None,
) -> Source:
    """Return a source over some of a format's chunks."""
    chunks = [chunk_format.chunks[number] for number in numbers]
    total = sum(chunk.stop - chunk.start for chunk in chunks)
    typical = -(-total // max(1, len(chunks)))
    # A larger window would only keep more chunks in the cache at once.
    own_buffer = min(LARGEST_DEFAULT_BUFFER, typical * (options.open_shards or USUAL_OPEN_SHARDS))
    shuffle = options.shuffle(own_buffer if shuffled else 0, own_seed or 0)
    seed = options.seed_or(own_seed or 0)
    derived = options.shuffle_buffer is None
    shards = [References(number, chunk) for number, chunk in zip(numbers, chunks, strict=True)]
    sharded = partial(Sharded, shuffle=shuffle, widens=False, derives_buffer=derived)  # an open chunk takes cache room
    plan: Plan = sharded(list(map(Entry, shards)))
    wanted, fixed = epoch_size or EpochSize(total)
    if wanted != total:
        rest = sharded(list(map(Entry, shards)), limit=wanted % total)
        if options.rules.samples_across_shards and wanted % total:
            rest = sharded(list(map(Entry, ChunkSample(shards, wanted % total, seed, fixed).shards())))
        plan = Chained([Repeated(plan, wanted // total), rest])
    if shuffle:
        plan = Shuffled(plan, shuffle.buffer, seed, derives_size=derived)
    look = min(FURTHEST_LOOK, max(typical, shuffle.buffer if shuffle else 0))
    layout = [(chunk.name, chunk.start, chunk.stop, chunk.size) for chunk in chunks]
    settings = shuffle_settings(seed, shuffle, Contents(wanted, "rows", digest(layout)))
    samples = bool(total and wanted % total)
    if samples and fixed and options.rules.samples_across_shards:
        settings = settings._replace(sampling="fixed")
    return Source(
        Chunked(plan, chunk_format, store, look),
        seed,
        len(chunks),
        settings,
        names_seed=own_seed is not None,
        appended_since=partial(_appended_since, layout) if wanted == total else None,
    )


def _appended_since(layout: list[tuple[str, int, int, int]], earlier: Settings) -> Appended | None:
    for count, rows in enumerate(accumulate(stop - start for _, start, stop, _ in layout), 1):
        if earlier.source and earlier.source.size == rows and earlier.source.digest == digest(layout[:count]):
            return Appended(len(layout) - count)
    return None
