"""Exact resume with Hugging Face Accelerate. All use of that library's private names is in this file."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device

from resumable.dataset import ResumableDataset
from resumable.errors import OptionError
from resumable.loader import ResumableDataLoader, as_resumable, control_of

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Any) -> "PreparedLoader":
    """Use this in place of `accelerator.prepare(loader)`, which would divide the data among the ranks again.

    Args:
        accelerator: The `Accelerator`. Its `save_state` and `load_state` then carry the loader's position.
        loader: A `ResumableDataLoader`, or another DataLoader over a `ResumableDataset`. With DeepSpeed, prepare it
            before the model, so that its batch size stands in for an "auto" one.

    Returns:
        The loader to iterate. Its batches are on the device, `accelerator.accumulate` steps at its last batch, and
        `accelerator.gather_for_metrics` gives each row once. It has the attributes of the `ResumableDataLoader`.

    >>> from accelerate import Accelerator
    >>> loader = prepare(Accelerator(cpu=True), ResumableDataLoader(ResumableDataset(range(3)), batch_size=2))
    >>> [(batch.tolist(), loader.end_of_dataloader) for batch in loader]
    [([0, 1], False), ([2], True)]
    """
    if not isinstance(getattr(loader, "dataset", None), ResumableDataset) or isinstance(loader, PreparedLoader):
        raise OptionError("prepare takes a loader over a ResumableDataset, once. Give others to accelerator.prepare.")
    prepared = PreparedLoader(accelerator, as_resumable(loader))
    accelerator.register_for_checkpointing(prepared)
    _tell_deepspeed(accelerator, prepared.batch_size)
    return prepared


def ulysses_ranks(accelerator: Any) -> int:
    """How many ranks pool their batches under DeepSpeed's sequence parallelism, and then train on each in turn."""
    parallelism = getattr(accelerator.state, "parallelism_config", None)
    return getattr(parallelism, "sp_size", 1) if getattr(parallelism, "sp_backend", None) == "deepspeed" else 1


def _deepspeed_config(accelerator: Any) -> dict[str, Any]:
    return getattr(accelerator.state.deepspeed_plugin, "deepspeed_config", {})


def _tell_deepspeed(accelerator: Any, batch_size: int | None) -> None:
    """Accelerate would take an "auto" batch size from a loader that it prepares."""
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
            for batch in batches:
                self.rows_given += sum(control.last.rows if control.last else ())
                self.end_of_dataloader = not batches.has_next()
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)
            batches.close()

    def state_dict(self) -> dict[str, Any]:
        """Accelerate calls it on every rank, so it can gather the rows of `snapshot="rows"`."""
        control = control_of(self.loader)
        return control.state_dict(control.position, gather=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)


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
