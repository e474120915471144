"""Mosaic's MDS shards. Its readers decode; its shared memory, threads and eviction are never used."""

import copy
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resumable.errors import OptionError, UnsupportedSourceError
from resumable.order.chance import digest
from resumable.sources.base import Options, Source
from resumable.sources.chunk_reader import Chunk, Read
from resumable.sources.chunked import cache_for, chunked_source, origin_of
from resumable.sources.mix import mixed_source

DOWNLOAD_TIMEOUT = 60

# Attributes that live in shared memory or hold threads. `__del__` would write to the first.
_SHARED = (
    "_locals_shm",
    "_shared_barrier",
    "_next_epoch",
    "_cache_usage",
    "_shard_states",
    "_cache_filelock",
    "_resume_shm",
    "_iterator",
    "_executor",
    "_event",
)


class _Folder(NamedTuple):
    path: str
    copied: bool  # whether it is the remote of a stream, and so read through the cache even if it is local
    validate_hash: str | None
    timeout: float


@dataclass(frozen=True)
class MDSFolder:
    folder: _Folder
    shards: list[Any]
    shuffle: bool
    seed: int


def open_mds(
    path: str | os.PathLike[str],
    *,
    shuffle: bool = False,
    seed: int = 0,
    validate_hash: str | None = None,
    allow_unsafe_types: bool = False,
) -> MDSFolder:
    """An MDS folder, local or remote, as a source for `ResumableDataset` or `mix`.

    It does without Mosaic's constructor, whose shared memory outlives a killed job and blocks the next.
    """
    try:
        from streaming.base.format import reader_from_json
    except ImportError as error:
        raise UnsupportedSourceError(f"open_mds needs the package mosaicml-streaming ({error}).") from error
    path = str(path) if "://" in str(path) else os.path.abspath(path)
    folder = _Folder(path, "://" in path, validate_hash, DOWNLOAD_TIMEOUT)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            index = json.loads(_download(os.path.join(path, "index.json"), folder, Path(scratch)))
        shards = [reader_from_json(path, None, entry) for entry in index["shards"]]
    except Exception as error:
        raise UnsupportedSourceError(
            f"{path} has no readable MDS index ({error!r}). Pass the folder that holds MDSWriter's index.json."
        ) from error
    for shard in shards:
        shard.validate(allow_unsafe_types)
    return MDSFolder(folder, shards, shuffle, seed)


def adapt(source: Any, options: Options) -> Source | None:
    import streaming

    if isinstance(source, MDSFolder):
        library = _Mosaic(source.shards, [source.folder] * len(source.shards), None)
        cache = cache_for(library, options, None, None)
        return chunked_source(library, range(len(source.shards)), cache, options, source.shuffle, source.seed)
    if not isinstance(source, streaming.StreamingDataset):
        return None
    if type(source).__iter__ is not streaming.StreamingDataset.__iter__:
        raise UnsupportedSourceError(
            f"{type(source).__name__} overrides __iter__, which would never run: the order is ours. Move that "
            "code into __getitem__."
        )
    try:
        if (source.replication or 1) > 1:
            raise UnsupportedSourceError("Leave out replication=, and pass the data-parallel ranks as group=.")
        if "per_stream" in source.batching_method and len(source.streams) > 1:
            raise UnsupportedSourceError('Use batching_method="random" or "stratified": a batch mixes the streams.')
        overrides = any(
            getattr(type(source), name) is not getattr(streaming.StreamingDataset, name)
            for name in ("__getitem__", "get_item")
        )
        return _streams(source, options, overrides)
    except AttributeError as error:
        raise UnsupportedSourceError(
            f"mosaicml-streaming {streaming.__version__} lacks what we build on ({error}). Install 0.13, or use "
            "open_mds."
        ) from error


def _streams(dataset: Any, options: Options, overrides: bool) -> Source:
    folders = [
        _Folder(
            os.path.join(stream.remote or os.path.abspath(stream.local), stream.split),
            stream.remote not in (None, stream.local),
            stream.validate_hash,
            stream.download_timeout,
        )
        for stream in dataset.streams
    ]
    library = _Mosaic(
        dataset.shards, [folders[each] for each in dataset.stream_per_shard], dataset if overrides else None
    )
    own_cache = next(
        (stream.local for stream, folder in zip(dataset.streams, folders, strict=True) if folder.copied), None
    )
    cache = cache_for(library, options, own_cache, dataset.cache_limit)
    members, weights = {}, {}
    for place, stream in enumerate(dataset.streams):
        if rows := int(stream.choose):
            numbers = np.flatnonzero(dataset.stream_per_shard == place).tolist()
            source = chunked_source(library, numbers, cache, options, dataset.shuffle, dataset.shuffle_seed, rows)
            members[f"{place:02}"], weights[f"{place:02}"] = source, rows
    if len(members) == 1:
        return members.popitem()[1]
    return mixed_source(members, weights, "each", options.seed_or(dataset.shuffle_seed))


