"""State that the stock Trainer loses at a resume, and needs to log the same metrics and take the same decisions."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from resumable.interface import (
    whole_job,
)
from resumable.transformers.checkpoints import RunProgress, Start
from resumable.transformers.run import Run


class LossSums(TrainerCallback):
    """Saves and restores the Trainer's sums of the loss: since the last logging step, and over the whole run."""

    def __init__(self, trainer: Any, start: Start) -> None:
        self._trainer = trainer
        self._saved = start.progress
        self._first_step = start.progress.first_step if start.progress.losses else start.global_step
        self._sum: torch.Tensor | None = None
        losses = start.progress.losses or (0.0,)
        job = whole_job()
        self._unadded = losses[job.rank] if len(losses) == job.world_size else sum(losses) / len(losses)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        saved = self._saved
        if saved.losses:
            trainer._globalstep_last_logged = saved.logged_step
            trainer._total_loss_scalar = saved.logged_loss
            trainer._initial_global_step = saved.first_step
        if hasattr(trainer, "_tr_loss"):  # transformers 4 shows its sum only at the end of a step
            self.follow(trainer._tr_loss)

    def follow(self, loss_sum: torch.Tensor) -> None:
        """Record the tensor in which the Trainer accumulates the loss."""
        self._sum = loss_sum.add_(self._unadded) if self._unadded else loss_sum
        self._unadded = 0.0

    def added_to(self, progress: RunProgress) -> RunProgress:
        """Return the run's progress with these sums added. Every rank must call it."""
        trainer = self._trainer
        losses = [self._unadded if self._sum is None else self._sum.item()] * whole_job().world_size
        if len(losses) > 1:
            dist.all_gather_object(losses, losses[0])
        return progress._replace(
            losses=tuple(losses),
            logged_step=trainer._globalstep_last_logged,
            logged_loss=trainer._total_loss_scalar,
            first_step=self._first_step,
        )


class JitCheckpointing(TrainerCallback):
    """Implements `enable_jit_checkpoint`. The stock callback would save within a step, and on each rank alone."""

    def __init__(self, stock: Any, run: Run, accelerator: Any) -> None:
        self._stock = stock
        self._run = run
        self._accelerator = accelerator

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        manager = self._stock.jit_manager
        requested = torch.tensor([int(manager.is_checkpoint_requested)], device=args.device)
        if self._accelerator.gather(requested).any():
            manager.is_checkpoint_requested = False
            self._run.is_preempted = True
            control.should_save = control.should_training_stop = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._stock.on_train_end(*args, **kwargs)


def restore_callbacks(callbacks: list[Any], start: Start) -> None:
    """Restore the callbacks' states in place, whatever `restore_callback_states_from_checkpoint` says.

    Their arguments stay those of the script.
    """
    saved = (start.trainer_state or {}).get("stateful_callbacks") or {}
    by_name = defaultdict(list)
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            by_name[type(callback).__name__].append(callback)
    for name, instances in by_name.items():
        states = saved.get(name, [])
        latest = states[-len(instances) :] if isinstance(states, list) else [states]  # each save appends to a list
        for callback, state in zip(instances, latest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def has_stopped_early(callbacks: list[Any]) -> bool:
    stoppers = (callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback))
    return any(
        stopper.early_stopping_patience_counter >= max(1, stopper.early_stopping_patience) for stopper in stoppers
    )
