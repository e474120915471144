"""Exact resume with Hugging Face Accelerate. All use of that library's private names is in this file."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from accelerate.utils import broadcast_object_list, recursively_apply, send_to_device
from torch.utils.data import DataLoader, RandomSampler

from resumable.errors import OptionError, StateMismatchError
from resumable.interface import (
    DataParallelGroup,
    ResumableDataLoader,
    StackRules,
    StackSettings,
    as_resumable,
    is_wrapped,
    stack_loader,
)
from resumable.order.dealing import Division
from resumable.sources import is_stream
from resumable.state.saved import SAVED_ALONE
from resumable.support.diagnostics import Announcer
from resumable.support.rng_states import RankRngStates, current_rng_states, plain_rng_states, restore_rng_states

__all__ = ["prepare"]

_STEP = "accelerator_step"  # a key of a state from between two accumulated batches
_END = object()


def prepare(accelerator: Any, loader: Any) -> "PreparedLoader":
    """Use this in place of `accelerator.prepare(loader)`. `save_state` and `load_state` then include the data position.

    Args:
        accelerator: The `Accelerator`.
        loader: A DataLoader over any dataset. With DeepSpeed, prepare it before the model, so that its batch size
            replaces an "auto" one.

    Returns:
        The loader to iterate. Its batches are on the device, `accelerator.accumulate` steps at its last batch, and
        `accelerator.gather_for_metrics` returns each row once. It has the attributes of a `ResumableDataLoader`.

    Examples:
        >>> from accelerate import Accelerator
        >>> loader = prepare(Accelerator(cpu=True), DataLoader(range(3), batch_size=2))
        >>> [(batch.tolist(), loader.end_of_dataloader) for batch in loader]
        [([0, 1], False), ([2], True)]
    """
    if not isinstance(loader, DataLoader) or type(loader).__module__.startswith("accelerate."):
        raise OptionError("prepare takes a DataLoader, once, and in place of accelerator.prepare.")
    resumable = taken_over(accelerator, loader)
    control = stack_loader(resumable)
    if not accelerator.even_batches and resumable.last_step == "pad" and not control.info().has_chosen_last_step:
        resumable.last_step = "uneven"
    control.configure(StackSettings(calls_set_epoch=True))
    prepared = _SavedLoader(accelerator, resumable)
    _tell_deepspeed(accelerator, prepared.batch_size)
    return prepared


def taken_over(accelerator: Any, loader: Any) -> ResumableDataLoader:
    """Return a resumable loader that shards the data among the ranks as `accelerator.prepare` would."""
    resumable = as_resumable(loader)
    group = None
    sharing = _ranks_sharing_a_batch(accelerator)
    if sharing > 1 and not is_wrapped(loader):
        rank, peer = divmod(accelerator.process_index, sharing)
        members = tuple(range(peer, accelerator.num_processes, sharing))
        group = DataParallelGroup(rank, len(members), members)
    is_seeded = accelerator.use_seedable_sampler or group is not None
    seed = _data_seed(accelerator) if is_seeded and _permutes(loader) else None
    rules = StackRules(Division("consecutive", accelerator.even_batches), seed, "workers")
    stack_loader(resumable).configure(StackSettings(saves_state=True, group=group, rules=rules))
    split_batches(accelerator, resumable)
    return resumable


def _permutes(loader: Any) -> bool:
    sampler = loader.sampler
    return type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)


def _data_seed(accelerator: Any) -> int:
    """Return rank 0's seed for Accelerate's `SeedableRandomSampler`."""
    seed = accelerator.dataloader_config.data_seed
    return int(broadcast_object_list([torch.initial_seed() if seed is None else seed])[0])


def split_batches(accelerator: Any, loader: ResumableDataLoader) -> None:
    """Apply `split_batches=True`, under which the loader's batch size is that of all ranks together."""
    stack_loader(loader).configure(StackSettings(splits_batches=accelerator.split_batches))


def ulysses_ranks(accelerator: Any) -> int:
    """Return how many ranks pool their batches under DeepSpeed's sequence parallelism, and train on each in turn."""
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


def on_device(accelerator: Any, batch: Any) -> Any:
    if not accelerator.device_placement:
        return batch
    return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)


