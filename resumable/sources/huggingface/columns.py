"""The fast path for Arrow columns. It returns the same values as `datasets` and `default_collate` do row by row.

A `Column` is a view that is cheap to create. Its results are copies, which are safe to modify in place.
"""

from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from resumable.streams.rows.collation import collate

FORMATS = ("python", "torch", "numpy")

_INTEGERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32())
_NUMBERS = (*_INTEGERS, pa.float32(), pa.float64())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_OFFSET_BYTES = {pa.string(): 4, pa.large_string(): 8}
_VIEW = np.dtype("V16")  # one entry of an Arrow `string_view` array
_MOST_VIEWED_BYTES = (1 << 31) - 1
LONG_LIST_BYTES = 1024  # from here on, picking rows from pieces costs about as much as joining the pieces


class Column:
    def rows(self, index: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def batch(self, index: np.ndarray) -> Any:
        return collate(self.rows(index))


def is_viewed_in_pieces(column: pa.ChunkedArray, format: str) -> bool:
    long_lists = _contains_number_lists(column) and column.nbytes >= LONG_LIST_BYTES * len(column)
    return long_lists or _contains_strings(column, format)


def view(column: pa.ChunkedArray, format: str) -> Column | None:
    """Return a view of the column, or None if `datasets` has to convert it."""
    if _contains_strings(column, format):
        return _Strings(column, format)
    if _contains_number_lists(column):
        return _NumberLists(column, format)
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not array.null_count and column.type in _NUMBERS:
        return _Numbers(array.to_numpy(), format)
    return _PythonValues(array) if format == "python" else None


def _contains_strings(column: pa.ChunkedArray, format: str) -> bool:
    plain = format != "numpy" and not column.null_count and column.type in _OFFSET_BYTES
    return plain and all(chunk.get_total_buffer_size() <= _MOST_VIEWED_BYTES for chunk in column.chunks)


def _contains_number_lists(column: pa.ChunkedArray) -> bool:
    plain = isinstance(column.type, _LISTS) and column.type.value_type in _NUMBERS and not column.null_count
    return plain and not any(chunk.flatten().null_count for chunk in column.chunks)


def _spans(bounds: list[np.ndarray]) -> np.ndarray:
    """Return each row's piece, start and stop, from the offsets of each piece."""
    pieces = np.repeat(np.arange(len(bounds)), [len(bound) - 1 for bound in bounds])
    starts = np.concatenate([bound[:-1] for bound in bounds])
    stops = np.concatenate([bound[1:] for bound in bounds])
    return np.column_stack([pieces, starts, stops])


def _as_views(strings: pa.Array) -> pa.Array:
    """Convert strings to Arrow string views.

    A slice is rebased first, or Arrow would convert the rows before it too.
    """
    _, offsets, data = strings.buffers()
    own_offsets = offsets.slice(strings.offset * _OFFSET_BYTES[strings.type])
    return pa.Array.from_buffers(strings.type, len(strings), [None, own_offsets, data]).cast(pa.string_view())


def _cut(pieces: list[memoryview], spans: np.ndarray, index: np.ndarray) -> list[memoryview]:
    return [pieces[piece][start:stop] for piece, start, stop in spans.take(index, axis=0).tolist()]


def _widened(values: np.ndarray, format: str) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.astype(np.int64, copy=False)
    with np.errstate(over="ignore"):
        return values.astype(np.float64 if format == "python" else np.float32, copy=False)


class _PythonValues(Column):
    def __init__(self, array: pa.Array) -> None:
        self._array = array

    def rows(self, index: np.ndarray) -> list[Any]:
        return cast(list[Any], self._array.take(index).to_pylist())


class _Strings(Column):
    """Picks views, of 16 bytes each, so that a text is copied only once: into its Python string."""

    def __init__(self, column: pa.ChunkedArray, format: str) -> None:
        self._format = format
        _, views, *self._data = pa.concat_arrays([_as_views(chunk) for chunk in column.chunks if len(chunk)]).buffers()
        self._views = np.frombuffer(views, _VIEW, len(column))
        self._make_room(0)

    def _make_room(self, rows: int) -> None:
        """Allocate an array of views for reuse.

        Arrow cannot `take` from views, and a new array costs time for each piece.
        """
        self._picked_views = np.zeros(rows, _VIEW)
        buffers = [None, pa.py_buffer(self._picked_views), *self._data]
        self._picked = pa.Array.from_buffers(pa.string_view(), rows, buffers)

    def rows(self, index: np.ndarray) -> list[Any]:
        count = len(index)
        if count > len(self._picked):
            self._make_room(count)
        self._picked_views[:count] = self._views[index]
        texts = (self._picked if count == len(self._picked) else self._picked[:count]).to_pylist()
        # On its way through NumPy to the torch format, a string loses its trailing NULs.
        return [text.rstrip("\0") for text in texts] if self._format == "torch" else texts

    batch = rows


class _Numbers(Column):
    def __init__(self, values: np.ndarray, format: str) -> None:
        self._values = values
        self._format = format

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
    def __init__(self, column: pa.ChunkedArray, format: str) -> None:
        self._format = format
        chunks = list(filter(len, column.chunks))
        values = [chunk.flatten().to_numpy() for chunk in chunks]
        self._pieces = [value.data for value in values]
        self._dtype = values[0].dtype
        self._spans = _spans([np.append(0, chunk.value_lengths().to_numpy().cumsum()) for chunk in chunks])
        lengths = self._spans[:, 2] - self._spans[:, 1]
        self._even = bool(lengths[0] and (lengths == lengths[0]).all())
        self._matrix = values[0].reshape(len(column), -1) if self._even and len(chunks) == 1 else None

    def rows(self, index: np.ndarray) -> list[Any]:
        if self._even:
            arrays = list(self._stacked(index))
        else:
            arrays = [self._joined([values]) for values in _cut(self._pieces, self._spans, index)]
        if self._format == "torch":
            return [torch.from_numpy(array) for array in arrays]
        return [array.tolist() for array in arrays] if self._format == "python" else arrays

    def batch(self, index: np.ndarray) -> Any:
        if not self._even:
            return super().batch(index)
        matrix = self._stacked(index)
        # `default_collate` turns Python lists into one tensor for each position.
        return list(torch.from_numpy(matrix.T.copy())) if self._format == "python" else torch.from_numpy(matrix)

    def _stacked(self, index: np.ndarray) -> np.ndarray:
        if self._matrix is not None:
            return _widened(self._matrix.take(index, axis=0), self._format)
        return self._joined(_cut(self._pieces, self._spans, index)).reshape(len(index), -1)

    def _joined(self, lists: list[memoryview]) -> np.ndarray:
        return _widened(np.frombuffer(bytearray().join(lists), self._dtype), self._format)
