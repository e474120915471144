"""Saves and restores what `on_train_epoch_start` sets up. Lightning does not call it for the epochs before a resume.

It is a three-way merge. A checkpoint stores each attribute's value together with the value that it had when training
started. A resume restores the attribute only if the new job starts with that same value, and if the hook's code and
the settings that it reads are unchanged. Otherwise the script has been edited, and resumes as in stock Lightning.

An attribute that is not plain data is rebuilt by calling the hook again, as in the epoch in which it was made.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, TypedDict

import torch

from resumable.lightning.attributes import MISSING, Attributes, Path, Slot, comparable, is_immutable, is_small_tensor
from resumable.lightning.hook_code import HookCode, named_settings, overrides_epoch_start
from resumable.lightning.internals import Internals
from resumable.order.rng import digest
from resumable.support import diagnostics
from resumable.support.rng_states import RankRngStates, current_rng_states, plain_rng_states, restore_rng_states
from resumable.support.torch_internals import persistent_buffers

_NO_HOOK = ""  # the owner of the counters that no hook sets


class SavedValue(TypedDict):
    value: Any
    start: str | None  # see `comparable`; None matches any
    is_on_device: bool


class HookCall(TypedDict):
    """A call of a hook that made objects."""

    epoch: int
    made: list[Path]  # those that no later call has replaced
    values: dict[Path, SavedValue]  # before the call
    generators: RankRngStates


class SavedHook(TypedDict):
    script: str | None  # a digest of the hook's code and settings; None matches any
    values: dict[Path, SavedValue]
    calls: list[HookCall]


class SavedSetup(TypedDict):
    hooks: dict[str, SavedHook]  # by the name of the hook's owner


class _Tracked(NamedTuple):
    slot: Slot
    owner: str
    container: Any = MISSING  # a list as the hook left it, without the items that the script adds later


class _Seen(NamedTuple):
    slot: Slot
    value: Any
    text: str | None  # see `comparable`
    container: Any  # a copy, if the value is a list, set or dict of plain data

    @classmethod
    def of(cls, slot: Slot) -> "_Seen":
        value = slot.get()
        text = comparable(value)
        is_container = text is not None and type(value) in (list, set, dict)
        return cls(slot, value, text, copy.copy(value) if is_container else MISSING)


class EpochSetup:
    def __init__(self, lightning: Internals) -> None:
        self._lightning = lightning
        self._trainer = lightning.trainer
        self._attributes = Attributes(self._trainer, (), ())
        self._owners: Mapping[str, Any] = {}
        self._names: dict[str, frozenset[str]] = {}  # in the code of each of the user's hooks
        self._scripts: dict[str, str] = {}
        self._start: dict[Path, str] = {}
        self._tracked: dict[Path, _Tracked] = {}
        self._calls: dict[str, list[HookCall]] = {}
        self._unloaded_weights: dict[str, torch.Tensor] = {}
        self.has_searched = False  # whether the hook has run a finder, which must not run again

    def note_script(self, owners: Mapping[str, Any]) -> None:
        """Record a digest of each hook's code and settings. Call it before anything is loaded from a checkpoint."""
        codes = {name: HookCode.of(owner) for name, owner in owners.items() if overrides_epoch_start(owner)}
        self._names = {name: code.names for name, code in codes.items() if code.text}
        names = frozenset().union(*(code.names for code in codes.values()))
        self._attributes = Attributes(self._trainer, names, self._lightning.framework_attributes())
        slots = self._attributes.slots(owners) if codes else {}
        for name, code in codes.items():
            root = "module " if owners[name] is self._trainer.lightning_module else name
            owner_slots = {path: slot for path, slot in slots.items() if path[0] in (root, "module ", "datamodule")}
            self._scripts[name] = digest([code.text, named_settings(owner_slots, code.names)])

    def keep_unloaded_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Keep the checkpoint's weights for submodules that do not exist until a hook creates them."""
        known = dict(self._weights())
        self._unloaded_weights = {
            name: value for name, value in state_dict.items() if name not in known and isinstance(value, torch.Tensor)
        }

    def note_start(self, owners: Mapping[str, Any]) -> None:
        """Record the values with which this job starts to train. Later calls change nothing."""
        if self._owners:
            return
        self._owners = owners
        counting = {"module ", *(name for name, owner in owners.items() if not _saves_itself(owner))}
        for path, slot in self._attributes.slots(owners).items():
            value = slot.get()
            self._start[path] = comparable(value) or "object"
            if len(path) == 2 and path[0] in counting and type(value) in (int, float):
                self._tracked[path] = _Tracked(slot, _NO_HOOK)

    @contextmanager
    def watching(self, owner: str) -> Iterator[None]:
        """Track the attributes that one hook changes or names."""
        generators = current_rng_states(self._trainer.strategy.root_device)
        values = self._values()
        before = self._snapshot()
        self.has_searched = False
        yield
        made = []
        for path, now in self._snapshot().items():
            old = before.get(path, _Seen(now.slot, MISSING, None, MISSING))
            is_replaced = now.value is not old.value
            if path[:-1] in made or path[-1] == "_hparams":  # Lightning makes that when it is first read
                continue
            if is_immutable(now.value) or is_small_tensor(now.value):
                is_named = path[-1] in self._names.get(owner, ()) and path[0] != "trainer"
                if now.text != old.text or (is_named and path not in self._tracked and path[-1] != "requires_grad"):
                    self._tracked[path] = _Tracked(now.slot, owner)
            elif now.container is not MISSING:
                is_edited_list = type(now.value) is list and old.container is not MISSING and now.text != old.text
                if is_replaced or (is_edited_list and len(now.container) == len(old.container)):
                    self._tracked[path] = _Tracked(now.slot, owner, now.container)
            elif is_replaced and path[0] != "trainer" and not self.has_searched:
                made.append(path)
        if made:
            call = HookCall(
                epoch=self._lightning.epoch, made=made, values=values, generators=plain_rng_states(generators)
            )
            self._calls[owner] = [*_without(self._calls.get(owner, []), made), call]

    def saved(self) -> SavedSetup:
        values = self._values()
        hooks = {}
        for owner in (_NO_HOOK, *self._scripts):
            owner_values = {path: value for path, value in values.items() if self._tracked[path].owner == owner}
            calls = self._calls.get(owner, [])
            if owner_values or calls:
                hooks[owner] = SavedHook(script=self._scripts.get(owner), values=owner_values, calls=calls)
        return SavedSetup(hooks=hooks)

    def restore(self, saved: Mapping[str, Any], owners: Mapping[str, Any], is_mid_epoch: bool) -> None:
        """Merge a checkpoint's attributes into this job's."""
        self.note_start(owners)
        hooks = saved["hooks"] if "hooks" in saved else _migrated(saved, self._lightning.epoch, is_mid_epoch)
        unchanged = {}
        for owner, hook in hooks.items():
            if owner == _NO_HOOK or (owner in owners and hook["script"] in (None, self._scripts.get(owner))):
                unchanged[owner] = hook
            elif owner in owners:
                diagnostics.log(f"on_train_epoch_start of {owner} has been edited, so what it set up is not restored.")
        self._calls = {owner: hook["calls"] for owner, hook in unchanged.items()}
        self._call_again()
        slots = self._attributes.slots(owners)
        for owner, hook in unchanged.items():
            for path, slot in self._apply(hook["values"], slots):
                self._tracked[path] = _Tracked(slot, owner, _Seen.of(slot).container)
        self._unloaded_weights = {}

    def _values(self) -> dict[Path, SavedValue]:
        values = {}
        for path, (slot, _, container) in self._tracked.items():
            value = slot.get() if container is MISSING else container
            start = self._start.get(path, "missing")
            if is_small_tensor(value):
                values[path] = SavedValue(value=value.detach().clone(), start=start, is_on_device=not value.is_cpu)
            elif container is not MISSING or (is_immutable(value) and repr(value) != start):
                values[path] = SavedValue(value=value, start=start, is_on_device=False)
        return values

    def _apply(self, values: Mapping[Path, SavedValue], slots: Mapping[Path, Slot]) -> list[tuple[Path, Slot]]:
        """Restore the attributes whose initial value is unchanged, and return their slots."""
        holders = {path[:-1]: slot.holder for path, slot in slots.items()} | self._attributes.roots_of(self._owners)
        applied = []
        for path, saved in values.items():
            if path[:-1] in holders and saved["start"] in (None, self._start.get(path, "missing")):
                value = copy.deepcopy(saved["value"])
                slot = Slot(holders[path[:-1]], path[-1])
                slot.set(value.to(self._trainer.strategy.root_device) if saved["is_on_device"] else value)
                applied.append((path, slot))
        return applied

    def _snapshot(self) -> dict[Path, _Seen]:
        return {path: _Seen.of(slot) for path, slot in self._attributes.slots(self._owners).items()}

    def _call_again(self) -> None:
        """Rebuild the objects that hooks created. Any other change that those hooks make is then undone."""
        owners = list(self._owners)
        calls = [(owner, call) for owner, calls in self._calls.items() for call in calls]
        if not calls:
            return
        device = self._trainer.strategy.root_device
        before = [seen for seen in self._snapshot().values() if seen.text is not None]
        generators = current_rng_states(device)
        with self._keeping_weights():
            for owner, call in sorted(calls, key=lambda pair: (pair[1]["epoch"], owners.index(pair[0]))):
                self._apply(call["values"], self._attributes.slots(self._owners))
                restore_rng_states(call["generators"] or generators, device)
                self._lightning.call_epoch_start(self._owners[owner], call["epoch"])
        restore_rng_states(generators, device)
        for seen in before:
            if comparable(seen.slot.get()) not in (None, seen.text):
                seen.slot.set(seen.value if seen.container is MISSING else seen.container)

    @contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """Restore the checkpoint's weights and optimizer states when the block ends."""
        weights = {name: value.detach().to("cpu", copy=True) for name, value in self._weights()}
        weights |= self._unloaded_weights
        optimizers = self._trainer.optimizers
        groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]
        states = [(optimizer.state, dict(optimizer.state)) for optimizer in optimizers]
        yield
        for live, before in (*groups, *states):
            live.update(before)
        for name, value in self._weights():
            if name in weights and weights[name].shape == value.shape:
                value.detach().copy_(weights[name])

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        module = self._trainer.lightning_module
        return chain(module.named_parameters(), persistent_buffers(module))