class PreparedLoader:
    """Wraps a `ResumableDataLoader` with the attributes that Accelerate expects of its own loaders."""

    def __init__(self, accelerator: Any, loader: ResumableDataLoader) -> None:
        self._control = stack_loader(loader)
        if _ranks_sharing_a_batch(accelerator) > 1 and self._control.info().world_size == accelerator.num_processes:
            raise OptionError(
                "With tensor or context parallelism, some ranks need the same batches. Give the ResumableDataset the "
                "data-parallel ranks as group=."
            )
        self.loader = loader
        self._accelerator = accelerator
        self.end_of_dataloader = False
        self.rows_yielded = 0  # in this pass, by all ranks
        if getattr(accelerator.gather_for_metrics, "func", None) is not _gather_rows:
            accelerator.gather_for_metrics = partial(_gather_rows, accelerator, accelerator.gather_for_metrics)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def dataset(self) -> Any:
        # Accelerate offers no hook here. It would build a loader of its own from this one's parts.
        if sys._getframe(1).f_code.co_name == "skip_first_batches":
            raise OptionError(
                "This loader already resumes on the next batch, so skip_first_batches would skip twice. Delete that "
                "call, and iterate the prepared loader."
            )
        return self.loader.dataset

    @property
    def remainder(self) -> int:
        """The rows that `gather_for_metrics` keeps of a sampler's last step, which is padded with the first rows."""
        loader = self.loader
        if is_stream(loader.dataset) or loader.drop_last or not loader.batch_size:
            return 0
        with suppress(TypeError):
            return cast(int, len(loader.sampler) % (loader.batch_size * self._control.info().world_size))
        return 0

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        self._before_pass()
        batches = iter(self.loader)
        self.end_of_dataloader = False
        self.rows_yielded = 0
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in self._taken_from(batches):
                self.rows_yielded += sum(self._control.info().rows_by_rank)
                self.end_of_dataloader = not batches.has_next()
                yield on_device(accelerator, batch)
        finally:
            accelerator.gradient_state._remove_dataloader(self)
            batches.close()

    def _before_pass(self) -> None:
        # As in torch, each pass over a dataset that is not wrapped starts at its beginning.
        if not is_wrapped(self.loader) and (position := self._control.position()).is_left_unfinished:
            self._control.start_epoch(position.epoch + 1)

    def _taken_from(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches


class _SavedLoader(PreparedLoader):
    """A loader that `save_state` includes.

    Gradients are not saved, so a resume continues from the last optimizer step.
    """

    def __init__(self, accelerator: Any, loader: ResumableDataLoader) -> None:
        super().__init__(accelerator, loader)
        info = self._control.info()
        self._was_measured = info.was_measured and is_wrapped(loader) and info.world_size > 1
        self._announcer = Announcer()
        self._index = len(accelerator._custom_objects)
        self._all_ranks_save = True
        self._held: _AccumulationStart | None = None
        self._file = f"resumable_{len(accelerator._custom_objects)}_{accelerator.process_index}.pt"
        self._loaded_from = Path()
        accelerator.register_for_checkpointing(self)
        accelerator.register_save_state_pre_hook(self._before_save)
        accelerator.register_load_state_pre_hook(self._before_load)

    def state_dict(self) -> dict[str, Any]:
        """Return the state. If every rank is saving, it includes the buffered rows of `snapshot="rows"`."""
        held = self._still_held()
        state = self._control.state_dict(gather=self._all_ranks_save)
        state = state if self._all_ranks_save else {**state, SAVED_ALONE: True}
        return {**state, _STEP: held.step} if held else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the state. Also rewind Accelerate's batch count and the RNG states, which it has loaded by now."""
        self.loader.load_state_dict(state_dict)
        split_batches(self._accelerator, self.loader)
        self._held = None
        if _STEP in state_dict:
            self._accelerator.step = state_dict[_STEP]
            self._accelerator.gradient_state._set_sync_gradients(True)
            if (path := self._loaded_from / self._file).exists():  # a rank that the job has gained has none
                restore_rng_states(torch.load(path, weights_only=True), self._accelerator.device)
        # Scripts resume at epoch `step // len(loader)`. A later `set_epoch` can still name the saved epoch.
        with suppress(TypeError):
            if self.loader.step and not self._control.steps_left():
                self._finish_epoch()

    def _finish_epoch(self) -> None:
        """Move from a loaded epoch's last step to the next epoch."""
        if not self._control.info().is_stateful_class:
            self._control.start_epoch(self.loader.epoch + 1)
        elif not (batches := iter(self.loader)).has_next():
            next(batches, None)  # the class runs to its end, where it may reset its own state

    def _before_pass(self) -> None:
        accelerator = self._accelerator
        steps_for_each_rank = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
        if self._was_measured and steps_for_each_rank and accelerator._schedulers:
            raise OptionError(
                "len(loader) was taken before prepare, and is already one rank's number of steps. Accelerate steps a "
                "scheduler once for each rank, so a schedule of that length would end early. Pass a plain DataLoader "
                "to prepare, or take len(loader) * accelerator.num_processes after prepare."
            )
        self._still_held()
        super()._before_pass()

    def _taken_from(self, batches: Iterator[Any]) -> Iterator[Any]:
        accelerator = self._accelerator
        while True:
            if not self._still_held() and self.loader.auto_ack and accelerator.gradient_accumulation_steps > 1:
                self._held = _AccumulationStart(accelerator.step, current_rng_states(accelerator.device))
                self._control.hold()
            if (batch := next(batches, _END)) is _END:
                return
            yield batch

    def _still_held(self) -> "_AccumulationStart | None":
        """Return the start of the current accumulation, if gradients await an optimizer step.

        Otherwise release the batches.
        """
        accelerator = self._accelerator
        held = self._held
        is_waiting = held and not accelerator.sync_gradients and accelerator.step != held.step
        if held and not (is_waiting and self._control.info().is_holding):
            self._held = None
            self._control.release()
        return self._held

    def _before_save(self, models: Any, weights: Any, folder: str) -> None:
        self._register()
        self._all_ranks_save = self._all_ranks_save and self._control.are_all_ranks_saving()
        if held := self._still_held():
            torch.save(plain_rng_states(held.generators), Path(folder, self._file))

    def _before_load(self, models: Any, folder: str) -> None:
        self._loaded_from = Path(folder)
        self._register()
        registered = self._accelerator._custom_objects
        others = [saved for saved in registered if not isinstance(saved, _SavedLoader)]
        if len(list(Path(folder).glob("custom_checkpoint_*.pkl"))) != len(others):
            return
        cause = "This checkpoint was saved without resumable, so it has no data position."
        if is_wrapped(self.loader) and not self._control.info().restarts_on_change:
            raise StateMismatchError(f'{cause} To restart the data, pass on_change="restart" to the dataset.')
        self._announcer.warn(f"{cause} The data restarts; set_epoch and skip_steps move it.")
        registered.remove(self)  # Accelerate requires a file for each

    def _register(self) -> None:
        if self not in self._accelerator._custom_objects:
            self._accelerator._custom_objects.insert(self._index, self)


class _AccumulationStart(NamedTuple):
    step: int  # the accelerator's count of batches
    generators: RankRngStates


def _gather_rows(
    accelerator: Any, original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    """Replace `gather_for_metrics` for steps in which any rank's batch may be short, or may only be padding."""
    active = accelerator.gradient_state.active_dataloader
    info = active._control.info() if isinstance(active, PreparedLoader) else None
    if not info or all(rows == active.batch_size for rows in info.rows_by_rank):
        return original(input_data, use_gather_object)
    rows = info.rank_rows

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
        # A Trainer repeats a short batch's loss as often as for a full one.
        kept = tensor[:rows] if not rows or len(tensor) == active.batch_size else tensor
        sizes = accelerator.gather(torch.tensor([len(kept)], device=tensor.device)).tolist()
        padded = torch.cat([kept, kept.new_zeros(max(sizes) - len(kept), *kept.shape[1:])])
        parts = accelerator.gather(padded).split(max(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    return original(input_data if rows else [], True) if use_gather_object else recursively_apply(gather, input_data)
