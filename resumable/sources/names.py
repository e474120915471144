"""Names for shards. They make up the fingerprint, so they must survive a moved folder."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import xxhash

from resumable.formats.rules import Rules
from resumable.streams.shards.file_tables import common_root, without_query
from resumable.support.text import without_secrets

NAME_RULES = frozenset({"names_keep_folders", "names_hide_secrets"})
LONGEST_NAME = 120
_SEQUENCES = (list, tuple)
_BUILT_IN = {int, str, list, tuple, dict}

Shorten = Callable[[str], str]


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


def describe(value: Any, plain: Callable[[Any], Any] = _fields, shorten: Shorten = _last_part) -> str:
    """A value in words that are the same in every process.

    `plain` turns a library's objects into plain ones, and `shorten` takes off what may differ when a folder has moved.
    """
    if type(value) not in _BUILT_IN:
        value = plain(value)
    if type(value) is int:
        text = str(value)
    elif isinstance(value, _SEQUENCES):
        text = f"[{', '.join([describe(each, plain, shorten) for each in value])}]"
    elif isinstance(value, dict):
        text = _joined_pairs([(str(key), describe(each, plain, shorten)) for key, each in value.items()])
    elif path := location(value):
        text = shorten(path)
    elif value is None or isinstance(value, str | int | float | range | np.generic):
        text = str(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        text = f"array {xxhash.xxh32_hexdigest(value.tobytes())}"
    else:
        text = type(value).__name__
    return _bounded(text)


def _joined_pairs(pairs: list[tuple[str, str]]) -> str:
    pairs.sort()
    text = f"[{', '.join([f'[{key}, {each}]' for key, each in pairs])}]"
    if len(text) <= LONGEST_NAME and "::" not in text:  # nothing in it is to be shortened
        return text
    return _bounded(f"[{', '.join([_bounded(f'[{_as_text(key)}, {_as_text(each)}]') for key, each in pairs])}]")


def _as_text(text: str) -> str:
    """As `describe` gives a string that is not to be shortened."""
    return _bounded(text.rpartition("::")[2] or text)


def _bounded(text: str) -> str:
    return text if len(text) <= LONGEST_NAME else f"{text[:40]}... {xxhash.xxh32_hexdigest(text.encode())}"


def describe_all(values: Sequence[Any], rules: Rules, plain: Callable[[Any], Any] = _fields) -> tuple[list[str], bool]:
    """Names for the shards of one source, and whether other rules would give other names.

    A path inside a value loses the folder that it shares with the paths in the same place of all other values.
    """
    return _names_of(values, lambda value, shorten: describe(value, plain, shorten), rules)


def describe_arguments(
    lists: Mapping[str, list[Any]], places: Sequence[int], rules: Rules, plain: Callable[[Any], Any]
) -> tuple[list[str], bool]:
    """As `describe_all`, for shards that each get `{name: values[place : place + 1]}` from some lists."""

    def name_of(place: int, shorten: Shorten) -> str:
        pairs = []
        for name, values in lists.items():
            inside = describe(values[place], plain, shorten) if place < len(values) else ""
            pairs.append((name, _bounded(f"[{inside}]")))
        return _joined_pairs(pairs)

    return _names_of(places, name_of, rules)


def _names_of(values: Sequence[Any], name_of: Callable[[Any, Shorten], str], rules: Rules) -> tuple[list[str], bool]:
    noted: list[str] = []

    has_secrets = False

    def noting(path: str) -> str:
        nonlocal has_secrets
        if "://" in path and (plain := without_secrets(without_query(path))) != path:
            has_secrets, path = True, plain if rules.names_hide_secrets else path
        noted.append(without_query(path).rstrip("/"))
        return _last_part(path)

    short, ends = [], [0]
    for value in values:
        short.append(name_of(value, noting))
        ends.append(len(noted))
    if not any("/" in path for path in noted):
        return short, has_secrets
    paths = [noted[start:stop] for start, stop in pairwise(ends)]
    roots = [common_root([path for path in column if path is not None]) for column in zip_longest(*paths)]
    below = [[path[len(root) :] for path, root in zip(own, roots, strict=False)] for own in paths]
    if not any("/" in path for own in below for path in own):
        return short, has_secrets
    if not rules.names_keep_folders:
        return short, True
    return [name_of(value, partial(_next_of, iter(own))) for value, own in zip(values, below, strict=True)], True


def _next_of(names: Iterator[str], _: str) -> str:
    return next(names)
