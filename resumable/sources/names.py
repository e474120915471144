"""Names for shards. They make up the fingerprint, so they must survive a moved folder."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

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


def _fields(value: Any) -> Any:
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value


def describe(value: Any, plain: Callable[[Any], Any] = _fields) -> str:
    """A value in words that are the same in every process. `plain` turns a library's objects into plain ones."""
    value = plain(value)
    if path := location(value):
        text = os.path.basename(path.rstrip("/"))
    elif value is None or isinstance(value, str | int | float | range | np.generic):
        text = str(value)
    elif isinstance(value, list | tuple):
        text = f"[{', '.join(describe(each, plain) for each in value)}]"
    elif isinstance(value, dict):
        text = describe(sorted((str(key), describe(each, plain)) for key, each in value.items()))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        text = f"array {xxhash.xxh32_hexdigest(value.tobytes())}"
    else:
        text = type(value).__name__
    return text if len(text) <= LONGEST_NAME else f"{text[:40]}... {xxhash.xxh32_hexdigest(text.encode())}"
