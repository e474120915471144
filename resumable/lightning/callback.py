"""The callback that ties our loaders to a Trainer."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from resumable.lightning.fit import FitLoopAdapter
from resumable.lightning.internals import Internals
from resumable.lightning.loaders import FromTheStart, replace_ours
from resumable.lightning.overrides import Overrides
from resumable.lightning.preemption import Preemption
from resumable.lightning.progress import KEY, TrainerProgress
from resumable.loader import ResumableDataLoader, control_of
from resumable.order.steps import LastStep

# A Trainer accepts only its own distribution's Callback, so ours is one of each that is installed.
_DISTRIBUTIONS = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])]
_Callback: Any = type(
    "_Callback", tuple(import_module(name).Callback for name in _DISTRIBUTIONS or ["lightning.pytorch"]), {}
)


class ResumeCallback(_Callback):
    """Makes every checkpoint of a Trainer resume on the next batch that was not trained.

    Pass it in `Trainer(callbacks=...)` where there is no datamodule with `ResumableDataModuleMixin`.
    It takes no arguments.

    Example::

        Trainer(callbacks=[ResumeCallback()]).fit(model, DataLoader(ResumableDataset(source), 32), ckpt_path="last")
    """

    def __init__(self) -> None:
        self._overrides = Overrides()
        self._fit: FitLoopAdapter | None = None
        self._evaluated: list[FromTheStart] = []
        self._even_validation = self._alone = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.undo()
        earlier = self._saved(gather=not self._alone) if stage == "fit" else None
        # First, so that its progress is up to date when another callback saves.
        trainer.callbacks = [
            self,
            *(each for each in trainer.callbacks if not isinstance(each, ResumeCallback)),
        ]
        lightning = self._lightning = Internals(trainer, self._overrides)
        self._preemption, self._alone = Preemption(lightning), False
        self._group = self._preemption.data_group()
        for method in ("fit_validation_loaders", "validation_loaders", "test_loaders"):
            lightning.wrap(method, partial(self._evaluation_loaders, None))
        lightning.wrap("predict_loaders", partial(self._evaluation_loaders, "uneven"))
        if stage == "fit":
            fit = self._fit = FitLoopAdapter(lightning, self._preemption.act)
            if earlier and earlier.global_step == trainer.global_step > 0:  # `fit` is called again, to go on
                fit.go_on_from(earlier)
            lightning.wrap(
                "train_loaders", lambda request: replace_ours(request(), self._group, None, fit.loaders.park)
            )
            lightning.wrap("register_signals", self._preemption.take_over_signals)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._overrides.undo()
        self._close_evaluated()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
        self._alone = hasattr(self, "_group") and not self._preemption.all_have_raised()
        if self._alone:
            self._preemption.go_on_alone(self._overrides)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if progress := self._saved(gather=not self._alone):
            checkpoint[KEY] = progress.dump()
            # Lightning's own copies include batches whose optimizer step is still to come.
            states = Internals.loader_states(checkpoint)
            states[:] = [{} if isinstance(state, dict) and KEY in state else state for state in states]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit and trainer.state.fn == "fit":
            saved = checkpoint.get(KEY)
            if saved:
                self._lightning.check_counters(checkpoint)
            self._fit.load(
                TrainerProgress.parse(saved) if saved else None, foreign=not saved and checkpoint["global_step"] > 0
            )

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and (self._even_validation or trainer.world_size == 1):
            self._preemption.act()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._fit.note_validation()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Reading them reduces the epoch's metrics on all ranks, before a progress bar does it on rank 0 alone.
        _ = trainer.progress_bar_metrics

    def _evaluation_loaders(self, last_step: LastStep | None, request: Any) -> Any:
        self._close_evaluated()

        def stand_in(loader: ResumableDataLoader) -> FromTheStart:
            self._evaluated.append(FromTheStart(loader))
            return self._evaluated[-1]

        loaders = replace_ours(request(), self._group, last_step, stand_in)
        every = loaders if isinstance(loaders, list) else [loaders]
        self._even_validation = all(isinstance(each, FromTheStart) and each.last_step != "uneven" for each in every)
        return loaders

    def _close_evaluated(self) -> None:
        while self._evaluated:
            control_of(self._evaluated.pop().loader).close()

    def _saved(self, gather: bool) -> TrainerProgress | None:
        fit = self._fit
        if not fit or fit.resume_from or not fit.fetcher:
            return fit.resume_from if fit else None
        progress, marks = fit.progress()
        states = [
            position and control_of(loader).state_dict(position, gather)
            for loader, (position, _) in zip(fit.fetcher.loaders, marks, strict=True)
        ]
        return replace(progress, loaders=states, spent=[mark.spent for mark in marks])
