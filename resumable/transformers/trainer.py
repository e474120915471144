"""The mixin that makes a Trainer use resumable loaders, and ties their position to its checkpoints."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer

from resumable.accelerate import split_batches, ulysses_ranks
from resumable.default_shuffle import shuffled_for_trainer
from resumable.errors import OptionError, StateMismatchError
from resumable.interface import (
    SYNC_TIMEOUT,
    ResumableDataLoader,
    ResumableDataset,
    StackSettings,
    dataset_info,
    stack_loader,
)
from resumable.order.steps import LastStep
from resumable.state.progress import bounded
from resumable.support.diagnostics import Announcer
from resumable.transformers import checkpoints, order, stand_ins, trl_options
from resumable.transformers.checkpoints import Start
from resumable.transformers.loading import FinishingLoader, LoadingMixin, hiding_source_ids
from resumable.transformers.own_loader import replaced, resumable_form, with_reproducible_masks
from resumable.transformers.run import BatchUse, Run, TrainBatches
from resumable.transformers.same_run import JitCheckpointing, LossSums, has_stopped_early, restore_callbacks
from resumable.transformers.separation import forked_rngs

_SET_DURING_A_RUN = ("max_steps", "ignore_data_skip", "gradient_accumulation_steps", "eval_on_start")


class ResumableTrainerMixin(LoadingMixin):
    """Put it before a Trainer class, and `train(resume_from_checkpoint=...)` resumes as the same run.

    It takes any `train_dataset`. One that is not a `ResumableDataset` keeps the Trainer's own sampler. A dataset for
    evaluation is left to the Trainer unless it is a `ResumableDataset`.

    Examples:
        ```python
        class MyTrainer(ResumableTrainerMixin, Seq2SeqTrainer):
            pass
        ```

    Args:
        *args: As for the Trainer. Its `TrainingArguments` set the batch size, workers, pinning and `drop_last`.
        lanes: As for `ResumableDataLoader`, for training.
        last_step: "pad" or "drop", as for `ResumableDataLoader`, for training.
        sync_timeout: As for `ResumableDataLoader`.
        seed_steps: As for `ResumableDataLoader`. The Trainer restores its RNG states itself, on the same ranks.
        **kwargs: As for the Trainer.
    """

    def __init__(
        self,
        *args: Any,
        lanes: int | None = None,
        last_step: LastStep | None = None,
        sync_timeout: float = SYNC_TIMEOUT,
        seed_steps: bool = False,
        **kwargs: Any,
    ) -> None:
        if last_step == "uneven":
            raise OptionError('A Trainer needs a batch on every rank at each step. Use last_step="pad" or "drop".')
        self._train_options = {"lanes": lanes, "last_step": last_step, "seed_steps": seed_steps}
        self._sync_timeout = sync_timeout
        self._is_trl = any(kind.__module__.partition(".")[0] == "trl" for kind in type(self).__mro__)
        self._run: Run | None = None
        self._start: tuple[Start, int] | None = None  # with the user's `max_steps`, while `train` runs
        self._undo_run = ExitStack()
        self._unprepared = []
        if any(isinstance(passed, ResumableDataset) for passed in (*args, kwargs.get("train_dataset"))):
            self._refuse_own_sampler()
        datasets = {name: self._stand_in(value) for name, value in kwargs.items() if name.endswith("_dataset")}
        args = tuple(
            self._stand_in(argument) if isinstance(argument, ResumableDataset) else argument for argument in args
        )
        super().__init__(*args, **{**kwargs, **datasets})
        self.train_dataset, self.eval_dataset = map(stand_ins.real, (self.train_dataset, self.eval_dataset))  # type: ignore[has-type]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_wrapped = isinstance(self.train_dataset, ResumableDataset)
        if is_wrapped:
            self._refuse_own_sampler()
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_complete(self.args.output_dir) or True
        resumes = resume_from_checkpoint not in (None, False, True)
        start = checkpoints.load(Path(resume_from_checkpoint)) if resumes else Start()
        if (
            not is_wrapped
            and not start.state
            and start.folder
            and start.stock_epoch(self.args.save_strategy == "epoch")[1]
        ):
            Announcer().warn(
                "This checkpoint was saved in the middle of an epoch without resumable, so it has no data position. "
                "This job resumes and saves as the stock Trainer does."
            )
            return super().train(resume_from_checkpoint, *args, **kwargs)
        before = {name: getattr(self.args, name) for name in _SET_DURING_A_RUN}
        self._start = (start, self.args.max_steps)
        self.args.ignore_data_skip = True
        self.args.eval_on_start = self.args.eval_on_start and not start.state  # the run has had that evaluation
        try:
            # On the object, since a subclass may override the method.
            with replaced(self, "get_train_dataloader", partial(self._train_loader, self.get_train_dataloader, before)):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._start = None
            self._end_run()
            for name, value in before.items():
                setattr(self.args, name, value)

    def _train_loader(self, make_loader: Callable[[], Any], users_arguments: dict[str, Any]) -> Any:
        with replaced(self, "data_collator", with_reproducible_masks(self.data_collator)):
            if isinstance(self.train_dataset, ResumableDataset):
                return make_loader()
            options = {**self._train_options, "sync_timeout": self._sync_timeout}
            if loader := resumable_form(self.accelerator, make_loader, **options):
                return self._for_training(FinishingLoader(self.accelerator, loader))
        Announcer().warn(
            f"The train loader of {type(self).__name__} is not a plain DataLoader, so the run resumes as under the "
            "stock Trainer."
        )
        self._start = None
        for name, value in users_arguments.items():
            setattr(self.args, name, value)
        return make_loader()

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        if self._start and not self._run:
            raise _own_loading(type(self).__name__, "get_train_dataloader")
        epochs, *others = super().set_initial_training_values(*args, **kwargs)
        return 0 if self._run and self._run.finished else epochs, *others

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if self._run:
            self._run.note_fetched(len(batches), self.control)
        return batches, items

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._run:
            self._run.seed_step()
        return super().training_step(*args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        dataset = self._stand_in(eval_dataset) if self._is_trl else eval_dataset
        # How often a run evaluates must not move the training's random values.
        with forked_rngs(self.args.device, enabled=self._run is not None):
            return super().evaluate(dataset, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._run and "loss" in logs:
            logs.update(bounded(self._run.loader.metrics()))
        super().log(logs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, loss_sum: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls it after each optimizer step, and at each epoch's end."""
        if self._run:
            self._loss_sums.follow(loss_sum)
            if not self._run.settle_save(self.state, self.control):
                return
        super()._maybe_log_save_evaluate(loss_sum, *args, **kwargs)

    def _shuffled(self, dataset: ResumableDataset) -> ResumableDataset:
        tables_seed = order.seed_for_tables(self.args, dataset_info(dataset).yields_batches)
        own_seed = self.args.seed if getattr(self.args, "shuffle_dataset", False) else None  # TRL's
        return shuffled_for_trainer(dataset, own_seed if tables_seed is None else tables_seed, own_seed)

    def _for_training(self, prepared: FinishingLoader) -> Any:
        if not self._start:
            return prepared
        self._load(prepared.loader)
        split_batches(self.accelerator, prepared.loader)
        return TrainBatches(self._begin_run(prepared.loader), prepared.ready_for_model)

    def _refuse_own_sampler(self) -> None:
        if found := self._own_sampling():
            raise _own_loading(*found)

    def _own_sampling(self) -> tuple[str, str] | None:
        """Return the names of the subclass and the method that choose the batches, if any does."""
        kinds = type(self).__mro__
        for kind in kinds[: kinds.index(Trainer)]:
            if "_get_train_sampler" in vars(kind):
                return kind.__name__, "_get_train_sampler"
            if "_get_dataloader" in vars(kind) and not issubclass(kind, LoadingMixin):
                return kind.__name__, "_get_dataloader"
        return None

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self._run:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            state = stack_loader(self._run.loader).state_dict(gather=True)
            progress = self._loss_sums.added_to(self._run.progress)._replace(own=self._save_own_state(folder))
            if self.args.should_save:
                checkpoints.save(folder, state, self.state, progress)
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _save_own_state(self, folder: Path) -> dict[str, Any] | None:
        """Return a subclass's running totals as JSON data. An override may also write its own files on each rank."""
        return trl_options.trl_sums(self) if self._is_trl else None

    def _load_own_state(self, saved: dict[str, Any], folder: Path) -> None:
        if self._is_trl:
            trl_options.restore_trl_sums(self, saved)

    def _save_rng_state(self, *args: Any, **kwargs: Any) -> None:
        super()._save_rng_state(*args, **kwargs)
        if self._run:  # every rank's RNG states are on disk before rank 0 marks the folder as complete
            self.accelerator.wait_for_everyone()

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Override TRL's hook that tokenizes, truncates and packs a dataset."""
        if stand_ins.real(dataset) is dataset:
            return super()._prepare_dataset(dataset, *args, **kwargs)
        self._unprepared.append(stand_ins.real(dataset))
        trl_options.check_prepared(
            dataset, next((argument for argument in args if hasattr(argument, "output_dir")), None)
        )
        return dataset

    def _stand_in(self, dataset: Any) -> Any:
        return stand_ins.stand_in(dataset, self._is_trl)

    def _load(self, loader: ResumableDataLoader) -> None:
        assert self._start
        start = self._start[0]
        stack_loader(loader).configure(StackSettings(saves_state=True))
        if start.state:
            loader.load_state_dict(start.state)
        elif start.folder:
            epoch, is_begun = start.stock_epoch(self.args.save_strategy == "epoch")
            loader.set_epoch(epoch)
            if is_begun:
                _start_epoch_again(loader, epoch)
        else:
            loader.set_epoch(0)  # an earlier Trainer may have left the source at another

    def _begin_run(self, loader: ResumableDataLoader, repeats: int = 1) -> Run:
        assert self._start
        start, max_steps = self._start
        self._end_run()  # auto_find_batch_size starts again
        if self.args.gradient_accumulation_steps % (turns := ulysses_ranks(self.accelerator)):
            raise OptionError(
                f"Sequence parallelism fetches {turns} batches at once, and a checkpoint among them would lose some. "
                f"Make gradient_accumulation_steps a multiple of {turns}."
            )
        self._run = run = Run(loader, self.args, max_steps, start, BatchUse(repeats, turns))
        self._undo_run.callback(run.close)
        self._undo_run.enter_context(hiding_source_ids(self.model, loader))
        self.args.max_steps = run.max_steps
        self._loss_sums = LossSums(self, start)
        self._add_callbacks(run)
        if start.progress.own and start.folder:
            self._load_own_state(start.progress.own, start.folder)
        restore_callbacks(self.callback_handler.callbacks, start)
        run.finished |= bool(start.folder) and has_stopped_early(self.callback_handler.callbacks)
        return run

    def _add_callbacks(self, run: Run) -> None:
        callbacks = self.callback_handler.callbacks
        added_callbacks: list[Any] = [run, self._loss_sums]
        for stock in [callback for callback in callbacks if getattr(callback, "jit_manager", None)]:
            callbacks.remove(stock)
            self._undo_run.callback(callbacks.append, stock)
            added_callbacks.append(JitCheckpointing(stock, run, self.accelerator))
        callbacks[:0] = added_callbacks  # first, so that the others see the right epoch
        for added in added_callbacks:
            self._undo_run.callback(callbacks.remove, added)

    def _end_run(self) -> None:
        self._undo_run.close()
        self._run = None


