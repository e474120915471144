"""One `train` call, in which the data says where epochs end.

A Trainer works out epochs from `global_step` and a length, which is wrong without a length, on other ranks, or after
a skip. So it is shown a loader with no length and nothing to skip, and this callback ends its epochs.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from resumable.errors import OptionError
from resumable.loader import ResumableDataLoader, control_of, steps_left
from resumable.order.rng import Key
from resumable.runtime.control import Batches
from resumable.streams.stages.randomness import seed_training

UNKNOWN_STEPS = 2**31 - 1


class TrainBatches:
    """What the Trainer iterates: no length, and no `set_epoch` by which it would discard a loaded position."""

    def __init__(self, run: "Run") -> None:
        self._run, self.loader, self.dataset = run, run.loader, run.loader.dataset

    def __iter__(self) -> Iterator[Any]:
        return self._run.batches()


class Run(TrainerCallback):
    def __init__(self, loader: ResumableDataLoader, args: Any, max_steps: int, global_step: int) -> None:
        self.loader, self._control, self._args = loader, control_of(loader), args
        self.mark = self._control.position  # at the last optimizer step
        self._control.seeds_steps = False  # the Trainer fetches a whole accumulation before it trains on any of it
        self._keys: deque[Key] = deque()
        self._batches: Batches | None = None
        self._fetched, self._at_end, self._is_short = 0, False, False
        self._accumulation: int = args.gradient_accumulation_steps
        self._epochs = None if max_steps > 0 else args.num_train_epochs
        self._length = self._left = 0
        try:
            self._length, self._left = len(loader), steps_left(loader)
        except TypeError:
            self._require_no_schedule()
        self.max_steps = max_steps if max_steps > 0 else self._steps_for_epochs(global_step)
        self.finished = global_step >= self.max_steps or self.mark.epoch >= (self._epochs or math.inf)

    def batches(self) -> Iterator[Any]:
        """It stops short of the epoch's end, to which `on_step_end` moves the position."""
        self._batches, self._fetched = iter(self.loader), 0
        if self.loader.step and not self._batches.has_next():  # a change has left nothing of this epoch
            next(self._batches, None)
            self._batches, self.mark, self._left = iter(self.loader), self._control.position, self._length
        while self._batches.has_next() and self.loader.epoch < (self._epochs or math.inf):
            batch = next(self._batches)
            self._keys.append(self._control.step_key())
            yield batch

    def note_fetched(self, count: int, control: Any) -> None:
        """After the batches of one optimizer step have been fetched."""
        assert self._batches
        self._fetched += count
        self._at_end = not self._batches.has_next()
        if not count:
            control.should_epoch_stop = True
        self._is_short = 0 < count < self._accumulation
        if self._is_short and count == 1:
            self._args.gradient_accumulation_steps = 1

    def seed_step(self) -> None:
        key = self._keys.popleft() if self._keys else None
        if key and self.loader.seed_steps:
            seed_training(key)

    def close(self) -> None:
        self._control.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._epochs or self._length:
            state.num_train_epochs = math.ceil(self._epochs or self.max_steps / self._updates(self._length))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Without a length, a Trainer steps the optimizer only where the accumulation divides a batch's number."""
        if self._is_short and args.gradient_accumulation_steps > 1:
            args.gradient_accumulation_steps = self._fetched

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.gradient_accumulation_steps = self._accumulation
        epoch, step = self.loader.epoch, self.loader.step
        if self._at_end and self._batches:
            next(self._batches, None)  # it moves to the next epoch
            state.epoch, control.should_epoch_stop, self._left = epoch + 1.0, True, self._length
            if epoch + 1 >= (self._epochs or math.inf):
                control.should_training_stop = True
                control.should_save = control.should_save or args.save_strategy == "steps"
        elif self._length:
            self._left -= step - self.mark.step
            state.epoch = epoch + (self._length - max(1, self._left)) / self._length
        else:
            state.epoch = epoch + step / max(step + 1, self.max_steps * args.gradient_accumulation_steps)
        self.mark = self._control.position

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keys.clear()
        if not self._at_end and not control.should_training_stop:  # a callback has ended the epoch
            self.loader.set_epoch(self.loader.epoch + 1)
            self.mark, self._left = self._control.position, self._length
            control.should_training_stop = self.mark.epoch >= (self._epochs or math.inf)

    def _updates(self, steps: int) -> int:
        return -(-steps // self._accumulation)

    def _steps_for_epochs(self, global_step: int) -> int:
        if not self._length:
            return UNKNOWN_STEPS
        an_epoch = self._updates(self._length)
        later = math.ceil(self._args.num_train_epochs * an_epoch) - (self.mark.epoch + 1) * an_epoch
        return max(1, global_step + self._updates(self._left) + later)

    def _require_no_schedule(self) -> None:
        args = self._args
        share = 0 < (args.warmup_steps or 0) < 1 or getattr(args, "warmup_ratio", None)
        constant = args.lr_scheduler_type in ("constant", "constant_with_warmup") and not share
        if self._epochs and (self._epochs % 1 or not constant):
            raise OptionError(
                "This data has no length, so the steps of num_train_epochs are not known ahead. Set max_steps, or use "
                'whole epochs and lr_scheduler_type="constant" or "constant_with_warmup".'
            )
