"""Documents joined into rows of one length."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch

from resumable.errors import OptionError
from resumable.order.packing import Span, best_fit, fit_leading
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.layout import LONE_SOURCE, is_within
from resumable.streams.base import Stream, Traits
from resumable.streams.context import Context
from resumable.streams.holding.pool import Block, PlannedStream, PoolCursor, Pooling, PoolStream
from resumable.streams.packing.documents import DocumentReader, DocumentShape, Overlong
from resumable.streams.rows.collation import Uncollated
from resumable.streams.rows.origins import SHARD, TRIM, ShardNames, object_array
from resumable.streams.rows.views import NO_ROWS, Data, Part, RowDecoder, Rows

IGNORED_LABEL = -100
SOURCE_IDS = "source_ids"
FIT_POOL_ROWS = 4  # part of the state format: a pool contains at least the tokens of this many rows


@dataclass
class Packed(Pooling):
    column: str
    length: int
    method: Literal["split", "fit"]
    eos: int | None
    pad: int
    keep: tuple[str, ...] = ()
    overlong: Overlong = "split"
    separate: bool = True
    source_ids: bool = False
    most_documents: int | None = None  # in a row; only the method "split" takes it

    activity = "packing"

    @property
    def traits(self) -> Traits:
        return super().traits._replace(yields_packed_rows=True)

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        stream = _SplitStream if self.method == "split" else _FitStream
        return stream(self, context, PoolCursor.expect(cursor) or PoolCursor())

    def outline(self) -> list[Any]:
        more: list[Any] = [self.overlong, *self.keep] if self.keep or self.overlong != "split" else []
        more += [self.most_documents] if self.most_documents else []
        return ["pack", self.column, self.length, self.method, self.eos is not None, *more]


class _Matrices:
    """Packed rows: one matrix for each column of tokens, and each row's values of the columns that are kept."""

    def __init__(self, columns: dict[str, np.ndarray], kept: dict[str, list[list[Any]]]) -> None:
        self.columns = columns
        self.kept = kept

    def __len__(self) -> int:
        return len(self.columns["input_ids"])


class _MatrixDecoder(RowDecoder):
    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        batch = self.batch(data, index)
        return [
            {name: Uncollated(values[row]) if name in data.kept else values[row] for name, values in batch.items()}
            for row in range(len(index))
        ]

    def batch(self, data: Data, index: np.ndarray) -> Any:
        whole = index.tolist() == list(range(len(data)))
        batch = {name: torch.from_numpy(matrix if whole else matrix[index]) for name, matrix in data.columns.items()}
        return batch | {name: [values[row] for row in index.tolist()] for name, values in data.kept.items()}


_MATRIX_DECODER = _MatrixDecoder()


