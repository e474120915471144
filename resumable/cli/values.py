"""A batch's columns, rows and values, as plain data that can be shown."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from resumable.support.text import without_secrets

LONGEST_TEXT = 200  # characters
LONGEST_LIST = 12
_ARRAYS = (torch.Tensor, np.ndarray)


def columns_of(batch: Any) -> dict[str, str]:
    """Describe each column's type and shape."""
    return {name: _kind(value) for name, value in fields_of(batch).items()}


def fields_of(value: Any) -> dict[str, Any]:
    """Return the columns of a batch or a row. Only a mapping or a list of tensors has more than one."""
    if isinstance(value, Mapping):
        return {str(name): item for name, item in value.items()}
    if isinstance(value, list | tuple) and any(isinstance(item, _ARRAYS) for item in value[:LONGEST_LIST]):
        return {str(place): item for place, item in enumerate(value)}
    return {"value": value}


def _kind(value: Any) -> str:
    if isinstance(value, _ARRAYS):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {kind}" for name, kind in columns_of(value).items()) + "}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__} of {len(value)}" + (f" x {_kind(value[0])}" if value else "")
    if hasattr(value, "getpixel"):
        return f"{value.mode} image of {value.width} x {value.height}"
    return f"{len(value):,} bytes" if isinstance(value, bytes) else type(value).__name__


def rows_of(batch: Any, count: int) -> tuple[list[Any], dict[str, Any]]:
    """Split a batch into `count` rows. Also return the columns that a collator made for all rows together."""
    if not isinstance(batch, Mapping):
        rows = _split(batch, count)
        return ([{}] * count, fields_of(batch)) if rows is None else (rows, {})
    columns = {str(name): _split(value, count) for name, value in batch.items()}
    rows = [{name: values[row] for name, values in columns.items() if values is not None} for row in range(count)]
    return rows, {name: value for name, value in fields_of(batch).items() if columns[name] is None}


def _split(value: Any, count: int) -> list[Any] | None:
    if isinstance(value, _ARRAYS):
        return list(value) if value.shape[:1] == (count,) else None
    if isinstance(value, Mapping):
        rows, shared = rows_of(value, count)
        return None if shared else rows
    if not isinstance(value, list | tuple):
        return None
    # The default collation turns rows that are sequences into a list of columns.
    columns = [_split(item, count) if isinstance(item, (*_ARRAYS, tuple)) else None for item in value]
    if columns and None not in columns:
        return [list(row) for row in zip(*filter(None, columns), strict=True)]
    return list(value) if len(value) == count else None


def plain(value: Any) -> Any:
    """Convert a value to JSON data. Images, bytes and multi-dimensional arrays are replaced by a description."""
    if isinstance(value, (*_ARRAYS, np.generic)):
        return plain(value.tolist()) if value.ndim < 2 else f"<{_kind(value)}>"
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, str):
        return without_secrets(value) if "://" in value else value
    if isinstance(value, float):
        return value if math.isfinite(value) else f"<{value}>"
    if value is None or isinstance(value, int):
        return value
    return f"<{_kind(value)}>" if isinstance(value, bytes) or hasattr(value, "getpixel") else plain(repr(value))


def shortened(value: Any) -> str:
    """Format a plain value on one line, and omit the middle of anything long."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {shortened(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list) and len(value) > LONGEST_LIST:
        first = shortened(value[: LONGEST_LIST - 4])
        last = shortened(value[-4:])
        return f"{first[:-1]}, ..., {last[1:]} ({len(value):,} values)"
    if isinstance(value, list):
        return f"[{', '.join(map(shortened, value))}]"
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        half = LONGEST_TEXT // 2
        return f"{value[:half]!r} ... {value[-half:]!r} ({len(value):,} characters)"
    return repr(value)
