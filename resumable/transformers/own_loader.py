"""Taking over the train loader that a Trainer builds itself, with its own sampler."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from resumable.accelerate import taken_over
from resumable.interface import (
    ResumableDataLoader,
    StackSettings,
    as_resumable,
    can_take_over,
    stack_loader,
)
from resumable.streams.rows.randomness import seeded


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for the duration of the block."""
    missing = object()
    before = vars(owner).get(name, missing)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if before is not missing:
            vars(owner)[name] = before


def resumable_form(accelerator: Any, make_loader: Callable[[], Any], **options: Any) -> ResumableDataLoader | None:
    """Convert the loader that `make_loader` builds, before Accelerate prepares it.

    None if it is no plain DataLoader.
    """
    prepared: list[Any] = []

    def note(loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared.append(loader)
        return loader

    with replaced(accelerator, "prepare_data_loader", note):
        loader = make_loader()
    if not can_take_over(loader):
        return None
    resumable = as_resumable(loader, **options)
    # The Trainer's sampler for "batch_rebalance" is the rank's own.
    if loader in prepared and type(loader.batch_sampler).__name__ != "BatchRebalanceSampler":
        return taken_over(accelerator, resumable)
    stack_loader(resumable).configure(StackSettings(saves_state=True))
    return resumable


def with_reproducible_masks(collator: Any) -> Any:
    """Make a masking collator reproducible. With a `seed` it has its own RNG, which a resume would restart."""
    has_own_rng = hasattr(collator, "get_generator") and getattr(collator, "seed", None) is not None
    return _SeededByBatch(collator) if has_own_rng else collator


class _SeededByBatch:
    def __init__(self, collator: Any) -> None:
        self._seed = collator.seed
        self._collator = copy.copy(collator)
        self._collator.seed = None
        self._collator.generator = None

    def __call__(self, rows: list[Any]) -> Any:
        with seeded((self._seed, random.getrandbits(63))):  # the loader has seeded `random` for this batch
            return self._collator(rows)
