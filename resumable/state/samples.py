"""A source without files is known by a sample of its rows, field by field. The digests are part of the state format."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from resumable.state.fingerprints import bytes_digest, whole_text
from resumable.support.records import Record

MOST_FIELDS = 16  # on each level of a row
LONGEST_FIELD_NAME = 24
VALUES_A_FIELD = 16
DEEPEST_FIELD = 3
VARIES = 0  # stands for the digest of a field that differs between two reads

Sample = dict[str, int]  # a digest of each field's values


@dataclasses.dataclass
class Samples(Record, tag="samples", writes_tag=False):
    by_name: dict[str, Sample]

    compresses = True


def fields_of(value: Any, name: str = "", depth: int = DEEPEST_FIELD) -> dict[str, Any]:
    """A row's fields by their paths, such as "/image" or "/0". Each value is cut down to a little plain data."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not depth or not isinstance(value, Mapping | tuple):
        return {name or "/": _plain(value, DEEPEST_FIELD)}
    fields: dict[str, Any] = {}
    for key, inner in islice(value.items() if isinstance(value, Mapping) else enumerate(value), MOST_FIELDS):
        fields |= fields_of(inner, f"{name}/{key!s:.{LONGEST_FIELD_NAME}}", depth - 1)
    return fields


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, str | bytes):
        return str(whole_text(value))
    if isinstance(value, float):  # its last digits may differ between machines
        return value if value.is_integer() else float(f"{value:.2g}")
    if isinstance(value, int):
        return value
    if hasattr(value, "getpixel"):
        value = np.asarray(value)
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return None
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        flat = value.reshape(-1)
        value = _spread(flat).tolist() if value.ndim else flat.tolist()[0]
        return _plain(value, depth)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) and depth:
        return [_plain(each, depth - 1) for each in _spread(value)]
    return None


def _spread(values: Any) -> Any:
    return values[:: max(1, -(-len(values) // VALUES_A_FIELD))]


def columns_of(rows: Iterable[Any]) -> dict[str, list[Any]]:
    """Each field's values. A row that lacks the field has None."""
    fields = list(map(fields_of, rows))
    names = islice(dict.fromkeys(name for each in fields for name in each), 2 * MOST_FIELDS)
    return {name: [each.get(name) for each in fields] for name in names}


def sample_of(reads: Sequence[dict[str, list[Any]]]) -> Sample:
    """From the columns of several reads of the same rows. A field on which those disagree says nothing."""
    sample = {}
    for name in dict.fromkeys(name for read in reads for name in read):
        digests = {_digest(read.get(name)) for read in reads}
        sample[name] = digests.pop() if len(digests) == 1 else VARIES
    return sample


def stable_digest(rows: Sequence[Any], varying: Collection[str]) -> int:
    """Of the first, middle and last row, without the fields that vary."""
    columns = columns_of(rows[row] for row in (0, len(rows) // 2, -1))
    return _digest([values for name, values in columns.items() if name not in varying])


def _digest(values: Any) -> int:
    return bytes_digest(repr(values).encode("utf-8", "backslashreplace"))


def first_difference(many: Sequence[Samples]) -> tuple[str, int] | None:
    """The name of a sample that is not the same in all of these, and the place of one that differs from the first."""
    found: dict[tuple[str, str], dict[int, int]] = {}
    for place, samples in enumerate(many):
        for name, sample in samples.by_name.items():
            for field, digest in sample.items():
                found.setdefault((name, field), {}).setdefault(digest, place)
    for (name, _), places in found.items():
        if len(places) > 1 and VARIES not in places:
            return name, list(places.values())[1]
    return None