class _PackingStream(PoolStream):
    plan: Packed

    def __init__(self, plan: Packed, context: Context, at: PoolCursor) -> None:
        super().__init__(plan, context, at)
        shape = DocumentShape(plan.column, plan.length, plan.eos is not None, plan.keep, plan.overlong)
        self._reader = DocumentReader(context, shape, at)
        self._positions = np.arange(plan.length)
        self._source_index = cache(partial(_source_index, context.services.names, context.reading.layout.source_names))
        self._eos = np.array([plan.eos or 0])
        self._padding = np.full(plan.length, plan.pad)

    def read_block(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        return self._reader(rows, key, bad_rows)

    def cursor(self, by_value: bool = False) -> PoolCursor:
        cursor = super().cursor()
        cursor.columns = self._reader.columns
        cursor.types = self._reader.types or None
        return cursor

    def _write(self, rows: Sequence[Sequence[Span]]) -> Rows:
        if not rows:
            return NO_ROWS
        plan = self.plan
        documents = self.documents
        pieces: list[np.ndarray] = []  # all the tokens, in the order in which they are written
        counts = []
        placed = []
        paddings = []
        firsts = []
        groups = []
        for row, spans in enumerate(rows):
            at = 0
            origins = []
            for number, start, stop in spans:
                document = documents[number]
                size = stop - start
                tokens = document.tokens
                first = document.first
                if first or start or stop < len(tokens):
                    tokens = tokens[first + start : first + stop]
                pieces.append(tokens)
                if len(tokens) < size:
                    pieces.append(self._eos)
                if document.others:
                    placed.append((row, at, at + size, document.others, slice(first + start, first + stop)))
                counts.append(self._positions[:size])
                firsts.append(row * plan.length + at)
                origins.append(document.origin)
                at += size
            if at < plan.length:
                pieces.append(self._padding[at:])
                counts.append(self._positions[: plan.length - at])
                paddings.append((row, at))
            groups.append(tuple(origins))
        ids = np.concatenate(pieces, dtype=np.int64, casting="unsafe").reshape(len(rows), plan.length)
        positions = np.concatenate(counts if plan.separate else [self._positions] * len(rows)).reshape(ids.shape)
        columns = {"input_ids": ids, "labels": ids.copy(), "position_ids": positions}
        self._write_others(columns, placed)
        if plan.separate:
            columns["labels"].put(firsts, IGNORED_LABEL)
        if plan.source_ids:
            columns[SOURCE_IDS] = self._source_ids(rows)
        for row, at in paddings:
            columns["labels"][row, at:] = IGNORED_LABEL
        kept = {
            name: [[documents[span[0]].kept[place] for span in spans] for spans in rows]
            for place, name in enumerate(plan.keep)
        }
        leading = self.rows.origins[[spans[0][0] for spans in rows]]
        leading[:, TRIM] = 0
        part = Part(_Matrices(columns, kept), _MATRIX_DECODER)
        return Rows([part], np.arange(len(rows)), leading, object_array(groups))

    def _source_ids(self, rows: Sequence[Sequence[Span]]) -> np.ndarray:
        if SOURCE_IDS in (self._reader.columns or ()):
            raise OptionError(f"The documents have a column {SOURCE_IDS!r} of their own. Rename it in a map.")
        ids = np.full((len(rows), self.plan.length), -1, np.int64)
        for row, spans in enumerate(rows):
            at = 0
            for number, start, stop in spans:
                ids[row, at : at + stop - start] = self._source_index(int(self.rows.origins[number, SHARD]))
                at += stop - start
        return ids

    def _write_others(self, columns: dict[str, np.ndarray], placed: list[Any]) -> None:
        for name, dtype in zip(self._reader.columns or (), self._reader.types or (), strict=False):
            columns[name] = np.zeros(columns["labels"].shape, dtype)
        for row, at, end, others, part in placed:
            for name, array in others.items():
                values = array[part]
                columns[name][row, at : at + len(values)] = values
                if name != "labels":  # the label of an added `eos` is itself
                    columns[name][row, at + len(values) : end] = array[-1]


def _source_index(shards: ShardNames, names: list[str], shard: int) -> int:
    """Return the index in `names` of a shard's source, which is a path of names that may contain slashes."""
    path = shards.source_of(shard) or LONE_SOURCE
    found = [name for name in names if is_within(path, name)]
    return names.index(max(found, key=len)) if found else 0


class _SplitStream(_PackingStream):
    """Packs the documents in order. `given` counts the yielded tokens of the first unfinished document."""

    def restore(self) -> None:
        super().restore()
        self._note_begun()

    def regroup(self, count: int, bad_rows: list[BadRow]) -> Rows:
        rows: list[list[Span]] = []
        lengths = self.lengths
        document = self.finished
        given = self.given
        free = 0
        while (free or len(rows) < count) and (document < len(lengths) or self.load(bad_rows)):
            left = int(lengths[document]) - given
            if 0 < free < left and self.documents[document].stays_whole:
                free = 0  # the rest of the row is padding
                continue
            if left > 0:
                if not free:
                    rows.append([])
                    free = self.plan.length
                size = left if left < free else free
                rows[-1].append((document, given, given + size))
                given += size
                free -= size
                left -= size
                if len(rows[-1]) == self.plan.most_documents:
                    free = 0
            if left <= 0:
                document += 1
                given = 0
        self.given = given
        written = self._write(rows)
        self.finish(document - self.finished)
        self._note_begun()
        return written

    def _note_begun(self) -> None:
        if self.given and self.finished < len(self.lengths):
            self.note_yielded([self.finished], [self.given])


class _FitStream(PlannedStream, _PackingStream):
    def plan_pool(self, bad_rows: list[BadRow]) -> tuple[int, list[Any]]:
        length = self.plan.length
        lengths, last = self.fill(FIT_POOL_ROWS * length, bad_rows)
        return (len(lengths), best_fit(lengths, length)) if last else fit_leading(lengths, length)

    def note_planned_yielded(self, planned: list[list[Span]]) -> None:
        stops = {self.finished + document: stop for spans in planned for document, _, stop in spans}
        self.note_yielded(list(stops), list(stops.values()))

    def make(self, planned: list[list[Span]], bad_rows: list[BadRow]) -> Rows:
        first = self.finished
        return self._write([[(first + document, start, stop) for document, start, stop in row] for row in planned])
