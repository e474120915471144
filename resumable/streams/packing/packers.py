"""Documents joined into rows of one length, or grouped into batches by their length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from resumable import diagnostics
from resumable.cursors import Cursor
from resumable.order.packing import Span, best_fit, fit_leading, length_batches
from resumable.order.rng import Key, permutation
from resumable.order.steps import BadRow
from resumable.streams.base import Stream
from resumable.streams.context import Context
from resumable.streams.packing.documents import DocumentReader
from resumable.streams.packing.pool import Block, Pool, PoolCursor, Pooling
from resumable.streams.rows.columns import ALREADY_DECODED, measured
from resumable.streams.rows.origins import TRIM, Members, groups_of, object_array
from resumable.streams.rows.views import NO_ROWS, Data, RowDecoder, Rows

IGNORED_LABEL = -100
# Part of the state format: the least tokens in a pool, in rows or batches.
FIT_POOL_ROWS = 4
LENGTH_POOL_BATCHES = 32


@dataclass
class Packed(Pooling):
    column: str
    length: int
    method: Literal["split", "fit"]
    eos: int | None
    pad: int

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return (_SplitStream if self.method == "split" else _FitStream)(self, context, cursor)

    def outline(self) -> list[Any]:
        return ["pack", self.column, self.length, self.method, self.eos is not None]


@dataclass
class ByLength(Pooling):
    column: str
    max_tokens: int

    gives_lists = True

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _LengthStream(self, context, cursor)

    def outline(self) -> list[Any]:
        return ["batch by length", self.column, self.max_tokens]


class _Matrices:
    """Packed rows, as one matrix for each column."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["input_ids"])


class _MatrixDecoder(RowDecoder):
    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        batch = self.batch(data, index)
        return [{name: matrix[row] for name, matrix in batch.items()} for row in range(len(index))]

    def batch(self, data: Data, index: np.ndarray) -> Any:
        whole = len(index) == len(data) and (index[1:] > index[:-1]).all()
        return {name: torch.from_numpy(matrix if whole else matrix[index]) for name, matrix in data.columns.items()}


_MATRIX_DECODER = _MatrixDecoder()


class _PackingStream(Stream):
    def __init__(self, plan: Packed, context: Context, cursor: Cursor | None) -> None:
        at = PoolCursor.expect(cursor) or PoolCursor()
        self._plan, self._given = plan, at.given
        self._reader = DocumentReader(context, plan.column, plan.eos is not None, at)
        self._pool = Pool(plan, context, at, self._reader)
        self.inner = self._pool.inner
        self._positions = np.arange(plan.length)

    def restore(self) -> None:
        self._pool.restore()

    def _cursor(self, tokens: np.ndarray) -> Cursor:
        cursor = self._pool.cursor(self._given, tokens)
        return cursor.replace(columns=self._reader.columns, types=self._reader.types or None)

    def _write(self, rows: Sequence[Sequence[Span]]) -> Rows:
        if not rows:
            return NO_ROWS
        plan, documents = self._plan, self._pool.documents
        ids, positions = np.empty((2, len(rows), plan.length), np.int64)
        placed, paddings, firsts = [], [], []
        for row, spans in enumerate(rows):
            at = 0
            for number, start, stop in spans:
                document, end = documents[number], at + stop - start
                part = slice(document.first + start, document.first + stop)
                tokens = document.tokens[part]
                ids[row, at : at + len(tokens)] = tokens
                if plan.eos is not None and at + len(tokens) < end:
                    ids[row, end - 1] = plan.eos
                positions[row, at:end] = self._positions[: end - at]
                firsts.append(row * plan.length + at)
                if document.others:
                    placed.append((row, at, end, document.others, part))
                at = end
            if at < plan.length:
                ids[row, at:], positions[row, at:] = plan.pad, self._positions[: plan.length - at]
                paddings.append((row, at))
        columns = {"input_ids": ids, "labels": ids.copy(), "position_ids": positions}
        self._write_others(columns, placed)
        columns["labels"].put(firsts, IGNORED_LABEL)
        for row, at in paddings:
            columns["labels"][row, at:] = IGNORED_LABEL
        groups = object_array([tuple(documents[span[0]].origin for span in spans) for spans in rows])
        origins = self._pool.rows.origins[[spans[0][0] for spans in rows]]
        return Rows.of([_Matrices(columns)], origins, groups).decoded_by(_MATRIX_DECODER).with_column(TRIM, 0)

    def _write_others(self, columns: dict[str, np.ndarray], placed: list[Any]) -> None:
        for name, dtype in zip(self._reader.columns or (), self._reader.types or (), strict=False):
            columns[name] = np.zeros(columns["labels"].shape, dtype)
        for row, at, end, others, part in placed:
            for name, array in others.items():
                values = array[part]
                columns[name][row, at : at + len(values)] = values
                if name != "labels":  # the label of an added `eos` is itself
                    columns[name][row, at + len(values) : end] = array[-1]


