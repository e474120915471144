"""Mosaic's StreamingDataset and its options. Its shared memory, threads and eviction are never used."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import streaming

from resumable.errors import UnsupportedSourceError
from resumable.order.recipes import fixed_recipe
from resumable.sources import upstream_options
from resumable.sources.base import Options, Source, mixed_source
from resumable.sources.chunked.source import EpochSize, cache_for, chunked_source
from resumable.sources.mosaic.shards import Folder, MosaicShards

STREAM_ARGUMENTS = {
    *("remote", "local", "split", "proportion", "repeat", "choose"),
    *("download_retry", "download_timeout", "validate_hash", "keep_zip"),
}
ARGUMENTS = {
    *STREAM_ARGUMENTS,
    *("streams", "epoch_size", "cache_limit", "sampling_method", "shuffle", "shuffle_seed", "allow_unsafe_types"),
    *("stream_name", "stream_config"),
    *("batching_method", "replication"),  # some values are refused
    # These steer only Mosaic's own reading or order.
    *("predownload", "sampling_granularity", "partition_algo", "num_canonical_nodes", "batch_size"),
    *("shuffle_algo", "shuffle_block_size"),
}


def adapt(source: Any, options: Options) -> Source | None:
    if not isinstance(source, streaming.StreamingDataset):
        return None
    if type(source).__iter__ is not streaming.StreamingDataset.__iter__:
        raise UnsupportedSourceError(
            f"{type(source).__name__} overrides __iter__, which would never run: resumable sets the order. Move "
            "that code into __getitem__."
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
        adapted = _streams(source, options, overrides)
    except AttributeError as error:
        raise UnsupportedSourceError(
            f"mosaicml-streaming {streaming.__version__} lacks what resumable needs ({error}). Install 0.13, or "
            "use open_mds."
        ) from error
    _watch(source)
    upstream_options.refuse_unknown_options(source, streaming.StreamingDataset, ARGUMENTS)
    for stream in source.streams:
        upstream_options.refuse_unknown_options(stream, streaming.Stream, STREAM_ARGUMENTS)
    return replace(adapted, watches=(partial(_watch, source),))


def _watch(dataset: Any) -> None:
    if getattr(dataset, "_resume_shm", None):
        upstream_options.refuse_loaded_position(dataset)


def _streams(dataset: Any, options: Options, overrides: bool) -> Source:
    folders = [
        Folder(
            os.path.join(stream.remote or os.path.abspath(stream.local), stream.split),
            stream.remote not in (None, stream.local),
            stream.validate_hash,
            stream.download_timeout,
            1 + stream.download_retry,
        )
        for stream in dataset.streams
    ]
    shards = MosaicShards(
        dataset.shards, [folders[entry] for entry in dataset.stream_per_shard], dataset if overrides else None
    )
    copied = (stream for stream, folder in zip(dataset.streams, folders, strict=True) if folder.copied)
    # Without `local=`, Mosaic takes a folder that every user may read.
    own_cache = next((entry.local for entry in copied if entry.local != entry._get_temporary_directory()), None)
    cache = cache_for(shards, options, own_cache, dataset.cache_limit)
    members = {}
    weights = {}
    for place, stream in enumerate(dataset.streams):
        if rows := int(stream.choose):
            size = EpochSize(rows, fixed=dataset.sampling_method == "fixed")
            numbers = np.flatnonzero(dataset.stream_per_shard == place).tolist()
            source = chunked_source(shards, numbers, cache, options, dataset.shuffle, dataset.shuffle_seed, size)
            members[f"{place:02}"] = source
            weights[f"{place:02}"] = rows
    if len(members) == 1:
        return members.popitem()[1]
    return mixed_source(members, fixed_recipe(weights), "each", options.seed_or(dataset.shuffle_seed))
