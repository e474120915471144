"""One `map`, `filter` or `select_columns`, run by copies of its own nodes on rows that we feed them."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from resumable.sources.huggingface import nodes
from resumable.sources.huggingface.nodes import Feed, Node, Traits, kind
from resumable.streams.rows import Rows

# Part of the state format: they fix where cursors point and how draws are seeded.
SLICE_ROWS = 64
ASYNC_SLICE_ROWS = 256
SELECT_SLICE_ROWS = 1024

STAGES = ("MappedExamples", "FilteredExamples", "SelectColumns")
_CONVERTERS = ("FormattedExamples", "RebatchedArrowExamples")


def split_stage(node: Node) -> tuple[list[Node], Node]:
    """A stage's nodes from the top down, with those that convert its input, and the node below them."""
    chain = [node]
    while kind(chain[-1].ex_iterable) in _CONVERTERS:
        chain.append(chain[-1].ex_iterable)
    return chain, chain[-1].ex_iterable


def needs_whole_stream(node: Node) -> bool:
    unbounded = getattr(node, "batched", False) and (node.batch_size or 0) <= 0
    return unbounded or getattr(node, "is_batch_accumulate_arrow_table_function", False)


class NodeStage:
    def __init__(self, chain: list[Node], below: Node) -> None:
        top = chain[0]
        self._traits = Traits.of(below)
        self._kind = kind(top)
        self._first_index: int | None = None
        self.draws = self._kind != "SelectColumns"
        batched = self.draws and top.batched
        by_row = not batched and not (self.draws and nodes.is_table_format(top.formatting))
        self._keys_are_positions = by_row and self._kind == "FilteredExamples"
        self.keeps_count = by_row and self._kind != "FilteredExamples"
        self.batch_rows: int = top.batch_size if batched else 1
        self.drops_short_batch = bool(batched and top.drop_last_batch)
        wanted = SLICE_ROWS if self.draws else SELECT_SLICE_ROWS
        if self.draws and inspect.iscoroutinefunction(top.function):
            wanted = max(ASYNC_SLICE_ROWS, 8 * self.batch_rows)
        self.slice_rows = -(-wanted // self.batch_rows) * self.batch_rows
        if self.draws and nodes.is_python_format(top.formatting):
            # Python values do not depend on how a table is cut, and whole tables convert much faster.
            chain = [node for node in chain if kind(node) != "RebatchedArrowExamples"]
        self._chain = [nodes.stateless_copy(node) for node in reversed(chain)]
        for node in self._chain:
            node.ex_iterable = None
            node.drop_last_batch = False  # the slice is trimmed instead, so a skipped row costs no batch

    def settings(self) -> list[Any]:
        top = self._chain[-1]
        names = ("with_indices", "input_columns", "remove_columns", "column_names")
        values = [getattr(top, name, None) or None for name in names]
        columns = [value if value in (None, True) else sorted(value) for value in values]
        return [self._kind, self.batch_rows, self.slice_rows, self.drops_short_batch, *columns]

    def counting_from(self, first_index: int) -> "NodeStage":
        """For `with_indices`: the same stage for a shard whose row 0 has this index in the whole stream."""
        stage = copy.copy(self)
        stage._first_index = first_index
        return stage

    def __call__(self, rows: Rows) -> Rows:
        node: Node = Feed(rows.runs(), self._traits)
        for template in self._chain:
            below, node = node, nodes.stateless_copy(template)
            node.ex_iterable = below
        if self._first_index is not None:
            node.function = _reindexed(node.function, (rows.places[:, 1] + self._first_index).tolist())
        if node.iter_arrow:
            tables = [table for _, table in node.iter_arrow()]
            return Rows.of(tables, _places(rows, sum(map(len, tables))))
        try:
            pairs = list(node)
        finally:
            for loop, _ in getattr(node, "_owned_loops_and_tasks", ()):
                if not loop.is_running():
                    loop.close()
        kept = self._keys_are_positions
        places = rows.places[[key for key, _ in pairs]] if kept else _places(rows, len(pairs))
        return Rows.of([[row for _, row in pairs]], places)


def _places(rows: Rows, count: int) -> np.ndarray:
    if count == len(rows):
        return rows.places
    places = np.repeat(rows.places[:1], count, axis=0)
    places[:, 2] = True
    return places


def _reindexed(function: Callable[..., Any], indices: list[int]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        *inputs, local = args
        whole = indices[local] if isinstance(local, int) else [indices[each] for each in local]
        return function(*inputs, whole, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(function) else call
