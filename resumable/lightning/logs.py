"""The running sums behind `self.log`. This file uses private names of Lightning's results."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypedDict

import torch

from resumable.lightning.overrides import Overrides

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx", "metric_attribute")


class Sum(TypedDict):
    """The running value of one logged name in an epoch, and the options that it was logged with."""

    hook: str
    name: str
    options: dict[str, Any]
    value: torch.Tensor | None  # None if a metric of torchmetrics was logged
    count: torch.Tensor | None  # for a mean
    of_step: torch.Tensor | None
    of_epoch: torch.Tensor | None  # once it has been computed


Sums = dict[str, Sum]


def sums_in(results: Any) -> Sums:
    """Return the running sums by name. Lightning replaces these tensors at each step, so they need no copy."""
    sums: Sums = {}
    for key, entry in results.items():
        if not entry.has_reset:
            meta = entry.meta
            options = {name: getattr(meta, name) for name in _OPTIONS}
            options |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
            options["rank_zero_only"] = meta.sync.rank_zero_only
            value = entry.value if entry.is_tensor else None
            count = getattr(entry, "cumulated_batch_size", None)
            sums[key] = Sum(
                hook=meta.fx,
                name=meta.name,
                options=options,
                value=value,
                count=count,
                of_step=entry._forward_cache,
                of_epoch=entry._computed,
            )
    return sums


def merged_sums(by_rank: Sequence[Sums], ranks: int) -> Sums:
    """Merge the sums of the old ranks, and return an equal share for each of `ranks` new ones."""
    merged: Sums = {}
    for key, first in by_rank[0].items():
        every = [sums[key] for sums in by_rank if key in sums]
        reduction = first["options"]["reduce_fx"]
        merged[key] = first.copy()
        if values := [rank_state["value"] for rank_state in every if rank_state["value"] is not None]:
            stacked = torch.stack(values)
            extremes = {"max": stacked.max(), "min": stacked.min()}
            sharers = ranks if len(every) == len(by_rank) else 1  # else only rank 0 logs it
            merged[key]["value"] = extremes.get(reduction, stacked.sum() / sharers)
            if counts := [rank_state["count"] for rank_state in every if rank_state["count"] is not None]:
                merged[key]["count"] = torch.stack([count.to(stacked.dtype) for count in counts]).sum() / sharers
    return merged


def restore_sums(results: Any, sums: Sums, trainer: Any, overrides: Overrides) -> None:
    library = import_module(type(results).__module__)
    module = trainer.lightning_module
    modules = dict(module.named_modules())
    restored: dict[str, Any] = {}

    def metadata(hook: str, name: str, options: dict[str, Any]) -> Any:
        meta = library._Metadata(hook, name, reduce_fx=options["reduce_fx"], **{key: options[key] for key in _OPTIONS})
        sync = options["sync_dist"], options["rank_zero_only"], None, options.get("sync_dist_group")
        meta.sync = library._Sync(trainer.strategy.reduce, *sync)
        return meta

    def log(original: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        # The resumed job may log it with other options, if only as it has another number of ranks.
        if (entry := restored.pop(f"{hook}.{name}", None)) is not None:
            entry.meta = metadata(hook, name, options)
        original(hook, name, value, **options)

    for key, saved in sums.items():
        is_tensor = saved["value"] is not None
        value = saved["value"] if is_tensor else modules.get(saved["options"]["metric_attribute"])
        if value is None:
            continue  # the module no longer has that metric
        entry = library._ResultMetric(metadata(saved["hook"], saved["name"], saved["options"]), is_tensor)
        entry.value = value
        entry._update_count = 1
        entry._forward_cache = saved["of_step"]
        entry._computed = saved["of_epoch"]
        if saved["count"] is not None:
            entry.cumulated_batch_size = saved["count"]
        results[key] = restored[key] = entry.to(trainer.strategy.root_device)
    overrides.wrap(results, "log", log)


def logged_metrics(results: Any) -> list[Any]:
    """Return the torchmetrics metrics that Lightning is going to reset."""
    return [entry.value for entry in results.values() if not entry.is_tensor and not entry.has_reset]


def take_back_step(results: Any, before: Sums) -> None:
    """Restore the epoch's sums to their values before a step."""
    for key, entry in results.items():
        if not entry.is_tensor or not entry.meta.on_epoch or entry.has_reset:
            continue
        if key in before:
            value = before[key]["value"]
            count = before[key]["count"]
        elif entry.meta.sync.should and not entry.meta.sync.rank_zero_only:
            value = entry._defaults["value"].to(entry.value)
            count = torch.zeros_like(entry.value)
        else:
            continue  # this rank's own metric would cover no rows
        entry.value = value
        if entry.meta.is_mean_reduction:
            entry.cumulated_batch_size = count


def count_in_fractions(results: Any) -> None:
    """Turn the counts into floats. Lightning divides by the ranks' mean count, which it would round down."""
    for entry in results.values():
        if entry.is_tensor and entry.meta.is_mean_reduction and not entry.has_reset:
            entry.cumulated_batch_size = entry.cumulated_batch_size.to(entry.value.dtype)
