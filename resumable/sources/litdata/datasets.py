"""litdata's datasets and their options. Its threads, locks and eviction are never used."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import litdata

from resumable.errors import UnsupportedSourceError
from resumable.order.recipes import fixed_recipe
from resumable.sources import upstream_options
from resumable.sources.base import Options, OwnEpoch, Source, mixed_source
from resumable.sources.chunked.source import cache_for, chunked_source
from resumable.streams.mixing.mixture import Until
from resumable.streams.mixing.sequence import Repeated

_MOVED = "litdata {} lacks what resumable needs ({}). Install litdata 0.2.78, or upgrade resumable."

try:
    from litdata.streaming.cache import _resolve_max_cache_size
    from litdata.utilities.dataset_utilities import get_default_cache_dir

    from resumable.sources.litdata.chunks import LitdataChunks
except ImportError as error:
    raise UnsupportedSourceError(_MOVED.format(litdata.__version__, error)) from error

ARGUMENTS = {
    *("input_dir", "cache_dir", "item_loader", "shuffle", "seed", "serializers", "max_cache_size", "subsample"),
    *("encryption", "storage_options", "session_options", "index_path", "transform", "allow_pickle"),
    # These steer only litdata's own reading, order or state.
    *("drop_last", "max_pre_download", "force_override_state_dict", "num_canonical_nodes", "batch_decode"),
    *("item_shuffle_window", "window_direct_io"),
}
COMBINED_ARGUMENTS = {
    *("datasets", "seed", "weights", "iterate_over_all", "exhaustion_policy", "max_repeats", "max_cache_size"),
    *("weight_mode", "tokens_per_byte", "tokens_per_sample", "tokenizer", "calibration_samples"),
    *("batching_method", "weight_schedule"),  # refused, unless they are the default
    *("force_override_state_dict", "rng_mode", "num_lanes", "world_size", "global_rank", "lane_policy"),
}


def adapt(dataset: Any, options: Options) -> Source | None:
    if isinstance(dataset, litdata.ParallelStreamingDataset):
        raise UnsupportedSourceError(
            "A ParallelStreamingDataset pairs rows by their place in its own order, which cannot be kept. Write "
            "the pairs as one dataset, or give each source a loader of its own."
        )
    kinds = (litdata.StreamingDataset, litdata.CombinedStreamingDataset)
    base: Any = next((kind for kind in kinds if isinstance(dataset, kind)), None)
    if not base:
        return None
    for method in ("__iter__", "__next__"):
        if getattr(type(dataset), method, None) is not getattr(base, method, None):
            raise UnsupportedSourceError(
                f"{type(dataset).__name__} overrides {method}, which would never run: resumable sets the order. "
                "Move that code into __getitem__ or transform=."
            )
    try:
        source = _single(dataset, options) if base is kinds[0] else _combined(dataset, options)
    except AttributeError as error:
        raise UnsupportedSourceError(_MOVED.format(litdata.__version__, error)) from error
    upstream_options.refuse_unknown_options(dataset, base, ARGUMENTS if base is kinds[0] else COMBINED_ARGUMENTS)
    return source


def _single(dataset: Any, options: Options) -> Source:
    watch = partial(_watch, dataset, dataset.shuffle)
    watch()
    chunks = LitdataChunks(dataset)
    folder = str(options.cache_dir or dataset.cache_dir.path or get_default_cache_dir())
    cache = cache_for(chunks, options, folder, _resolve_max_cache_size(dataset.max_cache_size, folder))
    cache = replace(cache, is_private=not (options.cache_dir or dataset.cache_dir.path))
    source = chunked_source(chunks, range(len(chunks.chunks)), cache, options, dataset.shuffle, dataset.seed)
    return replace(source, epochs=(OwnEpoch(_CurrentEpoch(dataset), dataset.current_epoch),), watches=(watch,))


class _CurrentEpoch:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __int__(self) -> int:
        return cast(int, self._dataset.current_epoch)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # a worker needs no copy of the dataset


def _watch(dataset: Any, shuffled: bool) -> None:
    if dataset._state_dict:
        upstream_options.refuse_loaded_position(dataset)
    if dataset.shuffle != shuffled:
        raise UnsupportedSourceError("set_shuffle was called after the dataset was wrapped. Call it before.")


def _watch_weights(dataset: Any, weights: list[float]) -> None:
    scheduler = getattr(dataset, "_get_weight_scheduler", lambda: None)()
    if getattr(dataset, "_weight_schedule", None) is not None or scheduler is not None or dataset._weights != weights:
        raise UnsupportedSourceError(
            "The weights of this CombinedStreamingDataset change while it is read, which no state records. Give fixed "
            'weights, and resume with other ones under ResumableDataset(on_change="continue").'
        )


def _combined(dataset: Any, options: Options) -> Source:
    if dataset._batching_method != "stratified":
        raise UnsupportedSourceError('Only batching_method="stratified" is supported: a batch mixes the sources.')
    watch = partial(_watch_weights, dataset, list(dataset._weights))
    watch()
    follows = options.rules.follows_exhaustion_policy
    usual: Until = "each" if dataset._iterate_over_all else "first"
    until, passes = _ending(dataset) if follows else (usual, None)
    named = getattr(dataset, "_has_named_sources", False)
    names = dataset._source_names if named and follows else [f"{place:02}" for place in range(len(dataset._datasets))]
    # Weights that it took from lengths depend on the ranks that it happened to find, so the rows are counted again.
    lengths = [len(member) for member in dataset._datasets]
    by_length = all(
        math.isclose(size / sum(lengths), share) for size, share in zip(lengths, dataset._weights, strict=True)
    )
    recounts = dataset._iterate_over_all and (by_length or not follows or not hasattr(dataset, "_weight_mode"))
    members = {}
    weights = {}
    for place, (name, member, weight) in enumerate(zip(names, dataset._datasets, dataset._weights, strict=True)):
        source = adapt(member, options)
        assert source
        if weight := source.plan.count(0, 1) if recounts else weight:
            if passes and passes[place] != 1:
                settings = source.settings._replace(passes=passes[place] or 0)
                source = replace(source, plan=Repeated(source.plan, passes[place]), settings=settings)
            members[name] = source
            weights[name] = weight
    mixed = mixed_source(members, fixed_recipe(weights), until, options.seed_or(dataset._seed))
    return replace(mixed, watches=(*mixed.watches, watch))


def _ending(dataset: Any) -> tuple[Until, list[int | None]]:
    """Return when the mixture ends, and each source's number of passes. None means no limit."""
    usual = ["redistribute" if dataset._iterate_over_all else "stop"] * len(dataset._datasets)
    policies = getattr(dataset, "_exhaustion_policies", usual)
    limits = getattr(dataset, "_max_repeats", [None] * len(usual))
    passes = [
        1 if "repeat" not in policy else None if limit is None else 1 + limit
        for policy, limit in zip(policies, limits, strict=True)
    ]
    if "stop" not in policies:
        return "each", passes
    if any(policy != "stop" and count for policy, count in zip(policies, passes, strict=True)):
        raise UnsupportedSourceError(
            'The exhaustion_policy "stop" cannot be kept beside sources that run out without stopping. Let the others '
            'repeat without max_repeats, or use "stop" for all or for none.'
        )
    return "first", passes
