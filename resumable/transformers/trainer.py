"""The mixin that gives a Trainer our loaders, and ties their position to its checkpoints."""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from resumable.accelerate import PreparedLoader
from resumable.dataset import ResumableDataset, runtime_of
from resumable.errors import OptionError
from resumable.loader import SYNC_TIMEOUT, ResumableDataLoader, control_of
from resumable.order.steps import LastStep
from resumable.transformers import checkpoints, stand_ins
from resumable.transformers.run import Run, TrainBatches

_Base: Any = object  # the Trainer that follows it among the bases


class ResumableTrainerMixin(_Base):
    """Put it before a Trainer class, and `train(resume_from_checkpoint=...)` resumes on exactly the next batch.

    Pass a `ResumableDataset` as `train_dataset`, and as any dataset to evaluate or predict on. Other datasets are
    left to the Trainer::

        class MyTrainer(ResumableTrainerMixin, Seq2SeqTrainer):
            pass

    Args:
        *args: As for the Trainer. Its `TrainingArguments` give the batch size, workers, pinning and `drop_last`.
        lanes: As for `ResumableDataLoader`, for training.
        last_step: "pad" or "drop", as for `ResumableDataLoader`, for training.
        sync_timeout: As for `ResumableDataLoader`.
        seed_steps: As for `ResumableDataLoader`. The Trainer restores its generators itself, on the same ranks.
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
        self._start: tuple[dict[str, Any] | None, int, int] | None = None  # while `train` runs
        datasets = {name: self._stand_in(value) for name, value in kwargs.items() if name.endswith("_dataset")}
        args = tuple(self._stand_in(each) if isinstance(each, ResumableDataset) else each for each in args)
        super().__init__(*args, **{**kwargs, **datasets})
        self.train_dataset, self.eval_dataset = map(stand_ins.real, (self.train_dataset, self.eval_dataset))  # type: ignore[has-type]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.train_dataset, ResumableDataset):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_complete(self.args.output_dir) or True
        resumes = resume_from_checkpoint not in (None, False, True)
        state, global_step = checkpoints.load(Path(resume_from_checkpoint)) if resumes else (None, 0)
        if resumes and state is None:
            runtime_of(self.train_dataset).announcer.warn(
                "The checkpoint holds no position of resumable, so the data starts afresh. Checkpoints from now on "
                "resume exactly."
            )
        before = {
            name: getattr(self.args, name) for name in ("max_steps", "ignore_data_skip", "gradient_accumulation_steps")
        }
        self._start, self.args.ignore_data_skip = (state, global_step, self.args.max_steps), True
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._start = None
            self._end_run()
            for name, value in before.items():
                setattr(self.args, name, value)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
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
        # A resume at an epoch's last step does not evaluate again, so evaluating must not move the training's draws.
        devices = [self.args.device] if self.args.device.type == "cuda" else []
        with torch.random.fork_rng(devices, enabled=self._run is not None):
            return super().evaluate(dataset, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = self.accelerator.gather_for_metrics
        # Each rank's loss must be of its own batch alone, since batches may differ in size or only pad a step.
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)._replace(num_samples=dataloader.rows_given)
        finally:
            self.args.average_tokens_across_devices = averages
            control_of(dataloader.loader).close()

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataset := stand_ins.real(dataset), ResumableDataset):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)
        settings, trains = self.args, description == "Training"
        # One lane keeps predictions in the order of the source.
        options = self._train_options if trains else {"lanes": 1} if description == "test" else {}
        loader = ResumableDataLoader(
            dataset,
            None if runtime_of(dataset).gives_batches else batch_size,
            collate_fn=self._get_collator_with_removed_columns(self.data_collator, description=description),
            drop_last=trains and settings.dataloader_drop_last and not runtime_of(dataset).gives_batches,
            num_workers=settings.dataloader_num_workers,
            pin_memory=settings.dataloader_pin_memory and torch.accelerator.is_available(),
            persistent_workers=settings.dataloader_persistent_workers,
            prefetch_factor=settings.dataloader_prefetch_factor,
            multiprocessing_context=getattr(settings, "dataloader_multiprocessing_context", None),
            sync_timeout=self._sync_timeout,
            **options,
        )
        control_of(loader).advises_on_lanes = description != "test"
        prepared = PreparedLoader(self.accelerator, loader)
        return self._begin_run(loader, *self._start) if trains and self._start else prepared

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self._run:
            state = control_of(self._run.loader).state_dict(self._run.mark, gather=True)
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
                checkpoints.save(folder, state, self.state)
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _save_rng_state(self, *args: Any, **kwargs: Any) -> None:
        super()._save_rng_state(*args, **kwargs)
        if self._run:  # every rank's generators are on disk before rank 0 marks the folder as complete
            self.accelerator.wait_for_everyone()

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's."""
        if stand_ins.real(dataset) is dataset:
            return super()._prepare_dataset(dataset, *args, **kwargs)
        stand_ins.check_prepared(dataset, next((each for each in args if hasattr(each, "output_dir")), None))
        return dataset

    def _stand_in(self, dataset: Any) -> Any:
        return stand_ins.stand_in(dataset, self._is_trl)

    def _begin_run(self, loader: ResumableDataLoader, state: Any, global_step: int, max_steps: int) -> TrainBatches:
        self._end_run()  # auto_find_batch_size starts again
        if state:
            loader.load_state_dict(state)
        self._run = run = Run(loader, self.args, max_steps, global_step)
        self.args.max_steps = run.max_steps
        self.callback_handler.callbacks.insert(0, run)  # first, so that the others see the right epoch
        return TrainBatches(run)

    def _end_run(self) -> None:
        if self._run:
            self._run.close()
            self.callback_handler.callbacks.remove(self._run)
            self._run = None


class ResumableTrainer(ResumableTrainerMixin, Trainer):
    """A `Trainer` that resumes a `ResumableDataset` on exactly the next batch.

    It takes the arguments of `Trainer` and of `ResumableTrainerMixin`.

    Example::

        trainer = ResumableTrainer(model, arguments, train_dataset=ResumableDataset(source))
        trainer.train(resume_from_checkpoint=True)
    """
