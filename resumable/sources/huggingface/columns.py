"""The fast path: rows picked from Arrow columns, as `datasets` and `default_collate` give them one by one.

A column is a view that costs little to make. What it gives is a fresh copy, safe to change in place.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from resumable.streams.collation import collate

FORMATS = ("python", "torch", "numpy")

_INTEGERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32())
_NUMBERS = (*_INTEGERS, pa.float32(), pa.float64())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_STRING_OFFSETS = {pa.string(): np.int32, pa.large_string(): np.int64}


class Column:
    def rows(self, index: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def batch(self, index: np.ndarray) -> Any:
        return collate(self.rows(index))


def is_viewed_in_pieces(column: pa.ChunkedArray, format: str) -> bool:
    return format != "numpy" and not column.null_count and column.type in _STRING_OFFSETS


def view(column: pa.ChunkedArray, format: str) -> Column | None:
    """None where `datasets` has to do it."""
    if is_viewed_in_pieces(column, format):
        return _Strings(column, format)
    kind = column.type
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not array.null_count and isinstance(array, pa.Array):
        if kind in _NUMBERS:
            return _Numbers(array.to_numpy(), format)
        if isinstance(kind, _LISTS) and kind.value_type in _NUMBERS and not (values := array.flatten()).null_count:
            return _NumberLists(array, values.to_numpy(), format)
    return _PythonValues(array) if format == "python" else None


def _widened(values: np.ndarray, format: str) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.astype(np.int64, copy=False)
    with np.errstate(over="ignore"):
        return values.astype(np.float64 if format == "python" else np.float32, copy=False)


class _PythonValues(Column):
    def __init__(self, array: pa.Array) -> None:
        self._array = array

    def rows(self, index: np.ndarray) -> list[Any]:
        return self._array.take(index).to_pylist()


class _Strings(Column):
    def __init__(self, column: pa.ChunkedArray, format: str) -> None:
        self._format = format
        self._data, spans = [], []
        for number, chunk in enumerate(each for each in column.chunks if len(each)):
            _, offsets, data = chunk.buffers()
            bounds = np.frombuffer(offsets, _STRING_OFFSETS[column.type], chunk.offset + len(chunk) + 1)[chunk.offset :]
            self._data.append(memoryview(data or b""))
            spans.append(np.stack([np.full(len(chunk), number), bounds[:-1], bounds[1:]]))
        self._spans = np.concatenate(spans, axis=1)

    def rows(self, index: np.ndarray) -> list[Any]:
        data = self._data
        spans = zip(*self._spans.take(index, axis=1).tolist(), strict=True)
        texts = [str(data[chunk][start:stop], "utf-8") for chunk, start, stop in spans]
        # On its way through NumPy to the torch format, a string loses its trailing NULs.
        return [text.rstrip("\0") for text in texts] if self._format == "torch" else texts

    batch = rows


class _Numbers(Column):
    def __init__(self, values: np.ndarray, format: str) -> None:
        self._values, self._format = values, format

    def rows(self, index: np.ndarray) -> list[Any]:
        values = self._pick(index)
        if self._format == "torch":
            return [torch.from_numpy(values[row, ...]) for row in range(len(values))]
        return values.tolist() if self._format == "python" else list(values)

    def batch(self, index: np.ndarray) -> Any:
        return torch.from_numpy(self._pick(index))

    def _pick(self, index: np.ndarray) -> np.ndarray:
        return self._values[index] if self._format == "numpy" else _widened(self._values[index], self._format)


class _NumberLists(Column):
    def __init__(self, lists: pa.Array, values: np.ndarray, format: str) -> None:
        self._values, self._format = values, format
        if isinstance(lists.type, pa.FixedSizeListType):
            self._offsets = np.arange(len(lists) + 1) * lists.type.list_size
        else:
            offsets = lists.offsets.to_numpy()
            self._offsets = offsets - offsets[0]
        lengths = np.diff(self._offsets)
        self._matrix = values.reshape(len(lists), -1) if lengths[0] and (lengths == lengths[0]).all() else None

    def rows(self, index: np.ndarray) -> list[Any]:
        if self._matrix is not None:
            arrays = list(_widened(self._matrix[index], self._format))
        else:
            bounds = zip(self._offsets[index].tolist(), self._offsets[index + 1].tolist(), strict=True)
            arrays = [_widened(self._values[start:stop].copy(), self._format) for start, stop in bounds]
        if self._format == "torch":
            return [torch.from_numpy(array) for array in arrays]
        return [array.tolist() for array in arrays] if self._format == "python" else arrays

    def batch(self, index: np.ndarray) -> Any:
        if self._matrix is None:
            return super().batch(index)
        matrix = _widened(self._matrix[index], self._format)
        # `default_collate` turns Python lists into one tensor for each position.
        return list(torch.from_numpy(matrix.T.copy())) if self._format == "python" else torch.from_numpy(matrix)
