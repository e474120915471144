"""Builds resumable loaders in place of a Trainer's own, for training and for evaluation."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from resumable.accelerate import PreparedLoader, on_device, split_batches
from resumable.errors import OptionError
from resumable.interface import (
    ResumableDataLoader,
    ResumableDataset,
    StackSettings,
    dataset_info,
    stack_loader,
)
from resumable.streams.packing.packers import SOURCE_IDS
from resumable.transformers import stand_ins, trl_options
from resumable.transformers.packed import Collator, PackedCollator
from resumable.transformers.separation import Separation

_Base: Any = object  # the Trainer that follows it among the bases

Finish = Callable[[Any], Any]  # what is done to each batch in the trainer's own process


class FinishingLoader(PreparedLoader):
    def __init__(self, accelerator: Any, loader: ResumableDataLoader, finish: Finish | None = None) -> None:
        super().__init__(accelerator, loader)
        self.finish = finish or _unchanged

    def ready_for_model(self, batch: Any) -> Any:
        return self.finish(on_device(self._accelerator, batch))

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            yield self.finish(batch)


class LoadingMixin(_Base):  # type: ignore[misc]
    """The part of `ResumableTrainerMixin` that builds loaders. It does not handle checkpoints."""

    _sync_timeout: float
    _train_options: dict[str, Any]
    _unprepared: list[ResumableDataset]  # those that TRL would have prepared, if it could
    _has_loss_to_gather = False

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = partial(self._gather_evaluated, dataloader)
        # Each rank's loss must be of its own batch alone, since batches may differ in size or only pad a step.
        averages = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        try:
            with hiding_source_ids(self.model, dataloader.loader):
                return (
                    super().evaluation_loop(dataloader, *args, **kwargs)._replace(num_samples=dataloader.rows_yielded)
                )
        finally:
            self.args.average_tokens_across_devices = averages
            stack_loader(dataloader.loader).close()

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().prediction_step(*args, **kwargs)
        self._has_loss_to_gather = result[0] is not None
        return result

    def _gather_evaluated(self, loader: PreparedLoader, data: Any) -> Any:
        """Gather a step's results.

        The Trainer repeats the loss for a fixed batch size, but this batch may have any size.
        """
        if self._has_loss_to_gather:
            data = data[:1].repeat(stack_loader(loader.loader).info().rank_rows)
        self._has_loss_to_gather = False
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataset := stand_ins.real(dataset), ResumableDataset):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)
        collator, finish = self._collation(dataset, description)
        if description == "Training":
            dataset = self._shuffled(dataset)
            drop_last = self.args.dataloader_drop_last and not dataset_info(dataset).yields_batches
            loader = self._loader(dataset, batch_size, collator, drop_last=drop_last, **self._train_options)
            self._require_even_batches(loader)
        elif getattr(self.args, "use_legacy_prediction_loop", False):
            raise OptionError("The legacy prediction loop would count some rows twice. Leave that option out.")
        else:
            # A stream's predictions are in its own order only with one lane.
            has_predictions = description == "test" or self.compute_metrics is not None
            keeps_order = has_predictions and not dataset_info(dataset).is_one_indexed_source
            loader = self._loader(dataset, batch_size, collator, lanes=1 if keeps_order else None)
            stack_loader(loader).configure(StackSettings(chose_lanes=keeps_order))
        split_batches(self.accelerator, loader)
        prepared = FinishingLoader(self.accelerator, loader, finish)
        return self._for_training(prepared) if description == "Training" else prepared

    def _for_training(self, prepared: FinishingLoader) -> Any:
        raise NotImplementedError

    def _shuffled(self, dataset: ResumableDataset) -> ResumableDataset:
        raise NotImplementedError

    def _collation(self, dataset: ResumableDataset, description: str) -> tuple[Collator, Finish]:
        without_unused_columns = self._get_collator_with_removed_columns(list, description=description)
        if packers := dataset_info(dataset).packers:
            separates = any(packer.separate for packer in packers)
            collator = PackedCollator(self.data_collator, without_unused_columns, separates)
            masking = replace(collator, label_masks=trl_options.label_masks(dataset, self.args))
            return masking, Separation(self, collator) if separates else _unchanged
        model_collator = self._get_collator_with_removed_columns(self.data_collator, description=description)
        if trl_options.is_packed_by_trl(self.args, description):
            return model_collator, Separation(self, PackedCollator(self.data_collator, without_unused_columns))
        is_unprepared = any(dataset is unprepared for unprepared in self._unprepared)
        if is_unprepared and getattr(self.args, "max_length", None):
            return trl_options.WithinLength(model_collator, self.args.max_length), _unchanged
        return model_collator, _unchanged

    def _loader(self, dataset: ResumableDataset, size: int, collator: Collator, **options: Any) -> ResumableDataLoader:
        settings = self.args
        return ResumableDataLoader(
            dataset,
            None if dataset_info(dataset).yields_batches else size,
            collate_fn=collator,
            num_workers=settings.dataloader_num_workers,
            pin_memory=settings.dataloader_pin_memory,
            persistent_workers=settings.dataloader_persistent_workers,
            prefetch_factor=settings.dataloader_prefetch_factor,
            multiprocessing_context=getattr(settings, "dataloader_multiprocessing_context", None),
            sync_timeout=self._sync_timeout,
            **options,
        )

    def _require_even_batches(self, loader: ResumableDataLoader) -> None:
        world_size = stack_loader(loader).info().world_size
        if not self.accelerator.even_batches and loader.last_step == "pad" and world_size > 1:
            raise OptionError(
                "With even_batches=False no batch may be repeated, and a Trainer needs one on every rank at each step. "
                'Leave that option out, or pass last_step="drop" to the Trainer.'
            )


@contextmanager
def hiding_source_ids(model: Any, loader: ResumableDataLoader) -> Iterator[None]:
    """Keep `source_ids` from the model unless its `forward` names that argument. `compute_loss` still receives it."""
    has_them = any(packer.source_ids for packer in dataset_info(stack_loader(loader).info().dataset).packers)
    if not has_them or SOURCE_IDS in inspect.signature(model.forward).parameters:
        yield
        return
    with model.register_forward_pre_hook(_without_source_ids, with_kwargs=True, prepend=True):
        yield


def _without_source_ids(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name != SOURCE_IDS}


def _unchanged(batch: Any) -> Any:
    return batch