def _saves_itself(callback: Any) -> bool:
    """Whether a callback has its own `state_dict`, or is one of Lightning's."""
    kinds = [kind for kind in type(callback).__mro__[:-1] if kind.__name__ != "Callback"]
    return any("state_dict" in vars(kind) or "lightning" in kind.__module__.partition(".")[0] for kind in kinds)


def _without(calls: list[HookCall], replaced: list[Path]) -> list[HookCall]:
    rest: list[HookCall] = [{**call, "made": [path for path in call["made"] if path not in replaced]} for call in calls]
    return [call for call in rest if call["made"]]


def _migrated(saved: Mapping[str, Any], epoch: int, is_mid_epoch: bool) -> dict[str, SavedHook]:
    """Migrate from format 2 of the Trainer's progress, which has no initial values and no digests."""
    hooks = {}
    for owner, values in saved["values"].items():
        migrated = {
            path: SavedValue(value=value, start=None, is_on_device=isinstance(value, torch.Tensor))
            for path, value in values.items()
        }
        hooks[owner] = SavedHook(script=None, values=migrated, calls=[])
    for owner in saved["repeated"] if is_mid_epoch else ():
        hooks[owner] = SavedHook(
            script=None, values={}, calls=[HookCall(epoch=epoch, made=[("",)], values={}, generators={})]
        )
    return hooks