class _SplitStream(_PackingStream):
    """`_given` counts the tokens of the first unfinished document."""

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        pool, length = self._pool, self._plan.length
        rows: list[list[Span]] = []
        document, free = pool.finished, 0
        while (free or len(rows) < count) and (document < len(pool.lengths) or pool.load(bad_rows)):
            if (left := pool.lengths[document] - self._given) > 0:
                if not free:
                    rows.append([])
                    free = length
                size = min(left, free)
                rows[-1].append((document, self._given, self._given + size))
                self._given, free, left = self._given + size, free - size, left - size
            if left <= 0:
                document, self._given = document + 1, 0
        written = self._write(rows)
        pool.finish(document - pool.finished)
        return written

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._cursor(np.array([self._given] if self._given else [], int))


class _PlannedRows(Stream):
    """Gives the rows that are planned for one pool after another. `_given` counts those of the current pool."""

    _pool: Pool
    _given: int
    _planned: list[Any] | None = None
    _tokens = np.zeros(0, np.int64)  # given of each of the pool's documents

    def _plan_pool(self, bad_rows: list[BadRow]) -> tuple[int, list[Any]]:
        """The number of documents in the next pool, and its rows."""
        raise NotImplementedError

    def _note_given(self, planned: list[Any]) -> None:
        raise NotImplementedError

    def _make(self, planned: list[Any], bad_rows: list[BadRow]) -> Rows:
        raise NotImplementedError

    def _current(self, bad_rows: list[BadRow]) -> list[Any]:
        if self._planned is None:
            size, self._planned = self._plan_pool(bad_rows)
            self._tokens = np.zeros(size, np.int64)
            self._note_given(self._planned[: self._given])
        return self._planned

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count:
            planned = self._current(bad_rows)
            if not len(self._tokens):
                break
            chosen = planned[self._given : self._given + count]
            taken.append(self._make(chosen, bad_rows))
            self._note_given(chosen)
            self._given += len(chosen)
            count -= len(taken[-1])
            if self._given >= len(planned):
                self._pool.finish(len(self._tokens))
                self._planned, self._given, self._tokens = None, 0, self._tokens[:0]
        return Rows.join(taken)

    def restore(self) -> None:
        self._pool.restore()
        if self._given:
            self._current([])


class _FitStream(_PlannedRows, _PackingStream):
    def cursor(self, by_value: bool = False) -> Cursor:
        return self._cursor(self._tokens)

    def _plan_pool(self, bad_rows: list[BadRow]) -> tuple[int, list[Any]]:
        length = self._plan.length
        lengths, last = self._pool.fill(FIT_POOL_ROWS * length, bad_rows)
        return (len(lengths), best_fit(lengths, length)) if last else fit_leading(lengths, length)

    def _note_given(self, planned: list[list[Span]]) -> None:
        for spans in planned:
            for document, _, stop in spans:
                self._tokens[document] = stop

    def _make(self, planned: list[list[Span]], bad_rows: list[BadRow]) -> Rows:
        first = self._pool.finished
        return self._write([[(first + document, start, stop) for document, start, stop in row] for row in planned])


class _LengthStream(_PlannedRows):
    def __init__(self, plan: ByLength, context: Context, cursor: Cursor | None) -> None:
        self._plan, self._context = plan, context
        at = PoolCursor.expect(cursor) or PoolCursor()
        self._pool, self._given = Pool(plan, context, at, self._read), at.given
        self.inner = self._pool.inner

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._pool.cursor(self._given, self._tokens)

    def _read(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        rows, lengths = measured(rows, self._plan.column, self._context, key, counts_text=False)
        return Block(rows, lengths, lengths)

    def _plan_pool(self, bad_rows: list[BadRow]) -> tuple[int, list[Any]]:
        lengths, _ = self._pool.fill(LENGTH_POOL_BATCHES * self._plan.max_tokens, bad_rows)
        batches = length_batches(lengths, self._plan.max_tokens)
        key = (self._context.seed, *self._context.key("lengths", *self._pool.place))
        return len(lengths), [batches[place] for place in permutation(len(batches), key)]

    def _note_given(self, planned: list[np.ndarray]) -> None:
        pool = self._pool
        for batch in planned:
            self._tokens[batch] = [pool.lengths[pool.finished + row] for row in batch.tolist()]

    def _make(self, planned: list[np.ndarray], bad_rows: list[BadRow]) -> Rows:
        made, pool = [], self._pool
        for batch in planned:
            if pool.lengths[pool.finished + batch[0]] > self._plan.max_tokens:
                diagnostics.warn(
                    f"Some rows are longer than max_tokens={self._plan.max_tokens}. Each comes in a batch of its "
                    "own, which is over the budget. Truncate them in a map, or raise max_tokens."
                )
            rows = pool.rows[pool.finished + batch]
            decoded, kept = self._context.services.bad_rows.run(Rows.decode, rows, None, bad_rows)
            if decoded:
                rows = rows if kept is None else rows[kept]
                members = Members(groups_of(rows.origins[:, :3].tolist(), rows.groups))
                made.append(Rows.of([[decoded]], rows.origins[:1], object_array([members])).decoded_by(ALREADY_DECODED))
        return Rows.join(made)
