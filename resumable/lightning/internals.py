"""All uses of Lightning's private names, except those of its logged results, which are in `logs`."""

import multiprocessing
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypedDict, cast

from fsspec.core import url_to_fs

from resumable.errors import ResumableError
from resumable.lightning.overrides import Overrides
from resumable.lightning.private_paths import ATTRIBUTES, COUNTERS, EVALUATION_LOOPS, METHODS, STAGES


class ValidationState(TypedDict):
    steps: dict[int, int]  # of each loader so far, which number the rows that it logs
    loaded_in_epoch: float
    # Whether each loader has started persistent workers, which consumes a random seed only once.
    have_workers: list[bool]
    seconds_since: float  # for a `val_check_interval` that is a time


def _follow(root: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), root)


def _has_workers(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def combined_mode(loaders: Any) -> str:
    return cast(str, loaders._mode)


class FetcherBase:
    """What Lightning's loop sets and calls on its fetcher."""

    fetched = 0
    done = False
    _start_profiler = _stop_profiler = staticmethod(lambda: None)

    @contextmanager
    def profiled(self) -> Iterator[None]:
        self._start_profiler()
        try:
            yield
        finally:
            self._stop_profiler()


class Internals:
    """Reads and sets one Trainer's private state."""

    def __init__(self, trainer: Any, overrides: Overrides) -> None:
        self.trainer = trainer
        self.overrides = overrides
        self._fit = trainer.fit_loop
        self._package = type(trainer.fit_loop).__module__.rpartition(".loops")[0]
        for path in ATTRIBUTES:
            try:
                _follow(trainer, path)
            except AttributeError:
                raise self._unknown(f"has no Trainer.{path}") from None
        self._epoch = self._fit.epoch_loop

    def _unknown(self, what: str) -> ResumableError:
        return ResumableError(
            f"Lightning {import_module(self._package).__version__} {what}, so a resume could not be exact. Use "
            "Lightning 2.4 to 2.6, or upgrade resumable."
        )

    def check_counters(self, checkpoint: dict[str, Any]) -> None:
        for counter in COUNTERS:
            progress, scope, stage = counter.rsplit(".", 2)
            if stage not in checkpoint.get("loops", {}).get("fit_loop", {}).get(progress, {}).get(scope, {}):
                raise self._unknown(f"finds no counter {counter} in this checkpoint")

    def wrap(self, method: str, wrapper: Callable[..., Any]) -> None:
        owner, name = METHODS[method]
        self.overrides.wrap(_follow(self.trainer, owner), name, wrapper)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return _follow(self.trainer, ".".join(METHODS[method]))(*args, **kwargs)

    def public(self, module: str, name: str) -> Any:
        """Import a class from the same Lightning distribution as the Trainer."""
        return getattr(import_module(f"{self._package}.{module}"), name)

    def run_one_epoch(self) -> None:
        """Run the body of the fit loop once, in a case where the loop's own check would skip it."""
        for step in ("reset", "on_run_start", "on_advance_start", "advance", "on_advance_end", "on_run_end"):
            getattr(self._fit, step)()

    # Counters

    @property
    def epoch(self) -> int:
        return cast(int, self._fit.epoch_progress.current.processed)

    @property
    def batches(self) -> int:
        """The batches begun in this epoch."""
        return cast(int, self._epoch.batch_progress.current.ready)

    @property
    def total_batches(self) -> int:
        return cast(int, self._epoch.batch_progress.total.ready)

    @property
    def logged_steps(self) -> int:
        return cast(int, self._epoch._batches_that_stepped)

    @property
    def logs_this_step(self) -> bool:
        is_held = self.is_accumulating and self.trainer.lightning_module.automatic_optimization
        return self.trainer._logger_connector.should_update_logs and not is_held

    @property
    def is_accumulating(self) -> bool:
        return cast(bool, self._epoch._should_accumulate())

    @property
    def metrics(self) -> dict[str, Any]:
        """`Trainer.callback_metrics`, without the reduction across ranks that it may start."""
        return cast(dict[str, Any], self.trainer._logger_connector._callback_metrics)

    def set_epoch(self, epoch: int, begun: bool) -> None:
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            tracker.ready = tracker.started = epoch + begun
            tracker.processed = tracker.completed = epoch

    def set_batches(self, batches: int, total: int, logged_steps: int, global_step: int) -> None:
        progress = self._epoch.batch_progress
        for stage in STAGES:
            setattr(progress.current, stage, batches)
            setattr(progress.total, stage, total)
        progress.is_last_batch = False
        self._epoch._batches_that_stepped = logged_steps
        steps = self._epoch.automatic_optimization.optim_progress.optimizer.step.total
        if self.trainer.lightning_module.automatic_optimization:
            steps.ready = steps.completed = global_step

    def forget_restart(self) -> None:
        """Switch off Lightning's guesses about where a checkpoint was saved."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = loop._loaded_from_state_dict = False

    def place_epoch_end(self, batch: int, last: bool, length: float) -> None:
        """Tell Lightning whether the nth batch is the epoch's last, so that the data decides that and not a length."""
        self._epoch.batch_progress.is_last_batch = last
        self._fit.max_batches = length if last else max(length, batch + 1)
        interval = getattr(self.trainer, "val_check_interval", None)  # a time sets none
        if isinstance(interval, float) and interval == 1.0 and self.trainer.val_check_batch is not None:
            self.trainer.val_check_batch = max(1, batch) if last else batch + 1

    # Logs, validation and callbacks

    @property
    def train_results(self) -> Any:
        return self._epoch._results

    @property
    def validation_results(self) -> Any:
        return self._epoch.val_loop._results

    @property
    def active_results(self) -> Any:
        return self.trainer._results

    @property
    def logged_last(self) -> str | None:
        return cast(str | None, self.trainer._logger_connector._current_fx)

    def resume_logging(self, logged_last: str | None) -> None:
        """Tell the logger that the epoch has begun. Otherwise it would reset the hooks' sums at the next batch."""
        connector = self.trainer._logger_connector
        begun = self._fit.epoch_progress.current.started > self.epoch
        connector._current_fx = logged_last
        connector._first_loop_iter = self.batches == 1 if begun and self.batches else None

    @property
    def validates_by_time(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    def validation_state(self) -> ValidationState:
        loop = self._epoch.val_loop
        loaders = loop._combined_loader.flattened if loop._combined_loader is not None else ()
        since = getattr(self.trainer, "_last_val_time", None) if self.validates_by_time else None
        return ValidationState(
            steps=dict(loop._seen_batches_per_dataloader),
            loaded_in_epoch=loop._last_val_dl_reload_epoch,
            have_workers=list(map(_has_workers, loaders)),
            seconds_since=time.monotonic() - since if since else 0.0,
        )

    def restore_validation(self, saved: ValidationState) -> None:
        loop = self._epoch.val_loop
        if saved["have_workers"] and loop._combined_loader is None and self.trainer.enable_validation:
            self.trainer.validating = True
            loop.setup_data()
            self.trainer.training = True
        loop._last_val_dl_reload_epoch = saved["loaded_in_epoch"]
        loop._seen_batches_per_dataloader.clear()
        loop._seen_batches_per_dataloader.update(saved["steps"])
        loaders = loop._combined_loader.flattened if loop._combined_loader is not None else ()
        for loader, had_workers in zip(loaders, saved["have_workers"], strict=False):
            if had_workers and not _has_workers(loader):
                iter(loader)
        if self.validates_by_time:
            self.trainer._last_val_time = time.monotonic() - saved["seconds_since"]

    def evaluated_loaders(self, loop: str) -> Any:
        return _follow(self.trainer, EVALUATION_LOOPS[loop])._combined_loader

    def is_early_stopping(self, callback: Any) -> bool:
        return isinstance(callback, self.public("callbacks", "EarlyStopping"))

    def saver_states(self, saving: Iterable[Any]) -> dict[str, tuple[int, bool]]:
        """Return what each `ModelCheckpoint` omits from its state: its last step, and whether a save is deferred."""
        states = {}
        for saver in self._savers():
            current = saver._last_global_step_saved, getattr(saver, "_defer_save_until_validation", False)
            states[saver.state_key] = (self.trainer.global_step, False) if saver in saving else current
        return states

    def restore_savers(self, states: dict[str, tuple[int, bool]]) -> None:
        for saver in self._savers():
            if saver.state_key in states:
                saver._last_global_step_saved, saver._defer_save_until_validation = states[saver.state_key]

    def _savers(self) -> list[Any]:
        return [saver for saver in self.trainer.checkpoint_callbacks if hasattr(saver, "_last_global_step_saved")]

    def call_epoch_start(self, owner: Any, epoch: int) -> None:
        """Call one `on_train_epoch_start` as in an earlier epoch."""
        module = self.trainer.lightning_module
        progress = self._fit.epoch_progress.current
        before = module._current_fx_name, progress.processed, progress.completed
        module._current_fx_name = "on_train_epoch_start"
        progress.processed = progress.completed = epoch
        owner.on_train_epoch_start(*(() if owner is module else (self.trainer, module)))
        module._current_fx_name, progress.processed, progress.completed = before

    def framework_attributes(self) -> set[str]:
        """Return the names of the attributes that torch and Lightning set on every module."""
        names = vars(self.public("core", "LightningModule")())
        return {name for name in names if name.startswith("_")} | {"_hparams_initial", "_trainer"}

    def newest_checkpoint(self, chosen: Any) -> Any:
        """Under SLURM, return the newer of the requeue checkpoint and the last one. Lightning considers only one."""
        connector = self.trainer._checkpoint_connector
        if not self.public("plugins.environments", "SLURMEnvironment").detect() or not connector._hpc_resume_path:
            return chosen
        with warnings.catch_warnings(action="ignore"):  # there may be no last one
            last = connector._parse_ckpt_path(self.trainer.state.fn, "last", True, True)
        candidates = [str(path) for path in (connector._hpc_resume_path, last) if path]
        if chosen and str(chosen) not in candidates:
            return chosen
        return max(candidates, key=lambda path: url_to_fs(path)[0].modified(path))

    @staticmethod
    def all_ranks_save() -> bool:
        """Whether the call comes from `Trainer.save_checkpoint`, which ends in a barrier.

        No hook tells that from a lone `dump_checkpoint`, and the overrides are already undone when an exception saves.
        """
        return any(frame.f_code.co_name == "save_checkpoint" for frame, _ in traceback.walk_stack(None))

    # Loaders

    def divides(self, sampler: Any) -> bool:
        """Whether `use_distributed_sampler` applies to a loader with this sampler."""
        return bool(self.trainer._data_connector._requires_distributed_sampler(SimpleNamespace(sampler=sampler)))

    def with_distributed_sampler(self, loader: Any) -> Any:
        return self.trainer._data_connector._prepare_dataloader(loader, shuffle=True, mode="train")

    def add_worker_seeding(self, loader: Any) -> None:
        """Follow `seed_everything(workers=True)`."""
        connectors = import_module(type(self.trainer._data_connector).__module__)
        connectors._auto_add_worker_init_fn(loader, self.trainer.global_rank)

    def set_sampler_epoch(self, loader: Any) -> None:
        import_module(type(self._fit).__module__)._set_sampler_epoch(loader, self.epoch)

    @property
    def loaded_in_epoch(self) -> int:
        return max(0, self._fit._last_train_dl_reload_epoch)

    @property
    def length(self) -> float:
        return cast(float, self._fit.max_batches)

    @property
    def fetcher(self) -> Any:
        return self._fit._data_fetcher

    def drop_loaders(self) -> None:
        self._fit._combined_loader = None

    def take_loader_states(self) -> list[Any]:
        states = self._fit._combined_loader_states_to_load
        self._fit._combined_loader_states_to_load = []
        return cast(list[Any], states)

    def adopt(self, loaders: Callable[[Iterable[Any]], list[Any]], fetcher: Any) -> tuple[Any, str]:
        """Swap the train loaders and the fetcher. Returns a function that nests batches, and the mode."""
        if "DataLoaderIter" in type(self._fit._data_fetcher).__name__:
            raise ResumableError("A training_step that takes dataloader_iter cannot be resumed exactly. Take batch.")
        combined = self._fit._combined_loader
        combined.flattened = loaders(combined.flattened)
        self._fit._data_fetcher = fetcher
        unflatten = import_module(type(combined).__module__).tree_unflatten
        return (lambda batches: unflatten(batches, combined._spec)), combined._mode

    @staticmethod
    def loader_states(checkpoint: dict[str, Any]) -> list[Any]:
        return cast(list[Any], checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", []))

    # Signals

    @property
    def cluster_environment(self) -> Any:
        return self.trainer._accelerator_connector.cluster_environment

    def handler_before_fit(self, signum: int) -> Any:
        return self.trainer._signal_connector._original_handlers.get(signum)

    def stop_for_sigterm(self) -> None:
        self.trainer._signal_connector.received_sigterm = True
        exception = self.public("utilities.exceptions", "SIGTERMException")()
        parent = multiprocessing.parent_process()
        if parent and type(self.trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
            # In a spawned rank, Lightning calls no `on_exception`. Its parent would wait forever after exit code 0, and
            # after any other it would save its own untrained weights. So the parent gets the signal too.
            self.public("trainer.call", "_interrupt")(self.trainer, exception)
            if self.trainer.local_rank == 0 and parent.pid and parent.is_alive():
                os.kill(parent.pid, signal.SIGTERM)
        raise exception
