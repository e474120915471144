"""From a `WebDataset` or `DataPipeline` to a plan. All private names of webdataset are used here."""

import inspect
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from webdataset import DataPipeline, cache, compat, filters, handlers, shardlists, tariterators

from resumable.errors import UnsupportedSourceError
from resumable.order.rng import digest
from resumable.sources import names
from resumable.sources.base import Options, Source, shuffle_settings
from resumable.sources.webdataset.shards import Stage, TarOptions, WebShard
from resumable.sources.webdataset.stages import LaneLimit, WebStages
from resumable.state.settings import Contents
from resumable.streams.base import Plan
from resumable.streams.mixing.sequence import Repeated
from resumable.streams.rows.views import AsStored
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded

# The lanes do the work of these.
_REPLACED = (shardlists.split_by_node, shardlists.split_by_worker, shardlists.single_node_only, compat.check_empty)
_ROW_WISE = (
    *(filters._map, filters._map_dict, filters._map_tuple, filters._decode, filters._xdecode, filters._associate),
    *(filters._select, filters._rsample, filters._to_tuple, filters._rename, filters._rename_keys),
    filters._extract_keys,
)


@dataclass
class _Parsed:
    """What a pipeline's stages amount to."""

    shuffle_buffer: int = 0  # 1 if only the shards are shuffled
    seed: int | None = None
    opening: list[Any] = field(default_factory=list)  # the stages from URLs to members
    tar: TarOptions | None = None
    runs: list[tuple[list[Stage], int]] = field(default_factory=list)  # stages, and how many rows make one of theirs

    def add(self, stage: Any) -> None:
        function = getattr(stage, "f", stage)
        arguments = _arguments_of(stage)
        if arguments.get("handler") in (handlers.ignore_and_stop, handlers.warn_and_stop):
            raise _refusal(f"The handler {arguments['handler'].__name__}", "Use one that continues or raises.")
        if function is filters._shuffle or isinstance(stage, filters.detshuffle):
            self._add_shuffle(arguments or vars(stage))
        elif function in _REPLACED and (not self.tar or function is compat.check_empty):
            return
        elif not self.tar:
            self._add_opening(stage, function, arguments)
        elif function is filters._batched:
            self.runs.append(([stage], arguments["batchsize"]))
        elif function not in _ROW_WISE:
            raise _unknown(function)
        elif self.runs and self.runs[-1][1] == 1:
            self.runs[-1][0].append(stage)
        else:
            self.runs.append(([stage], 1))

    def _add_shuffle(self, arguments: dict[str, Any]) -> None:
        if any(rows_in > 1 for _, rows_in in self.runs):
            raise _refusal("A shuffle after batched", "Move it before batched.")
        size = arguments["bufsize"] if self.tar else min(1, arguments["bufsize"])
        self.shuffle_buffer = max(self.shuffle_buffer, size)
        self.seed = self.seed if arguments["seed"] is None else int(arguments["seed"])

    def _add_opening(self, stage: Any, function: Any, arguments: dict[str, Any]) -> None:
        if function is tariterators.tarfile_samples:
            handler = arguments.pop("handler")
            self.add(filters.FilterFunction(tariterators.url_opener, handler=handler))
            self.add(filters.FilterFunction(tariterators.tar_file_expander, handler=handler, **arguments))
            self.add(filters.FilterFunction(tariterators.group_by_keys, handler=handler))
        elif function is tariterators.group_by_keys and len(self.opening) == 2:
            opener, expander = self.opening
            chosen = _arguments_of(expander)
            files = partial(_chained, opener, expander)
            cached = files if isinstance(opener, cache.FileCache) else None
            self.tar = TarOptions(cached, files, stage, *map(chosen.get, TarOptions._fields[3:]))  # type: ignore[arg-type]
        elif isinstance(stage, cache.StreamingOpen | cache.FileCache) or function in (
            tariterators.url_opener,
            tariterators.tar_file_expander,
        ):
            self.opening.append(stage)
        else:
            raise _unknown(function)


def adapt(pipeline: Any, options: Options) -> Source | None:
    if not type(pipeline).__iter__.__module__.startswith("webdataset."):
        return None  # the user's own class
    if not isinstance(pipeline, DataPipeline):
        raise _refusal(type(pipeline).__name__, "Pass a WebDataset or a DataPipeline, and combine several with mix().")
    shard_list, *stages = pipeline.pipeline
    is_resampled = type(shard_list) is shardlists.ResampledShards and shard_list.nshards == sys.maxsize
    if type(shard_list) is not shardlists.SimpleShardList and not is_resampled:
        raise _refusal(
            f"A pipeline that starts with this {type(shard_list).__name__}",
            "Start with a list of shards or an endless ResampledShards. ResumableDataLoader replaces WebLoader.",
        )
    parsed = _Parsed(shuffle_buffer=int(shard_list.seed is not None), seed=getattr(pipeline, "seed", None))
    for stage in stages:
        parsed.add(stage)
    if not parsed.tar:
        raise _refusal("A pipeline that reads no samples", "Add tarfile_to_samples().")

    shard_names = names.names_of_files(shard_list.urls, options.rules)
    entries = [
        Entry(WebShard(url, name, parsed.tar, options.retry_timeout))
        for url, name in zip(shard_list.urls, shard_names, strict=True)
    ]
    seed = options.seed_or(0)
    shuffle = options.shuffle(parsed.shuffle_buffer)
    plan: Plan = Sharded(entries, shuffle)
    plan = Repeated(plan, None) if is_resampled else plan
    plan = Decoded(Shuffled(plan, shuffle.buffer, seed) if shuffle else plan, AsStored())
    for number, (run, rows_in) in enumerate(parsed.runs):
        plan = WebStages(plan, run, number, rows_in)
    if pipeline.repetitions != 1:
        if not is_resampled:
            plan = Repeated(plan, None if pipeline.repetitions == sys.maxsize else pipeline.repetitions)
        plan = LaneLimit(plan, pipeline.nsamples) if pipeline.nsamples > 0 else plan
    contents = Contents(len(entries), "shards", digest([name.recorded for name in shard_names]))
    own_seed = None if parsed.seed is None else int(parsed.seed)
    return Source(plan, seed, len(entries), shuffle_settings(seed, shuffle, contents), default_seed=own_seed)


def _arguments_of(stage: Any) -> dict[str, Any]:
    """Return the arguments of one of webdataset's filters by name, with their defaults and without its input."""
    if not isinstance(stage, filters.FilterFunction) or not inspect.isfunction(stage.f):
        return {}
    bound = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _chained(first: Stage, second: Stage, urls: Any) -> Any:
    return second(first(urls))


def _unknown(stage: Any) -> UnsupportedSourceError:
    name = getattr(stage, "__name__", type(stage).__name__).lstrip("_")
    return _refusal(
        f"The stage {name}",
        "Use row-wise stages such as map and select, or move the work into Pipeline(dataset).stateful().",
    )


def _refusal(what: str, remedy: str) -> UnsupportedSourceError:
    return UnsupportedSourceError(f"{what} cannot be resumed in a webdataset pipeline. {remedy}")
