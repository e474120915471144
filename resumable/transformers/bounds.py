"""The boundaries of packed documents, in each form that a model may accept."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from resumable.transformers.packed import document_bounds

FLASH_FORMS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})
USUAL_FORMS = FLASH_FORMS | {"seq_idx"}  # those that the models of transformers take among their keywords
FORMS = USUAL_FORMS | {"cu_seqlens", "max_seqlen"}


@dataclass(frozen=True)
class Bounds:
    """Adds the document boundaries that one model needs to a batch that has `position_ids`."""

    parameters: frozenset[str]  # those that the model's `forward` names
    takes_any_keyword: bool
    forms: frozenset[str]
    flattens: bool  # kernels look for documents only in a batch of one row
    has_cache: bool

    @classmethod
    def asked_for(cls, model: Any, collator: Any) -> Self:
        """Choose the forms that the model's signature names, and those that the collator's options ask for."""
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside a PEFT model
        parameters = inspect.signature(model.forward).parameters
        config = getattr(model, "config", None)
        takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        wanted = set(FLASH_FORMS if getattr(collator, "return_flash_attn_kwargs", False) else ())
        wanted |= {"seq_idx"} if getattr(collator, "return_seq_idx", False) else set()
        wanted |= USUAL_FORMS if hasattr(collator, "padding_free") else set()
        forms = (FORMS & parameters.keys()) | (wanted if takes_any_keyword else set())
        flattens = "flash" in (getattr(config, "_attn_implementation", None) or "")
        flattens = flattens or getattr(collator, "padding_free", False) or hasattr(collator, "return_seq_idx")
        has_cache = "use_cache" in parameters and bool(getattr(config, "use_cache", True))
        return cls(frozenset(parameters), takes_any_keyword, frozenset(forms), flattens, has_cache)

    @property
    def are_named(self) -> bool:
        """Whether the model's `forward` names `position_ids` or another form of document boundaries."""
        return bool(self.parameters & (FORMS | {"position_ids"}))

    def by_positions(self) -> Self:
        return replace(self, forms=frozenset())

    def for_kernels(self) -> Self:
        return replace(self, forms=self.forms | (USUAL_FORMS if self.takes_any_keyword else set()), flattens=True)

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping) or "position_ids" not in batch:
            return batch
        batch = dict(batch)
        shape = batch["position_ids"].shape
        if self.flattens and "attention_mask" not in batch:
            batch |= {
                name: column.reshape(1, -1) for name, column in batch.items() if getattr(column, "shape", 0) == shape
            }
        if forms := self.forms | (FORMS & batch.keys()):  # a collator may have taken each row for one document
            batch |= {name: value for name, value in _all_forms(batch["position_ids"]).items() if name in forms}
        if "position_ids" not in self.parameters and not self.takes_any_keyword:
            del batch["position_ids"]
        return batch | ({"use_cache": False} if self.has_cache else {})


def _all_forms(positions: torch.Tensor) -> dict[str, Any]:
    bounds = document_bounds(positions)
    documents = (positions.flatten() == 0).cumsum(0).sub(1).int().view_as(positions)
    return {
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k", "max_seqlen"), int(bounds.diff().max())),
        "seq_idx": documents,
    }
