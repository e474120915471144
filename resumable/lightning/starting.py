"""Where a fit starts: at step 0, or from a checkpoint that was written with or without resumable."""

from dataclasses import replace
from typing import Any, NamedTuple

from resumable.errors import StateMismatchError
from resumable.interface import (
    ResumableDataLoader,
    is_wrapped,
    stack_loader,
)
from resumable.lightning.fetcher import Fetcher
from resumable.lightning.hooks import Hooks
from resumable.lightning.internals import Internals
from resumable.lightning.progress import TrainerProgress
from resumable.lightning.rank_state import RankRecorder, RankState
from resumable.lightning.train_loaders import TrainLoaders
from resumable.support import diagnostics
from resumable.support.diagnostics import Announcer
from resumable.support.rng_states import current_rng_states


class StockCheckpoint(NamedTuple):
    """The position of a checkpoint that was saved without `resumable`."""

    epoch: int  # the epoch to start
    batches: int  # of that epoch, which were trained on and would come again

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "StockCheckpoint":
        loop = checkpoint["loops"]["fit_loop"]
        started = loop["epoch_progress"]["current"]["started"]
        batches = loop["epoch_loop.batch_progress"]
        if batches["is_last_batch"] or not batches["current"]["ready"]:
            return cls(started - (not batches["is_last_batch"] and started > 0), 0)
        return cls(started - 1, batches["current"]["ready"])


