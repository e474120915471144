"""The mixin that gives a Trainer our loaders, and ties their position to its checkpoints."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from resumable.accelerate import PreparedLoader, ulysses_ranks
from resumable.dataset import ResumableDataset, runtime_of
from resumable.errors import OptionError
from resumable.loader import SYNC_TIMEOUT, ResumableDataLoader, control_of
from resumable.order.steps import LastStep
from resumable.transformers import checkpoints, stand_ins
from resumable.transformers.checkpoints import Start
from resumable.transformers.packed import Collator, PackedCollator, without_padding
from resumable.transformers.run import Pace, Run, TrainBatches

_Base: Any = object  # the Trainer that follows it among the bases


class ResumableTrainerMixin(_Base):
    """Put it before a Trainer class, and `train(resume_from_checkpoint=...)` resumes on exactly the next batch.

    Pass a `ResumableDataset` as `train_dataset`, and as any dataset to evaluate or predict on. Other datasets are
    left to the Trainer.

    Example::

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
        self._start: tuple[Start, int] | None = None  # with the user's `max_steps`, while `train` runs
        self._has_loss_to_gather = False
        if any(isinstance(each, ResumableDataset) for each in (*args, kwargs.get("train_dataset"))):
            self._refuse_own_sampler()
        datasets = {name: self._stand_in(value) for name, value in kwargs.items() if name.endswith("_dataset")}
        args = tuple(self._stand_in(each) if isinstance(each, ResumableDataset) else each for each in args)
        super().__init__(*args, **{**kwargs, **datasets})
        self.train_dataset, self.eval_dataset = map(stand_ins.real, (self.train_dataset, self.eval_dataset))  # type: ignore[has-type]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.train_dataset, ResumableDataset):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self._refuse_own_sampler()
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_complete(self.args.output_dir) or True
        resumes = resume_from_checkpoint not in (None, False, True)
        start = checkpoints.load(Path(resume_from_checkpoint)) if resumes else Start()
        if resumes and start.state is None:
            runtime_of(self.train_dataset).announcer.warn(
                "The checkpoint holds no position of resumable, so the data starts afresh. Checkpoints from now on "
                "resume exactly."
            )
        before = {
            name: getattr(self.args, name) for name in ("max_steps", "ignore_data_skip", "gradient_accumulation_steps")
        }
        self._start, self.args.ignore_data_skip = (start, self.args.max_steps), True
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._start = None
            self._end_run()
            for name, value in before.items():
                setattr(self.args, name, value)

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
        # A resume at an epoch's last step does not evaluate again, so evaluating must not move the training's draws.
        devices = [self.args.device] if self.args.device.type == "cuda" else []
        with torch.random.fork_rng(devices, enabled=self._run is not None):
            return super().evaluate(dataset, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = partial(self._gather_evaluated, dataloader)
        # Each rank's loss must be of its own batch alone, since batches may differ in size or only pad a step.
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)._replace(num_samples=dataloader.rows_given)
        finally:
            self.args.average_tokens_across_devices = averages
            control_of(dataloader.loader).close()

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().prediction_step(*args, **kwargs)
        self._has_loss_to_gather = result[0] is not None
        return result

    def _gather_evaluated(self, loader: PreparedLoader, data: Any) -> Any:
        """The Trainer gathers a step's loss first, repeated for a batch of its own size. A list may have any size."""
        if self._has_loss_to_gather and loader.batch_size is None:
            data = data[:1].repeat(control_of(loader.loader).own_rows)
        self._has_loss_to_gather = False
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataset := stand_ins.real(dataset), ResumableDataset):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)
        collator = self._collator(dataset, description)
        if description != "Training":
            # One lane keeps predictions in the order of the source.
            loader = self._loader(dataset, batch_size, collator, **{"lanes": 1} if description == "test" else {})
            control_of(loader).advises_on_lanes = description != "test"
            return PreparedLoader(self.accelerator, loader)
        drop_last = self.args.dataloader_drop_last and not runtime_of(dataset).gives_batches
        loader = self._loader(dataset, batch_size, collator, drop_last=drop_last, **self._train_options)
        prepared = PreparedLoader(self.accelerator, loader)
        return self._begin_run(loader) if self._start else prepared

    def _collator(self, dataset: ResumableDataset, description: str) -> Collator:
        if not runtime_of(dataset).plan.gives_packed_rows:
            return self._get_collator_with_removed_columns(self.data_collator, description=description)
        collator = self._get_collator_with_removed_columns(without_padding(self.data_collator), description=description)
        return PackedCollator.for_model(collator, self.accelerator.unwrap_model(self.model, keep_torch_compile=False))

    def _loader(self, dataset: ResumableDataset, size: int, collator: Collator, **options: Any) -> ResumableDataLoader:
        settings = self.args
        return ResumableDataLoader(
            dataset,
            None if runtime_of(dataset).gives_batches else size,
            collate_fn=collator,
            num_workers=settings.dataloader_num_workers,
            pin_memory=settings.dataloader_pin_memory and torch.accelerator.is_available(),
            persistent_workers=settings.dataloader_persistent_workers,
            prefetch_factor=settings.dataloader_prefetch_factor,
            multiprocessing_context=getattr(settings, "dataloader_multiprocessing_context", None),
            sync_timeout=self._sync_timeout,
            **options,
        )

    def _refuse_own_sampler(self) -> None:
        kinds = type(self).__mro__
        for kind in kinds[: kinds.index(Trainer)]:
            if "_get_train_sampler" in vars(kind):
                raise _own_loading(kind.__name__, "_get_train_sampler")
            if "_get_dataloader" in vars(kind) and not issubclass(kind, ResumableTrainerMixin):
                raise _own_loading(kind.__name__, "_get_dataloader")

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self._run:
            state = control_of(self._run.loader).state_dict(self._run.mark, gather=True)
            if self.args.should_save:
                folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
                checkpoints.save(folder, state, self.state, self._run.figures)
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

    def _begin_run(self, loader: ResumableDataLoader, repeats: int = 1) -> TrainBatches:
        assert self._start
        start, max_steps = self._start
        self._end_run()  # auto_find_batch_size starts again
        if self.args.gradient_accumulation_steps % (turns := ulysses_ranks(self.accelerator)):
            raise OptionError(
                f"Sequence parallelism fetches {turns} batches at once, and a checkpoint among them would lose some. "
                f"Make gradient_accumulation_steps a multiple of {turns}."
            )
        if start.state:
            loader.load_state_dict(start.state)
        self._run = run = Run(loader, self.args, max_steps, start, Pace(repeats, turns))
        self.args.max_steps = run.max_steps
        self.callback_handler.callbacks.insert(0, run)  # first, so that the others see the right epoch
        return TrainBatches(run)

    def _end_run(self) -> None:
        if self._run:
            self._run.close()
            self.callback_handler.callbacks.remove(self._run)
            self._run = None


def _own_loading(trainer: str, method: str) -> OptionError:
    return OptionError(
        f"{trainer} chooses its batches itself, in {method}, and a ResumableDataLoader would take the place of that. "
        "For GRPO, use resumable.trl.ResumableGRPOTrainer. Otherwise remove that method, and order the rows in the "
        "dataset, as with batch_by_length or bucket."
    )


class ResumableTrainer(ResumableTrainerMixin, Trainer):
    """A `Trainer` that resumes a `ResumableDataset` on exactly the next batch.

    Args:
        *args: As for `Trainer`.
        **kwargs: As for `Trainer` and `ResumableTrainerMixin`.

    Example::

        trainer = ResumableTrainer(model, arguments, train_dataset=ResumableDataset(source))
        trainer.train(resume_from_checkpoint=True)
    """
