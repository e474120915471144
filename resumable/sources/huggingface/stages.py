"""Runs one `map`, `filter` or `select_columns` on blocks of rows, using copies of the stage's own nodes."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from resumable.formats.rules import Rules
from resumable.sources.huggingface import nodes
from resumable.sources.huggingface.nodes import Feed, Node, NodeTraits, kind
from resumable.streams.profile import name_of_function
from resumable.streams.rows.origins import DIGEST, EXCLUDED, LABEL, ROW, merged, object_array
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.views import Data, Rows, detached

# Part of the state format: they fix where cursors point and how the RNGs are seeded.
BLOCK_ROWS = 64
ASYNC_BLOCK_ROWS = 256
SELECT_BLOCK_ROWS = 1024

RERUN = 1 << 62  # in a row's digest: its batch ran without the excluded rows, which a resume must notice

LONGEST_KEY = 200
MOST_KEYS_TRIED = 3

STAGES = ("MappedExamples", "FilteredExamples", "SelectColumns")
_CONVERTERS = ("FormattedExamples", "RebatchedArrowExamples")


def split_stage(node: Node) -> tuple[list[Node], Node]:
    """Return a stage's nodes from the top down, with those that convert its input, and the node below them."""
    chain = [node]
    while kind(chain[-1].ex_iterable) in _CONVERTERS:
        chain.append(chain[-1].ex_iterable)
    return chain, chain[-1].ex_iterable


def reads_tables(node: Node, is_read_as_tables: bool) -> bool:
    """Whether `datasets` reads this stage's input as Arrow."""
    return is_read_as_tables if kind(node) == "SelectColumns" else len(split_stage(node)[0]) > 1


def keeps_rows_apart(node: Node) -> bool:
    """Whether each output row of the stage comes from one known input row, wherever a block begins."""
    if kind(node) == "SelectColumns":
        return True
    is_by_row = not node.batched and not nodes.is_table_format(node.formatting)
    return (is_by_row or kind(node) == "FilteredExamples") and not node.with_indices and not needs_whole_stream(node)


def needs_whole_stream(node: Node) -> bool:
    unbounded = getattr(node, "batched", False) and (node.batch_size or 0) <= 0
    return unbounded or getattr(node, "is_batch_accumulate_arrow_table_function", False)


