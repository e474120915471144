"""Rows in flight: Arrow tables, arrays or Python lists, reordered by index and copied as late as possible."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from resumable.streams.rows.collation import UnlikeBatchesError, collate, join_batches
from resumable.streams.rows.origins import COLUMNS, BatchOrigins, ShardNames

Data = Any  # a pyarrow.Table, or an array or list with one element a row

# Arrow's offsets have 32 bits, so tables are joined only up to a size well inside them.
LARGEST_TABLE = 1 << 30
LARGEST_TINY_TABLE = 32  # rows
LEAST_ROWS_A_JOINED_PART = 4  # smaller parts of a batch are faster to collate row by row


class RowDecoder:
    """Turns stored rows into what the user sees. It runs last, so buffers contain encoded rows."""

    uses_rng = False  # whether it calls the user's code, which may use the global RNGs
    keeps_values = False  # whether stored rows already contain their tokens, so that a packer need not decode them
    takes_whole_batch = False  # whether it must get all of a batch's rows in one call

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def batch(self, data: Data, index: np.ndarray) -> Any:
        return collate(self.rows(data, index))

    def loose_columns(self, table: pa.Table) -> list[str]:
        """Return the columns that a window need not concatenate, because indexing their chunks is as fast."""
        return []


class AsStored(RowDecoder):
    """The decoder of rows that user code has made, which need no decoding."""

    keeps_values = True

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        return cast(list[Any], select(data, index))


class Part(NamedTuple):
    data: Data
    decoder: RowDecoder | None = None


class Rows:
    """A view of `parts`, laid end to end, through `index`. `origins` and `groups` have an entry for each row."""

    __slots__ = ("groups", "index", "origins", "parts")

    def __init__(
        self, parts: Sequence[Part], index: np.ndarray, origins: np.ndarray, groups: np.ndarray | None = None
    ) -> None:
        self.parts = parts
        self.index = index
        self.origins = origins
        self.groups = groups

    @classmethod
    def of(cls, data: Sequence[Data], origins: np.ndarray, groups: np.ndarray | None = None) -> "Rows":
        return cls([Part(part) for part in data if len(part)], np.arange(len(origins)), origins, groups)

    @classmethod
    def join(cls, many: Sequence["Rows"]) -> "Rows":
        if len(many) == 1:
            return many[0]
        many = list(filter(len, many))
        if len(many) < 2:
            return many[0] if many else NO_ROWS
        parts: list[Part] = []
        indices = []
        size = 0
        groups = None
        for rows in many:
            if parts and rows.parts[0] is parts[-1]:  # more rows of the same chunk
                size -= len(parts.pop().data)
            parts += rows.parts
            indices.append(rows.index + size)
            size += sum(len(part.data) for part in rows.parts)
        if any(rows.groups is not None for rows in many):
            groups = np.concatenate([np.full(len(rows), None) if rows.groups is None else rows.groups for rows in many])
        return cls(parts, np.concatenate(indices), np.concatenate([rows.origins for rows in many]), groups)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: slice | np.ndarray) -> "Rows":
        groups = self.groups if self.groups is None else self.groups[which]
        if isinstance(which, np.ndarray) and which.dtype != bool:
            # From a matrix, `take` is several times as fast as indexing.
            return Rows(self.parts, self.index[which], self.origins.take(which, axis=0), groups)
        return Rows(self.parts, self.index[which], self.origins[which], groups)

    def place(self, names: ShardNames) -> str:
        """Describe where these rows came from, for an error message."""
        where = names.describe(self.origins[0].tolist(), self.groups is not None and self.groups[0] is not None)
        return where if len(self) == 1 else f"the {len(self)} rows that start with {where}"

    def batch_origins(self) -> BatchOrigins:
        return BatchOrigins(self.origins, None if self.groups is None else self.groups.tolist())

    @property
    def uses_rng(self) -> bool:
        for _, decoder in self.parts:  # noqa: SIM110 (a generator costs more, at every batch)
            if decoder and decoder.uses_rng:
                return True
        return False

    def decoded_by(self, decoder: RowDecoder) -> "Rows":
        return Rows([Part(part.data, decoder) for part in self.parts], self.index, self.origins, self.groups)

    def with_column(self, column: int, values: Any) -> "Rows":
        """Return these rows with new values in one column of their origins."""
        origins = self.origins.copy()
        origins[:, column] = values
        return Rows(self.parts, self.index, origins, self.groups)

    def without_unused_parts(self) -> "Rows":
        """Return these rows without references to the data of rows that were sliced off."""
        parts = []
        index = np.empty(len(self), np.int64)
        size = 0
        for part, positions, in_part in self.by_part():
            parts.append(part)
            index[positions] = in_part + size
            size += len(part.data)
        return Rows(parts, index, self.origins, self.groups)

    def compact(self, decoder: RowDecoder | None = None) -> "Rows":
        """Copy the undecoded rows into one contiguous part for each schema, so that indexing them is cheap."""
        groups: list[_SameSchema] = []
        # The exact size of a slice is slow to work out, and matters only near the limit.
        tables = (data for data, _ in self.parts if isinstance(data, pa.Table))
        is_large = sum(table.get_total_buffer_size() for table in tables) > LARGEST_TABLE // 4
        for part, positions, index in self.by_part():
            data = select(part.data, index)
            schema = _schema_of(data)
            size = data.nbytes if is_large and isinstance(data, pa.Table) else 0
            fitting = (group for group in groups if group.schema == schema and group.size + size <= LARGEST_TABLE)
            if not (group := next(fitting, None)):
                groups.append(group := _SameSchema(schema))
            group.size += size
            group.positions.append(positions)
            group.data.append(data)
        index = np.empty(len(self), np.int64)
        index[np.concatenate([position for group in groups for position in group.positions])] = np.arange(len(self))
        return Rows([Part(group.joined(decoder)) for group in groups], index, self.origins, self.groups)

    def runs(self) -> list[Data]:
        """Return the rows in order, in as few tables and lists as their types allow."""
        if not len(self):
            return []
        if len(self.parts) == 1:
            return [select(self.parts[0].data, self.index)]
        rows = self.compact()
        starts, owners = rows._owners()
        runs = []
        done = 0
        for owner, run in groupby(owners.tolist()):
            size = len(list(run))
            runs.append(select(rows.parts[owner].data, rows.index[done : done + size] - starts[owner]))
            done += size
        return runs

    def decode(self) -> list[Any]:
        if (single := self._in_one_part()) is not None:
            data, decoder = single.parts[0]
            assert decoder
            return decoder.rows(data, single.index)
        decoded: list[Any] = [None] * len(self)
        whole: dict[RowDecoder, list[np.ndarray]] = {}
        for (data, decoder), positions, index in self.by_part():
            assert decoder
            if decoder.takes_whole_batch:
                whole.setdefault(decoder, []).append(positions)
                continue
            for position, row in zip(positions.tolist(), decoder.rows(data, index), strict=True):
                decoded[position] = row
        for decoder, parts_positions in whole.items():
            positions = np.sort(np.concatenate(parts_positions))
            (data,) = self[positions].runs()
            for position, row in zip(positions.tolist(), decoder.rows(data, np.arange(len(data))), strict=True):
                decoded[position] = row
        return decoded

    def collate(self) -> Any:
        """Decode the rows and collate them as `default_collate` would."""
        if (single := self._in_one_part()) is not None:
            data, decoder = single.parts[0]
            assert decoder
            return decoder.batch(data, single.index)
        if all(
            isinstance(data, pa.Table) and decoder and not decoder.takes_whole_batch for data, decoder in self.parts
        ):
            rows = self._with_distinct_parts()
            if len(rows) >= LEAST_ROWS_A_JOINED_PART * len(rows.parts):
                parts, positions, indices = zip(*rows.by_part(), strict=True)
                batches = [part.decoder.batch(part.data, index) for part, index in zip(parts, indices, strict=True)]
                with suppress(UnlikeBatchesError):
                    return join_batches(batches, np.argsort(np.concatenate(positions)))
        return collate(self.decode())

    def by_part(self) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Group the rows by part, with their indices in this view and in the part."""
        if len(self.parts) == 1 and len(self):
            yield self.parts[0], np.arange(len(self)), self.index
            return
        starts, owners = self._owners()
        by_owner = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[by_owner], np.arange(len(starts))).tolist()
        for owner, part in enumerate(self.parts):
            if len(positions := by_owner[bounds[owner] : bounds[owner + 1]]):
                yield part, positions, self.index[positions] - starts[owner]

    def _with_distinct_parts(self) -> "Rows":
        """Return these rows with each part listed once. A mixture takes from one table many times a batch."""
        distinct = {(id(part.data), id(part.decoder)): part for part in self.parts}
        new_start = dict(zip(distinct, np.cumsum([0, *(len(part.data) for part in distinct.values())]), strict=False))
        starts, owners = self._owners()
        shifts = np.array([new_start[id(part.data), id(part.decoder)] for part in self.parts]) - starts[:-1]
        return Rows(list(distinct.values()), self.index + shifts[owners], self.origins, self.groups)

    def _in_one_part(self) -> "Rows | None":
        """Return these rows if they lie in one part, or in tiny tables that can be joined into one.

        A decoder takes longer to set up for a tiny table than that takes to copy.
        """
        if len(self.parts) == 1:
            return self
        if not len(self):
            return None
        first = self.parts[0].decoder
        for data, decoder in self.parts:
            if decoder is not first or not isinstance(data, pa.Table) or len(data) > LARGEST_TINY_TABLE:
                return None
        joined = self.compact()
        return joined.decoded_by(first) if first and len(joined.parts) == 1 else None

    def _owners(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *(len(part.data) for part in self.parts)])
        return starts, np.searchsorted(starts, self.index, side="right") - 1