def _download(origin: str, folder: _Folder, scratch: Path) -> bytes:
    from streaming.base.storage.download import CloudDownloader

    CloudDownloader.direct_download(origin, str(scratch / "download"), folder.timeout)
    return (scratch / "download").read_bytes()


class _Mosaic:
    def __init__(self, shards: Sequence[Any], folders: Sequence[_Folder], subclassed: Any) -> None:
        self._shards, self._folders = shards, folders
        self._files = []
        self.chunks = []
        self.draws = subclassed is not None
        self._dataset = copy.copy(subclassed)
        if self.draws:
            for name in _SHARED:
                vars(self._dataset).pop(name, None)
            self._dataset._shard_access_times = {}
            self._offsets = subclassed.sample_offset_per_shard.tolist()
        for shard, folder in zip(shards, folders, strict=True):
            if type(shard).__name__ != "MDSReader":
                raise UnsupportedSourceError(f"Only MDS shards are supported, not those of a {type(shard).__name__}.")
            if folder.validate_hash and folder.validate_hash not in shard.hashes:
                raise OptionError(f"The shards have no {folder.validate_hash} hash. Choose from {shard.hashes}.")
            raw = shard.raw_data
            in_place = not folder.copied and (
                not shard.zip_data or os.path.exists(origin_of(folder.path, raw.basename))
            )
            file = raw if in_place else shard.zip_data or raw
            origin = origin_of(folder.path, file.basename)
            written = os.path.getmtime(origin) if not in_place and os.path.exists(origin) else None
            version = digest([file.bytes, file.hashes, folder.validate_hash, written])
            self._files.append(file)
            self.chunks.append(Chunk(raw.basename, 0, shard.samples, raw.bytes, origin, in_place, version))

    def fetch(self, chunk: int, scratch: Path) -> bytes:
        from streaming.base.compression import decompress

        data = _download(self.chunks[chunk].origin, self._folders[chunk], scratch)
        self._check(chunk, data)
        return decompress(self._shards[chunk].compression, data)

    def open(self, chunk: int, path: str) -> Callable[[int], Any]:
        if self.chunks[chunk].in_place and self._folders[chunk].validate_hash:
            self._check(chunk, Path(path).read_bytes())
        return _OpenShard(path, self._shards[chunk]).sample

    def items(self, read: Read) -> Read:
        if not self.draws:
            return read
        dataset = copy.copy(self._dataset)
        dataset.shards = _Indexed(lambda shard: _Indexed(partial(read, int(shard))))
        return lambda chunk, row: dataset[self._offsets[chunk] + row]

    def _check(self, chunk: int, data: bytes) -> None:
        from streaming.base.hashing import get_hash

        file, algorithm = self._files[chunk], self._folders[chunk].validate_hash
        if len(data) != file.bytes:
            raise OSError(f"it has {len(data)} bytes, and the index says {file.bytes}")
        if algorithm and get_hash(algorithm, data) != file.hashes[algorithm]:
            raise OSError(f"its {algorithm} hash differs from the index's")


class _OpenShard:
    """Mosaic's reader opens the file for each sample. This keeps it open, and leaves the decoding to it."""

    def __init__(self, path: str, reader: Any) -> None:
        self._descriptor = -1
        self._descriptor = os.open(path, os.O_RDONLY)
        self._decode = reader.decode_sample
        self._offsets = np.frombuffer(self._bytes(4, 4 * (reader.samples + 2)), np.uint32).tolist()

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def sample(self, row: int) -> Any:
        return self._decode(self._bytes(self._offsets[row], self._offsets[row + 1]))

    def _bytes(self, start: int, stop: int) -> bytes:
        data = os.pread(self._descriptor, stop - start, start)
        if len(data) < stop - start:
            raise OSError("The shard has become shorter while it was open.")
        return data


class _Indexed:
    def __init__(self, get: Callable[[int], Any]) -> None:
        self._get = get

    def __getitem__(self, index: int) -> Any:
        return self._get(index)
