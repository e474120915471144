"""The stages of a `datasets` stream in words, for `resumable check`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from resumable.sources.base import SourceSpec
from resumable.sources.huggingface import nodes
from resumable.streams.profile import name_of_function

_WORDS = {
    "MappedExamples": "map",
    "FilteredExamples": "filter",
    nodes.SHUFFLE: "shuffle",
    "SkipExamples": "skip",
    "TakeExamples": "take",
    "RepeatExamples": "repeat",
    "SelectColumns": "select_columns",
    nodes.CONCATENATION: "concatenate",
    "CyclingMultiSourcesExamples": "interleave",
    "RandomlyCyclingMultiSourcesExamples": "interleave",
}
_ARGUMENTS = ("buffer_size", "n", "num_times")


@dataclass(frozen=True)
class Outline(SourceSpec):
    node: nodes.Node

    @classmethod
    def of(cls, dataset: Any) -> "Outline":
        return cls(dataset._ex_iterable)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        node = self.node
        kind = nodes.kind(node)
        children = [Outline(child) for child in nodes.children(node)]
        if not children:
            return f"IterableDataset({node.num_shards} shards)", {}
        if len(children) == 1 and kind in (*nodes.PASSED_OVER, "FormattedExamples"):
            return children[0].describe()
        arguments = [str(getattr(node, name)) for name in _ARGUMENTS if hasattr(node, name)]
        if hasattr(node, "function"):
            arguments = [name_of_function(getattr(node, "mask_function", node.function))]
            arguments += [f"batch_size={node.batch_size}"] if node.batched else []
        branches = {str(number) if len(children) > 1 else "": child for number, child in enumerate(children)}
        return f"{_WORDS.get(kind, kind)}({', '.join(arguments)})", branches
