"""Collates packed rows with their positions and labels, and without a mask that would join their documents."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from resumable.errors import OptionError
from resumable.streams.packing.packers import IGNORED_LABEL, SOURCE_IDS
from resumable.streams.rows.collation import collate

Collator = Callable[[list[Any]], Any]

_PADDING_COLLATORS = ("DataCollatorWithPadding", "DataCollatorForLanguageModeling", "DataCollatorWithFlattening")
_OWN_COLUMNS = ("input_ids", "position_ids", "labels", SOURCE_IDS)


class _PackedRow(dict[str, Any]):
    """A row that has `seq_lengths` only for a collator that asks, as TRL's does. Others would try to stack them."""

    def __init__(self, columns: Mapping[str, Any] | None = None, positions: Any = None) -> None:
        super().__init__(columns or {})
        self._positions = positions

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name in ("seq_lengths", "position_ids") and self._positions is not None)

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._positions if name == "position_ids" else document_bounds(self._positions).diff().tolist()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def document_bounds(positions: torch.Tensor) -> torch.Tensor:
    """Return the start of each document among the flattened tokens, followed by the end of the last one."""
    starts = (positions.flatten() == 0).nonzero().flatten()
    return torch.cat([starts, starts.new_tensor([positions.numel()])]).int()


@dataclass(frozen=True)
class PackedCollator:
    """Runs a collator, and restores the positions and labels that it removed from the packed rows."""

    collator: Collator
    without_unused_columns: Collator
    separates: bool = True  # as in `pack`
    label_masks: tuple[str, ...] = ()  # columns that are 0 where a token is not to be trained on

    def __call__(self, rows: list[Any]) -> Any:
        if not all(isinstance(row, Mapping) and "position_ids" in row and "input_ids" in row for row in rows):
            return self.collator(self.without_unused_columns(rows))
        rows = [self._with_masked_labels(row) for row in rows]
        names = [name for name in _OWN_COLUMNS if name in rows[0]]
        original = {name: torch.cat([torch.as_tensor(row[name]) for row in rows]) for name in names}
        batch = self._collated(rows)
        if _has_tokens(batch, original["input_ids"]):
            return self._restored(dict(batch), original)
        if self.separates and not _has_bounds(batch):
            raise OptionError(
                "The data_collator changes the tokens, and it drops position_ids or adds an attention_mask. The "
                "documents in a packed row would attend to each other. Leave out data_collator, or make it keep the "
                "positions and add no mask. For plain joined text, use pack(..., separate=False)."
            )
        return batch

    def _with_masked_labels(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in self.label_masks:
            left_out = torch.as_tensor(row[name]) == 0
            row = {**row, "labels": torch.as_tensor(row["labels"]).masked_fill(left_out, IGNORED_LABEL)}
        return row

    def _collated(self, rows: list[Any]) -> Any:
        used = self.without_unused_columns(rows)
        if _only_pads(self.collator):
            return collate(used)
        if self.separates:
            pairs = zip(used, rows, strict=True)
            return self.collator([_PackedRow(columns, torch.as_tensor(row["position_ids"])) for columns, row in pairs])
        # The model numbers plain text itself, and RoBERTa does not begin at 0.
        return self.collator([{name: row[name] for name in row if name != "position_ids"} for row in used])

    def _restored(self, batch: dict[str, Any], original: dict[str, torch.Tensor]) -> dict[str, Any]:
        shape = batch["input_ids"].shape
        if self.separates:
            batch["position_ids"] = original["position_ids"].view(shape)
            if _has_padding_mask(batch):
                del batch["attention_mask"]
        elif type(self.collator).__module__.startswith("trl.") and "position_ids" not in batch:
            batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))  # TRL counts the tokens by it
        if SOURCE_IDS in original:
            batch[SOURCE_IDS] = original[SOURCE_IDS].view(shape)
        if "labels" in original and "shift_labels" not in batch:
            labels = original["labels"].view(shape)
            given = batch.get("labels", labels)
            if given.shape == shape:
                batch["labels"] = given.masked_fill(labels == IGNORED_LABEL, IGNORED_LABEL)
        return batch


def _only_pads(collator: Collator) -> bool:
    """Whether this is a standard collator that only pads and creates masks and labels, which `pack` has done."""
    kind = type(collator)
    is_usual = kind.__module__.partition(".")[0] in ("transformers", "trl") and kind.__name__ in _PADDING_COLLATORS
    return is_usual and not getattr(collator, "mlm", False)


def _has_tokens(batch: Any, tokens: torch.Tensor) -> bool:
    given = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return isinstance(given, torch.Tensor) and torch.equal(given.flatten().long(), tokens.long())


def _has_padding_mask(batch: Mapping[str, Any]) -> bool:
    return getattr(batch.get("attention_mask"), "ndim", None) == 2


def _has_bounds(batch: Any) -> bool:
    """Whether the batch keeps its documents apart already, as a mask of more than two dimensions can."""
    if not isinstance(batch, Mapping) or _has_padding_mask(batch):
        return False
    return "position_ids" in batch or batch.get("attention_mask") is not None
