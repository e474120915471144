"""Exact resume with Hugging Face Accelerate. All use of that library's private names is in this file."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply, send_to_device

from resumable.dataset import ResumableDataset
from resumable.errors import OptionError
from resumable.loader import ResumableDataLoader, as_resumable, control_of, has_chosen_last_step, set_batch_size
from resumable.support.generators import Generators, current_generators, plain_generators, restore_generators

__all__ = ["prepare"]

_STEP = "accelerator_step"  # a key of a state from between two accumulated batches
_END = object()


def prepare(accelerator: Any, loader: Any) -> "PreparedLoader":
    """Use this in place of `accelerator.prepare(loader)`, which would divide the data among the ranks again.

    Args:
        accelerator: The `Accelerator`. Its `save_state` and `load_state` then carry the loader's position.
        loader: A `ResumableDataLoader`, or another DataLoader over a `ResumableDataset`. With DeepSpeed, prepare it
            before the model, so that its batch size stands in for an "auto" one.

    Returns:
        The loader to iterate. Its batches are on the device, `accelerator.accumulate` steps at its last batch, and
        `accelerator.gather_for_metrics` gives each row once. It has the attributes of the `ResumableDataLoader`.

    Examples:
        >>> from accelerate import Accelerator
        >>> loader = prepare(Accelerator(cpu=True), ResumableDataLoader(ResumableDataset(range(3)), batch_size=2))
        >>> [(batch.tolist(), loader.end_of_dataloader) for batch in loader]
        [([0, 1], False), ([2], True)]
    """
    if not isinstance(getattr(loader, "dataset", None), ResumableDataset) or isinstance(loader, PreparedLoader):
        raise OptionError("prepare takes a loader over a ResumableDataset, once. Give others to accelerator.prepare.")
    ours = as_resumable(loader)
    split_batches(accelerator, ours)
    if not accelerator.even_batches and ours.last_step == "pad" and not has_chosen_last_step(ours):
        ours.last_step = "uneven"
    prepared = _SavedLoader(accelerator, ours)
    _tell_deepspeed(accelerator, prepared.batch_size)
    return prepared


def split_batches(accelerator: Any, loader: ResumableDataLoader) -> None:
    """With `split_batches=True`, the loader's batch size is that of all ranks together."""
    control = control_of(loader)
    ranks, whole = control.group.world_size, control.asked_batch_size
    if not accelerator.split_batches or ranks == 1:
        return
    if not whole or whole % ranks:
        raise OptionError(
            f"split_batches=True needs a batch size that is a multiple of the {ranks} ranks, and not {whole}. Change "
            "the batch size, or leave that option out."
        )
    set_batch_size(loader, whole // ranks if control.rules.follows_trainer_options else whole)


def ulysses_ranks(accelerator: Any) -> int:
    """How many ranks pool their batches under DeepSpeed's sequence parallelism, and then train on each in turn."""
    parallelism = getattr(accelerator.state, "parallelism_config", None)
    return getattr(parallelism, "sp_size", 1) if getattr(parallelism, "sp_backend", None) == "deepspeed" else 1


def _deepspeed_config(accelerator: Any) -> dict[str, Any]:
    return getattr(accelerator.state.deepspeed_plugin, "deepspeed_config", {})


def _tell_deepspeed(accelerator: Any, batch_size: int | None) -> None:
    """Fill in an "auto" batch size, which Accelerate would take from a loader that it prepares."""
    config = _deepspeed_config(accelerator)
    if config.get("train_micro_batch_size_per_gpu") == "auto":
        config["train_micro_batch_size_per_gpu"] = batch_size or 1


def _ranks_sharing_a_batch(accelerator: Any) -> int:
    parallelism = getattr(accelerator.state, "parallelism_config", None)
    sharing = parallelism.non_data_parallel_size // ulysses_ranks(accelerator) if parallelism else 1
    return max(sharing, _deepspeed_config(accelerator).get("tensor_parallel", {}).get("autotp_size", 1))


class PreparedLoader:
    """A `ResumableDataLoader` as Accelerate expects its own loaders to be."""

    def __init__(self, accelerator: Any, loader: ResumableDataLoader) -> None:
        if _ranks_sharing_a_batch(accelerator) > 1 and control_of(loader).group.world_size == accelerator.num_processes:
            raise OptionError(
                "With tensor or context parallelism, some ranks need the same batches. Give the ResumableDataset the "
                "data-parallel ranks as group=."
            )
        self.loader, self._accelerator = loader, accelerator
        self.end_of_dataloader = False
        self.remainder = 0  # Accelerate would cut so many rows from the last step; `_gather_rows` does that
        self.rows_given = 0  # in this pass, by all ranks
        if getattr(accelerator.gather_for_metrics, "func", None) is not _gather_rows:
            accelerator.gather_for_metrics = partial(_gather_rows, accelerator, accelerator.gather_for_metrics)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        accelerator, control, batches = self._accelerator, control_of(self.loader), iter(self.loader)
        self.end_of_dataloader, self.rows_given = False, 0
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in self._taken_from(batches):
                self.rows_given += sum(control.last.rows if control.last else ())
                self.end_of_dataloader = not batches.has_next()
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)
            batches.close()

    def _taken_from(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches


class _SavedLoader(PreparedLoader):
    """A loader that `save_state` carries. Gradients are not saved, so a resume goes on from the last optimizer step."""

    def __init__(self, accelerator: Any, loader: ResumableDataLoader) -> None:
        super().__init__(accelerator, loader)
        self._control = control_of(loader)
        self._control.is_saved_by_trainer = True
        self._held: _AccumulationStart | None = None
        self._file = f"resumable_{len(accelerator._custom_objects)}_{accelerator.process_index}.pt"
        self._loaded_from = Path()
        accelerator.register_for_checkpointing(self)
        accelerator.register_save_state_pre_hook(self._save_generators)
        accelerator.register_load_state_pre_hook(self._note_folder)

    def state_dict(self) -> dict[str, Any]:
        """The state. Accelerate asks on every rank, so it can gather the rows of `snapshot="rows"`."""
        held, state = self._still_held(), self._control.state_dict(gather=True)
        return {**state, _STEP: held.step} if held else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the state, and rewind Accelerate's count of batches and the generators, which it has loaded by now."""
        self.loader.load_state_dict(state_dict)
        split_batches(self._accelerator, self.loader)
        self._held = None
        if _STEP in state_dict:
            self._accelerator.step = state_dict[_STEP]
            self._accelerator.gradient_state._set_sync_gradients(True)
            if (path := self._loaded_from / self._file).exists():  # a rank that the job has gained has none
                restore_generators(torch.load(path, weights_only=True), self._accelerator.device)

    def _taken_from(self, batches: Iterator[Any]) -> Iterator[Any]:
        accelerator = self._accelerator
        while True:
            if not self._still_held() and self.loader.auto_ack and accelerator.gradient_accumulation_steps > 1:
                self._held = _AccumulationStart(accelerator.step, current_generators(accelerator.device))
                self._control.hold()
            if (batch := next(batches, _END)) is _END:
                return
            yield batch

    def _still_held(self) -> "_AccumulationStart | None":
        """Releases the batches unless their gradients await an optimizer step."""
        accelerator, held = self._accelerator, self._held
        is_waiting = held and not accelerator.sync_gradients and accelerator.step != held.step
        if held and not (is_waiting and self._control.acknowledgements.oldest):
            self._held = None
            self._control.release()
        return self._held

    def _save_generators(self, models: Any, weights: Any, folder: str) -> None:
        if held := self._still_held():
            torch.save(plain_generators(held.generators), Path(folder, self._file))

    def _note_folder(self, models: Any, folder: str) -> None:
        self._loaded_from = Path(folder)


class _AccumulationStart(NamedTuple):
    step: int  # the accelerator's count of batches
    generators: Generators


def _gather_rows(
    accelerator: Any, original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    """`gather_for_metrics` for our steps, in which any rank's batch may be short, or only pad the last step."""
    active = accelerator.gradient_state.active_dataloader
    control = control_of(active.loader) if isinstance(active, PreparedLoader) else None
    if not control or not control.last or all(rows == active.batch_size for rows in control.last.rows):
        return original(input_data, use_gather_object)
    rows = control.own_rows

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        # A Trainer repeats a short batch's loss as often as for a full one.
        own = tensor[:rows] if not rows or len(tensor) == active.batch_size else tensor
        sizes = accelerator.gather(torch.tensor([len(own)], device=tensor.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(sizes) - len(own), *own.shape[1:])])
        parts = accelerator.gather(padded).split(max(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    return original(input_data if rows else [], True) if use_gather_object else recursively_apply(gather, input_data)
