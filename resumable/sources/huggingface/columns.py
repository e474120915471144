"""The fast path: whole Arrow columns to the values that `datasets` and `default_collate` give row by row.

Every array is a fresh copy, so the user may change it in place.
"""

from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import default_collate

FORMATS = ("python", "torch", "numpy")

_INTEGERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32())
_NUMBERS = {**dict.fromkeys(_INTEGERS, np.int64), pa.float32(): np.float32, pa.float64(): np.float32}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Column(Protocol):
    def rows(self) -> list[Any]: ...

    def batch(self) -> Any: ...


def convert(column: pa.ChunkedArray, format: str) -> Column | None:
    """None where `datasets` has to do it."""
    kind = column.type
    if not column.null_count:
        if kind in _NUMBERS:
            return _Numbers(_array(column), format)
        if isinstance(kind, _LISTS) and kind.value_type in _NUMBERS:
            lists = _array(column)
            if not (values := lists.flatten()).null_count:
                return _NumberLists(lists, values, format)
        if format == "torch" and kind in (pa.string(), pa.large_string()):
            # On its way through NumPy, a string loses its trailing NULs.
            return Values([text.rstrip("\0") for text in column.to_pylist()])
    return Values(column.to_pylist()) if format == "python" else None


def _array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _widened(values: pa.Array, format: str) -> np.ndarray:
    dtype = _NUMBERS[values.type]
    with np.errstate(over="ignore"):
        return values.to_numpy().astype(np.float64 if format == "python" and dtype is np.float32 else dtype)


class Values:
    def __init__(self, values: list[Any]) -> None:
        self._values = values

    def rows(self) -> list[Any]:
        return self._values

    def batch(self) -> Any:
        return default_collate(self._values)


class _Numbers:
    def __init__(self, values: pa.Array, format: str) -> None:
        self._format = format
        self._values = values.to_numpy().copy() if format == "numpy" else _widened(values, format)

    def rows(self) -> list[Any]:
        if self._format == "torch":
            return [torch.from_numpy(self._values[row, ...]) for row in range(len(self._values))]
        return self._values.tolist() if self._format == "python" else list(self._values)

    def batch(self) -> Any:
        return torch.from_numpy(self._values)


class _NumberLists:
    def __init__(self, lists: pa.Array, values: pa.Array, format: str) -> None:
        self._format = format
        self._values = _widened(values, format)
        if isinstance(lists.type, pa.FixedSizeListType):
            self._offsets = np.arange(len(lists) + 1) * lists.type.list_size
        else:
            offsets = lists.offsets.to_numpy()
            self._offsets = offsets - offsets[0]

    def rows(self) -> list[Any]:
        arrays = [self._values[start:stop] for start, stop in pairwise(self._offsets.tolist())]
        if self._format == "torch":
            return [torch.from_numpy(array) for array in arrays]
        return [array.tolist() for array in arrays] if self._format == "python" else arrays

    def batch(self) -> Any:
        lengths = np.diff(self._offsets)
        if not lengths[0] or (lengths != lengths[0]).any():
            return default_collate(self.rows())
        matrix = self._values.reshape(len(lengths), -1)
        # `default_collate` turns Python lists into one tensor for each position.
        return list(torch.from_numpy(matrix.T.copy())) if self._format == "python" else torch.from_numpy(matrix)
