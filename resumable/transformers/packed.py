"""Getting packed rows to a model whole: with their positions and labels, and with no mask that would join them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from resumable import diagnostics
from resumable.streams.packing.packers import IGNORED_LABEL
from resumable.streams.rows.collation import collate

Collator = Callable[[list[Any]], Any]

_PADDING_COLLATORS = ("DataCollatorWithPadding", "DataCollatorForLanguageModeling", "DataCollatorWithFlattening")


def without_padding(collator: Collator) -> Collator:
    """The usual collators of transformers and TRL would pad, and make masks and labels. `pack` has done that."""
    kind = type(collator)
    only_pads = kind.__module__.partition(".")[0] in ("transformers", "trl") and kind.__name__ in _PADDING_COLLATORS
    return collate if only_pads and not getattr(collator, "mlm", False) else collator


@dataclass(frozen=True)
class PackedCollator:
    """Runs a collator, and puts back what that took from the packed rows."""

    collator: Collator
    takes_positions: bool
    has_cache: bool
    flattens: bool  # flash attention looks for documents only in a batch of one row

    @classmethod
    def for_model(cls, collator: Collator, model: Any) -> "PackedCollator":
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside a PEFT model
        parameters, config = inspect.signature(model.forward).parameters, getattr(model, "config", None)
        has_cache = "use_cache" in parameters and bool(getattr(config, "use_cache", False))
        flattens = "flash" in (getattr(config, "_attn_implementation", None) or "")
        return cls(collator, "position_ids" in parameters, has_cache, flattens)

    def __call__(self, rows: list[Any]) -> Any:
        if not all(isinstance(row, Mapping) and "position_ids" in row and "input_ids" in row for row in rows):
            return self.collator(rows)
        names = [name for name in ("input_ids", "position_ids", "labels") if name in rows[0]]
        own = {name: torch.cat([torch.as_tensor(row[name]) for row in rows]) for name in names}
        batch = self.collator(rows)
        if not self.takes_positions:
            _warn("The model's forward takes no position_ids", "Use a model that does, or batch_by_length")
        elif _has_tokens(batch, own["input_ids"]):
            return self._restored(dict(batch), own)
        elif not isinstance(batch, Mapping) or "position_ids" not in batch or _has_padding_mask(batch):
            _warn(
                "The data_collator changes the tokens, and it drops position_ids or adds an attention_mask",
                "Leave out data_collator, or make it keep the positions and add no mask",
            )
        return batch

    def _restored(self, batch: dict[str, Any], own: dict[str, torch.Tensor]) -> dict[str, Any]:
        shape = batch["input_ids"].shape
        if _has_padding_mask(batch):
            del batch["attention_mask"]
        batch["position_ids"] = own["position_ids"].view(shape)
        if "labels" in own and "shift_labels" not in batch:
            labels = own["labels"].view(shape)
            given = batch.get("labels", labels)
            batch["labels"] = (
                given.masked_fill(labels == IGNORED_LABEL, IGNORED_LABEL) if given.shape == shape else given
            )
        if self.flattens and "attention_mask" not in batch:
            batch |= {name: each.reshape(1, -1) for name, each in batch.items() if getattr(each, "shape", 0) == shape}
        return batch | ({"use_cache": False} if self.has_cache else {})


def _has_tokens(batch: Any, tokens: torch.Tensor) -> bool:
    given = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return isinstance(given, torch.Tensor) and torch.equal(given.flatten().long(), tokens.long())


def _has_padding_mask(batch: Mapping[str, Any]) -> bool:
    """A mask of more dimensions can keep the documents apart itself."""
    return getattr(batch.get("attention_mask"), "ndim", None) == 2


def _warn(cause: str, remedy: str) -> None:
    diagnostics.warn(f"{cause}, so the documents in a packed row will attend to each other. {remedy}.")
