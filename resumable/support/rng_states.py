"""The global RNG states of one rank, as data for a checkpoint."""

import random
from typing import Any

import numpy as np
import torch

from resumable.support.torch_internals import tree_map

RankRngStates = dict[str, Any]  # each one's state, by its library or its kind of device


def current_rng_states(device: torch.device) -> RankRngStates:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    if module := _module_of(device):
        states[device.type] = module.get_rng_state(device)
    return states


def plain_rng_states(states: RankRngStates) -> RankRngStates:
    """Convert the NumPy arrays in these states to lists, since `weights_only` loading rejects arrays."""
    return {
        **states,
        "numpy": tree_map(lambda value: value.tolist() if hasattr(value, "tolist") else value, states["numpy"]),
    }


def restore_rng_states(states: RankRngStates, device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"].cpu())
    if (module := _module_of(device)) and device.type in states:
        module.set_rng_state(states[device.type].cpu(), device)


def _module_of(device: torch.device) -> Any:
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None