def _start_epoch_again(loader: ResumableDataLoader, epoch: int) -> None:
    cause = f"This checkpoint was saved in the middle of epoch {epoch} without resumable, so it has no data position."
    if not stack_loader(loader).info().restarts_on_change:
        raise StateMismatchError(
            f"{cause} Its batches would be trained on again. Resume from a checkpoint at an epoch's end, or pass "
            'on_change="restart" to the ResumableDataset to restart that epoch\'s data.'
        )
    Announcer().warn(f'{cause} That epoch\'s data restarts (on_change="restart").')


def _own_loading(trainer: str, method: str) -> OptionError:
    return OptionError(
        f"{trainer} chooses its batches itself, in {method}, and a ResumableDataLoader would take the place of that. "
        "Pass the dataset without the ResumableDataset to keep that method. For GRPO, use "
        "resumable.trl.ResumableGRPOTrainer."
    )


class ResumableTrainer(ResumableTrainerMixin, Trainer):  # type: ignore[misc]
    """A `Trainer` that resumes on exactly the next batch.

    Args:
        *args: As for `Trainer`.
        **kwargs: As for `Trainer` and `ResumableTrainerMixin`.

    Examples:
        ```python
        trainer = ResumableTrainer(model, arguments, train_dataset=dataset)
        trainer.train(resume_from_checkpoint=True)
        ```
    """
