"""The states of a module's metrics. This file uses private names of torchmetrics."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NotRequired, TypedDict

import torch
import torch.distributed as dist
from torchmetrics import Metric, MetricCollection, MetricTracker

from resumable.lightning.overrides import Overrides
from resumable.support.torch_internals import tree_map

# What `Running` and `MinMaxMetric` remember without `add_state`.
_UNREGISTERED = ("_num_vals_seen", "min_val", "max_val")


class MetricState(TypedDict):
    updates: int  # of a `MetricTracker`, its increments
    values: dict[str, Any]  # a tensor or a list, by its name in `add_state`
    unregistered: NotRequired[dict[str, Any]]


MetricStates = dict[str, MetricState]  # by the metric's path in the module


class Concatenated(list[Any]):
    """A list state that its metric only uses concatenated. A checkpoint stores it as one tensor."""

    def joined(self) -> list[Any]:
        kinds = {(item.shape[1:], item.dtype) if isinstance(item, torch.Tensor) else None for item in self}
        return [torch.cat(torch.atleast_1d(list(self)))] if len(kinds) == 1 and None not in kinds else list(self)  # type: ignore[no-untyped-call]


class ModuleMetrics:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._find_metrics()

    def _find_metrics(self) -> None:
        modules = dict(self._module.named_modules())
        self._metrics = {name: module for name, module in modules.items() if isinstance(module, Metric)}
        self._collections = [module for module in modules.values() if isinstance(module, MetricCollection)]
        self._trackers = {name: module for name, module in modules.items() if isinstance(module, MetricTracker)}
        self._increments = [tracker.n_steps for tracker in self._trackers.values()]

    def states(self, omitted: Collection[Metric] = ()) -> MetricStates:
        """Return a copy of the state of each metric that has one."""
        if self._increments != [tracker.n_steps for tracker in self._trackers.values()]:
            self._find_metrics()
        for collection in self._collections:
            collection.values(copy_state=False)  # metrics that share their updates get the first one's state
        omitted_ids = {id(inner) for metric in omitted for inner in metric.modules()}  # `==` would compose two metrics
        states = {name: MetricState(updates=tracker.n_steps, values={}) for name, tracker in self._trackers.items()}
        for name, metric in self._metrics.items():
            unregistered = {key: vars(metric)[key] for key in _UNREGISTERED if key in vars(metric)}
            if unregistered or (metric.update_count and id(metric) not in omitted_ids):
                values = {key: _copied(metric, key, value) for key, value in metric.metric_state.items()}
                states[name] = MetricState(updates=metric.update_count, values=values, unregistered=unregistered)
        return states

    def restore(self, states: MetricStates) -> None:
        for name, tracker in self._trackers.items():
            while name in states and tracker.n_steps < states[name]["updates"]:
                tracker.increment()
            while name in states and tracker.n_steps > states[name]["updates"]:
                del tracker[-1]
        self._find_metrics()
        for metric in self._metrics.values():
            metric.reset()  # a sanity check may have filled it
        for name, metric in self._metrics.items():
            if name in states and states[name]["values"].keys() == metric.metric_state.keys():
                metric._update_count = states[name]["updates"]
                for key, value in (states[name]["values"] | states[name].get("unregistered", {})).items():
                    device = "cpu" if metric.compute_on_cpu and isinstance(value, list) else metric.device
                    setattr(metric, key, _moved(value, device))

    def allow_uneven_lists(self, overrides: Overrides) -> None:
        """Gather list states whole. torchmetrics gathers them item by item, which needs equal lengths on all ranks."""
        for metric in self._metrics.values():
            if _unreduced_lists(metric) and "_sync_dist" not in vars(metric):
                overrides.wrap(metric, "_sync_dist", partial(_gather_whole_lists, metric))

    def take_back_step(self, before: MetricStates) -> None:
        """Undo what a step has added. An empty tensor stays in each list, which tells the other ranks its type."""
        for name, metric in self._metrics.items():
            earlier = before[name]["values"] if name in before else metric._defaults
            unregistered = before[name].get("unregistered", {}) if name in before else {}
            vars(metric).update(unregistered)
            metric._computed = None
            for key, value in metric.metric_state.items() if metric.update_count or unregistered else ():
                if isinstance(value, list):
                    added = (item for item in value[len(earlier[key]) :] if isinstance(item, torch.Tensor))
                    empty = [torch.atleast_1d(item)[:0] for item in added] if metric._reductions[key] else []  # type: ignore[no-untyped-call]
                    setattr(metric, key, [*earlier[key], *empty])
                else:
                    setattr(metric, key, _moved(earlier[key], metric.device))

    def merged(self, by_rank: Sequence[MetricStates], rank: int, ranks: int) -> MetricStates:
        """Merge the states of the old ranks, and return one new rank's part."""
        merged: MetricStates = {}
        for name, first in by_rank[0].items():
            metric = self._metrics.get(name)
            every = [states[name] for states in by_rank if name in states]
            if metric is not None and first["values"].keys() == metric.metric_state.keys():
                values = {
                    key: _share(metric, key, [rank_state["values"][key] for rank_state in every], rank, ranks)
                    for key in first["values"]
                }
                merged[name] = {**first, "values": values}
            elif not first["values"]:  # a tracker, or a metric inside one
                merged[name] = first
        return merged


def _share(metric: Metric, key: str, values: list[Any], rank: int, ranks: int) -> Any:
    reduction = getattr(metric._reductions[key], "__name__", "")
    if isinstance(values[0], list):
        items = [item for value in values for item in value]
        if reduction != "dim_zero_cat" or not items:
            return items[rank::ranks]
        return [torch.cat(list(map(torch.atleast_1d, items))).tensor_split(ranks)[rank]]
    if reduction in ("dim_zero_mean", "dim_zero_max", "dim_zero_min"):
        return metric._reductions[key](torch.stack(values))  # type: ignore[misc, operator]
    if reduction == "dim_zero_sum":
        return torch.stack(values).sum(0, dtype=values[0].dtype) if rank == 0 else metric._defaults[key]
    return values[rank] if rank < len(values) else metric._defaults[key]  # only the metric knows how to merge these


def _unreduced_lists(metric: Metric) -> list[str]:
    return [key for key, value in metric._defaults.items() if isinstance(value, list) and not metric._reductions[key]]


def _gather_whole_lists(metric: Metric, sync: Callable[..., None], sync_fn: Any, process_group: Any = None) -> None:
    local_lists = {key: getattr(metric, key) for key in _unreduced_lists(metric)}
    for key in local_lists:
        setattr(metric, key, [])
    sync(sync_fn, process_group=process_group)
    group = process_group or metric.process_group
    by_rank: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, _moved(local_lists, "cpu"), group)
    for key in local_lists:
        setattr(metric, key, _moved([item for lists in by_rank for item in lists[key]], metric.device))


def _copied(metric: Metric, key: str, value: Any) -> Any:
    if not isinstance(value, list):
        return value.detach().clone()
    is_concatenated = getattr(metric._reductions[key], "__name__", "") == "dim_zero_cat"
    return Concatenated(value) if is_concatenated else list(value)


def _moved(value: Any, device: Any) -> Any:
    value = list(value) if isinstance(value, Concatenated) else value
    return tree_map(lambda leaf: leaf.to(device, copy=True) if isinstance(leaf, torch.Tensor) else leaf, value)
