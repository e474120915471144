"""Supervised fine-tuning and DPO."""

import copy
from pathlib import Path
from typing import Any

from trl import DPOTrainer, SFTTrainer
from trl.data_utils import is_conversational, is_conversational_from_value

from resumable.errors import OptionError
from resumable.interface import (
    ResumableDataset,
    dataset_info,
)
from resumable.sources.huggingface.samples import is_stream, is_table
from resumable.transformers import ResumableTrainerMixin, checkpoints, order, stand_ins
from resumable.trl import preparation

REFERENCE_FILE = "resumable_reference.pt"


class WrappingMixin(ResumableTrainerMixin):
    """Wraps the raw data that TRL has prepared. `dataset_options` are the arguments of that `ResumableDataset`."""

    def __init__(self, *args: Any, dataset_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self._moves_reference and is_sharded and self.args.save_strategy != "no":
            raise OptionError(
                "With sync_ref_model=True a checkpoint must contain the reference model, which cannot be saved "
                'from shards. Train without FSDP and DeepSpeed, leave that option out, or set save_strategy="no".'
            )
        dataset: Any = self.train_dataset
        self._wrapped = None  # TRL has shuffled that one
        if is_stream(dataset) or (is_table(dataset) and (dataset_options or not self._needs_sampler())):
            options = {**self._order_of(dataset), **(dataset_options or {})}
            self.train_dataset = self._wrapped = ResumableDataset(dataset, **options)
        elif dataset_options:
            raise OptionError("dataset_options are for data that is not wrapped. Pass them to your ResumableDataset.")

    def _needs_sampler(self) -> bool:
        return bool(self._own_sampling()) or order.strategy_of(self.args) not in order.PLAIN_STRATEGIES

    def _order_of(self, dataset: Any) -> dict[str, Any]:
        """Return the dataset options that shuffle raw data as the Trainer would."""
        seed = order.seed_for_tables(self.args)
        if is_stream(dataset):
            return {}
        return {} if seed is None else {"shuffle_buffer": max(1, len(dataset)), "seed": seed}

    def _shuffled(self, dataset: ResumableDataset) -> ResumableDataset:
        return dataset if dataset is self._wrapped else super()._shuffled(dataset)

    def _save_own_state(self, folder: Path) -> dict[str, Any] | None:
        if self._moves_reference and self.args.should_save:
            checkpoints.write(folder / REFERENCE_FILE, self.accelerator.unwrap_model(self.ref_model).state_dict())
        return {**(super()._save_own_state(folder) or {}), "has_reference": self._moves_reference}

    def _load_own_state(self, saved: dict[str, Any], folder: Path) -> None:
        super()._load_own_state(saved, folder)
        if self._moves_reference and saved.get("has_reference"):
            weights = checkpoints.read(folder / REFERENCE_FILE, "the reference model")
            self.accelerator.unwrap_model(self.ref_model).load_state_dict(weights)

    @property
    def _moves_reference(self) -> bool:
        return bool(getattr(self.args, "sync_ref_model", False))

    def _get_dataloader(self, dataset: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        # Accelerate would count some rows of a stream twice, to fill the last step.
        is_raw_stream = is_stream(dataset) and stand_ins.real(dataset) is dataset
        return super()._get_dataloader(
            ResumableDataset(dataset) if is_raw_stream else dataset, description, *args, **kwargs
        )


def _has_single_rows(sample: Any) -> bool:
    """Whether `sample` is a placeholder for a dataset whose rows are neither packed nor grouped into lists."""
    if (dataset := stand_ins.real(sample)) is sample:
        return False
    info = dataset_info(dataset)
    return not info.yields_batches and not info.yields_packed_rows


class ResumableSFTTrainer(WrappingMixin, SFTTrainer):  # type: ignore[misc]
    """An `SFTTrainer` that resumes on exactly the next batch.

    Args:
        *args: As for `SFTTrainer`. A dataset may also be a `ResumableDataset` of raw or tokenized rows.
        **kwargs: As for `SFTTrainer` and `ResumableTrainerMixin`. `dataset_options` is a dict of arguments for the
            `ResumableDataset` that is put around a `train_dataset` of `datasets`.

    Examples:
        ```python
        trainer = ResumableSFTTrainer(model, SFTConfig("out", max_steps=1000), train_dataset=chats)
        trainer.train(resume_from_checkpoint=True)
        ```
    """

    completion_only_loss: bool

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, packing: bool, *others: Any) -> Any:
        if not _has_single_rows(dataset):
            return super()._prepare_dataset(dataset, processing_class, args, packing, *others)
        sample_args = copy.copy(args)
        sample_args.shuffle_dataset = False
        sample_args.max_length = None if packing else args.max_length

        def prepare(sample: Any) -> Any:
            """Prepare the sample as the constructor would prepare a dataset that begins with it."""
            row = next(iter(sample))
            before = self.completion_only_loss
            if args.assistant_only_loss and not is_conversational(row) and not is_conversational_from_value(row):
                raise OptionError(
                    f"assistant_only_loss=True needs conversations, and a source has rows of {sorted(row)}. Turn those "
                    "into messages in a map."
                )
            if args.completion_only_loss is None:
                self.completion_only_loss = "prompt" in row and "completion" in row
            try:
                return SFTTrainer._prepare_dataset(self, sample, processing_class, sample_args, False, *others)
            finally:
                self.completion_only_loss = before

        then = preparation.packing(args, self._tokenizer.pad_token_id or 0) if packing else None
        return self._stand_in(preparation.prepared(dataset, prepare, then))


class ResumableDPOTrainer(WrappingMixin, DPOTrainer):  # type: ignore[misc]
    """A `DPOTrainer` that resumes on exactly the next batch.

    Args:
        *args: As for `DPOTrainer`. A dataset may also be a `ResumableDataset` of raw preferences.
        **kwargs: As for `DPOTrainer` and `ResumableSFTTrainer`.

    Examples:
        ```python
        trainer = ResumableDPOTrainer(model, args=DPOConfig("out", max_steps=1000), train_dataset=preferences)
        trainer.train(resume_from_checkpoint=True)
        ```
    """

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        if not _has_single_rows(dataset):
            return super()._prepare_dataset(dataset, *args)
        return self._stand_in(
            preparation.prepared(dataset, lambda sample: DPOTrainer._prepare_dataset(self, sample, *args))
        )
