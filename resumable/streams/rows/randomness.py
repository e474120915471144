"""What the user's functions see while they run: seeded generators, and one process."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from resumable.order.rng import Key, entropy
from resumable.support.torch_internals import swap_worker_info

_seeding_threads: set[int] = set()


def has_seeded(thread: int | None) -> bool:
    """Whether this thread has replaced the states of the global RNGs to run a user's function."""
    return thread in _seeding_threads


def _seeds(key: Key) -> tuple[int, int, int]:
    """For Python, NumPy and torch."""
    bits = entropy(key)
    return bits >> 96, bits >> 64 & 0xFFFFFFFF, bits & 0xFFFFFFFFFFFFFFFF


def seed_all(key: Key) -> int:
    """Returns the seed that torch's CPU generator was given."""
    python_seed, numpy_seed, torch_seed = _seeds(key)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    return torch_seed


def seed_training(key: Key) -> None:
    """Seed all three, and each of this process's accelerators."""
    seed = seed_all(key)
    if torch.accelerator.is_available():
        module = torch.get_device_module()
        getattr(module, "manual_seed_all", module.manual_seed)(seed)  # MPS has one device, and only the latter


@contextmanager
def seeded(key: Key | None, shows_worker: bool = False) -> Iterator[None]:
    """Seed `random`, `numpy.random` and torch's CPU generator from the key, and put them back after.

    `get_worker_info()` gives None meanwhile, so that a generator does not shard again what is already sharded.
    """
    if key is None:
        yield
        return
    _seeding_threads.add(threading.get_ident())
    # Each is seeded right after its state is taken, or a draw on another thread in between would come twice.
    python_seed, numpy_seed, torch_seed = _seeds(key)
    python_state = random.getstate()
    random.seed(python_seed)
    numpy_state = np.random.get_state(legacy=False)
    np.random.seed(numpy_seed)
    torch_state = torch.get_rng_state()
    torch.default_generator.manual_seed(torch_seed)
    worker = None if shows_worker else swap_worker_info(None)
    try:
        yield
    finally:
        if worker:
            swap_worker_info(worker)
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
