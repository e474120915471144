"""The graph of `ex_iterable` nodes behind an IterableDataset, and a leaf that feeds rows into it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from datasets import iterable_dataset as hf

from resumable.streams.rows.views import Data

Node = Any

LEAVES = ("Examples", "ArrowExamples", "ShuffledDataSourcesExamples", "ShuffledDataSourcesArrowExamples")
SHUFFLE = "BufferShuffledExamples"
PASSED_OVER = ("RebatchedArrowExamples", "InterleavedShardsExamples")  # they change no row
RANGES = ("SkipExamples", "TakeExamples")
CONCATENATION = "VerticallyConcatenatedMultiSourcesExamples"
COLUMNS = "HorizontallyConcatenatedMultiSourcesExamples"


def kind(node: Node) -> str:
    """Return the node's class name without "Iterable". A class from outside `datasets` is marked as foreign."""
    name = type(node).__name__
    return name.removesuffix("Iterable") if type(node).__module__ == hf.__name__ else f"foreign {name}"


def children(node: Node) -> list[Node]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else list(getattr(node, "ex_iterables", ()))


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in children(node):
        yield from walk(child)


def is_empty_interleave(node: Node) -> bool:
    """Whether this is what `.shard()` returns past an interleave's last shard. Reading its features raises."""
    return getattr(node, "ex_iterables", None) == []


def contains(node: Node, *kinds: str) -> bool:
    return any(kind(inner) in kinds for inner in walk(node))


def stateless_copy(node: Node) -> Node:
    """Copy a node without its position. The user's own nodes are never run or changed."""
    node = copy.copy(node)
    node._state_dict = None
    if hasattr(node, "_owned_loops_and_tasks"):
        node._owned_loops_and_tasks = []
    return node


def is_table_format(formatting: Any) -> bool:
    return bool(formatting and formatting.is_table)


def is_python_format(formatting: Any) -> bool:
    return not formatting or formatting.format_type is None


class NodeTraits(NamedTuple):
    """What a node's parent asks of it before choosing how to convert its rows."""

    arrow: bool
    is_typed: bool
    features: Any

    @classmethod
    def of(cls, node: Node) -> "NodeTraits":
        if any(map(is_empty_interleave, walk(node))):
            return cls(False, False, None)
        return cls(bool(node.iter_arrow), node.is_typed, node.features)


class Feed(hf._BaseExamplesIterable):
    """Replaces a node, and yields rows that have already been read."""

    def __init__(self, runs: Sequence[Data], traits: NodeTraits) -> None:
        super().__init__()
        self._runs = runs
        self._traits = traits

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for data in self._runs:
            yield from enumerate(data if isinstance(data, list) else data.to_pylist())

    def _iter_arrow(self) -> Iterator[tuple[int, Any]]:
        return enumerate(self._runs)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict: dict[str, Any] = {}
        return self._state_dict

    def state_dict(self) -> dict[str, Any]:
        return {}

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[int, Any]]] | None:
        tables = self._traits.arrow and not any(isinstance(data, list) for data in self._runs)
        return self._iter_arrow if tables else None

    @property
    def is_typed(self) -> bool:
        return self._traits.is_typed

    @property
    def features(self) -> Any:
        return self._traits.features
