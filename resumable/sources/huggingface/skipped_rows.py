"""Finding the raw rows that a `skip` drops after a shuffle or a filter.

The shuffle of `datasets` itself runs over the rows' numbers, so it puts the same rows first as it does for `take`.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset as hf

from resumable.order.rng import digest
from resumable.sources.huggingface.nodes import LEAVES, PASSED_OVER, SHUFFLE, Node, contains, kind
from resumable.sources.huggingface.reordering import original_order
from resumable.sources.huggingface.stages import STAGES, keeps_rows_apart, reads_tables, split_stage
from resumable.sources.huggingface.whole_stream import private_copy
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan, walk
from resumable.streams.holding.blocks import Stage, split_stages
from resumable.streams.rows.origins import COLUMNS, ROW, SPAN
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.views import Rows
from resumable.streams.shards.chunks import read_piece
from resumable.streams.shards.shard import Request, Shard
from resumable.streams.shards.sharded import Sharded

LARGEST_FOUND_SKIP = 100_000  # part of the state format: a larger one runs as one stream
ROWS_AT_ONCE = 256
KEY = ("skipped",)  # seeds the filters, so that every process finds the same rows


class Skip(NamedTuple):
    """A `skip` over one leaf, with only filters, row-wise stages and at most one shuffle in between."""

    rows: int
    below: Node
    shuffle: Node | None
    as_tables: bool  # whether `datasets` would read the shuffle as Arrow, which changes the order
    later_stages: int  # between the shuffle and the `skip`

    def leave_out(self, plan: Plan, is_reordered: bool, retrier: Retrier) -> str:
        """Mark the rows in the shards of the plan that was made of `below`. Returns a digest of them.

        `is_reordered` says that the leaf's lists are already in the shuffle's order, as they are since `datasets` 5.
        """
        shards = _filtered_shards(plan, self.later_stages)
        numbers = _RowNumbers(shards, retrier)
        with numbers.open_files:
            rows = self._shuffled(numbers, is_reordered) if self.shuffle else numbers.rows(range(len(shards)))
            found: dict[int, list[int]] = defaultdict(list)
            for row in islice((row for row in rows if row["is_kept"]), self.rows):
                found[row["shard"]].append(row["row"])
        for place, shard_rows in found.items():
            _mark(shards[place].shard, np.sort(shard_rows), retrier)
        found_digest = digest([[shards[place].shard.identity(), sorted(found[place])] for place in sorted(found)])
        for shard, _, _ in shards:  # no change may move a row across the split
            shard.reading = digest([shard.reading, found_digest])
        return found_digest

    def _shuffled(self, numbers: "_RowNumbers", is_reordered: bool) -> Iterator[dict[str, int]]:
        assert self.shuffle
        generator = self.shuffle.generator
        order = original_order(len(numbers.shards), [generator] if is_reordered else [])
        node = numbers.beneath(self.shuffle, np.argsort(order).tolist())
        node = private_copy(node if is_reordered else node.shuffle_data_sources(copy.deepcopy(generator)))
        return _rows_in(node.iter_arrow()) if self.as_tables and node.iter_arrow else (row for _, row in node)


def findable(node: Node, as_tables: bool) -> Skip | None:
    """Describe this node if it is a `skip` whose rows have to be found and can be. Otherwise return None."""
    rows = 0
    while kind(node) == "SkipExamples":
        rows += max(0, node.n)
        node = node.ex_iterable
    skip = Skip(rows, node, None, False, 0)
    stages = 0
    while kind(node) not in LEAVES:
        if kind(node) in STAGES and keeps_rows_apart(node):
            as_tables = reads_tables(node, as_tables)
            stages += 1
            node = split_stage(node)[1]
        elif kind(node) == SHUFFLE and not skip.shuffle:
            skip = skip._replace(shuffle=node, as_tables=as_tables, later_stages=stages)
            node = node.ex_iterable
        elif kind(node) in PASSED_OVER:
            node = node.ex_iterable
        else:
            return None
    is_needed = contains(skip.below, SHUFFLE, "FilteredExamples")
    return skip if is_needed and 0 < rows <= LARGEST_FOUND_SKIP else None


class _FilteredShard(NamedTuple):
    """A shard, with the stages that lie before the shuffle and those between the shuffle and the `skip`."""

    shard: Shard
    before: Sequence[Stage]
    after: Sequence[Stage]


def _filtered_shards(plan: Plan, later_stages: int) -> list[_FilteredShard]:
    *above, bottom = walk(plan)
    assert isinstance(bottom, Sharded)
    staged = [stage for node in reversed(above) for stage in split_stages(node)[1]]
    shards = []
    for shard, shard_stages, _ in bottom.entries:
        stages = [*shard_stages, *staged]
        earlier = len(stages) - later_stages
        shards.append(_FilteredShard(shard, stages[:earlier], stages[earlier:]))
    return shards


def _mark(shard: Shard, rows: np.ndarray, retrier: Retrier) -> None:
    shard.skipped = rows
    if shard.splits_by_bytes:  # a lane that begins inside the file knows its lines only by their offsets
        with shard.opened(retrier) as opened:
            shard.skipped = opened.other_spellings(rows)


class _RowNumbers:
    """Produces placeholder rows with only their shard and row number. A shard is read only if it has to be."""

    def __init__(self, shards: Sequence[_FilteredShard], retrier: Retrier) -> None:
        self.shards = shards
        self._retrier = retrier
        self.open_files = ExitStack()

    def rows(self, shards: Sequence[int]) -> Iterator[dict[str, int]]:
        return _rows_in(self._tables(shards))

    def beneath(self, node: Node, shards: list[int]) -> Node:
        """Return a copy of a shuffle's nodes, which reads these numbers in place of its source."""
        if kind(node) in (SHUFFLE, *PASSED_OVER):
            node = copy.copy(node)
            node.ex_iterable = self.beneath(node.ex_iterable, shards)
            return node
        if node.iter_arrow:
            return hf.ArrowExamplesIterable(self._tables, {"shards": shards})
        return hf.ExamplesIterable(lambda shards: enumerate(self.rows(shards)), {"shards": shards})

    def _tables(self, shards: Sequence[int]) -> Iterator[tuple[int, pa.Table]]:
        for place in shards:
            for rows, kept in self._numbers(self.shards[place]):
                if len(rows):
                    yield place, pa.table({"shard": np.full(len(rows), place), "row": rows, "is_kept": kept})

    def _numbers(self, filtered: _FilteredShard) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows that reach the shuffle, and for each whether it also reaches the `skip`."""
        shard = filtered.shard
        stages = [*filtered.before, *filtered.after]
        while stages and not stages[-1].is_filter:
            stages.pop()
        before = stages[: len(filtered.before)]
        after = stages[len(filtered.before) :]
        if shard.seekable and not stages:
            with shard.opened(self._retrier) as opened:
                size = opened.count()
            for start in range(0, size, ROWS_AT_ONCE):
                numbers = np.arange(start, min(size, start + ROWS_AT_ONCE))
                yield numbers, np.ones(len(numbers), bool)
            return
        for raw in self._raw_rows(shard):
            rows = _passing(before, raw)
            numbers = rows.origins[:, ROW]
            yield numbers, np.isin(numbers, _passing(after, rows).origins[:, ROW])

    def _raw_rows(self, shard: Shard) -> Iterator[Rows]:
        for _, chunk in self.open_files.enter_context(closing(read_piece(shard, Request(key=KEY), self._retrier))):
            origins = np.zeros((len(chunk.data), COLUMNS), np.int64)
            origins[:, ROW] = chunk.row + np.arange(len(origins))
            origins[:, SPAN] = 1
            rows = Rows.of([chunk.data], origins)
            yield from (rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE))


def _rows_in(tables: Iterator[tuple[int, pa.Table]]) -> Iterator[dict[str, int]]:
    return (row for _, table in tables for row in table.to_pylist())


def _passing(stages: Sequence[Stage], rows: Rows) -> Rows:
    for stage in stages:
        if not len(rows):
            break
        with seeded((*KEY, int(rows.origins[0, ROW]))):
            made = stage(rows)
            if made.groups is not None or (made.origins[:, SPAN] > 1).any():  # a batch hides which row is which
                made = Rows.join([stage(rows[row : row + 1]) for row in range(len(rows))])
        rows = made
    return rows
