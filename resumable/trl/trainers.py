"""Supervised fine-tuning and DPO."""

import copy
from typing import Any

from trl import DPOTrainer, SFTTrainer

from resumable.dataset import ResumableDataset, runtime_of
from resumable.errors import OptionError
from resumable.sources.huggingface.samples import is_stream, is_table
from resumable.transformers import ResumableTrainerMixin, stand_ins
from resumable.trl import preparation


class WrappingMixin(ResumableTrainerMixin):
    """Wraps the raw data that TRL has prepared. `dataset_options` are the arguments of that `ResumableDataset`."""

    def __init__(self, *args: Any, dataset_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        dataset: Any = self.train_dataset
        if is_stream(dataset) or is_table(dataset):
            self.train_dataset = ResumableDataset(dataset, **{**self._order_of(dataset), **(dataset_options or {})})
        elif dataset_options:
            raise OptionError("dataset_options are for data that is not wrapped. Give them to your ResumableDataset.")

    def _order_of(self, dataset: Any) -> dict[str, Any]:
        """The options that shuffle raw data as the Trainer would."""
        strategy = self.args.train_sampling_strategy
        if is_stream(dataset) or strategy == "sequential":
            return {}
        if strategy != "random":
            raise OptionError(f"train_sampling_strategy={strategy!r} cannot be resumed. Use batch_by_length for that.")
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return {"shuffle_buffer": max(1, len(dataset)), "seed": seed}

    def _get_dataloader(self, dataset: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        # Accelerate would count some rows of a stream twice, to fill the last step.
        is_raw_stream = is_stream(dataset) and stand_ins.real(dataset) is dataset
        return super()._get_dataloader(
            ResumableDataset(dataset) if is_raw_stream else dataset, description, *args, **kwargs
        )


def _has_single_rows(sample: Any) -> bool:
    """Whether it stands for a dataset whose rows have not been packed or put into lists."""
    if (dataset := stand_ins.real(sample)) is sample:
        return False
    return not runtime_of(dataset).gives_batches and not runtime_of(dataset).plan.gives_packed_rows


class ResumableSFTTrainer(WrappingMixin, SFTTrainer):
    """An `SFTTrainer` that resumes on exactly the next batch.

    Args:
        *args: As for `SFTTrainer`. A dataset may also be a `ResumableDataset` of raw or tokenized rows.
        **kwargs: As for `SFTTrainer` and `ResumableTrainerMixin`. `dataset_options` is a dict of arguments for the
            `ResumableDataset` that is put around a `train_dataset` of `datasets`.

    Example::

        trainer = ResumableSFTTrainer(model, SFTConfig("out", max_steps=1000), train_dataset=chats)
        trainer.train(resume_from_checkpoint=True)
    """

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, packing: bool, *others: Any) -> Any:
        if not _has_single_rows(dataset):
            return super()._prepare_dataset(dataset, processing_class, args, packing, *others)
        if args.shuffle_dataset:
            runtime_of(dataset.stands_for).announcer.warn(
                "shuffle_dataset does not apply to a ResumableDataset. Give it shuffle_buffer=, or shuffle its source."
            )
        own = copy.copy(args)
        own.shuffle_dataset, own.max_length = False, None if packing else args.max_length

        def prepare(sample: Any) -> Any:
            return SFTTrainer._prepare_dataset(self, sample, processing_class, own, False, *others)

        then = preparation.packing(args, self._tokenizer.pad_token_id or 0) if packing else None
        return self._stand_in(preparation.prepared(dataset, prepare, then))


class ResumableDPOTrainer(WrappingMixin, DPOTrainer):
    """A `DPOTrainer` that resumes on exactly the next batch.

    Args:
        *args: As for `DPOTrainer`. A dataset may also be a `ResumableDataset` of raw preferences.
        **kwargs: As for `DPOTrainer` and `ResumableSFTTrainer`.

    Example::

        trainer = ResumableDPOTrainer(model, args=DPOConfig("out", max_steps=1000), train_dataset=preferences)
        trainer.train(resume_from_checkpoint=True)
    """

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        if not _has_single_rows(dataset):
            return super()._prepare_dataset(dataset, *args)
        return self._stand_in(
            preparation.prepared(dataset, lambda sample: DPOTrainer._prepare_dataset(self, sample, *args))
        )
