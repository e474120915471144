"""Mosaic's StreamingDataset, and MDS folders. Its shared memory, threads and eviction are never used."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from resumable.errors import UnsupportedSourceError
from resumable.sources.base import Options, Source
from resumable.sources.chunked import cache_for, chunked_source
from resumable.sources.mix import mixed_source
from resumable.sources.mosaic_shards import Folder, MosaicShards, download

DOWNLOAD_TIMEOUT = 60


@dataclass(frozen=True)
class MDSFolder:
    folder: Folder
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
    folder = Folder(path, "://" in path, validate_hash, DOWNLOAD_TIMEOUT)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            index = json.loads(download(os.path.join(path, "index.json"), folder, Path(scratch)))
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
        library = MosaicShards(source.shards, [source.folder] * len(source.shards), None)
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
        Folder(
            os.path.join(stream.remote or os.path.abspath(stream.local), stream.split),
            stream.remote not in (None, stream.local),
            stream.validate_hash,
            stream.download_timeout,
        )
        for stream in dataset.streams
    ]
    library = MosaicShards(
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
