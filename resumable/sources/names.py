"""Names for shards. They make up the fingerprint, so they must survive a moved folder."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import repeat, zip_longest
from typing import Any, NamedTuple

import numpy as np
import xxhash

from resumable.formats.rules import BY_VERSION, CURRENT, Rules
from resumable.streams.shards.file_tables import common_root, without_query
from resumable.support.text import is_credential, without_credentials, without_secrets

LONGEST_NAME = 120
_SEQUENCES = (list, tuple)
_BUILT_IN = {int, str, list, tuple}

Shorten = Callable[[str], str]
NameOf = Callable[[Any, Callable[[Any], Any], Shorten], str]


def location(value: Any) -> str | None:
    """Return the path or URL of a file, without the protocols that unpack it."""
    return os.fspath(value).rpartition("::")[2] if isinstance(value, str | os.PathLike) else None


def relative(locations: list[str]) -> list[str]:
    """Remove the folder that all these locations share."""
    paths = list(map(without_query, locations))
    folder = len(common_root(paths))
    return [path[folder:] for path in paths]


def _last_part(path: str) -> str:
    return os.path.basename(path.rstrip("/"))


def _fields(value: Any) -> Any:
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value


def describe(value: Any, plain: Callable[[Any], Any] = _fields, shorten: Shorten = _last_part) -> str:
    """Return a value in words that are the same in every process.

    `plain` turns a library's objects into plain ones, and `shorten` takes off what may differ when a folder has moved.
    """
    if type(value) not in _BUILT_IN:
        value = plain(value)
    if type(value) is int:
        text = str(value)
    elif isinstance(value, _SEQUENCES):
        text = f"[{', '.join([describe(item, plain, shorten) for item in value])}]"
    elif isinstance(value, dict):
        text = _joined_pairs([(str(key), describe(item, plain, shorten)) for key, item in value.items()])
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
    text = f"[{', '.join([f'[{key}, {value}]' for key, value in pairs])}]"
    if len(text) <= LONGEST_NAME and "::" not in text:  # nothing in it is to be shortened
        return text
    return _bounded(f"[{', '.join([_bounded(f'[{_as_text(key)}, {_as_text(value)}]') for key, value in pairs])}]")


def _as_text(text: str) -> str:
    """Format a string as `describe` does, without shortening its path."""
    return _bounded(text.rpartition("::")[2] or text)


def _bounded(text: str) -> str:
    return text if len(text) <= LONGEST_NAME else f"{text[:40]}... {xxhash.xxh32_hexdigest(text.encode())}"


class ShardName(NamedTuple):
    shown: str  # in origins and messages; it contains no credential
    recorded: str  # the name under the run's order rules, which a state's digests cover
    earlier: tuple[str, ...] = ()  # the names in the origins of earlier releases, which `exclude=` also accepts


def plain_names(names: Iterable[str]) -> list[ShardName]:
    """Wrap names that are the same in every format."""
    return [ShardName(name, name) for name in names]


def names_of_files(locations: list[str], rules: Rules) -> list[ShardName]:
    """Names for shards that are each one path, URL or other string."""
    old = relative(locations)
    if not any(mark in path for path in locations for mark in "?@="):
        return plain_names(old)
    shown = _with_needed_queries(relative(list(map(without_credentials, locations))), [[path] for path in locations])
    recorded = shown if rules.names_hide_credentials else old
    return [
        ShardName(new, in_digests, (earlier,)) for new, in_digests, earlier in zip(shown, recorded, old, strict=True)
    ]


def describe_all(values: Sequence[Any], rules: Rules, plain: Callable[[Any], Any] = _fields) -> list[ShardName]:
    """Names for the shards of one source.

    A path inside a value loses the folder that it shares with the paths in the same place of all other values.
    """
    naming = _Naming(describe, plain, CURRENT)
    shown = naming.names(values)
    if not naming.depends_on_rules:
        return plain_names(shown)
    recorded = _Naming(describe, plain, rules).names(values)
    earlier = zip(*(_Naming(describe, plain, BY_VERSION[version]).names(values) for version in (3, 4)), strict=True)
    return list(map(ShardName, shown, recorded, earlier))


def describe_arguments(
    lists: Mapping[str, list[Any]], places: Sequence[int], rules: Rules, plain: Callable[[Any], Any]
) -> list[str]:
    """Return the recorded names of shards that each get `{name: values[place : place + 1]}` from some lists."""

    def name_of(place: int, plain: Callable[[Any], Any], shorten: Shorten) -> str:
        pairs = []
        for name, values in lists.items():
            inside = describe(values[place], plain, shorten) if place < len(values) else ""
            pairs.append((name, _bounded(f"[{inside}]")))
        return _joined_pairs(pairs)

    return _Naming(name_of, plain, rules).names(places)


class _Naming:
    """Names the shards of one source under one set of rules."""

    def __init__(self, name_of: NameOf, plain: Callable[[Any], Any], rules: Rules) -> None:
        self._name_of = name_of
        self._plain = plain
        self._rules = rules
        self._paths: list[str] = []  # the strings inside the value that is being named
        self.depends_on_rules = False

    def names(self, values: Sequence[Any]) -> list[str]:
        names = []
        paths = []
        for value in values:
            self._paths = []
            names.append(self._name_of(value, self._public_fields, self._noted))
            paths.append(self._paths)
        if below := _below_shared_folders(paths):
            self.depends_on_rules = True
            if self._rules.names_keep_folders:
                shorteners = (partial(_next_of, iter(parts)) for parts in below)
                names = list(map(self._name_of, values, repeat(self._public_fields), shorteners))
        if self.depends_on_rules and self._rules.names_hide_credentials:
            return _with_needed_queries(names, paths)
        return names

    def _public_fields(self, value: Any) -> Any:
        value = value if type(value) is dict else self._plain(value)
        if not isinstance(value, dict) or not any(map(_is_private_key, value)):
            return value
        self.depends_on_rules = True
        hides = self._rules.names_hide_credentials
        return {key: inner for key, inner in value.items() if not (hides and _is_private_key(key))}

    def _noted(self, path: str) -> str:
        hidden = without_secrets(without_query(path)) if "://" in path else path
        if (public := without_credentials(hidden)) != path:
            self.depends_on_rules = True
            if self._rules.names_hide_credentials:
                self._paths.append(public + path[len(without_query(path)) :])
                return _last_part(public)
            path = hidden if self._rules.names_hide_secrets else path
        self._paths.append(path)
        return _last_part(path)


@lru_cache
def _is_private_key(key: Any) -> bool:
    """Whether a field is a credential. A field named "key" usually names an object in a store, so it is not."""
    return isinstance(key, str) and key != "key" and (is_credential(key) or key.lower() in ("headers", "cookies"))


def _below_shared_folders(paths: list[list[str]]) -> list[list[str]] | None:
    """Return each value's paths below the folder that all values share at that place.

    The result is None if only file names are left.
    """
    if not any("/" in path for inside in paths for path in inside):
        return None
    paths = [[without_query(path).rstrip("/") for path in inside] for inside in paths]
    roots = [common_root([path for path in column if path is not None]) for column in zip_longest(*paths)]
    below = [[path[len(root) :] for path, root in zip(inside, roots, strict=False)] for inside in paths]
    return below if any("/" in path for inside in below for path in inside) else None


def _with_needed_queries(names: list[str], paths: list[list[str]]) -> list[str]:
    """Add the queries of a shard's URLs where its name would otherwise be another shard's too.

    Elsewhere the whole query stays out of the name, since it may contain a signature of an unknown kind.
    """
    uses = Counter(names)
    pairs = zip(names, paths, strict=True)
    return [name + "".join(map(_public_query, inside)) if uses[name] > 1 else name for name, inside in pairs]


def _public_query(path: str) -> str:
    return "".join(without_secrets(path).partition("?")[1:]) if "://" in path else ""


def _next_of(names: Iterator[str], _: str) -> str:
    return next(names)
