"""Reading tokens and lengths out of rows. Arrow columns are viewed in place, and never turned into Python values."""

from collections.abc import Mapping
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from resumable.errors import InvalidRowError
from resumable.streams.rows.views import Data, RowDecoder, Rows, select

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_MAPPINGS = (dict, Mapping)  # `isinstance` is much faster for a dict than for a Mapping


class _NumberLists:
    """One Arrow column of lists of numbers, without nulls."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        chunks = list(filter(len, column.chunks))
        self._values = [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in chunks]
        spans = []
        for number, chunk in enumerate(chunks):
            stops = chunk.value_lengths().to_numpy().cumsum(dtype=np.int64)
            spans.append(np.stack([np.full(len(stops), number), np.append(0, stops[:-1]), stops]))
        self._spans = np.concatenate(spans, axis=1)

    def rows(self, index: np.ndarray) -> list[np.ndarray]:
        spans = zip(*self._spans[:, index].tolist(), strict=True)
        return [self._values[chunk][start:stop] for chunk, start, stop in spans]


def _contains_numbers(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return isinstance(kind, _LISTS) and any(check(kind.value_type) for check in checks)


class _TableViews:
    def __init__(self, table: pa.Table) -> None:
        self.table = table
        lists = [name for name in table.column_names if _contains_numbers(table[name].type)]
        chunks = (chunk for name in lists for chunk in table[name].chunks)
        has_nulls = any(chunk.null_count or chunk.flatten().null_count for chunk in chunks)
        self.lists = {} if has_nulls else {name: _NumberLists(table[name]) for name in lists}


# Each decoder's latest table, which is a whole window.
_views: WeakKeyDictionary[RowDecoder, _TableViews] = WeakKeyDictionary()


def _views_of(table: pa.Table, decoder: RowDecoder) -> dict[str, _NumberLists]:
    views = _views.get(decoder)
    if views is None or views.table is not table:
        views = _views[decoder] = _TableViews(table)
    return views.lists


def stored_lists(rows: Rows) -> dict[str, list[np.ndarray]]:
    """Return each column of number lists. The result is empty unless the values are stored in one table."""
    data, decoder = rows.parts[0] if len(rows.parts) == 1 else (None, None)
    if not (decoder and decoder.keeps_values and isinstance(data, pa.Table)):
        return {}
    return {name: view.rows(rows.index) for name, view in _views_of(data, decoder).items()}


def _stored_values(data: Data, decoder: RowDecoder, index: np.ndarray, column: str) -> list[Any]:
    if not isinstance(data, pa.Table):
        return cast(list[Any], select(data, index))
    views = _views_of(data, decoder)
    if column not in views:
        return cast(list[Any], select(data, index).to_pylist())
    values: list[dict[str, np.ndarray]] = [{} for _ in range(len(index))]
    for name, view in views.items():
        for row, array in zip(values, view.rows(index), strict=True):
            row[name] = array
    return values


def values_of(rows: Rows, column: str) -> list[Any]:
    """Return each row as a mapping with at least its number lists. User code gets one row at a time."""
    values: list[Any] = [None] * len(rows)
    for (data, decoder), positions, index in rows.by_part():
        assert decoder
        if decoder.keeps_values:
            part_values = _stored_values(data, decoder, index, column)
        elif decoder.takes_whole_batch:
            part_values = [decoder.rows(data, index[row : row + 1])[0] for row in range(len(index))]
        else:
            part_values = decoder.rows(data, index)
        for position, value in zip(positions.tolist(), part_values, strict=True):
            values[position] = value
    return values


def value_in(row: Any, column: str) -> Any:
    if not isinstance(row, _MAPPINGS):
        raise InvalidRowError(f"A row must be a dict with the column {column!r}, and this is a {type(row).__name__}.")
    if column not in row:
        raise InvalidRowError(f"Column {column!r} is missing; the row has {list(row)}. Tokenize it, or name another.")
    if row[column] is None:
        raise InvalidRowError(f"Column {column!r} is null. Filter such rows out, or fill them in a map.")
    return row[column]


class AlreadyDecoded(RowDecoder):
    """The decoder of rows that had to be decoded early. A row that failed then raises when it is yielded."""

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        rows = select(data, index)
        for row in rows:
            if isinstance(row, _Failed):
                raise row.error
        return cast(list[Any], rows)


class _Failed:
    def __init__(self, error: Exception) -> None:
        self.error = error


ALREADY_DECODED = AlreadyDecoded()


def decoded_rows(values: list[Any], like: Rows) -> Rows:
    """Wrap decoded values as rows, with the origins of the rows that they came from."""
    return Rows.of([values], like.origins, like.groups).decoded_by(ALREADY_DECODED)


def failed_row(error: Exception, like: Rows) -> Rows:
    return decoded_rows([_Failed(error)], like)


def decoded_singly(rows: Rows) -> list[Any]:
    """Like `Rows.decode`, but user code gets one row at a time, so the batch size cannot change its result."""
    if not any(decoder and decoder.takes_whole_batch for _, decoder in rows.parts):
        return rows.decode()
    return [rows[row : row + 1].decode()[0] for row in range(len(rows))]