class FitStart:
    """Sets up a fit. It keeps a loaded checkpoint's progress until then, so that a save after a refusal includes it."""

    def __init__(
        self, lightning: Internals, loaders: TrainLoaders, recorder: RankRecorder, hooks: Hooks, data_rank: int
    ) -> None:
        self._hooks = hooks
        self._lightning = lightning
        self._trainer = lightning.trainer
        self._loaders = loaders
        self._recorder = recorder
        self._data_rank = data_rank
        self._announcer = Announcer()
        self.progress: TrainerProgress | None = None
        self.is_from_checkpoint = True  # else from an earlier `fit` of the same Trainer, which may have had other data
        self.stock: StockCheckpoint | None = None

    def note_checkpoint(self, checkpoint: dict[str, Any], progress: TrainerProgress | None) -> None:
        self.progress = progress
        self.is_from_checkpoint = True
        self.stock = StockCheckpoint.of(checkpoint) if not progress and checkpoint["global_step"] else None
        if progress:
            self._loaders.left_alone = {number for number, state in enumerate(progress.loaders) if not state}
            self._recorder.setup.keep_unloaded_weights(checkpoint.get("state_dict", {}))
        elif self.stock and self.stock.batches:
            self._loaders.stock_epoch = self.stock.epoch

    def set_up(self) -> tuple[TrainerProgress, RankState | None]:
        """Set up the train loaders and the counters.

        Return the progress, and the rank state that is still to be restored.
        """
        found = self._resume(self.progress) if self.progress else (self._fresh_start(), None)
        self.progress = self.stock = None
        return found

    def _fresh_start(self) -> TrainerProgress:
        lightning = self._lightning
        stock = self.stock
        fetcher = self._loaders.set_up()
        if stock and stock.batches and not fetcher:
            self._announcer.warn(
                f"This checkpoint was saved in the middle of epoch {stock.epoch} without resumable, so it has no data "
                "position. Lightning finishes that epoch in its usual way. Later checkpoints resume exactly."
            )
        progress = TrainerProgress(
            stock.epoch if stock else lightning.epoch,
            total_batches=lightning.total_batches,
            global_step=self._trainer.global_step,
            logged_steps=lightning.logged_steps,
        )
        if fetcher and stock and stock.batches:
            cause = (
                f"This checkpoint was saved {stock.batches} batches into epoch {stock.epoch} without resumable, so it "
                "has no data position."
            )
            if not _restarts(fetcher):
                raise StateMismatchError(
                    f"{cause} Those batches would be trained on again. Resume from a checkpoint at an epoch's end, "
                    'or pass on_change="restart" to the ResumableDataset to restart that epoch\'s data.'
                )
            self._announcer.warn(f'{cause} That epoch\'s data restarts (on_change="restart").')
        if fetcher:
            self._set_counters(progress)
        return progress

    def _resume(self, progress: TrainerProgress) -> tuple[TrainerProgress, RankState | None]:
        lightning = self._lightning
        every = self._trainer.reload_dataloaders_every_n_epochs
        reloads = bool(every) and not progress.begun and progress.epoch - progress.loaded_in_epoch >= every
        self._set_counters(progress)
        rank_state = self._own_state(progress.ranks) if any(progress.ranks) else None
        if rank_state and reloads:  # the hook may use the RNGs
            self._recorder.restore_rng_states(rank_state)
        # The hook may choose its data by the epoch, so it sees the epoch in which it was last called.
        lightning.set_epoch(progress.loaded_in_epoch if every and not reloads else progress.epoch, False)
        fetcher = self._loaders.set_up(anew=True)
        if rank_state and reloads:
            rank_state["generators"] = current_rng_states(self._trainer.strategy.root_device)
        self._set_counters(progress)
        # As in stock, a script may change a dataset that is not wrapped between two epochs.
        is_between_epochs = progress.last or not progress.begun
        may_differ = is_between_epochs and not any(map(is_wrapped, fetcher.loaders if fetcher else []))
        strict = self.is_from_checkpoint and not reloads and not may_differ
        if self._has_same_loaders(progress, fetcher, strict) and fetcher:
            if reloads:
                fetcher.load_after_reload(progress.loaders)
            else:
                fetcher.load(progress.loaders, self.is_from_checkpoint, is_between_epochs)
                self._load_foreign(fetcher, progress)
            fetcher.mark_spent(progress.spent)
            for loader in fetcher.loaders if progress.begun else []:
                lightning.set_sampler_epoch(loader)
        lightning.metrics.update(progress.metrics)
        if self.is_from_checkpoint:
            lightning.restore_savers(progress.savers)
        is_stopped = self.is_from_checkpoint and self._hooks.has_stopper(progress.stopped_by)
        stopped_by = progress.stopped_by if is_stopped else ""
        if stopped_by:
            diagnostics.log("EarlyStopping has ended this run. To train on, change its arguments or remove it.")
        return replace(progress, loaders=[], ranks=[], stopped_by=stopped_by), rank_state

    def _own_state(self, by_rank: list[Any]) -> RankState:
        if None in by_rank:
            self._announcer.warn(
                "One rank wrote this checkpoint alone, so it lacks the others' RNG states and running sums. "
                "Those ranks get new RNG states, and use the first rank's sums."
            )
        self._recorder.look_at_module()
        rank_state = self._recorder.own_part(by_rank).copy()
        rank_state["generators"] = rank_state["generators"] or self._recorder.new_rng_states(by_rank, self._data_rank)
        return rank_state

    def _has_same_loaders(self, progress: TrainerProgress, fetcher: Fetcher | None, strict: bool) -> bool:
        loaders = fetcher.loaders if fetcher else []
        are_resumable = [isinstance(loader, ResumableDataLoader) for loader in loaders]
        if are_resumable == [bool(state) for state in progress.loaders]:
            return True
        if strict and fetcher and _restarts(fetcher):
            self._announcer.warn('The train loaders differ, so their data restarts (on_change="restart").')
        elif strict:
            raise StateMismatchError(
                f"The train loaders differ: the checkpoint has {sum(map(bool, progress.loaders))} of "
                f"{len(progress.loaders)} with a data position. Return the same loaders in the same order."
            )
        return False

    def _load_foreign(self, fetcher: Fetcher, progress: TrainerProgress) -> None:
        """Load this rank's own state into each loader that is not a resumable one."""
        if all(progress.loaders) or not progress.ranks:
            return
        if len(progress.ranks) == self._trainer.world_size and all(progress.ranks):
            states = progress.ranks[self._trainer.global_rank]["loaders"]
            fetcher.load_foreign(states, self._lightning.set_sampler_epoch)
        elif progress.begun and not _restarts(fetcher):
            raise StateMismatchError(
                "A train loader is not over a ResumableDataset, and the checkpoint lacks its state for some of these "
                'ranks. Resume on as many ranks as saved it, or pass on_change="restart" to restart that loader.'
            )

    def _set_counters(self, progress: TrainerProgress) -> None:
        lightning = self._lightning
        lightning.set_epoch(progress.epoch, progress.begun)
        lightning.set_batches(progress.batches, progress.total_batches, progress.logged_steps, progress.global_step)
        lightning.forget_restart()


def _restarts(fetcher: Fetcher) -> bool:
    choices = {stack_loader(loader).info().restarts_on_change for loader in fetcher.loaders if is_wrapped(loader)}
    return choices == {True}
