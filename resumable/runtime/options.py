"""The options of a loader that its `LoaderControl` needs."""

from typing import Any, NamedTuple

import torch


class LoaderOptions(NamedTuple):
    """Arguments of a `ResumableDataLoader`, under the names of its attributes."""

    lanes: int | None
    sync_timeout: float
    seed_steps: bool
    auto_ack: bool
    batch_size: int | None  # as the user passed it, before a training stack splits it among the ranks
    num_workers: int
    prefetch_factor: int | None
    generator: torch.Generator | None
    sampler: Any
    batch_sampler: Any
