"""What `ResumableTrainerMixin` needs to know about TRL's trainers, without importing TRL."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from resumable.errors import OptionError
from resumable.interface import (
    ResumableDataset,
    arguments_of,
    undivided,
)
from resumable.sources.base import SourceSpec, each_alone
from resumable.support import diagnostics
from resumable.transformers.stand_ins import first_row

_MASKS = ("completion_mask", "assistant_masks")


def first_rows(dataset: ResumableDataset, source: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the first row of each mixed source, the same on every rank. `source` is the dataset's, or a part of it."""
    arguments = arguments_of(dataset)
    unshuffled = replace(arguments.options, shuffle_buffer=0)
    for name, alone in each_alone(source):
        exclude = [
            origin._replace(source=None) for origin in arguments.exclude if name is None or origin.source == name
        ]
        with diagnostics.Collector():  # the run itself shows any warnings
            rows = first_row(undivided(dataset, source=alone, options=unshuffled, exclude=exclude))
        yield from rows


def label_masks(dataset: ResumableDataset, args: Any) -> tuple[str, ...]:
    """Return the mask columns from which SFT would build the labels of these packed rows."""
    if not hasattr(args, "completion_only_loss"):
        return ()
    documents = list(first_rows(dataset, _beneath_packer(arguments_of(dataset).source)))
    if all("labels" in document for document in documents):
        return ()
    by_default = any("prompt" in document and "completion" in document for document in documents)
    has_prompts = by_default if args.completion_only_loss is None else args.completion_only_loss
    return tuple(mask for mask in _MASKS[not has_prompts :] if all(mask in document for document in documents))


def _beneath_packer(source: Any) -> Any:
    """Return the input of the outermost packer. If the packer is inside a mixture, return `source`."""
    node = source
    while isinstance(node, SourceSpec) and list((described := node.describe())[1]) == [""]:
        node = described[1][""]
        if described[0].startswith("pack("):
            return node
    return source


def is_packed_by_trl(args: Any, description: str) -> bool:
    """Whether TRL's collator joins several documents into a row, and returns their positions."""
    eval_packing = getattr(args, "eval_packing", None)
    packs = getattr(args, "packing", False) if description == "Training" or eval_packing is None else eval_packing
    return bool(packs and args.packing_strategy != "wrapped")


def check_prepared(sample: Any, args: Any) -> None:
    """Refuse raw rows that are packed or in lists, since TRL cannot add its preparation to those."""
    row = next(iter(sample))
    tokenized = any(name.endswith("_ids") for name in row)
    needs_labels = "labels" not in row and any(mask in row for mask in _MASKS)
    if not tokenized or needs_labels or getattr(args, "packing", False):
        raise OptionError(
            "TRL cannot prepare this ResumableDataset. Tokenize the source and build its labels in a map before you "
            "wrap it, and use resumable.pack in place of packing=True. Or give raw rows to a Trainer of resumable.trl."
        )


@dataclass(frozen=True)
class WithinLength:
    """A collator for rows that TRL has not prepared. It refuses a row that TRL would have truncated."""

    collator: Callable[[list[Any]], Any]
    max_length: int

    def __call__(self, rows: list[Any]) -> Any:
        for row in rows:
            if len(row.get("input_ids", ())) > self.max_length:
                raise OptionError(
                    f"A row has {len(row['input_ids'])} tokens, and TRL cannot cut the rows of this ResumableDataset "
                    f"to max_length={self.max_length}. Truncate them in a map, or set max_length=None."
                )
        return self.collator(rows)


def trl_sums(trainer: Any) -> dict[str, Any]:
    """Return the metrics that TRL accumulates between two logging steps. It has gathered them from all ranks."""
    metrics = getattr(trainer, "_metrics", {}).get("train", {})
    lists = {name: [float(value) for value in values] for name, values in metrics.items()}
    return {"metrics": lists, "tokens": int(getattr(trainer, "_total_train_tokens", 0))}


def restore_trl_sums(trainer: Any, saved: Mapping[str, Any]) -> None:
    if saved["metrics"]:
        trainer._metrics["train"].clear()
        trainer._metrics["train"].update({name: list(values) for name, values in saved["metrics"].items()})
    trainer._total_train_tokens = saved["tokens"]
