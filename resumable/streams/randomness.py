"""The global generators, lent to the user's functions."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from resumable.order.chance import Key, entropy


@contextmanager
def seeded(key: Key | None) -> Iterator[None]:
    """Seed `random`, `numpy.random` and torch's CPU generator from the key, and put them back after."""
    if key is None:
        yield
        return
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state = np.random.get_state(legacy=False)
    bits = entropy(key)
    random.seed(bits >> 96)
    np.random.seed(bits >> 64 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(bits & 0xFFFFFFFFFFFFFFFF)
    try:
        yield
    finally:
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
        if numpy_state["bit_generator"] == "MT19937":
            # NumPy reads the words one by one, several times faster from a list than from an array.
            numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        np.random.set_state(numpy_state)
