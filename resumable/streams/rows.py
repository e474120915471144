"""Rows in flight: Arrow tables or Python lists, reordered by index and copied as late as possible."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch.utils.data import default_collate

Data = Any  # a pyarrow.Table, or a list with one element a row

# Arrow's offsets have 32 bits, so tables are joined only up to a size well inside them.
LARGEST_TABLE = 1 << 30


class Finisher:
    """Turns stored rows into what the user sees. It runs last, so buffers hold encoded rows."""

    draws = False  # whether it calls the user's code, which may draw random numbers

    def rows(self, data: Data) -> list[Any]:
        raise NotImplementedError

    def batch(self, data: Data) -> Any:
        return default_collate(self.rows(data))


class Part(NamedTuple):
    data: Data
    finisher: Finisher | None = None


class Rows:
    """A view of `parts`, laid end to end, through `index`.

    `places` has a line for each row: its shard's name, its number there, and whether that is only the
    first row of the batch that it was made from.
    """

    __slots__ = ("index", "parts", "places")

    def __init__(self, parts: Sequence[Part], index: np.ndarray, places: np.ndarray) -> None:
        self.parts, self.index, self.places = parts, index, places

    @classmethod
    def of(cls, data: Sequence[Data], places: np.ndarray) -> "Rows":
        return cls([Part(each) for each in data if len(each)], np.arange(len(places)), places)

    @classmethod
    def read_from(cls, shard: str, data: Data, start: int) -> "Rows":
        places = np.empty((len(data), 3), object)
        places[:, 0], places[:, 1], places[:, 2] = shard, np.arange(start, start + len(data)), False
        return cls.of([data], places)

    @classmethod
    def join(cls, many: Sequence["Rows"]) -> "Rows":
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
        where = f"row {row} of shard {shard!r}"
        if derived:
            where = f"a row made from the batch that starts at {where}"
        return where if len(self) == 1 else f"the {len(self)} rows that start with {where}"

    @property
    def draws(self) -> bool:
        return any(part.finisher and part.finisher.draws for part in self.parts)

    def finished_by(self, finisher: Finisher) -> "Rows":
        return Rows([Part(part.data, finisher) for part in self.parts], self.index, self.places)

    def compact(self) -> "Rows":
        """The same rows with one contiguous part of each kind, which makes picking from them cheap."""
        groups = list(self._groups())
        index = np.empty(len(self), np.int64)
        index[np.concatenate([positions for positions, _ in groups])] = np.arange(len(self))
        return Rows([part for _, part in groups], index, self.places)

    def runs(self) -> list[Data]:
        """The rows in order, in as few tables and lists as their kinds allow."""
        if len(self.parts) == 1:
            return [_select(self.parts[0].data, self.index)]
        if not len(self):
            return []
        rows = self.compact()
        starts, owners = rows._owners()
        runs, done = [], 0
        for owner, run in groupby(owners.tolist()):
            size = len(list(run))
            runs.append(_select(rows.parts[owner].data, rows.index[done : done + size] - starts[owner]))
            done += size
        return runs

    def finish(self) -> list[Any]:
        finished: list[Any] = [None] * len(self)
        for positions, (data, finisher) in self._groups():
            assert finisher
            for position, row in zip(positions.tolist(), finisher.rows(data), strict=True):
                finished[position] = row
        return finished

    def collate(self) -> Any:
        """What `default_collate` makes of the finished rows."""
        if len(self.parts) == 1:
            data, finisher = self.parts[0]
            assert finisher
            return finisher.batch(_select(data, self.index))
        rows = self.compact()
        return rows.collate() if len(rows.parts) == 1 else default_collate(rows.finish())

    def _owners(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *(len(part.data) for part in self.parts)])
        return starts, np.searchsorted(starts, self.index, side="right") - 1

    def _groups(self) -> Iterator[tuple[np.ndarray, Part]]:
        """The rows of each kind as one part, with their positions. Schemas are never merged."""
        if len(self.parts) == 1:
            data, finisher = self.parts[0]
            yield np.arange(len(self)), Part(_joined([_select(data, self.index)]), finisher)
            return
        starts, owners = self._owners()
        by_owner = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[by_owner], np.arange(len(starts))).tolist()
        groups: list[_Group] = []
        for owner, part in enumerate(self.parts):
            positions = by_owner[bounds[owner] : bounds[owner + 1]]
            if len(positions):
                data = _select(part.data, self.index[positions] - starts[owner])
                kind, size = (None, 0) if isinstance(data, list) else (data.schema, data.nbytes)
                for group in groups:
                    if group.kind == (part.finisher, kind) and group.size + size <= LARGEST_TABLE:
                        break
                else:
                    groups.append(group := _Group((part.finisher, kind)))
                group.size += size
                group.positions.append(positions)
                group.data.append(data)
        for group in groups:
            yield np.concatenate(group.positions), Part(_joined(group.data), group.kind[0])


class _Group:
    def __init__(self, kind: tuple[Finisher | None, Any]) -> None:
        self.kind = kind
        self.size = 0
        self.positions: list[np.ndarray] = []
        self.data: list[Data] = []


def _select(data: Data, index: np.ndarray) -> Data:
    first, count = int(index[0]), len(index)
    if index[-1] - first == count - 1 and (count < 3 or (index[1:] > index[:-1]).all()):
        return data[first : first + count]
    return [data[row] for row in index.tolist()] if isinstance(data, list) else data.take(index)


def _joined(data: list[Data]) -> Data:
    if isinstance(data[0], list):
        return [row for each in data for row in each]
    return pa.concat_tables(data).combine_chunks()


NO_ROWS = Rows((), np.arange(0), np.empty((0, 3), object))