class NodeStage:
    def __init__(self, chain: list[Node], below: Node, rules: Rules) -> None:
        top = chain[0]
        self._traits = NodeTraits.of(below)
        self._reruns_without_excluded = rules.reruns_without_excluded
        self._kind = kind(top)
        self._first_index: int | None = None
        self.uses_rng = self._kind != "SelectColumns"
        self.name = _function_name(top) if self.uses_rng else "selecting columns"
        batched = self.uses_rng and top.batched
        by_row = not batched and not (self.uses_rng and nodes.is_table_format(top.formatting))
        self.is_filter = self._kind == "FilteredExamples"
        self._keys_are_positions = by_row and self.is_filter
        self.keeps_count = by_row and not self.is_filter
        self.never_adds_rows = by_row
        self.batch_rows: int = top.batch_size if batched else 1
        self.drops_short_batch = bool(batched and top.drop_last_batch)
        wanted = BLOCK_ROWS if self.uses_rng else SELECT_BLOCK_ROWS
        self._is_async = self.uses_rng and inspect.iscoroutinefunction(top.function)
        if self._is_async:
            wanted = max(ASYNC_BLOCK_ROWS, 8 * self.batch_rows)
        self.block_rows = -(-wanted // self.batch_rows) * self.batch_rows
        if self.uses_rng and nodes.is_python_format(top.formatting):
            # Python values do not depend on how a table is sliced, and whole tables convert much faster.
            chain = [node for node in chain if kind(node) != "RebatchedArrowExamples"]
        self._chain = [nodes.stateless_copy(node) for node in reversed(chain)]
        for node in self._chain:
            node.ex_iterable = None
            node.drop_last_batch = False  # the block is trimmed instead, so a skipped row costs no batch

    def settings(self) -> list[Any]:
        top = self._chain[-1]
        names = ("with_indices", "input_columns", "remove_columns", "column_names")
        values = [getattr(top, name, None) or None for name in names]
        columns = [value if value in (None, True) else sorted(value) for value in values]
        return [self._kind, self.batch_rows, self.block_rows, self.drops_short_batch, *columns]

    def counting_from(self, first_index: int) -> "NodeStage":
        """Copy the stage for `with_indices`, for a shard whose row 0 has this index in the whole stream."""
        stage = copy.copy(self)
        stage._first_index = first_index
        return stage

    def __call__(self, rows: Rows) -> Rows:
        if self.never_adds_rows or self._is_async:  # an async map needs many batches at once to overlap them
            return self._run(rows)
        batch = self.batch_rows
        return Rows.join([self._run(rows[start : start + batch]) for start in range(0, len(rows), batch)])

    def _run(self, rows: Rows) -> Rows:
        runs = rows.runs()
        keys = None if self.never_adds_rows or len(rows) == 1 else _key_column(runs)
        node: Node = Feed(runs, self._traits)
        for template in self._chain:
            below = node
            node = nodes.stateless_copy(template)
            node.ex_iterable = below
        if self._first_index is not None:
            node.function = _reindexed(node.function, (rows.origins[:, ROW] + self._first_index).tolist())
        if node.iter_arrow:
            return self._traced([table for _, table in node.iter_arrow()], rows, keys)
        try:
            # Copied as they come, since a function may return the same list again.
            pairs = [(key, detached(row)) for key, row in node]
        finally:
            for loop, _ in getattr(node, "_owned_loops_and_tasks", ()):
                if not loop.is_running():
                    loop.close()
        if self._keys_are_positions:
            return _made_from([[row for _, row in pairs]], rows[np.array([key for key, _ in pairs], int)])
        return self._traced([[row for _, row in pairs]], rows, keys)

    def _traced(self, made: list[Data], rows: Rows, keys: tuple[str, list[Any]] | None) -> Rows:
        """Assign origins to the output rows.

        Each gets those of the whole batch, unless a column identifies its input.
        """
        count = sum(map(len, made))
        if self.never_adds_rows and count == len(rows):
            return _made_from(made, rows)
        places = np.zeros(count, int) if len(rows) == 1 else keys and _places_by_key(made, *keys)
        if places is not None:
            return _made_from(made, rows[places])
        candidates = merged(rows.origins, rows.groups)
        origins = rows.origins.copy() if count == len(rows) else np.repeat(rows.origins[:1], count, axis=0)
        origins[:, :3] = candidates[0]
        if count != len(rows):
            origins[:, LABEL] = rows.origins[-1, LABEL]
        excluded = self._excluded_among(made, rows)
        if excluded is None and self._reruns_without_excluded:
            rest = self._run(rows[rows.origins[:, EXCLUDED] == 0])
            return rest.with_column(DIGEST, rest.origins[:, DIGEST] | RERUN)
        origins[:, EXCLUDED] = True if excluded is None else excluded
        return Rows.of(made, origins, object_array([candidates] * count) if len(candidates) > 1 else None)

    def _excluded_among(self, made: list[Data], rows: Rows) -> Any:
        """Return which rows of a batch's result come from excluded rows.

        They are the rows that the same stage makes of the excluded rows alone. The result is None if that cannot be
        determined, as when the stage joins rows.
        """
        excluded = rows.origins[:, EXCLUDED] > 0
        if excluded.all() or not excluded.any():
            return excluded[0]
        with seeded(("excluded",)):  # so that the other batches keep their random values
            unwanted = Counter(_values(self._run(rows[np.flatnonzero(excluded)]).runs()))
        found = []
        for value in _values(made):
            found.append(unwanted[value] > 0)
            unwanted[value] -= 1
        return None if +unwanted else found


def _values(runs: list[Data]) -> Iterator[str]:
    for data in runs:
        rows = data if isinstance(data, list) else data.to_pylist()
        yield from (repr([cell.tolist() if hasattr(cell, "tolist") else cell for cell in row.values()]) for row in rows)


def _function_name(node: Node) -> str:
    """Return the name of the user's function. For a filter, `datasets` wraps that function in a partial."""
    function = node.function
    is_wrapped = kind(node) == "FilteredExamples" and getattr(function, "args", None)
    return name_of_function(function.args[0] if is_wrapped else function)


def _made_from(made: list[Data], rows: Rows) -> Rows:
    return Rows.of(made, rows.origins, rows.groups)


def _column(runs: list[Data], name: str) -> list[Any]:
    values: list[Any] = []
    for data in runs:
        if isinstance(data, list):
            values += (row.get(name) for row in data)
        else:
            values += data[name].to_pylist() if name in data.column_names else [None] * len(data)
    return values


def _key_column(runs: list[Data]) -> tuple[str, list[Any]] | None:
    """Return a column of distinct integers or short strings, such as an id, and its values."""
    first = runs[0]
    if isinstance(first, list):
        sample = first[0]
    else:
        kinds = (pa.types.is_integer, pa.types.is_string)
        simple = [field.name for field in first.schema if any(is_kind(field.type) for is_kind in kinds)]
        sample = {name: first[name][0].as_py() for name in simple}
    names = [name for name, value in sample.items() if type(value) is int]
    names += [name for name, value in sample.items() if type(value) is str and len(value) <= LONGEST_KEY]
    for name in names[:MOST_KEYS_TRIED]:
        values = _column(runs, name)
        if all(type(value) in (int, str) for value in values) and len(set(values)) == len(values):
            return name, values
    return None


def _places_by_key(made: list[Data], name: str, keys: list[Any]) -> np.ndarray | None:
    place_of = {key: place for place, key in enumerate(keys)}
    values = (value.item() if getattr(value, "ndim", None) == 0 else value for value in _column(made, name))
    places = [place_of.get(value, -1) if type(value) in (int, str) else -1 for value in values]
    return None if -1 in places else np.array(places, int)


def _reindexed(function: Callable[..., Any], indices: list[int]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        *inputs, local = args
        whole = indices[local] if isinstance(local, int) else [indices[place] for place in local]
        return function(*inputs, whole, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(function) else call
