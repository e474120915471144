"""Tracks one `train` call, in which the data decides where epochs end.

A Trainer works out epochs from `global_step` and a length, which is wrong without a length, on other ranks, or after
a skip. So it is shown a loader with no length and nothing to skip, and this callback ends its epochs.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from resumable.interface import (
    Batches,
    ResumableDataLoader,
    stack_loader,
)
from resumable.order.rng import Key
from resumable.streams.rows.randomness import seed_training
from resumable.transformers.checkpoints import RunProgress, Start

UNKNOWN_STEPS = 2**31 - 1


class TrainBatches:
    """The iterable that the Trainer sees. It has no length, and no `set_epoch` that would discard a loaded position."""

    def __init__(self, run: "Run", finish: Callable[[Any], Any]) -> None:
        self._run = run
        self._finish = finish
        self.loader = run.loader
        self.dataset = run.loader.dataset

    def __getattr__(self, name: str) -> Any:
        """A callback gets this object as `train_dataloader`, and may use the loader's members."""
        if name.startswith("_") or name in ("loader", "set_epoch", "sampler", "batch_sampler"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        return map(self._finish, self._run.batches())


class BatchUse(NamedTuple):
    """How the loader's batches become the Trainer's."""

    repeats: int = 1  # how often each is passed to the Trainer
    turns: int = 1  # how many of its own a wrapper makes of each


class Run(TrainerCallback):
    def __init__(self, loader: ResumableDataLoader, args: Any, max_steps: int, start: Start, use: BatchUse) -> None:
        self.loader = loader
        self._control = stack_loader(loader)
        self._args = args
        self._repeats = use.repeats
        # The Trainer fetches a whole accumulation before it trains on any of it, so the seeding moves to `seed_step`.
        self._seeds_steps = loader.seed_steps
        loader.seed_steps = False
        self._keys: deque[Key] = deque()
        self._batches: Batches | None = None
        self._batch: Any = None  # while it has repeats left
        self._repeats_done = self._repeats_trained = start.progress.repeats_done % use.repeats
        self._fetched = 0
        self._at_end = False
        self._is_short = False
        self._goes_on = False
        self._saves_at_epoch_end = self._is_epoch_over = self.is_preempted = False
        self._accumulation: int = args.gradient_accumulation_steps
        self._steps_a_batch = use.repeats * use.turns
        self._epochs = None if max_steps > 0 else args.num_train_epochs
        self._length = self._left = self._estimated = 0
        self._trained_step = self._control.position().step
        try:
            self._length = len(loader)
            self._left = self._control.steps_left()
        except TypeError:
            if self._needs_steps_ahead():
                self._estimated = start.progress.estimated_steps or max(1, self._control.estimate()["steps"])
        self.max_steps = max_steps if max_steps > 0 else self._steps_for_epochs(start.global_step)
        self._outlasts_estimate = bool(self._estimated) and not args.num_train_epochs % 1
        is_at_limit = start.global_step >= self.max_steps and not self._outlasts_estimate
        self.finished = is_at_limit or loader.epoch >= (self._epochs or math.inf)

    @property
    def progress(self) -> RunProgress:
        return RunProgress(self._estimated, self._repeats_trained)

    def batches(self) -> Iterator[Any]:
        """Yield the epoch's batches. After the last one, `on_step_end` moves the position to the next epoch."""
        if not self._batches or not self._goes_on:
            self._batches = self._begin_epoch()
        self._fetched = 0
        self._is_epoch_over = False
        while self._has_next() and self.loader.epoch < (self._epochs or math.inf):
            if self._batch is None:
                self._control.hold()
                self._batch = next(self._batches)
            batch = self._batch
            self._repeats_done = (self._repeats_done + 1) % self._repeats
            self._batch = batch if self._repeats_done else None
            self._keys.append(self._control.position().seed_key)
            yield batch

    def settle_save(self, state: Any, control: Any) -> bool:
        """Return whether the Trainer should log, evaluate and save now.

        A save at an epoch's last step is deferred until after the epoch's own log and evaluation, which a resume would
        miss.
        """
        is_last = self._at_end or state.global_step >= state.max_steps
        if self._is_epoch_over:
            return is_last or not self.is_preempted  # else the epoch continues in the next job
        if control.should_save and (is_last or control.should_epoch_stop):
            control.should_save = False
            self._saves_at_epoch_end = True
        return True

    def note_fetched(self, count: int, control: Any) -> None:
        """Call it after the batches of one optimizer step have been fetched."""
        self._fetched += count
        self._at_end = not self._has_next()
        if not count:
            control.should_epoch_stop = True
        self._is_short = 0 < count < self._accumulation
        if self._is_short and count == 1:
            self._args.gradient_accumulation_steps = 1

    def seed_step(self) -> None:
        key = self._keys.popleft() if self._keys else None
        if key and self._seeds_steps:
            seed_training(key)

    def close(self) -> None:
        self._control.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._epochs or self._length:
            state.num_train_epochs = math.ceil(self._epochs or self.max_steps / self._updates(self._length))
        for name, share in self._intervals_by_share().items():
            if getattr(state, name) > self.max_steps:  # a checkpoint's, from a run that did not know its steps
                setattr(state, name, math.ceil(share * self.max_steps))

    def on_step_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any = None, **_: Any) -> None:
        if self._outlasts_estimate and state.global_step >= self.max_steps:
            _keep_rate_of(self.max_steps - 1, getattr(lr_scheduler, "scheduler", lr_scheduler))
        # Without a length, a Trainer steps the optimizer only where the accumulation divides a batch's number.
        if self._is_short and args.gradient_accumulation_steps > 1:
            args.gradient_accumulation_steps = self._fetched

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.gradient_accumulation_steps = self._accumulation
        epoch = self.loader.epoch
        step = self.loader.step
        if self._at_end and self._batches:
            next(self._batches, None)  # it moves to the next epoch
            state.epoch = epoch + 1.0
            control.should_epoch_stop = True
            self._left = self._length
            if epoch + 1 >= (self._epochs or math.inf):
                control.should_training_stop = True
                control.should_save = control.should_save or args.save_strategy == "steps"
        elif self._length:
            self._left -= step - self._trained_step
            state.epoch = epoch + (self._length - max(1, self._left)) / self._length
        else:
            expected = self._estimated or self.max_steps * args.gradient_accumulation_steps
            state.epoch = epoch + step / max(step + 1, expected)
        if self._outlasts_estimate and not control.should_training_stop:
            state.max_steps = max(state.max_steps, state.global_step + 1)
        self._note_trained()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keys.clear()
        self._is_epoch_over = True
        control.should_save = control.should_save or self._saves_at_epoch_end
        self._saves_at_epoch_end = False
        # The Trainer ends an epoch itself after `max_steps`, which may be too low if it is an estimate.
        self._goes_on = not self._at_end and self._fetched >= self.max_steps * self._accumulation
        if not self._at_end and not self._goes_on and not control.should_training_stop:  # a callback has ended it
            self.loader.set_epoch(self.loader.epoch + 1)
            self._batch = None
            self._repeats_done = 0
            self._left = self._length
            self._note_trained()
            control.should_training_stop = self.loader.epoch >= (self._epochs or math.inf)

    def _begin_epoch(self) -> Batches:
        batches = iter(self.loader)
        if self.loader.step and not batches.has_next():  # a change has left nothing of this epoch
            next(batches, None)
            batches = iter(self.loader)
            self._left = self._length
            self._note_trained()
        return batches

    def _has_next(self) -> bool:
        return self._batch is not None or (self._batches is not None and self._batches.has_next())

    def _note_trained(self) -> None:
        """Release the batches of an optimizer step, except one that still has to be repeated."""
        self._control.release(keep_last=self._batch is not None)
        self._trained_step = self._control.position().step
        self._repeats_trained = self._repeats_done

    def _updates(self, steps: int) -> int:
        return -(-steps * self._steps_a_batch // self._accumulation)

    def _steps_for_epochs(self, global_step: int) -> int:
        if self._estimated:
            return cast(int, math.ceil(self._args.num_train_epochs * self._updates(self._estimated)))
        if not self._length:
            return UNKNOWN_STEPS
        an_epoch = self._updates(self._length)
        later = math.ceil(self._args.num_train_epochs * an_epoch) - (self.loader.epoch + 1) * an_epoch
        left = -(-(self._left * self._steps_a_batch - self._repeats_done) // self._accumulation)
        return max(1, global_step + left + later)

    def _needs_steps_ahead(self) -> bool:
        args = self._args
        share = 0 < (args.warmup_steps or 0) < 1 or getattr(args, "warmup_ratio", None)
        constant = args.lr_scheduler_type in ("constant", "constant_with_warmup") and not share
        return bool(self._epochs and (self._epochs % 1 or not constant or self._intervals_by_share()))

    def _intervals_by_share(self) -> dict[str, float]:
        """Return the settings, such as `save_steps=0.25`, that are fractions of the run's length."""
        kinds = [kind for kind in ("logging", "eval", "save") if getattr(self._args, f"{kind}_strategy") == "steps"]
        intervals = {f"{kind}_steps": getattr(self._args, f"{kind}_steps") or 0 for kind in kinds}
        return {name: share for name, share in intervals.items() if 0 < share < 1}


def _keep_rate_of(step: int, scheduler: Any) -> None:
    """Keep the learning rate of this step. A schedule that was estimated too short would drop to 0 after it."""
    if isinstance(scheduler, LambdaLR):
        scheduler._last_lr = [
            base * factor(step) for base, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        ]
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
            group["lr"] = rate
