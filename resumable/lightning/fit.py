"""Follows the fit loop: what is trained and what is still to do, at any moment that it may be saved."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from resumable.diagnostics import Announcer
from resumable.errors import StateMismatchError
from resumable.lightning.fetcher import Fetcher, Mark
from resumable.lightning.internals import Internals
from resumable.lightning.overrides import Overrides
from resumable.lightning.progress import AFTER_BATCH, EPOCH_SCHEDULERS, STEP_SCHEDULERS, TrainerProgress
from resumable.lightning.train_loaders import TrainLoaders
from resumable.loader import ResumableDataLoader, control_of

Original = Callable[..., Any]


class FitLoopAdapter:
    """Wraps the steps of one fit loop. It leaves them as they are unless a train loader is ours."""

    def __init__(self, lightning: Internals, between_steps: Callable[[], None]) -> None:
        self._lightning, self._trainer, self._between_steps = lightning, lightning.trainer, between_steps
        self.resume_from: TrainerProgress | None = None
        self._foreign = False
        self.now = TrainerProgress()  # its counters are filled in by `_live`
        self._before_batch: tuple[TrainerProgress, list[Mark]] | None = None  # while batches await an optimizer step
        self._stepped = self._resuming = self._strict = False
        self._announcer = Announcer()
        self.loaders = TrainLoaders(lightning, lambda: Fetcher(self._before_draw, self._after_draw), self._announcer)
        for method in ("run", "start_epoch", "end_epoch", "reset_batches", "after_batch"):
            lightning.wrap(method, getattr(self, f"_{method}"))
        lightning.wrap("step_schedulers", self._step_schedulers)
        lightning.wrap("should_validate", self._should_validate)

    @property
    def fetcher(self) -> Fetcher | None:
        return self.loaders.fetcher

    def load(self, progress: TrainerProgress | None, foreign: bool) -> None:
        self.resume_from, self._strict, self._foreign = progress, True, foreign

    def go_on_from(self, progress: TrainerProgress) -> None:
        """From an earlier `fit` of the same Trainer, which may have had other data."""
        self.resume_from, self._strict = progress, False

    def note_validation(self) -> None:
        self.now = replace(self.now, validated_at=self._lightning.total_batches)

    def progress(self) -> tuple[TrainerProgress, list[Mark]]:
        """The latest point that the weights agree with."""
        if self._before_batch and not self._has_stepped():
            progress, marks = self._before_batch
            return replace(progress, validated_at=self.now.validated_at, metrics=self._metrics()), marks
        return self._live()

    def _has_stepped(self) -> bool:
        assert self._before_batch
        return self._stepped or self._trainer.global_step != self._before_batch[0].global_step

    def _metrics(self) -> dict[str, Any]:
        return dict(self._lightning.metrics)

    def _live(self) -> tuple[TrainerProgress, list[Mark]]:
        assert self.fetcher
        lightning, step = self._lightning, self._trainer.global_step
        if self._before_batch and self._stepped and self._trainer.lightning_module.automatic_optimization:
            step = self._before_batch[0].global_step + 1  # an interrupt may precede Lightning's own count
        progress = replace(
            self.now,
            batches=lightning.batches if self.now.begun else 0,
            total_batches=lightning.total_batches,
            global_step=step,
            logged_steps=lightning.logged_steps,
            loaded_in_epoch=lightning.loaded_in_epoch,
            metrics=self._metrics(),
        )
        return progress, self.fetcher.marks()

    # Starting

    def _run(self, original: Original) -> None:
        lightning, self._before_batch = self._lightning, None
        if self.resume_from:
            self._restore(self.resume_from)
            self.resume_from = None  # only now: a checkpoint saved on a refusal must keep the position
        elif self.loaders.set_up():
            self._start_afresh()
        hooks = [optimizer.register_step_post_hook(self._on_step) for optimizer in self._trainer.optimizers]
        try:
            at_the_limit = self._trainer.global_step == self._trainer.max_steps
            lightning.run_one_epoch() if self._resuming and at_the_limit else original()
        finally:
            for hook in hooks:
                hook.remove()

    def _start_afresh(self) -> None:
        lightning = self._lightning
        epoch = lightning.epoch
        if self._foreign:
            self._announcer.warn(
                f"The checkpoint holds no position of resumable, so the data starts afresh, at the beginning of "
                f"epoch {epoch}. Checkpoints from now on resume exactly."
            )
        self._foreign = False
        self.now = TrainerProgress(epoch)
        self._set_counters(self._live()[0])
        self._begin_data()

    def _set_counters(self, progress: TrainerProgress) -> None:
        self._lightning.set_epoch(progress.epoch, progress.begun)
        self._lightning.set_batches(
            progress.batches, progress.total_batches, progress.logged_steps, progress.global_step
        )
        self._lightning.forget_restart()

    def _restore(self, progress: TrainerProgress) -> None:
        lightning, every = self._lightning, self._trainer.reload_dataloaders_every_n_epochs
        reloads = bool(every) and not progress.begun and progress.epoch - progress.loaded_in_epoch >= every
        strict = self._strict and not reloads
        # The hook may choose its data by the epoch, so it sees the epoch in which it was last called.
        lightning.set_epoch(progress.loaded_in_epoch if every and not reloads else progress.epoch, False)
        self.loaders.set_up(anew=True)
        self._set_counters(progress)
        loaders: list[Any] = self.fetcher.loaders if self.fetcher else []
        if [isinstance(each, ResumableDataLoader) for each in loaders] != [bool(each) for each in progress.loaders]:
            ours = [control_of(each).runtime for each in loaders if isinstance(each, ResumableDataLoader)]
            if strict and ours and all(runtime.on_change == "restart" for runtime in ours):
                self._announcer.warn('The train loaders differ, so their data starts afresh (on_change="restart").')
            elif strict:
                raise StateMismatchError(
                    f"The train loaders differ: the checkpoint has {sum(map(bool, progress.loaders))} of "
                    f"{len(progress.loaders)} over a ResumableDataset. Return the same loaders in the same order."
                )
        elif self.fetcher:
            self.fetcher.load(progress.loaders, strict)
            self.fetcher.mark_spent(progress.spent)
        lightning.metrics.update(progress.metrics)
        self.now, self._resuming = replace(progress, loaders=[]), progress.begun and bool(self.fetcher)
        if self.fetcher and not progress.begun:
            self._begin_data()

    def _begin_data(self) -> None:
        if self.fetcher:
            self.fetcher.begin_epoch(self.now.epoch, self.fetcher.limit < math.inf, bool(self._trainer.overfit_batches))

    # An epoch

    def _start_epoch(self, original: Original) -> None:
        if self._resuming:
            if bar := self._trainer.progress_bar_callback:
                bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            return
        self.loaders.set_up()
        if self.now.epoch != self._lightning.epoch or self.now.begun:
            self.now = TrainerProgress(self._lightning.epoch)
        self._begin_data()
        original()

    def _reset_batches(self, original: Original) -> None:
        if not self._resuming:
            original()
            self.now = replace(self.now, begun=True)
            return
        self._resuming = False
        if self.now.last and self.fetcher:
            self.fetcher.put_off_new_skips()
        if self._trainer.global_step != self._trainer.max_steps or self.now.owed:
            self._settle_last(self._lightning.batches, known=self.now.last)
        if STEP_SCHEDULERS in self.now.owed:
            self._lightning.call("step_schedulers", STEP_SCHEDULERS, update_plateau_schedulers=False)
        if AFTER_BATCH in self.now.owed:
            self._lightning.call("after_batch", self.fetcher)
        else:
            self._step_epoch_schedulers()

    def _settle_last(self, batch: int, known: bool = False) -> None:
        assert self.fetcher
        last = known or batch >= self.fetcher.limit or not self.fetcher.has_next()
        self.fetcher.done = last
        self.now = replace(self.now, last=last)
        self._lightning.place_epoch_end(batch, last, self.loaders.length)

    def _before_draw(self) -> None:
        if not self._before_batch or self._has_stepped():
            self._before_batch, self._stepped = None, False
            self._before_batch = self._live()

    def _after_draw(self) -> None:
        self.now = replace(self.now, owed=[STEP_SCHEDULERS, EPOCH_SCHEDULERS, AFTER_BATCH], ended_hooks=[])
        self._settle_last(self._lightning.batches + 1)

    def _on_step(self, *_: Any) -> None:
        self._stepped = not self._lightning.is_accumulating

    def _mark_done(self, task: str) -> None:
        self.now = replace(self.now, owed=[each for each in self.now.owed if each != task])

    def _step_schedulers(self, original: Original, interval: str, update_plateau_schedulers: bool) -> None:
        original(interval, update_plateau_schedulers=update_plateau_schedulers)
        if not update_plateau_schedulers:
            self._mark_done(interval)

    def _step_epoch_schedulers(self) -> None:
        """Lightning steps them in the last batch, which a skip or a resume may reveal only afterwards."""
        if self.now.last and EPOCH_SCHEDULERS in self.now.owed:
            self._lightning.call("step_schedulers", EPOCH_SCHEDULERS, update_plateau_schedulers=False)

    def _should_validate(self, original: Original, *args: Any) -> bool:
        return not (self.fetcher and self._lightning.total_batches <= self.now.validated_at) and original(*args)

    def _after_batch(self, original: Original, *args: Any) -> None:
        if self.fetcher:
            self._settle_last(self._lightning.batches, known=self.now.last)
            self._step_epoch_schedulers()
        at_rest = not self._lightning.is_accumulating
        if at_rest:
            self._between_steps()
        validated_at = self.now.validated_at
        original(*args)
        self._mark_done(AFTER_BATCH)
        if at_rest and self.now.validated_at != validated_at:
            self._between_steps()

    def _end_epoch(self, original: Original) -> None:
        if not self.fetcher:
            return original()
        trainer = self._trainer
        stopped = trainer.global_step == trainer.max_steps or trainer.should_stop
        if self.now.last or not stopped:
            self._before_batch, self.now = None, replace(self.now, last=True)
        overrides, names = Overrides(), []
        for owner in (*trainer.callbacks, trainer.lightning_module):
            name = getattr(owner, "state_key", "the module").partition("{")[0]
            names.append(name)
            overrides.wrap(owner, "on_train_epoch_end", partial(self._end_hook, f"{name} {names.count(name)}", owner))
        try:
            original()
        finally:
            overrides.undo()
        if self.now.last:
            self.now = TrainerProgress(self.now.epoch + 1, validated_at=self.now.validated_at)
        return None

    def _end_hook(self, name: str, owner: Any, original: Original, *args: Any) -> None:
        """Run each hook once. A checkpoint that a hook saves counts that hook as run, unless it raises."""
        before = self.now
        if name in before.ended_hooks and owner is not self._trainer.progress_bar_callback:
            return
        self.now = replace(before, ended_hooks=[*before.ended_hooks, name])
        try:
            original(*args)
        except BaseException:
            self.now = before
            raise
