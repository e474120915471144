"""From a pipeline's leaf to its shards, each of the kind that suits its format."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

from datasets import Dataset, DownloadConfig
from datasets.utils.file_utils import _prepare_path_and_storage_options
from fsspec.compression import compr

from resumable.formats.rules import Rules
from resumable.sources.generated import FirstRows
from resumable.sources.huggingface import csv, lines, names, parquet, tars
from resumable.sources.huggingface.nodes import Node
from resumable.sources.huggingface.shards import FileShard, LeafShard, TableShard, builder_of, is_generator
from resumable.sources.names import describe_arguments, names_of_files, plain_names, relative
from resumable.storage.files import Location
from resumable.storage.hub import Commits
from resumable.storage.retry import Retrier
from resumable.streams.shards.shard import Shard

_FILE_LISTS = ("files_iterables", "files", "tar_paths")


def leaf_shards(leaf: Node, order: list[int], rules: Rules) -> list[Shard]:
    """Return the leaf's shards. `order` lists their indices in the leaf's lists."""
    if getattr(leaf, "generate_tables_fn", None) is Dataset._generate_tables_from_shards:
        return [TableShard(leaf.kwargs["shards"][index], f"part {place}") for place, index in enumerate(order)]
    if type(builder_of(leaf)).__name__ == "Lance" and (fragments := leaf.kwargs.get("fragments")):
        order = sorted(order, key=lambda index: fragments[index]._ds.uri)  # its builder lists the datasets from a set
    lists = [values for values in leaf.kwargs.values() if isinstance(values, list) and values]
    builder = builder_of(leaf)
    if not lists and not (is_generator(builder) and rules.checks_on_proof):
        lists = [[value] for value in leaf.kwargs.values()]
    located = next((values for values in lists if all(names.location(values[index]) for index in order)), None)
    paths: list[Any] = [names.location(located[index]) for index in order] if located else [None] * len(order)
    described = [""] * len(order)
    if not all(paths) or is_generator(builder):
        shard_lists = {name: values for name, values in leaf.kwargs.items() if isinstance(values, list)}
        described = describe_arguments(shard_lists, order, rules, names.plain)
    labels = _labels(leaf, paths, rules)
    shards = []
    for index, (shown, recorded, earlier), path, arguments in zip(order, labels, paths, described, strict=True):
        shard = LeafShard(leaf, builder, index, shown, path, arguments)
        shard.recorded_name = recorded
        shard.earlier_names = earlier
        shards.append(shard)
    if is_generator(builder):
        samplers = (FirstRows((shard.identity(), shard.examples) for shard in shards),)
        for shard in shards:
            shard.samplers = samplers
    listed = next((leaf.kwargs[key] for key in _FILE_LISTS if isinstance(leaf.kwargs.get(key), list)), None)
    if not listed or not all(paths) or is_generator(builder):
        return list(shards)
    files = zip(shards, order, paths, strict=True)
    commits = Commits(Retrier(logs=True))
    return [_file_shard(shard, index, path, listed[index], commits) for shard, index, path in files]


def _labels(leaf: Node, paths: list[Any], rules: Rules) -> Iterable[tuple[str, str, tuple[str, ...]]]:
    """Return the fields of each shard's `ShardName`."""
    if not all(paths):
        parts = [f"part {place}" for place in range(len(paths))]
        return zip(parts, parts, repeat(_earlier_lone_names(leaf)))
    return names_of_files(paths, rules) if is_generator(builder_of(leaf)) else plain_names(relative(paths))


def _earlier_lone_names(leaf: Node) -> tuple[str, ...]:
    """Return the name that format 4 and earlier used for a generator without lists: its first string argument."""
    if leaf.num_shards > 1:
        return ()
    return tuple(relative([text for value in leaf.kwargs.values() if (text := names.location(value))][:1]))


def _file_shard(plain: LeafShard, index: int, path: str, listed: Any, commits: Commits) -> Shard:
    """Choose the class of shard that reads this file best."""
    url = str(names.plain(listed))
    builder = plain.builder
    arguments = (plain.leaf, builder, index, plain.name, path)
    location = _location(url, builder)
    location = location and location.pinned(commits)
    if parquet.is_plain_parquet(builder):
        return parquet.ParquetShard(*arguments).at(
            location if location and not location.compression else _chained(url, builder)
        )
    if not location or not plain.runs_no_user_code:
        return plain
    if tars.is_plain_tar(builder, path):
        shard: FileShard = tars.TarShard(*arguments)
        shard.may_vary = False
    elif lines.is_line_format(builder):
        shard = lines.LineShard(*arguments)
    else:
        shard = (csv.CsvShard if csv.is_plain_csv(builder) else FileShard)(*arguments)
    shard.reads_ahead = not shard.may_vary and (location.remote or bool(location.compression))
    return shard.at(location)


def _location(url: str, builder: Any) -> Location | None:
    """Return the file's location, or None for a file inside an archive."""
    *outer, inner = url.split("::")
    compression = outer[0].partition("://")[0] if outer else None
    if len(outer) > 1 or compression == "zip" or compression not in compr:
        return None
    if "://" not in inner:
        return Location(inner, None, compression)
    chained = _chained(inner, builder)
    return Location(chained.url, (chained.options or {}).get(chained.url.partition("://")[0]), compression)


def _chained(url: str, builder: Any) -> Location:
    """Return a location with the token and the storage options that the dataset was loaded with."""
    config = DownloadConfig(token=builder.token, storage_options=builder.storage_options or {})
    return Location(*_prepare_path_and_storage_options(url, download_config=config))


def shared_arguments(leaf: Node) -> list[str]:
    """Describe the generator arguments that all shards share, for the fingerprint."""
    if not is_generator(builder_of(leaf)):
        return []
    return [names.describe({name: value for name, value in leaf.kwargs.items() if not isinstance(value, list)})]


def row_filter(leaf: Node) -> str | None:
    """Describe Parquet's `filters=`, which changes the numbering of the rows."""
    filters = getattr(getattr(builder_of(leaf), "config", None), "filters", None)
    return None if filters is None else _stable(filters)


def _stable(value: Any) -> str:
    if isinstance(value, list | tuple | set | frozenset):
        parts = list(map(_stable, value))
        return f"[{', '.join(sorted(parts) if isinstance(value, set | frozenset) else parts)}]"
    return str(value)
