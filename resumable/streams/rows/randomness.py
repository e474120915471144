"""The environment of the user's functions: seeded global RNGs, and no worker info."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from resumable.order.rng import Key, entropy
from resumable.support.torch_internals import swap_worker_info

_seeding_threads: set[int] = set()


def has_seeded(thread: int | None) -> bool:
    """Whether this thread has replaced the states of the global RNGs to run a user's function."""
    return thread in _seeding_threads


def _seeds(key: Key) -> tuple[int, int, int]:
    """Derive the seeds for Python, NumPy and torch."""
    bits = entropy(key)
    return bits >> 96, bits >> 64 & 0xFFFFFFFF, bits & 0xFFFFFFFFFFFFFFFF


def seed_all(key: Key) -> int:
    """Seed the global RNGs of Python, NumPy and torch. Return the seed of torch's CPU RNG."""
    python_seed, numpy_seed, torch_seed = _seeds(key)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    return torch_seed


def seed_training(key: Key) -> None:
    """Seed the global RNGs of Python, NumPy and torch, including those of this process's accelerators."""
    seed = seed_all(key)
    if torch.accelerator.is_available():
        module = torch.get_device_module()
        getattr(module, "manual_seed_all", module.manual_seed)(seed)  # MPS has one device, and only the latter


class RngStates(NamedTuple):
    """The states of `random`, `numpy.random` and torch's CPU RNG."""

    python: Any
    numpy: Any
    torch: torch.Tensor

    @classmethod
    def current(cls) -> "RngStates":
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state())

    def restore(self) -> None:
        random.setstate(self.python)
        _set_numpy_state(self.numpy)
        torch.default_generator.set_state(self.torch)

    def differing(self, other: "RngStates") -> set[str]:
        """Return the names of the RNGs whose states differ."""
        same = (
            self.python == other.python,
            _comparable(self.numpy) == _comparable(other.numpy),
            self.torch.equal(other.torch),
        )
        return {name for name, is_same in zip(self._fields, same, strict=True) if not is_same}


def _comparable(state: Any) -> list[Any]:
    inner = [value.tobytes() if isinstance(value, np.ndarray) else value for value in state["state"].values()]
    return [*inner, state["has_gauss"]]


def _set_numpy_state(state: Any) -> None:
    if isinstance(key := state["state"].get("key"), np.ndarray):  # NumPy copies a list several times as fast
        state = {**state, "state": {**state["state"], "key": key.tolist()}}
    np.random.set_state(state)


_hidden = threading.local()  # `worker` is the worker info that the outermost `seeded` has hidden


@contextmanager
def seeded(seed: Key | RngStates | None, shows_worker: bool = False) -> Iterator[None]:
    """Seed the global RNGs from a key, or set them to earlier states. The previous states are restored afterwards.

    `get_worker_info()` returns None inside, so that a generator does not shard again what is already sharded.
    """
    if seed is None:
        yield
        return
    _seeding_threads.add(threading.get_ident())
    if isinstance(seed, RngStates):
        outer = RngStates.current()
        seed.restore()
    else:
        outer = _swap_for_seeds(*_seeds(seed))
    worker = None if shows_worker else swap_worker_info(None)
    if worker:
        _hidden.worker = worker
    try:
        yield
    finally:
        if worker:
            swap_worker_info(worker)
            _hidden.worker = None
        outer.restore()


def _swap_for_seeds(python_seed: int, numpy_seed: int, torch_seed: int) -> RngStates:
    # Each is seeded right after its state is taken, or a value that another thread takes in between would repeat.
    python_state = random.getstate()
    random.seed(python_seed)
    numpy_state = np.random.get_state(legacy=False)
    np.random.seed(numpy_seed)
    torch_state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(torch_seed)
    return RngStates(python_state, numpy_state, torch_state)


@contextmanager
def worker_shown() -> Iterator[None]:
    """Inside `seeded`, show the worker info again. A map-style dataset may rely on it, as under torch's loader."""
    outer = swap_worker_info(getattr(_hidden, "worker", None) or get_worker_info())
    try:
        yield
    finally:
        swap_worker_info(outer)
