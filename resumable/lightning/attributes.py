"""The attributes that a hook may set up, each under a path that is the same in a resumed job."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from resumable.interface import (
    ResumableDataLoader,
    users_dataset,
)
from resumable.support.torch_internals import persistent_buffers, tree_leaves

LARGEST_VALUE = 4096  # items of a tensor or container; each saved tensor is copied at every step
LARGEST_SEARCHED = 64  # items of a dict or list in which further attributes are looked for
DEEPEST = 5
MISSING = object()
_SCALARS = (bool, int, float, str, type(None))
_NOT_SEARCHED = (type, ModuleType, FunctionType, MethodType, torch.Tensor, torch.nn.Module)

Path = tuple[str | int, ...]  # the name of a root, and then attributes and keys


class Slot(NamedTuple):
    """One attribute of an object, or one entry of a dict."""

    holder: Any
    name: Any

    def get(self) -> Any:
        if isinstance(self.holder, Mapping):
            return self.holder.get(self.name, MISSING)
        return getattr(self.holder, self.name, MISSING)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, MutableMapping):
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)


class Attributes:
    """Finds the attributes of the Trainer, the module, the callbacks and the data.

    It looks inside an attribute only if a hook's code names that attribute.
    """

    def __init__(self, trainer: Any, names: Collection[str], framework_attributes: Collection[str]) -> None:
        self._trainer = trainer
        self._names = names
        self._framework_attributes = framework_attributes

    def slots(self, owners: Mapping[str, Any]) -> dict[Path, Slot]:
        trainer = self._trainer
        module = trainer.lightning_module
        public = [name for name in vars(trainer) if not name.startswith("_") and name != "should_stop"]
        slots: dict[Path, Slot] = {("trainer", name): Slot(trainer, name) for name in public}
        for path, parameter in module.named_parameters():
            slots[f"parameter {path}", "requires_grad"] = Slot(parameter, "requires_grad")
        roots = self.roots_of(owners)
        seen = {id(trainer), *map(id, roots.values())}
        for root_path, root in roots.items():
            slots.update(self._slots_in(root, root_path, seen))
        return slots

    def roots_of(self, owners: Mapping[str, Any]) -> dict[Path, Any]:
        module = self._trainer.lightning_module
        modules = dict(module.named_modules())
        metrics = tuple(f"{path}." for path, inner in modules.items() if _is_metric(inner))  # saved separately
        roots = {f"module {path}": inner for path, inner in modules.items() if not f"{path}.".startswith(metrics)}
        roots |= {name: owner for name, owner in owners.items() if owner is not module}
        roots |= dict(self._data())
        return {(name,): root for name, root in roots.items()}

    def _data(self) -> Iterator[tuple[str, Any]]:
        if self._trainer.datamodule is not None:
            yield "datamodule", self._trainer.datamodule
        loaders = self._trainer.train_dataloader
        for number, loader in enumerate(tree_leaves(loaders)):
            if isinstance(loader, ResumableDataLoader):
                for part in ("dataset", "sampler", "batch_sampler", "collate_fn"):
                    holder = users_dataset(loader.dataset) if part == "dataset" else getattr(loader, part)
                    if hasattr(holder, "__dict__") and not isinstance(holder, _NOT_SEARCHED):
                        yield f"{part} {number}", holder

    def _slots_in(self, holder: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Slot]]:
        for name, value in self._members(holder):
            if not isinstance(holder, list | tuple):
                yield (*path, name), Slot(holder, name)
            is_named = (
                isinstance(holder, Mapping | list | tuple) or name.lstrip("_") in self._names or name in self._names
            )
            if is_named and len(path) < DEEPEST and id(value) not in seen and not isinstance(value, _NOT_SEARCHED):
                seen.add(id(value))
                yield from self._slots_in(value, (*path, name), seen)

    def _members(self, holder: Any) -> list[tuple[Any, Any]]:
        if isinstance(holder, Mapping | list | tuple):
            if len(holder) > LARGEST_SEARCHED:
                return []
            keys = list(holder) if isinstance(holder, Mapping) else range(len(holder))
            return [(key, holder[key]) for key in keys if type(key) in (str, int)]
        members = dict(getattr(holder, "__dict__", {}))
        if isinstance(holder, torch.nn.Module):
            members = {name: value for name, value in members.items() if name not in self._framework_attributes}
            members.update(holder.named_children())
            stored = dict(persistent_buffers(holder, recurse=False))
            members.update(item for item in holder.named_buffers(recurse=False) if item[0] not in stored)
        return list(members.items())


def _is_metric(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(module).__mro__)


def is_immutable(value: Any) -> bool:
    """Whether it is a scalar or a tuple of those."""
    if type(value) is tuple:
        return len(value) <= LARGEST_VALUE and all(map(is_immutable, value))
    return type(value) in _SCALARS


def is_small_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() <= LARGEST_VALUE and value.layout == torch.strided


def comparable(value: Any) -> str | None:
    """Return plain data as text that is equal for equal values. Return None for any other value."""
    if is_immutable(value) or isinstance(value, np.generic):
        return repr(value)
    if is_small_tensor(value) and not value.is_meta:
        return f"tensor({value.tolist()})"
    if type(value) not in (list, set, dict) or len(value) > LARGEST_VALUE:
        return None
    items = list(value.items()) if type(value) is dict else value
    return repr(sorted(map(repr, items)) if type(value) is set else items) if all(map(is_immutable, items)) else None
