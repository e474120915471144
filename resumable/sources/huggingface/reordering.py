"""Undoes the shard order of `.shuffle()`, which differs between processes if the shuffle has no seed."""

import copy
from collections.abc import Sequence
from typing import cast

import numpy as np
from datasets import iterable_dataset as hf

from resumable.errors import UnsupportedSourceError
from resumable.sources.huggingface import nodes
from resumable.sources.huggingface.nodes import COLUMNS, CONCATENATION, LEAVES, RANGES, Node, kind


def original_order(size: int, generators: Sequence[np.random.Generator]) -> list[int]:
    """Return the current index of each of `size` shards, after shuffles with these RNGs."""
    origins = np.arange(size)
    for generator in generators:
        moves = list(range(size))
        copy.deepcopy(generator).shuffle(moves)
        origins = origins[moves]
    return cast(list[int], origins.argsort().tolist())


def blocks_reordering(node: Node) -> bool:
    """Whether this node contains a `skip` or `take`, which keeps a later `.shuffle()` from reordering its shards.

    As in `datasets`, the search does not enter a concatenation.
    """
    if kind(node) in (CONCATENATION, COLUMNS):
        return False
    return kind(node) in RANGES or any(map(blocks_reordering, nodes.children(node)))


def in_original_order(node: Node, generators: Sequence[np.random.Generator]) -> Node:
    """Return a copy of the graph with its shards in the order before those shuffles."""
    name = kind(node)
    node = copy.copy(node)
    if name in LEAVES:
        order = original_order(node.num_shards, generators)
        lists = {key: values for key, values in node.kwargs.items() if isinstance(values, list) and len(values) > 1}
        node.kwargs = node.kwargs | {key: [values[place] for place in order] for key, values in lists.items()}
    elif name == CONCATENATION:
        node.ex_iterables = [node.ex_iterables[place] for place in original_order(len(node.ex_iterables), generators)]
    elif hasattr(node, "ex_iterable"):
        node.ex_iterable = in_original_order(node.ex_iterable, generators)
    elif name != COLUMNS and hasattr(node, "ex_iterables"):
        node.ex_iterables = [in_original_order(child, generators) for child in node.ex_iterables]
    return node


def require_whole_numbering(concatenation: Node) -> None:
    """Refuse `add_column` inside a shuffled concatenation. The shuffle splits it into shards that each count from 0."""
    numbering = [
        id(inner.function)
        for inner in nodes.walk(concatenation)
        if getattr(getattr(inner, "function", None), "func", None) is hf.add_column_fn
    ]
    if len(set(numbering)) < len(numbering):
        raise UnsupportedSourceError(
            "A member of a shuffled concatenation has add_column, and the shuffle has cut that member into its shards. "
            "Each of those would get the column's first values. Add the column after concatenate_datasets."
        )
