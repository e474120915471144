"""The raw rows that the user excludes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np

from resumable.errors import OptionError
from resumable.formats.rules import Rules
from resumable.order.rng import digest
from resumable.state.fingerprints import bytes_digest
from resumable.state.layout import is_within
from resumable.streams.rows.origins import ROW, SHARD, Origin, ShardNames
from resumable.support.text import without_secrets

MOST_NAMED = 3

Name = tuple[str | None, str]  # the names of a source and of a shard


class Exclusions:
    """The excluded rows, by shard number in the dataset's `ShardNames`. A row is its number, or `~offset`."""

    def __init__(self, origins: Iterable[Origin], names: ShardNames, rules: Rules) -> None:
        by_name: dict[Name, list[int | None]] = defaultdict(list)
        for source, shard, row, offset in origins:
            by_name[source, shard].append(row if row is not None or offset is None else ~offset)
        self._rows: dict[int, np.ndarray] = {}
        self._whole: set[int] = set()
        self._spelled_both_ways: set[int] = set()
        self.unknown: list[Name] = []
        numbers = _numbers_by_name(names) if by_name else {}
        missing = by_name.keys() - numbers.keys()
        renamed = _renamed(missing, names) if missing and rules.finds_renamed_shards else {}
        for name, rows in by_name.items():
            found = numbers.get(name) or renamed.get(name) or _signed_anew(name, names)
            if len(found) > 1:
                raise OptionError(
                    f"exclude= names the shard {name[1]!r}, which could be "
                    f"{' or '.join(map(names.describe_shard, found[:MOST_NAMED]))}. Give the Origin the source and "
                    "the name of the one that you mean."
                )
            if not found:
                self.unknown.append(name)
            elif None in rows:
                self._whole.add(found[0])
            else:
                self._rows[found[0]] = np.union1d(self._rows.get(found[0], np.arange(0)), np.array(rows, np.int64))
        digests = {shard: bytes_digest(rows) for shard, rows in self._rows.items()} | dict.fromkeys(self._whole, 0)
        self._by_source: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for number, rows_digest in sorted(digests.items()):
            self._by_source[names.source_of(number) or ""].append((names.recorded_name(number), rows_digest))

    def __bool__(self) -> bool:
        return bool(self._by_source)

    def bears_on(self, source: str | None) -> bool:
        return self.digest(source) is not None

    def digest(self, source: str | None = None) -> str | None:
        """Return a digest of all exclusions, or of those in one source and the sources nested in it."""
        selected = {
            name: sorted(shards) for name, shards in self._by_source.items() if not source or is_within(name, source)
        }
        return (
            digest([[name.removeprefix(source or ""), selected[name]] for name in sorted(selected)])
            if selected
            else None
        )

    def warning(self) -> str | None:
        if not self.unknown:
            return None
        named = ", ".join(
            repr(shard) + (f" of {source!r}" if source else "") for source, shard in self.unknown[:MOST_NAMED]
        )
        return (
            f"exclude= names {len(self.unknown)} shard(s) that this dataset does not read, such as {named}. A shard's "
            "name is its path below the folder that all files of its source share."
        )

    def count(self, shard: int, rows: float) -> float:
        """Return how many rows are excluded from a shard of this size."""
        return rows if shard in self._whole else min(rows, len(self._rows.get(shard, ())))

    def flags(self, origins: np.ndarray, other_spellings: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return whether each of these raw rows is excluded.

        A line is named by its offset if its file is split by bytes, and otherwise by its number. `other_spellings`
        converts between the two. It reads the file, so it is only called if the list has the other kind.
        """
        excluded = np.zeros(len(origins), bool)
        for shard in np.unique(origins[:, SHARD]).tolist():
            is_in_shard = origins[:, SHARD] == shard
            if shard in self._whole:
                excluded[is_in_shard] = True
            elif (listed := self._rows.get(shard)) is not None:
                rows = origins[is_in_shard, ROW]
                if shard not in self._spelled_both_ways and (listed[-1] >= 0 if rows[0] < 0 else listed[0] < 0):
                    listed = self._rows[shard] = np.union1d(listed, other_spellings(listed))
                    self._spelled_both_ways.add(shard)
                excluded[is_in_shard] = listed[np.searchsorted(listed, rows).clip(max=len(listed) - 1)] == rows
        return excluded


def _numbers_by_name(names: ShardNames) -> dict[Name, list[int]]:
    """Index the shards by name.

    An origin without a source matches any source, because it may date from before its dataset joined a mixture.
    """
    numbers: dict[Name, list[int]] = defaultdict(list)
    for number, (source, shard) in enumerate(names):
        for name in set(product((source, None), (shard, *names.earlier_names(number)))):
            numbers[name].append(number)
    return numbers


def _signed_anew(name: Name, names: ShardNames) -> list[int]:
    """Find the shards of an origin whose URL has another signature, or is truncated within the signature."""
    plain = without_secrets(name[1])
    if plain == name[1]:
        return []
    start = name[1].partition("?")[0] if "... " in name[1] else None
    candidates = ((number, shard) for number, (source, shard) in enumerate(names) if name[0] in (None, source))
    return [
        number
        for number, shard in candidates
        if shard == plain or (start and shard.startswith((f"{start},", f"{start}]")))
    ]


def _renamed(wanted: Collection[Name], names: ShardNames) -> dict[Name, list[int]]:
    """Find the shards of an origin whose name has more or fewer leading folders.

    A shard's name is its path below the folder that all files share, and that folder changes as files are added.
    """
    by_file_name: dict[str, list[Name]] = defaultdict(list)
    for name in wanted:
        by_file_name[name[1].rpartition("/")[2]].append(name)
    found: dict[Name, list[int]] = defaultdict(list)
    for number, (source, shard) in enumerate(names if wanted else ()):
        for name in by_file_name.get(shard.rpartition("/")[2], ()):
            if name[0] in (None, source) and f"/{names.path_of(number)}".endswith(f"/{name[1]}"):
                found[name].append(number)
    return found


def flattened(exclude: Any) -> Iterator[Origin]:
    """Flatten a list of origins, or the nested lists that `origins()` returns."""
    if origin := _as_origin(exclude):
        yield _checked(origin)
    elif isinstance(exclude, Iterable) and not isinstance(exclude, str | bytes | Mapping):
        for item in exclude:
            yield from flattened(item)
    else:
        raise OptionError(f"exclude= takes Origins, as loader.origins() returns them, and not {exclude!r:.60}.")


def _as_origin(value: Any) -> Origin | None:
    """Convert a list or tuple to an `Origin`. JSON stores origins as lists, and checkpoints as tuples."""
    if isinstance(value, Mapping) and value.keys() == set(Origin._fields):
        value = [value[name] for name in Origin._fields]
    if isinstance(value, Origin):
        return value
    is_one = isinstance(value, list | tuple) and len(value) == len(Origin._fields) and isinstance(value[1], str)
    return Origin(*value) if is_one and isinstance(value[0], str | None) else None


def _checked(origin: Origin) -> Origin:
    for number in (origin.row, origin.offset):
        if number is not None and not ((type(number) is int or isinstance(number, Integral)) and number >= 0):
            raise OptionError(f"The row and the offset of an Origin must be None or at least 0, unlike in {origin!r}.")
    return origin
