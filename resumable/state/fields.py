"""The fields of a row, and a short hash of each. The hashes are part of the state format.

A hash ignores what differs between two copies of the same data: a path's folder, a URL's signature, the last digits of
a float and the order of a few tags.
"""

import dataclasses
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from xxhash import xxh32_intdigest

from resumable.support.text import is_credential, printable, without_credentials, without_secrets

MOST_FIELDS = 16
DEEPEST_FIELD = 4
VALUES_A_FIELD = 8  # of a list or an array
HASH_MASK = 0xFFFF
LONGEST_PATH = 2048
LONGEST_SHOWN = 24
WHOLE_ROW = "row"  # the name of the one field of a row that is a plain value

_PLAIN_TYPES = frozenset({int, float, bool, str, bytes, list, type(None), np.ndarray, torch.Tensor})
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)


def fields_of(row: Any) -> Mapping[Any, Any]:
    """Return a row's values by name. Nested dicts, tuples and objects are flattened, with names such as "graph.x"."""
    if type(row) is dict and len(row) <= MOST_FIELDS and _PLAIN_TYPES.issuperset(map(type, row.values())):
        return row
    if type(row) in _PLAIN_TYPES and type(row) is not list:
        return {WHOLE_ROW: row}
    fields: dict[str, Any] = {}
    _add_fields(fields, "", tuple(row) if type(row) is list and len(row) <= MOST_FIELDS else row, DEEPEST_FIELD)
    return fields


def _add_fields(fields: dict[str, Any], name: str, value: Any, depth: int) -> None:
    members = _members(value) if depth and type(value) not in _PLAIN_TYPES else None
    if members is None:
        fields[name or WHOLE_ROW] = value
        return
    for key, member in islice(members.items(), MOST_FIELDS):
        if len(fields) < MOST_FIELDS:
            _add_fields(fields, f"{name}.{key}" if name else str(key), member, depth - 1)


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, (*_ARRAYS, str, int, type)) or hasattr(type(value), "getpixel"):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return {**slots, **getattr(value, "__dict__", {})} or None


def hashes_of(row: Any) -> list[int]:
    """Return one hash for each of `fields_of(row)`."""
    return [
        (value * 40503 + (value >> 16) + 1) & HASH_MASK if type(value) is int else _hash(value)
        for value in fields_of(row).values()
    ]


def _hash(value: Any) -> int:
    return xxh32_intdigest(value if type(value) is bytes else _summary(value).encode("utf-8", "replace")) & HASH_MASK


def _summary(value: Any, depth: int = DEEPEST_FIELD) -> str:
    if isinstance(value, str):
        return _file_name(value) if "/" in value and len(value) < LONGEST_PATH and " " not in value else value
    if isinstance(value, list | tuple | set | frozenset):
        return _summary_of_items(value, depth - 1) if depth else ""
    if isinstance(value, float):
        return str(value) if value.is_integer() else f"{value:.3g}"
    if isinstance(value, int | bytes):
        return str(value)
    if isinstance(value, _ARRAYS):
        return _summary_of_array(value, depth)
    if isinstance(value, Mapping):
        return _summary(list(value.values()), depth)
    if hasattr(type(value), "getpixel"):
        return _summary_of_image(value)
    return _file_name(value.__fspath__()) if hasattr(type(value), "__fspath__") else ""


def _file_name(path: str) -> str:
    name, mark, query = without_secrets(path).partition("?")
    return name.rstrip("/").rpartition("/")[2] + mark + query


def _summary_of_items(items: Any, depth: int) -> str:
    if isinstance(items, set | frozenset) or (0 < len(items) <= MOST_FIELDS and type(items[0]) is str):
        return str(sorted(_summary(item, depth) for item in items))
    spread = items[:: 1 + len(items) // VALUES_A_FIELD]
    return f"{len(items)}{[item if type(item) is int else _summary(item, depth) for item in spread]}"


def _summary_of_array(array: Any, depth: int) -> str:
    if isinstance(array, torch.Tensor) and (array.layout != torch.strided or array.is_nested or array.is_meta):
        return ""
    flat = array.reshape(-1)
    return f"{len(flat)}{_summary(flat[:: 1 + len(flat) // VALUES_A_FIELD].tolist(), depth)}"


def _summary_of_image(image: Any) -> str:
    if getattr(image, "fp", None):  # it is not decoded yet, and decoding it here could raise
        return f"{image.size}{_file_name(str(getattr(image, 'filename', '')))}"
    width, height = image.size
    steps = range(1, VALUES_A_FIELD) if width and height else ()
    points = [(width * step // VALUES_A_FIELD, height * step // VALUES_A_FIELD) for step in steps]
    return f"{image.size}{list(map(image.getpixel, points))}"


def shown(name: Any, value: Any) -> str:
    """Return the start of a field's value for a message. A state stores the text, so credentials are removed."""
    if is_credential(str(name).rpartition(".")[2]):
        return "..."
    text = without_credentials(value[:LONGEST_PATH]) if isinstance(value, str) else _summary(value).lstrip("0123456789")
    text = printable(str(value) if isinstance(value, int | float) else text[: LONGEST_SHOWN + 1])
    return text if len(text) <= LONGEST_SHOWN else f"{text[: LONGEST_SHOWN - 3]}..."
