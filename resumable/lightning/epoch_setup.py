"""What `on_train_epoch_start` sets up. Lightning does not call it when it resumes in mid-epoch.

Plain attributes that such a hook changes, on the Trainer or anywhere in the module, are saved. So is which parameters
it freezes. A hook that makes other objects is called again instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (list, dict, set, tuple)
_MISSING = object()
LARGEST_TENSOR = 4096  # values; each saved one is copied at every step

Attribute = tuple[str, str]  # the path of its holder, and its name


class SavedSetup(TypedDict):
    values: dict[str, dict[Attribute, Any]]  # by the owner of the hook that set them
    repeated: list[str]  # the owners whose hook has to be called again


class EpochSetup:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._changed: dict[str, dict[Attribute, Any]] = {}  # with the holder of each
        self._repeated: set[str] = set()
        self.has_searched = False  # whether the hook has run a finder, which must not run again

    @contextmanager
    def watching(self, name: str, owner: Any) -> Iterator[None]:
        """Note what the hook of one callback, or of the module, changes meanwhile."""
        before, own_before = self._attributes(self._holders()), dict(vars(owner))
        self.has_searched = False
        yield
        holders = self._holders()
        now = self._attributes(holders)
        changed = {key: value for key, value in now.items() if _differs(value, before.get(key, _MISSING))}
        own = [value for key, value in vars(owner).items() if _differs(value, own_before.get(key, _MISSING))]
        made = [value for (path, _), value in changed.items() if path != "trainer"]
        if not self.has_searched and not all(
            _is_plain(value) or isinstance(value, _CONTAINERS) for value in (*made, *own)
        ):
            self._repeated.add(name)
        plain = {key: holders[key[0]] for key, value in changed.items() if _is_plain(value)}
        self._changed.setdefault(name, {}).update(plain)

    def repeats(self, name: str) -> bool:
        return name in self._repeated

    def saved(self) -> SavedSetup:
        values = {
            name: {
                key: _copy(value)
                for key, holder in changed.items()
                if _is_plain(value := getattr(holder, key[1], _MISSING))
            }
            for name, changed in self._changed.items()
            if changed and name not in self._repeated
        }
        return SavedSetup(values=values, repeated=sorted(self._repeated))

    def restore(self, saved: SavedSetup, owners: dict[str, Any], repeat: Callable[[Any], None] | None) -> None:
        """Set the saved attributes again, for the callbacks that the Trainer still has.

        In mid-epoch, `repeat` calls the hook of one that made other objects.
        """
        self._repeated = set(owners).intersection(saved["repeated"])
        for name, owner in owners.items():
            if repeat and name in self._repeated:
                with self._keeping_rates():
                    repeat(owner)
        holders = self._holders()
        for name in owners.keys() & saved["values"]:
            for (path, attribute), value in saved["values"][name].items():
                if path in holders:
                    is_tensor = isinstance(value, torch.Tensor)
                    setattr(
                        holders[path], attribute, value.to(self._trainer.strategy.root_device) if is_tensor else value
                    )
                    self._changed.setdefault(name, {})[path, attribute] = holders[path]

    @contextmanager
    def _keeping_rates(self) -> Iterator[None]:
        """Undo what a repeated hook does to the optimizers, since the checkpoint already holds that."""
        groups = [(group, dict(group)) for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        yield
        for group, before in groups:
            group.update(before)

    def _holders(self) -> dict[str, Any]:
        module = self._trainer.lightning_module
        # A metric's state is saved apart.
        modules = {f"module {path}": each for path, each in module.named_modules() if not hasattr(each, "metric_state")}
        parameters = {f"parameter {path}": each for path, each in module.named_parameters()}
        return {"trainer": self._trainer, **modules, **parameters}

    def _attributes(self, holders: dict[str, Any]) -> dict[Attribute, Any]:
        attributes: dict[Attribute, Any] = {}
        for path, holder in holders.items():
            if isinstance(holder, torch.Tensor):
                attributes[path, "requires_grad"] = holder.requires_grad
                continue
            own = {**vars(holder), **(dict(holder.named_children()) if path != "trainer" else {})}
            attributes |= {(path, name): value for name, value in own.items() if _is_setting(path, name)}
        return attributes


def overrides_epoch_start(owner: Any) -> bool:
    hook = getattr(owner.on_train_epoch_start, "__qualname__", "")
    return hook not in ("Callback.on_train_epoch_start", "ModelHooks.on_train_epoch_start")


def _is_setting(path: str, name: str) -> bool:
    return path != "trainer" or not (name.startswith("_") or name == "should_stop")


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is torch.Tensor and value.numel() <= LARGEST_TENSOR)


def _differs(value: Any, before: Any) -> bool:
    return value is not before and not (type(value) in _PLAIN and type(before) in _PLAIN and value == before)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
