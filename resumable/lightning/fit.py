"""Tracks the fit loop, so that a checkpoint from any moment records what was trained on and what is still due."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

from resumable.interface import (
    DataParallelGroup,
)
from resumable.lightning.fetcher import Fetcher
from resumable.lightning.hook_code import overrides_epoch_start
from resumable.lightning.hooks import Hooks
from resumable.lightning.internals import Internals
from resumable.lightning.preemption import Preemption
from resumable.lightning.progress import AFTER_BATCH, EPOCH_SCHEDULERS, STEP_SCHEDULERS, TrainerProgress
from resumable.lightning.rank_state import RankRecorder, RankState
from resumable.lightning.starting import FitStart
from resumable.lightning.train_loaders import TrainLoaders

Original = Callable[..., Any]

_LOGGER = "the logger"  # its entry among the hooks that end an epoch


class Point(NamedTuple):
    """A point of the run from which a resume can continue."""

    progress: TrainerProgress
    spent: list[bool]
    rank: RankState


class FitLoopAdapter:
    """Wraps the steps of one fit loop. It leaves them as they are unless a train loader is a resumable one."""

    def __init__(self, lightning: Internals, ranks: Preemption, group: DataParallelGroup) -> None:
        self._lightning = lightning
        self._trainer = lightning.trainer
        self._ranks = ranks
        self.now = TrainerProgress()  # its counters are filled in by `_live`
        self.has_begun = self.is_running = self._stepped = self._resuming = False
        self._before_batch: Point | None = None  # while batches await an optimizer step
        self._held: RankState | None = None  # while the loop is in something that a resume restarts
        self._unrestored: RankState | None = None
        self._validated: dict[int, RankState] = {}  # see `RankState`
        self.hooks = Hooks(lightning)
        self._recorder = RankRecorder(lightning)
        self.loaders = TrainLoaders(lightning, lambda: Fetcher(self._before_fetch, self._after_fetch), group)
        self.start = FitStart(lightning, self.loaders, self._recorder, self.hooks, group.rank)
        for method in ("run", "start_epoch", "end_epoch", "reset_batches", "after_batch", "log_epoch"):
            lightning.wrap(method, getattr(self, f"_{method}"))
        lightning.wrap("restore", self._restore)
        lightning.wrap("step_schedulers", self._step_schedulers)
        lightning.wrap("should_validate", self._should_validate)

    @property
    def fetcher(self) -> Fetcher | None:
        return self.loaders.fetcher

    def note_validation(self) -> None:
        self.now = replace(self.now, validated_at=self._lightning.total_batches)

    def point(self) -> Point:
        """Return the latest point that is consistent with the weights."""
        lightning = self._lightning
        live = self._live()
        if self._before_batch and not self._has_stepped():
            progress, spent, rank = self._before_batch
        else:
            progress, spent, rank = live
            self._release_batches()
        validated = dict(self._validated)
        if progress.total_batches < self.now.validated_at == lightning.total_batches:
            validated.setdefault(self.now.validated_at, live.rank)
        progress = replace(
            progress,
            validated_at=self.now.validated_at,
            metrics=dict(lightning.metrics),
            savers=lightning.saver_states(self.hooks.running),
            stopped_by=self.hooks.stopped_by,
        )
        later = {batches: state for batches, state in validated.items() if batches > progress.total_batches}
        return Point(progress, spent, {**rank, "validated": later})

    def _release_batches(self) -> None:
        if self.fetcher:
            self.fetcher.release_positions()

    def _has_stepped(self) -> bool:
        assert self._before_batch
        return self._stepped or self._trainer.global_step != self._before_batch[0].global_step

    def _live(self, with_statistics: bool = False) -> Point:
        assert self.fetcher
        lightning = self._lightning
        step = self._trainer.global_step
        if self._before_batch and self._stepped and self._trainer.lightning_module.automatic_optimization:
            step = self._before_batch[0].global_step + 1  # an interrupt may precede Lightning's own count
        progress = replace(
            self.now,
            batches=lightning.batches if self.now.begun else 0,
            total_batches=lightning.total_batches,
            global_step=step,
            logged_steps=lightning.logged_steps,
            loaded_in_epoch=lightning.loaded_in_epoch,
        )
        return Point(progress, self.fetcher.spent, self._rank_state(with_statistics))

    def _rank_state(self, with_statistics: bool = False) -> RankState:
        live = self._recorder.take(self.fetcher.foreign_states() if self.fetcher else [], with_statistics)
        if not (held := self._held):
            return live
        if self._trainer.validating and self.now.validated_at == self._lightning.total_batches:
            return {**live, "setup": held["setup"]}  # it is over, but the module is still in eval mode
        if self.now.ended_hooks and not self.now.last:  # what the hooks of a stopped run have logged
            return {**held, "sums": held["sums"] | live["sums"], "logged_last": live["logged_last"]}
        return held

    # Starting

    def _restore(self, original: Original, path: Any = None, *args: Any, **kwargs: Any) -> None:
        """Lightning calls it once in each fit, also without a checkpoint."""
        self.hooks.note_stoppers()
        self._recorder.setup.note_script(self.hooks.owners())
        original(self._lightning.newest_checkpoint(path), *args, **kwargs)

    def _run(self, original: Original) -> None:
        if self.hooks.is_searching():
            return self._search(original)
        self.now, self._unrestored = self.start.set_up()
        self._resuming = self.now.begun and bool(self.fetcher)
        self.hooks.stopped_by = self.now.stopped_by
        self._before_batch = None
        self._held = self._unrestored
        if not self.now.begun:
            self._begin_data()
            self._stop_if_decided()
            if not self.now.total_batches and not self.now.started_hooks:  # `on_train_start` may still use the RNGs
                self._restore_rank()
        self._held = self._unrestored or self._rank_state()
        self.has_begun = self.is_running = True
        try:
            at_the_limit = self._resuming and self._trainer.global_step == self._trainer.max_steps
            self._with_step_hooks(self._lightning.run_one_epoch if at_the_limit else original)
        finally:
            self.is_running = False
            self.hooks.end_round()
        return None

    def _with_step_hooks(self, run: Callable[[], None]) -> None:
        # DeepSpeed's optimizers have no such hook. Lightning's own count then shows the step.
        optimizers = [
            optimizer for optimizer in self._trainer.optimizers if hasattr(optimizer, "register_step_post_hook")
        ]
        hooks = [optimizer.register_step_post_hook(self._on_step) for optimizer in optimizers]
        try:
            run()
        finally:
            for hook in hooks:
                hook.remove()

    def _search(self, original: Original) -> None:
        """Run a trial of the learning rate or batch size finder. Then restore the data position and the counters."""
        fetcher = self.loaders.set_up()
        kept = dict(vars(self))
        positions = [control.position() for control in fetcher.controls] if fetcher else []
        self.now = TrainerProgress(self._lightning.epoch)
        self._resuming = False
        self._unrestored = None
        self._before_batch = None
        self._validated = {}
        self._lightning.forget_restart()
        try:
            self._with_step_hooks(original)
        finally:
            vars(self).update(kept)
            self._recorder.setup.has_searched = True
            for control, position in zip(self.fetcher.controls if self.fetcher else [], positions, strict=False):
                control.move_to(position)

    def _restore_rank(self) -> None:
        if state := self._unrestored:
            self._recorder.restore(state)
            self._unrestored = None
            self._validated = state["validated"]

    def _stop_if_decided(self) -> None:
        if self.hooks.stopped_by and self._lightning.total_batches >= self.now.validated_at:
            self._trainer.should_stop = True

    def _begin_data(self) -> None:
        if self.fetcher:
            self.fetcher.begin_epoch(self.now.epoch, self.fetcher.limit < math.inf, bool(self._trainer.overfit_batches))

    # An epoch

    def _start_epoch(self, original: Original) -> None:
        lightning = self._lightning
        if self._unrestored:
            self._recorder.setup.restore(self._unrestored["setup"], self.hooks.owners(), self._resuming)
        if self._resuming:
            if bar := self._trainer.progress_bar_callback:
                bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            return
        self._restore_rank()
        self.loaders.take_over_after_stock_epoch()
        self.loaders.set_up()
        self._recorder.setup.note_start(self.hooks.owners())
        if self.now.epoch != lightning.epoch or self.now.begun:
            self.now = TrainerProgress(lightning.epoch)
        self._begin_data()
        with self.hooks.around_each("on_train_epoch_start", self._start_hook):
            original()
        self._recorder.look_at_module()
        if self.fetcher:
            lightning.forget_restart()  # a finder has loaded a checkpoint

    def _start_hook(self, name: str, owner: Any, call: Callable[[], None]) -> None:
        """Run one `on_train_epoch_start`, unless it ran before the checkpoint.

        A checkpoint that the hook itself saves does not count it as run, as what it sets up is not yet known.
        """
        if not self.fetcher or owner is self._trainer.progress_bar_callback:
            return call()
        if overrides_epoch_start(owner) and name not in self.now.started_hooks:
            with self._recorder.setup.watching(name):
                call()
        self.now = replace(self.now, started_hooks=[*self.now.started_hooks, name])
        self._held = None
        self._held = self._rank_state()
        return None

    def _reset_batches(self, original: Original) -> None:
        if not self._resuming:
            original()
            self.now = replace(self.now, begun=True, started_hooks=[])
            self._held = None
            return
        self._resuming = False
        if self.now.last and self.fetcher:
            self.fetcher.put_off_new_skips()
        if self._trainer.global_step != self._trainer.max_steps or self.now.owed:
            self._settle_last(self._lightning.batches, known=self.now.last)
        self._restore_rank()
        self._held = None
        self._stop_if_decided()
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

    def _before_fetch(self) -> None:
        if not self._before_batch or self._has_stepped():
            self._before_batch = None
            self._stepped = False
            assert self.fetcher
            self.fetcher.hold_positions()
            self._before_batch = self._live(with_statistics=True)
            self._validated = {
                batches: rank_state
                for batches, rank_state in self._validated.items()
                if batches > self._lightning.total_batches
            }

    def _after_fetch(self) -> None:
        self.now = replace(self.now, owed=[STEP_SCHEDULERS, EPOCH_SCHEDULERS, AFTER_BATCH], ended_hooks=[])
        self._settle_last(self._lightning.batches + 1)

    def _on_step(self, *_: Any) -> None:
        self._stepped = not self._lightning.is_accumulating

    def _mark_done(self, task: str) -> None:
        self.now = replace(self.now, owed=[owed for owed in self.now.owed if owed != task])

    def _step_schedulers(self, original: Original, interval: str, update_plateau_schedulers: bool) -> None:
        original(interval, update_plateau_schedulers=update_plateau_schedulers)
        if not update_plateau_schedulers:
            self._mark_done(interval)

    def _step_epoch_schedulers(self) -> None:
        """Step the epoch schedulers if that is still due.

        Lightning steps them in the last batch, but a skip or a resume may reveal only later which batch that was.
        """
        if self.now.last and EPOCH_SCHEDULERS in self.now.owed:
            self._lightning.call("step_schedulers", EPOCH_SCHEDULERS, update_plateau_schedulers=False)

    def _should_validate(self, original: Original, *args: Any) -> bool:
        batches = self._lightning.total_batches
        if self.fetcher and batches <= self.now.validated_at:  # it ran before the checkpoint
            if batches in self._validated:
                self._recorder.restore(self._validated[batches])
            self._stop_if_decided()
            return False
        is_due = original(*args)
        if self._lightning.validates_by_time:  # each rank has its own clock
            is_due = self._ranks.gather(is_due, "the other ranks to finish their step")[0]
        if is_due and self.fetcher:
            self._held = self._rank_state()
        return cast(bool, is_due)

    def _after_batch(self, original: Original, *args: Any) -> None:
        self.hooks.end_round()
        if self.fetcher:
            self._settle_last(self._lightning.batches, known=self.now.last)
            self._step_epoch_schedulers()
        if self._before_batch and self._has_stepped():
            self._release_batches()
        if self.fetcher and self.now.last and self._lightning.batches < self.fetcher.limit:
            self.fetcher.finish_classes()
        at_rest = not self._lightning.is_accumulating
        if at_rest:
            self._ranks.act()
        validated_at = self.now.validated_at
        original(*args)
        self.hooks.end_round()
        self._held = None
        self._mark_done(AFTER_BATCH)
        if self.now.validated_at != validated_at:
            if at_rest:
                self._ranks.act()
            else:
                self._validated[self.now.validated_at] = self._rank_state()

    def _end_epoch(self, original: Original) -> None:
        if not self.fetcher:
            return cast(None, original())
        trainer = self._trainer
        stopped = trainer.global_step == trainer.max_steps or trainer.should_stop
        if self.now.last or not stopped:
            self._before_batch = None
            self.now = replace(self.now, last=True, owed=[])
            self._release_batches()
        else:
            self._held = self._rank_state()  # the run may be taken up again within this epoch
        with self.hooks.around_each("on_train_epoch_end", self._end_hook):
            original()
        if self.now.last:
            if trainer.reload_dataloaders_every_n_epochs and self.fetcher.limit < math.inf:
                self.fetcher.pass_ends()
            self.now = TrainerProgress(self.now.epoch + 1, validated_at=self.now.validated_at)
            self._held = self._rank_state()
        return None

    def _end_hook(self, name: str, owner: Any, call: Callable[[], None]) -> None:
        """Run one `on_train_epoch_end` once. A checkpoint that the hook saves counts it as run, unless it raises."""
        before = self.now
        state = self._rank_state()
        if name in before.ended_hooks and owner is not self._trainer.progress_bar_callback:
            return
        self.now = replace(before, ended_hooks=[*before.ended_hooks, name])
        try:
            call()
        except BaseException:
            self.now = before
            self._held = state
            raise

    def _log_epoch(self, original: Original) -> None:
        if _LOGGER not in self.now.ended_hooks:
            original()
            self.now = replace(self.now, ended_hooks=[*self.now.ended_hooks, _LOGGER])
