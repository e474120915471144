"""Computes how many steps a fit will take, for loaders without a length."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from resumable.errors import ResumableError
from resumable.interface import (
    ResumableDataLoader,
    stack_loader,
)

EPOCHS_COUNTED = 20  # later ones are taken to be as long as the longest of these
SAFE_MARGIN = 1.5  # an estimate that is so far above a limit shows that the limit is reached


def needs_length(trainer: Any) -> bool:
    """Whether some setting is a fraction of an epoch."""
    fractions = trainer.limit_train_batches, getattr(trainer, "val_check_interval", None)
    return any(isinstance(fraction, float) and 0 < fraction < 1 for fraction in fractions)


def stepping_batches(
    trainer: Any, stock: Callable[[], float], loaders: Sequence[Any], mode: str, limit: float
) -> float:
    """Implement `Trainer.estimated_stepping_batches`. `limit` is the most batches that an epoch may have."""
    if trainer.max_epochs == -1 or all(map(_length, loaders)):
        return stock()
    epochs = max(1, trainer.max_epochs)
    combined = min if mode == "min_size" else max
    try:
        by_loader = [_batches_by_epoch(loader, min(epochs, EPOCHS_COUNTED), limit) for loader in loaders]
    except ResumableError:
        if trainer.max_steps == -1:
            raise
        return cast(float, trainer.max_steps)
    steps = [math.ceil(combined(batches) / trainer.accumulate_grad_batches) for batches in zip(*by_loader, strict=True)]
    total = sum(steps) + max(steps) * (epochs - len(steps))
    return cast(float, total if trainer.max_steps == -1 else min(total, trainer.max_steps))


def _length(loader: Any) -> int | None:
    with suppress(TypeError):
        return len(loader)
    return None


def _batches_by_epoch(loader: Any, epochs: int, limit: float) -> list[float]:
    if (length := _length(loader)) is not None:
        return [min(length, limit)] * epochs
    if not isinstance(loader, ResumableDataLoader):
        raise _unknown("")
    control = stack_loader(loader)
    try:
        first = control.estimate(0)
    except ResumableError as error:
        if control.info().may_be_endless and limit < math.inf:
            return [limit] * epochs
        raise _unknown("") from error
    if first["steps"] > SAFE_MARGIN * limit:
        return [limit] * epochs
    if not first["exact"]:
        raise _unknown(f" An epoch has about {first['steps']} batches.")
    # Each lane ends on a short batch, and the lanes' shares differ from epoch to epoch.
    varies = control.position().lanes > 1
    later = [control.estimate(epoch) if varies else first for epoch in range(1, epochs)]
    return [min(estimate["steps"], limit) for estimate in (first, *later)]


def _unknown(estimate: str) -> ResumableError:
    return ResumableError(
        "estimated_stepping_batches is not known, since the rows of a train loader cannot be counted without reading "
        f"them all.{estimate} Pass max_steps= to the Trainer, which a schedule can then rely on."
    )