def _schema_of(data: Data) -> Any:
    if isinstance(data, np.ndarray):
        return f"{data.dtype} {data.shape[1:]}"
    return None if isinstance(data, list) else data.schema


class _SameSchema:
    """Rows that can share one table, array or list. Schemas are never merged, as that would change values."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self.size = 0
        self.positions: list[np.ndarray] = []
        self.data: list[Data] = []

    def joined(self, decoder: RowDecoder | None) -> Data:
        if self.schema is None:
            return [row for part in self.data for row in part]
        if isinstance(self.schema, str):
            return np.concatenate(self.data)
        table = pa.concat_tables(self.data)
        loose = decoder.loose_columns(table) if decoder else []
        if not loose:
            return table.combine_chunks()
        columns = [table[name] if name in loose else table[name].combine_chunks() for name in table.column_names]
        return pa.Table.from_arrays(columns, schema=table.schema)


def select(data: Data, index: np.ndarray) -> Data:
    if isinstance(data, np.ndarray):
        return data[index]
    first = int(index[0])
    size = len(index)
    if index[-1] - first == size - 1 and (size < 3 or (index[1:] > index[:-1]).all()):
        return data[first : first + size]
    return [data[row] for row in index.tolist()] if isinstance(data, list) else data.take(index)


def detached(value: Any) -> Any:
    """Copy a value, so that it does not change when user code refills the same list, dict or array."""
    kind = type(value)
    if kind is dict:
        return {name: item if type(item) in _IMMUTABLE else detached(item) for name, item in value.items()}
    if kind is list or kind is tuple:
        flat = not value or (type(value[0]) in _IMMUTABLE and type(value[-1]) in _IMMUTABLE)
        return value[:] if flat else kind(map(detached, value))
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if kind in (bytearray, set):
        return value.copy()
    return value.clone() if kind.__name__ == "Tensor" else value


_IMMUTABLE = {int, float, str, bytes, bool}
NO_ROWS = Rows((), np.arange(0), np.empty((0, COLUMNS), np.int64))
