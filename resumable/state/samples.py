"""Telling whether two copies of a source without files have the same rows.

They do if any field that tells the rows apart agrees. The other fields may have been edited, or may depend on the node.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from resumable.state.fields import fields_of, hashes_of, shown
from resumable.state.fingerprints import bytes_digest
from resumable.support.records import Record

MOST_ROWS_LISTED = 16
ROWS_SHOWN = 4
LONGEST_FIELD_NAME = 32
SUBSET_INDICES = "indices of the Subset"
UNREADABLE = object()  # in place of a row that raised

_NO_HASH = 0


class Field(NamedTuple):
    """One field of the sampled rows."""

    name: str
    hashes: bytes  # two for each row; or one digest of all, beyond `MOST_ROWS_LISTED` rows
    tells_apart: bool = True  # whether it differs between rows, and not between two reads of a row
    varies: bool = False  # whether it differs between two reads
    unordered: int = 0  # where the sample is the whole source: a digest that ignores the order of the rows


class Sample(NamedTuple):
    fields: tuple[Field, ...] = ()
    shown_field: str = ""
    shown_values: tuple[str, ...] = ()  # of that field, in a few rows
    # The rows that each sampled shard of a generator yielded. For tables, a digest of their sizes.
    counts: tuple[int, ...] = ()
    epoch: int = 0  # in which it was read


@dataclass
class Samples(Record, tag="samples", writes_tag=False):
    by_name: dict[str, Sample]

    compresses = True


class Reading:
    """Collects the hashes of some rows, without keeping the rows."""

    def __init__(self, rows: Iterable[Any] = ()) -> None:
        self.hashes: list[list[int]] = []
        self.names: list[str] = []
        self.values: list[list[str]] = []  # of the first rows, as messages show them
        self.scalars: set[int] = set()  # the places of the fields that are integers or strings
        for row in rows:
            self.add(row)

    def add(self, row: Any) -> None:
        if row is UNREADABLE:
            self.hashes.append([])
            return
        self.hashes.append(hashes_of(row))
        if len(self.values) < ROWS_SHOWN or len(self.hashes[-1]) > len(self.names):
            fields = fields_of(row)
            self.names += [str(name)[-LONGEST_FIELD_NAME:] for name in fields][len(self.names) :]
            self.values.append([shown(name, value) for name, value in fields.items()])
            self.scalars.update(place for place, value in enumerate(fields.values()) if isinstance(value, int | str))

    def columns(self) -> list[np.ndarray]:
        return [np.array(column, "<u2") for column in zip_longest(*self.hashes, fillvalue=_NO_HASH)]


def spread(size: int, count: int) -> np.ndarray:
    """Return up to `count` indices, spread evenly over a dataset of this size."""
    return np.unique(np.linspace(0, size - 1, min(size, count)).astype(np.int64))


def sample_of(first: Reading, second: Reading | None = None, is_whole: bool = False) -> Sample:
    """Build a sample from one or two reads of the same rows. `is_whole` means that they are all the source's rows."""
    columns = first.columns()
    again = second.columns() if second else []
    is_readable = np.array(list(map(bool, first.hashes)), bool)
    fields = []
    for name, column, other in zip(first.names, columns, [*again, *columns][: len(columns)], strict=True):
        varies = other is not column and not np.array_equal(column, other) and not _mostly_agree(column, other)
        hashes = column.tobytes() if len(column) <= MOST_ROWS_LISTED else bytes_digest(column).to_bytes(5)
        tells_apart = not varies and _count_distinct(column[is_readable]) > 1
        fields.append(Field(name, hashes, tells_apart, varies, bytes_digest(np.sort(column)) if is_whole else 0))
    telling = [place for place, field in enumerate(fields) if field.tells_apart]
    if not telling:
        return Sample(tuple(fields))
    place = max(telling, key=lambda place: (_count_distinct(columns[place]), place in first.scalars))
    values = tuple(row[place] for row in first.values[:ROWS_SHOWN] if place < len(row))
    return Sample(tuple(fields), first.names[place], values)


def _count_distinct(hashes: np.ndarray) -> int:
    return len(set(hashes.tolist()))


def sample_of_indices(indices: Sequence[int]) -> Sample:
    array = np.asarray(indices)
    digest = bytes_digest(array.astype(np.int64) if array.dtype.kind in "iu" else str(array.tolist()).encode())
    values = tuple(map(str, array[:ROWS_SHOWN].tolist()))
    return Sample((Field(SUBSET_INDICES, digest.to_bytes(5)),), SUBSET_INDICES, values)


class Verdict(NamedTuple):
    """How two samples of a source compare."""

    is_same: bool
    differing: tuple[str, ...] = ()  # the fields that differ
    is_reordered: bool = False  # whether rows are proven to be at other places, so that no edit explains it
    evidence: str = ""  # for rows that are not the same: a field and both its values, with marks for `in_words`

    def in_words(self, first: str, second: str) -> str:
        return self.evidence.replace("\0", first).replace("\1", second)


def compare(one: Sample, other: Sample) -> Verdict:
    if one.counts and other.counts and one.counts != other.counts:
        counts = f"its first shards have {list(one.counts)} sampled rows \0 and {list(other.counts)} \1"
        return Verdict(False, evidence=counts)
    telling = [field for field in one.fields if field.tells_apart]
    candidates = [field for field in other.fields if field.tells_apart]
    by_name = {field.name: field for field in other.fields if not field.varies}
    stable = (field for field in one.fields if not field.varies and field.name in by_name)
    differing = tuple(field.name for field in stable if not _agree(field, by_name[field.name]))
    if not telling or not candidates or any(_agree(field, theirs) for field in telling for theirs in candidates):
        return Verdict(True, differing)
    unordered = {field.unordered for field in telling} & {field.unordered for field in candidates} - {0}
    return Verdict(False, differing, bool(unordered) or one.shown_field == SUBSET_INDICES, _evidence(one, other))


def _evidence(one: Sample, other: Sample) -> str:
    if one.shown_field == other.shown_field and one.shown_values == other.shown_values:
        return f"the field {one.shown_field!r} begins with {list(one.shown_values)} \0 and \1, and differs later"
    return (
        f"the field {one.shown_field!r} has {list(one.shown_values)} \0, and "
        f"{other.shown_field!r} has {list(other.shown_values)} \1"
    )


def _agree(one: Field, other: Field) -> bool:
    if one.hashes == other.hashes or len(one.hashes) != len(other.hashes) or len(one.hashes) % 2 or one.unordered:
        return one.hashes == other.hashes
    return _mostly_agree(np.frombuffer(one.hashes, "<u2"), np.frombuffer(other.hashes, "<u2"))


def _mostly_agree(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether all readable rows agree, or over half of them with distinct values, as under a rare augmentation."""
    if len(one) != len(other):
        return False
    is_readable = (one != _NO_HASH) & (other != _NO_HASH)
    same = one[is_readable & (one == other)]
    distinct = _count_distinct(same)
    return (len(same) == is_readable.sum() and distinct > 1) or 2 * distinct > len(one)
