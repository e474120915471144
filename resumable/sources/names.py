"""Names for shards. They make up the fingerprint, so they must survive a moved folder."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import xxhash

from resumable.order.rules import Rules
from resumable.streams.shards.file_tables import common_root, without_query

LONGEST_NAME = 120


def location(value: Any) -> str | None:
    """The path or URL of a file, without the protocols that unpack it."""
    return os.fspath(value).rpartition("::")[2] if isinstance(value, str | os.PathLike) else None


def relative(locations: list[str]) -> list[str]:
    """Without the folder that all share."""
    paths = list(map(without_query, locations))
    folder = len(common_root(paths))
    return [path[folder:] for path in paths]


def _last_part(path: str) -> str:
    return os.path.basename(path.rstrip("/"))


def _fields(value: Any) -> Any:
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value


def describe(value: Any, plain: Callable[[Any], Any] = _fields, shorten: Callable[[str], str] = _last_part) -> str:
    """A value in words that are the same in every process.

    `plain` turns a library's objects into plain ones, and `shorten` takes off what may differ when a folder has moved.
    """
    value = plain(value)
    if path := location(value):
        text = shorten(path)
    elif value is None or isinstance(value, str | int | float | range | np.generic):
        text = str(value)
    elif isinstance(value, list | tuple):
        text = f"[{', '.join(describe(each, plain, shorten) for each in value)}]"
    elif isinstance(value, dict):
        pairs = sorted((str(key), describe(each, plain, shorten)) for key, each in value.items())
        text = describe(pairs, shorten=str)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        text = f"array {xxhash.xxh32_hexdigest(value.tobytes())}"
    else:
        text = type(value).__name__
    return text if len(text) <= LONGEST_NAME else f"{text[:40]}... {xxhash.xxh32_hexdigest(text.encode())}"


def describe_all(values: Sequence[Any], rules: Rules, plain: Callable[[Any], Any] = _fields) -> tuple[list[str], bool]:
    """Names for the shards of one source, and whether other rules would give other names.

    A path inside a value loses the folder that it shares with the paths in the same place of all other values.
    """
    paths: list[list[str]] = [[] for _ in values]

    def noting(own: list[str]) -> Callable[[str], str]:
        def shorten(path: str) -> str:
            own.append(without_query(path).rstrip("/"))
            return _last_part(path)

        return shorten

    short = [describe(value, plain, noting(own)) for value, own in zip(values, paths, strict=True)]
    if not any("/" in path for own in paths for path in own):
        return short, False
    roots = [common_root([path for path in column if path is not None]) for column in zip_longest(*paths)]
    below = [[path[len(root) :] for path, root in zip(own, roots, strict=False)] for own in paths]
    if not any("/" in path for own in below for path in own):
        return short, False
    if not rules.names_keep_folders:
        return short, True
    return [
        describe(value, plain, partial(_next_of, iter(own))) for value, own in zip(values, below, strict=True)
    ], True


def _next_of(names: Iterator[str], _: str) -> str:
    return next(names)
