"""Rows in flight: Arrow tables or Python lists, reordered by index and copied as late as possible."""

from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from resumable.streams.collation import collate

Data = Any  # a pyarrow.Table, or a list with one element a row

# Arrow's offsets have 32 bits, so tables are joined only up to a size well inside them.
LARGEST_TABLE = 1 << 30


# This process's codes for the names of shards. Rows are sliced and joined much faster without objects.
_codes: dict[str, int] = {}
_names: dict[int, str] = {}
_unused_codes = count()


def code_of(name: str) -> int:
    code = _codes.setdefault(name, next(_unused_codes))
    _names[code] = name
    return code


def name_of(code: int) -> str:
    return _names[code]


class Finisher:
    """Turns stored rows into what the user sees. It runs last, so buffers hold encoded rows."""

    draws = False  # whether it calls the user's code, which may draw random numbers

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def batch(self, data: Data, index: np.ndarray) -> Any:
        return collate(self.rows(data, index))

    def loose_columns(self, table: pa.Table) -> list[str]:
        """Those from which it picks rows as fast when they are in pieces, so that a window need not copy them."""
        return []


class Part(NamedTuple):
    data: Data
    finisher: Finisher | None = None


class Rows:
    """A view of `parts`, laid end to end, through `index`.

    `places` has a line of integers for each row: the code of its shard's name, its number there, and whether
    that is only the first row of the batch that it was made from.
    """

    __slots__ = ("index", "parts", "places")

    def __init__(self, parts: Sequence[Part], index: np.ndarray, places: np.ndarray) -> None:
        self.parts, self.index, self.places = parts, index, places

    @classmethod
    def of(cls, data: Sequence[Data], places: np.ndarray) -> "Rows":
        return cls([Part(each) for each in data if len(each)], np.arange(len(places)), places)

    @classmethod
    def read_from(cls, shard: str, data: Data, start: int) -> "Rows":
        places = np.empty((len(data), 3), np.int64)
        places[:, 0], places[:, 1], places[:, 2] = code_of(shard), np.arange(start, start + len(data)), False
        return cls.of([data], places)

    @classmethod
    def join(cls, many: Sequence["Rows"]) -> "Rows":
        if len(many) == 1:
            return many[0]
        many = [rows for rows in many if len(rows)]
        if len(many) < 2:
            return many[0] if many else NO_ROWS
        parts: list[Part] = []
        indices = []
        size = 0
        for rows in many:
            parts += rows.parts
            indices.append(rows.index + size)
            size += sum(len(part.data) for part in rows.parts)
        return cls(parts, np.concatenate(indices), np.concatenate([rows.places for rows in many]))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: slice | np.ndarray) -> "Rows":
        return Rows(self.parts, self.index[which], self.places[which])

    def place(self) -> str:
        """Where these rows came from, in words."""
        shard, row, derived = self.places[0]
        where = f"row {row} of shard {name_of(shard)!r}"
        if derived:
            where = f"a row made from the batch that starts at {where}"
        return where if len(self) == 1 else f"the {len(self)} rows that start with {where}"

    @property
    def draws(self) -> bool:
        for _, finisher in self.parts:  # noqa: SIM110 (a generator costs more, at every batch)
            if finisher and finisher.draws:
                return True
        return False

    def finished_by(self, finisher: Finisher) -> "Rows":
        return Rows([Part(part.data, finisher) for part in self.parts], self.index, self.places)

    def compact(self, finisher: Finisher | None = None) -> "Rows":
        """The same unfinished rows in one contiguous part for each schema, so that picking from them is cheap."""
        groups: list[_Group] = []
        for part, positions, index in self._by_part():
            data = select(part.data, index)
            schema, size = (None, 0) if isinstance(data, list) else (data.schema, data.nbytes)
            fitting = (group for group in groups if group.schema == schema and group.size + size <= LARGEST_TABLE)
            if not (group := next(fitting, None)):
                groups.append(group := _Group(schema))
            group.size += size
            group.positions.append(positions)
            group.data.append(data)
        index = np.empty(len(self), np.int64)
        index[np.concatenate([each for group in groups for each in group.positions])] = np.arange(len(self))
        return Rows([Part(group.joined(finisher)) for group in groups], index, self.places)

    def runs(self) -> list[Data]:
        """The rows in order, in as few tables and lists as their kinds allow."""
        if len(self.parts) == 1:
            return [select(self.parts[0].data, self.index)]
        if not len(self):
            return []
        rows = self.compact()
        starts, owners = rows._owners()
        runs, done = [], 0
        for owner, run in groupby(owners.tolist()):
            size = len(list(run))
            runs.append(select(rows.parts[owner].data, rows.index[done : done + size] - starts[owner]))
            done += size
        return runs

    def finish(self) -> list[Any]:
        if len(self.parts) == 1:
            data, finisher = self.parts[0]
            assert finisher
            return finisher.rows(data, self.index)
        finished: list[Any] = [None] * len(self)
        for part, positions, index in self._by_part():
            assert part.finisher
            for position, row in zip(positions.tolist(), part.finisher.rows(part.data, index), strict=True):
                finished[position] = row
        return finished

    def collate(self) -> Any:
        """What `default_collate` makes of the finished rows."""
        if len(self.parts) > 1:
            return collate(self.finish())
        data, finisher = self.parts[0]
        assert finisher
        return finisher.batch(data, self.index)

    def _owners(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *(len(part.data) for part in self.parts)])
        return starts, np.searchsorted(starts, self.index, side="right") - 1

    def _by_part(self) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Each part that has rows here, their positions here, and their numbers in it."""
        starts, owners = self._owners()
        by_owner = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[by_owner], np.arange(len(starts))).tolist()
        for owner, part in enumerate(self.parts):
            if len(positions := by_owner[bounds[owner] : bounds[owner + 1]]):
                yield part, positions, self.index[positions] - starts[owner]


class _Group:
    """Rows that can share one table or list. Schemas are never merged, as that would change values."""

    def __init__(self, schema: pa.Schema | None) -> None:
        self.schema = schema
        self.size = 0
        self.positions: list[np.ndarray] = []
        self.data: list[Data] = []

    def joined(self, finisher: Finisher | None) -> Data:
        if self.schema is None:
            return [row for each in self.data for row in each]
        table = pa.concat_tables(self.data)
        loose = finisher.loose_columns(table) if finisher else []
        if not loose:
            return table.combine_chunks()
        columns = [table[name] if name in loose else table[name].combine_chunks() for name in table.column_names]
        return pa.Table.from_arrays(columns, schema=table.schema)


def select(data: Data, index: np.ndarray) -> Data:
    first, size = int(index[0]), len(index)
    if index[-1] - first == size - 1 and (size < 3 or (index[1:] > index[:-1]).all()):
        return data[first : first + size]
    return [data[row] for row in index.tolist()] if isinstance(data, list) else data.take(index)


NO_ROWS = Rows((), np.arange(0), np.empty((0, 3), np.int64))
