"""The states of a module's metrics. This file uses private names of torchmetrics."""

from collections.abc import Collection, Sequence
from typing import Any, TypedDict

import torch
from torchmetrics import Metric, MetricCollection

from resumable.support.torch_internals import tree_map


class MetricState(TypedDict):
    updates: int
    values: dict[str, Any]  # a tensor or a list, by the name that `add_state` gave it


MetricStates = dict[str, MetricState]  # by the metric's path in the module


class ModuleMetrics:
    def __init__(self, module: torch.nn.Module) -> None:
        modules = dict(module.named_modules())
        self._metrics = {name: each for name, each in modules.items() if isinstance(each, Metric)}
        self._collections = [each for each in modules.values() if isinstance(each, MetricCollection)]

    def states(self, omitted: Collection[Metric] = ()) -> MetricStates:
        """A copy of the state of each metric that holds anything."""
        for collection in self._collections:
            collection.values(copy_state=False)  # metrics that share their updates get the first one's state
        omitted_ids = {id(inner) for each in omitted for inner in each.modules()}  # `==` would compose two metrics
        return {
            name: MetricState(updates=metric.update_count, values=dict(map(_copied, metric.metric_state.items())))
            for name, metric in self._metrics.items()
            if metric.update_count and id(metric) not in omitted_ids
        }

    def restore(self, states: MetricStates) -> None:
        for metric in self._metrics.values():
            metric.reset()  # a sanity check may have filled it
        for name, metric in self._metrics.items():
            if name in states and states[name]["values"].keys() == metric.metric_state.keys():
                metric._update_count = states[name]["updates"]
                for key, value in states[name]["values"].items():
                    device = "cpu" if metric.compute_on_cpu and isinstance(value, list) else metric.device
                    setattr(metric, key, _moved(value, device))

    def take_back_step(self, before: MetricStates) -> None:
        """Undo what a step has added. An empty tensor stays in each list, which tells the other ranks its type."""
        for name, metric in self._metrics.items():
            earlier = before[name]["values"] if name in before else metric._defaults
            metric._computed = None
            for key, value in metric.metric_state.items() if metric.update_count else ():
                if isinstance(value, list):
                    added = (each for each in value[len(earlier[key]) :] if isinstance(each, torch.Tensor))
                    setattr(metric, key, [*earlier[key], *(torch.atleast_1d(each)[:0] for each in added)])
                else:
                    setattr(metric, key, _moved(earlier[key], metric.device))

    def merged(self, by_rank: Sequence[MetricStates], rank: int, ranks: int) -> MetricStates:
        """One new rank's part of all that the old ranks had collected."""
        merged: MetricStates = {}
        for name, first in by_rank[0].items():
            metric, every = self._metrics.get(name), [states[name] for states in by_rank if name in states]
            if metric is not None and first["values"].keys() == metric.metric_state.keys():
                values = {
                    key: _share(metric, key, [each["values"][key] for each in every], rank, ranks)
                    for key in first["values"]
                }
                merged[name] = MetricState(updates=first["updates"], values=values)
        return merged


def _share(metric: Metric, key: str, values: list[Any], rank: int, ranks: int) -> Any:
    reduction = getattr(metric._reductions[key], "__name__", "")
    if isinstance(values[0], list):
        items = [item for each in values for item in each]
        if reduction != "dim_zero_cat" or not items:
            return items[rank::ranks]
        return [torch.cat(list(map(torch.atleast_1d, items))).tensor_split(ranks)[rank]]
    if reduction in ("dim_zero_mean", "dim_zero_max", "dim_zero_min"):
        return metric._reductions[key](torch.stack(values))  # type: ignore[misc, operator]
    if reduction == "dim_zero_sum":
        return torch.stack(values).sum(0, dtype=values[0].dtype) if rank == 0 else metric._defaults[key]
    return values[rank] if rank < len(values) else metric._defaults[key]  # only the metric knows how to merge these


def _copied(item: tuple[str, Any]) -> tuple[str, Any]:
    name, value = item
    return name, list(value) if isinstance(value, list) else value.detach().clone()


def _moved(value: Any, device: Any) -> Any:
    return tree_map(lambda each: each.to(device, copy=True) if isinstance(each, torch.Tensor) else each, value)
