"""Digests of rows that leave out named fields. Stateful stages and the generators of format 4 record them."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from resumable.state.fingerprints import bytes_digest, whole_text

MOST_FIELDS = 16  # on each level of a row
LONGEST_FIELD_NAME = 24
VALUES_A_FIELD = 16
DEEPEST_FIELD = 3


def _fields_of(value: Any, name: str = "", depth: int = DEEPEST_FIELD) -> dict[str, Any]:
    """Return a row's fields by path, such as "/image" or "/0". Each value is reduced to a little plain data."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not depth or not isinstance(value, Mapping | tuple):
        return {name or "/": _plain(value, DEEPEST_FIELD)}
    fields: dict[str, Any] = {}
    for key, inner in islice(value.items() if isinstance(value, Mapping) else enumerate(value), MOST_FIELDS):
        fields |= _fields_of(inner, f"{name}/{key!s:.{LONGEST_FIELD_NAME}}", depth - 1)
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
        return [_plain(item, depth - 1) for item in _spread(value)]
    return None


def _spread(values: Any) -> Any:
    return values[:: max(1, -(-len(values) // VALUES_A_FIELD))]


def _columns_of(rows: Iterable[Any]) -> dict[str, list[Any]]:
    """Return each field's values. A row that lacks the field has None."""
    fields = list(map(_fields_of, rows))
    names = islice(dict.fromkeys(name for field in fields for name in field), 2 * MOST_FIELDS)
    return {name: [field.get(name) for field in fields] for name in names}


def stable_digest(rows: Sequence[Any], varying: Collection[str]) -> int:
    """Return a digest of the first, middle and last row, without the `varying` fields."""
    columns = _columns_of(rows[row] for row in (0, len(rows) // 2, -1))
    return _digest([values for name, values in columns.items() if name not in varying])


def _digest(values: Any) -> int:
    return bytes_digest(repr(values).encode("utf-8", "backslashreplace"))
