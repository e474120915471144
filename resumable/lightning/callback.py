"""The callback that ties resumable loaders to a Trainer."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from resumable.interface import (
    ResumableDataLoader,
)
from resumable.lightning.evaluation import Evaluation
from resumable.lightning.fit import FitLoopAdapter, Point
from resumable.lightning.internals import Internals
from resumable.lightning.overrides import Overrides
from resumable.lightning.preemption import Preemption
from resumable.lightning.progress import KEY, TrainerProgress
from resumable.lightning.rank_state import plain
from resumable.state.progress import bounded

# A Trainer accepts only its own distribution's Callback, so this class derives from each that is installed.
_DISTRIBUTIONS = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])]
_Callback: Any = type(
    "_Callback", tuple(import_module(name).Callback for name in _DISTRIBUTIONS or ["lightning.pytorch"]), {}
)


class ResumeCallback(_Callback):  # type: ignore[misc]
    """Makes every checkpoint of a Trainer resume as the same run, on the next batch that was not trained.

    Pass it in `Trainer(callbacks=...)` where there is no datamodule with `ResumableDataModuleMixin`.
    It takes no arguments.

    Examples:
        ```python
        Trainer(callbacks=[ResumeCallback()]).fit(model, DataLoader(dataset, 32, shuffle=True), ckpt_path="last")
        ```
    """

    def __init__(self) -> None:
        self._overrides = Overrides()
        self._fit: FitLoopAdapter | None = None
        self._evaluation: Evaluation | None = None
        self._alone = self._logs_data = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.undo()
        earlier = self._saved(gather=not self._alone, with_ranks=False) if stage == "fit" else None
        # First, so that its progress is up to date when another callback saves.
        trainer.callbacks = [
            self,
            *(callback for callback in trainer.callbacks if not isinstance(callback, ResumeCallback)),
        ]
        lightning = self._lightning = Internals(trainer, self._overrides)
        self._preemption = Preemption(lightning)
        self._alone = False
        self._group = self._preemption.data_group()
        self._evaluation = Evaluation(lightning, self._group)
        if stage == "fit":
            fit = self._fit = FitLoopAdapter(lightning, self._preemption, self._group)
            if earlier and earlier.global_step == trainer.global_step > 0:  # `fit` is called again, to continue
                fit.start.progress = earlier
                fit.start.is_from_checkpoint = False
            lightning.wrap("register_signals", self._preemption.take_over_signals)
            lightning.wrap("dump_checkpoint", self._dump_checkpoint)
            lightning.wrap("log_row", self._log_row)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.undo()
        if self._evaluation:
            self._evaluation.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
        self._alone = hasattr(self, "_group") and not self._preemption.all_have_raised()
        if self._alone:
            self._preemption.continue_alone(self._overrides)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if progress := self._saved(gather=not self._alone and Internals.all_ranks_save()):
            checkpoint[KEY] = progress.dump()
            # Lightning's own copies include batches whose optimizer step is still to come.
            states = Internals.loader_states(checkpoint)
            states[:] = [{} for _ in states]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._fit or trainer.state.fn != "fit" or self._fit.is_running:  # a finder loads its own
            return
        start = self._fit.start
        saved = checkpoint.get(KEY)
        if saved or checkpoint["global_step"]:
            self._lightning.check_counters(checkpoint)
        start.note_checkpoint(checkpoint, TrainerProgress.parse(saved) if saved else None)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        if self._fit and self._fit.fetcher:
            self._fit.hooks.begin_round("on_train_batch_end", *args)
            self._logs_data = trainer.is_global_zero and self._lightning.logs_this_step

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        is_even = trainer.world_size == 1 or (self._evaluation and self._evaluation.is_even)
        if trainer.state.fn == "fit" and is_even:
            self._preemption.act()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and self._fit.fetcher and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._fit.note_validation()
            self._fit.hooks.begin_round("on_validation_end")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Reading them reduces the epoch's metrics on all ranks, before a progress bar does it on rank 0 alone.
        _ = trainer.progress_bar_metrics

    def _log_row(self, original: Callable[..., None], metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Add the data's metrics to the row that Lightning logs for this step."""
        if self._logs_data and self._fit and self._fit.fetcher and self._lightning.trainer.loggers:
            metrics = {**_data_metrics(self._fit.fetcher.loaders), **metrics}
        self._logs_data = False
        original(metrics, *args, **kwargs)

    def _dump_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._fit and Internals.all_ranks_save():
            self._fit.hooks.finish_round()
        return original(*args, **kwargs)

    def _saved(self, gather: bool, with_ranks: bool = True) -> TrainerProgress | None:
        fit = self._fit
        if not fit or not fit.has_begun or not fit.fetcher:
            return fit.start.progress if fit else None
        point = fit.point()
        states = fit.fetcher.states(gather)
        ranks = self._rank_states(point, gather) if with_ranks else []
        return replace(point.progress, loaders=states, spent=point.spent, ranks=ranks)

    def _rank_states(self, point: Point, gather: bool) -> list[Any]:
        """Return each rank's state.

        It is None for a rank that is not saving, or that an error stopped at another point.
        """
        job = self._preemption.job
        place = (point.progress.total_batches, point.progress.begun)
        report = place, plain(point.rank)
        if gather:
            every = self._preemption.gather(report, "the other ranks to save the checkpoint")
        else:
            every = [report if rank == job.rank else (None, None) for rank in range(job.world_size)]
        return [state if theirs == place else None for theirs, state in every]


def _data_metrics(loaders: list[Any]) -> dict[str, float]:
    resumable = {number: loader for number, loader in enumerate(loaders) if isinstance(loader, ResumableDataLoader)}
    return {
        f"{name}/dataloader_idx_{number}" if len(resumable) > 1 else name: value
        for number, loader in resumable.items()
        for name, value in bounded(loader.metrics()).items()
    }
