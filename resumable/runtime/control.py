"""Runs a loader's passes. `ResumableDataLoader` and the training stacks' interface delegate to it."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch

from resumable.changes.apply import Share, run_here
from resumable.errors import DataChangedError, OptionError, ResumableError
from resumable.order.dealing import Division
from resumable.order.rng import digest
from resumable.order.steps import LastStep
from resumable.runtime import lengths
from resumable.runtime.checks import advise_on_lanes, dataset_terms, require_agreement
from resumable.runtime.dataset_runtime import DatasetRuntime
from resumable.runtime.distributed import collectives
from resumable.runtime.distributed.channel import Channel
from resumable.runtime.distributed.checkpoints import IdleState, note_iterating
from resumable.runtime.distributed.group import DataParallelGroup, no_process_group, whole_job
from resumable.runtime.epoch_pass import EpochPass, Rounds, Step
from resumable.runtime.estimate import StepShape
from resumable.runtime.lane_group import LaneGroup, Seconds, Task
from resumable.runtime.loader_position import LoaderPosition
from resumable.runtime.options import LoaderOptions
from resumable.runtime.running_totals import RunningTotals
from resumable.runtime.unmapped import no_batch, unmapped
from resumable.runtime.workers.jobs import run_jobs
from resumable.runtime.workers.pool import WorkerPool
from resumable.sources.base import ShardedBy, announce_epoch
from resumable.state.ahead import Ticket
from resumable.state.progress import metrics_of, progress_of
from resumable.state.saved import Position, State
from resumable.streams.lane import Batching, PipelineSpec
from resumable.streams.rows.randomness import has_seeded, seed_training
from resumable.support import diagnostics

GATHER_BYTES = 1 << 30
SECONDS_FOR_OTHERS_TO_SAVE = 10.0
LEAST_STEPS_SKIPPED_UNMAPPED = 100  # such a skip costs two resumes
MOST_CURSORS_IN_RESUME_LINE = 512  # lanes times sources; counting their pieces parses every cursor

Result = TypeVar("Result")


class PassSettings(NamedTuple):
    batching: Batching
    last_step: LastStep
    worker_options: dict[str, Any]


class StackRules(NamedTuple):
    """How a training stack would shard the user's sampler or `IterableDataset`. The default is plain PyTorch."""

    division: Division = Division()
    reshuffle_seed: int | None = None  # if it shuffles a sampler's sequence, by this seed plus the epoch
    sharded_by: ShardedBy = "both"  # what it assumes of an `IterableDataset`


class LoaderControl(LoaderPosition):
    """The part of a `ResumableDataLoader` that reads data and communicates with the other ranks.

    It does not depend on any training stack. Those reach it through `resumable.interface`.
    """

    def __init__(self, runtime: DatasetRuntime, options: LoaderOptions) -> None:
        super().__init__(runtime, options)
        self.is_saved_by_trainer = False  # if so, the dataset's own state is harmless and not refused
        self._advises_on_lanes = True
        self.stack = StackRules()
        self.last: Step | None = None  # the step just yielded, without its batch
        self.ticket: Ticket | None = None  # of that step
        self.handed_out: dict[str, Any] | None = None  # the latest `public_state_dict`
        self.seconds = Seconds(waiting=0.0)  # for `profile()`
        self.began_at: float | None = None  # the first pass, by `perf_counter`
        self._totals = RunningTotals()
        self._pass: EpochPass | None = None
        self._settings: PassSettings | None = None
        self._is_starting = False  # whether the pass has yet to make its first batch
        self._is_resuming = False  # whether the open pass began at a loaded position, and has yielded nothing
        self._channel: Channel | None = None
        self._running: Rounds | None = None
        self._pid = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(("_pass", "_settings", "_channel", "_running"))}

    def attach_to_trainer(self, group: DataParallelGroup | None = None, rules: StackRules | None = None) -> None:
        """Called by a training stack that saves this loader's state and starts its epochs."""
        self.is_saved_by_trainer = True
        self.default_group = group or self.default_group
        self.stack = rules or self.stack

    def omit_advice_on_lanes(self) -> None:
        """Called by a training stack that has chosen the lanes itself, so that the user could not follow the advice."""
        self._advises_on_lanes = False

    def restore_last_step(self, step: Step | None) -> None:
        """Make `is_padding` and `origins` describe an earlier step, for a caller that has fetched ahead."""
        self.last = step

    # The state

    def state_dict(self, gather: bool = False) -> dict[str, Any]:
        """Return the state.

        With `gather`, every rank must call it, and it includes all ranks' saved rows if they fit.
        """
        position = self.position_to_save()
        try:
            position = self.with_all_buffers(position) if gather else position
        except collectives.TooManyRowsError:  # better a checkpoint without the rows than none
            warning = f"The checkpoints lack the other ranks' rows, which are over 1 GiB. {collectives.SMALLER}"
            self.runtime.announcer.warn(warning)
        return self.state(position).dump()

    def public_state_dict(self) -> dict[str, Any]:
        """Return the state for the user, who may pass it to `torch.distributed.checkpoint`."""
        state = self.state_dict()
        self.handed_out = IdleState(state, digest(self.runtime.settings)) if self._may_idle() else state
        return self.handed_out

    def _may_idle(self) -> bool:
        """Whether other ranks may be reading this loader, while this one has never begun to."""
        return self._settings is None and self.group.world_size < whole_job().world_size

    def can_gather_rows(self) -> bool:
        """Whether every rank is saving now, for a stack that lets one rank save alone."""
        channel = self._connect() if self.runtime.snapshot == "rows" else None
        if not channel:
            return True
        patience = SECONDS_FOR_OTHERS_TO_SAVE if self.group.rank == 0 else self.options.sync_timeout
        return channel.all_have_come(f"save/{self._position.epoch}/{self._position.step}", patience)

    def with_all_buffers(self, position: Position, max_bytes: int = GATHER_BYTES) -> Position:
        channel = self._connect() if self.runtime.snapshot == "rows" else None
        return collectives.with_all_buffers(channel, position, max_bytes) if channel else position

    def epoch_to_estimate(
        self, batching: Batching, last_step: LastStep, epoch: int | None = None
    ) -> tuple[PipelineSpec, Position, StepShape]:
        """Return the first arguments of the functions in `runtime.estimate`. An epoch of None is the current one."""
        positions = self.runtime.positions
        lanes = self.options.lanes or self.state(self.current_position()).lanes
        start = positions.with_sizes(self.start_of(self._position.epoch if epoch is None else epoch), lanes)
        start = self.with_division(start, lanes)
        return positions.spec_at(start), start, StepShape(lanes, batching, last_step, self.group)

    def epoch_steps(self, drop_last: bool, last_step: LastStep) -> int:
        """Return this rank's steps in an epoch without changes. Raises a TypeError if they are unknown."""
        return lengths.epoch_steps(self, drop_last, last_step)

    def steps_left(self, drop_last: bool, last_step: LastStep) -> int:
        return lengths.steps_left(self, drop_last, last_step)

    # A pass

    def has_unfinished_pass(self) -> bool:
        """Whether the script has left a pass with `break`, and has not asked to continue it."""
        position = self.current_position()
        return bool(position.step and not self._loaded and not position.to_skip and not self.acknowledgements.oldest)

    def leave_unfinished_pass(self) -> None:
        """Go to the next epoch after a `break`. As in torch, an unwrapped dataset restarts at each `iter()`."""
        if self.has_unfinished_pass():
            self.move_to(self.start_of(self.current_position().epoch + 1))

    def start(self, settings: PassSettings) -> None:
        position = self.current_position()
        self.began_at = self.began_at or perf_counter()
        if self.runtime.lacks_process_group and self.group.world_size > 1:
            raise no_process_group()
        self.runtime.check_before_pass(position)
        if self.runtime.has_unread_state and not self._loaded and not self.is_saved_by_trainer:
            raise ResumableError(
                "A state was loaded into the ResumableDataset, but this loader keeps its own position and would "
                "restart. Save loader.state_dict(), and pass that to loader.load_state_dict()."
            )
        self.runtime.has_unread_state = False
        self.runtime.choices.note_reader(is_elsewhere=not self.is_saved_by_trainer)
        if self._may_idle():
            note_iterating(digest(self.runtime.settings))
        self._continue_at(position)
        self._settings = settings
        self._pid = os.getpid()
        self._is_resuming = self._loaded is not None
        self._begin_pass(settings)
        self._loaded = None

    def return_to_waiting_batches(self) -> None:
        """Go back to the oldest batch that a loop fetched and did not acknowledge before it broke off."""
        position = self.current_position()
        if not self.options.auto_ack and position.step and self.acknowledgements.oldest:
            self.move_to(self.position_to_save())

    @property
    def has_open_pass(self) -> bool:
        return self._pass is not None

    @property
    def open_pass(self) -> object:
        """An object that identifies the current pass, or None between passes."""
        return self._pass and self._settings

    @property
    def is_in_own_process(self) -> bool:
        """False for a forked worker's copy."""
        return self._pid == os.getpid()

    @property
    def own_rows(self) -> int:
        """The rows of this rank's latest batch; 0 if that only pads a step."""
        return self.last.rows[self.group.rank] if self.last else 0

    def metrics(self) -> dict[str, float]:
        position = self.current_position()
        waiting = min(1.0, self.seconds["waiting"] / (perf_counter() - self.began_at)) if self.began_at else 0.0
        return metrics_of(position, self._totals.at(position), self.source_names, waiting)

    def has_next(self) -> bool:
        with self.moving:
            self._prepare_step()
            return self._advance(EpochPass.has_next) or self._position.epoch < self._runs_on_to

    def has_whole_step(self) -> bool:
        """Whether the next step has a batch for every rank. Call `has_next` first."""
        return self._pass is not None and self._pass.waiting_batches >= self.group.world_size

    def next_step(self) -> Step | None:
        """Return the next step. At the epoch's end, return None and move to the next epoch."""
        with self.moving:
            self._prepare_step()
            step = self._advance(EpochPass.next_step) if self.options.auto_ack else self._next_waiting_step()
            self._is_resuming = False
            if step is None:
                self._continue_at(self.start_of(self._position.epoch + 1))
                if self._position.epoch > self._runs_on_to:
                    return None
                assert self._settings
                self._begin_pass(self._settings)
                return self.next_step()
            self.last = Step(None, step.origins, step.rows)
            self.ticket = self._position.epoch, self._position.step
            if self.options.seed_steps and (
                self.options.auto_ack or self.acknowledgements.oldest_ticket == self.ticket
            ):
                seed_training(self.step_key())
            return step

    def acknowledge(self, ticket: Ticket | None) -> None:
        """Mark a batch as consumed. With `seed_steps`, also seed for the waiting batch that is trained on next."""
        if (
            self.options.seed_steps
            and self._fetching_thread != threading.get_ident()
            and has_seeded(self._fetching_thread)
        ):
            raise OptionError(
                "seed_steps=True cannot make dropout reproducible here: another thread runs the dataset's functions "
                "in this process, and both threads share the global RNGs. Pass num_workers=1 or more."
            )
        with self.acknowledgements.lock:
            before = self.acknowledgements.oldest_ticket
            self.acknowledgements.acknowledge(ticket)
            oldest = self.acknowledgements.oldest_ticket
            if self.options.seed_steps and oldest not in (None, before):
                seed_training(self.step_key(oldest))

    def _prepare_step(self) -> None:
        assert self._pass
        self._fetching_thread = threading.get_ident()
        if self._weight_requests.count:
            with self.acknowledgements.lock:
                self._pass.weight_requests = count = self._weight_requests.count
                if weights := self._weight_requests.pop(self._pass.agreed_weight_requests if self._channel else count):
                    self._apply_weights(weights)
        self._pass_done_steps()

    def _next_waiting_step(self) -> Step | None:
        if not self._advance(EpochPass.has_next):  # it makes any skip, which would change the ticket
            return self._advance(EpochPass.next_step)
        ticket = self.acknowledgements.hold(self._position)
        step = None
        try:
            step = self._advance(EpochPass.next_step)
        finally:
            if step is None:
                self.acknowledgements.cancel(ticket)
        if step and step.origins:
            self.acknowledgements.note_yielded(ticket, step.origins)
        return step

    def _pass_done_steps(self) -> None:
        """Skip the steps that were acknowledged beyond the saved position, and repeat their `set_weights` calls."""
        while self.acknowledgements.has_ahead:
            self._make_due_weight_change()
            position = self._position
            if not self.acknowledgements.oldest:
                self.acknowledgements.forget_before((position.epoch, position.step))
            if not (steps := self.acknowledgements.done_after(position.epoch, self.step_of(position))):
                return
            self._position = position._replace(to_skip=position.to_skip + steps * self.group.world_size)
            self._advance(EpochPass.has_next)
            if self._position.step < self.step_of(position) + steps:  # the epoch ended before
                return

    def end_pass(self) -> None:
        self._pass = None
        if self._running and not (self._settings and self._settings.worker_options["persistent_workers"]):
            self.close()

    def close(self) -> None:
        """End the pass, and stop persistent workers too."""
        with self.moving:
            self._pass = None
            self._stop_lanes()

    def _stop_lanes(self) -> None:
        # A forked worker may collect its copy of a loader, and must not stop the parent's lanes.
        if self._running and self.is_in_own_process:
            running = self._running
            self._running = None
            running.close()

    def _begin_pass(self, settings: PassSettings) -> None:
        self.choose_seed()
        before = self._position.layout
        if before.value.sets_epochs:
            announce_epoch(self._epoch_listeners(), self._position.epoch)
        position, lanes = self._prepare_pass(settings)
        self._position = position
        self._begun = None if position.cursors else (before, position.layout)
        spec = self.runtime.positions.spec_at(position)
        self._is_starting = True
        self._pass = EpochPass(
            position,
            lanes,
            spec,
            self._start_lanes,
            self.group,
            self._connect(),
            settings.last_step,
            self.runtime.announcer,
            self.seconds,
            self._totals,
            self._reads_a_round_ahead,
        )

    @property
    def _reads_a_round_ahead(self) -> bool:
        """Whether to overlap the ranks' exchange with training.

        This is False where the user's code keeps its position after a `break`, since it would lose a batch.
        """
        return True

    def _prepare_pass(self, settings: PassSettings) -> tuple[Position, int]:
        """Return the position at which the lanes start, and the number of lanes. Every rank calls it."""
        runtime = self.runtime
        lanes = (runtime.on_change == "continue" and self.options.lanes) or self.state(self._position).lanes
        terms = dataset_terms(runtime, self._position, settings.batching, settings.last_step)
        position, _ = self._agreed({**terms, "lanes": lanes}, None)
        if runtime.positions.needs_change(position, lanes):
            before = position.layout.value
            position = runtime.positions.apply_change(position, lanes, self._share_user_code(settings))
            if not before.has_mixture_of(position.layout.value):
                self.acknowledgements.reset(None)  # with any call of `set_weights` that a resume would make again
        elif self._loaded:  # a change logs its own line
            diagnostics.log(_resume_line(self.state(position), self.group.world_size))
        with runtime.announcer.collecting(), diagnostics.telling_if_slow("asking for the sizes of the files"):
            position = runtime.positions.with_sizes(position, lanes, self._share(run_here))
        if self._advises_on_lanes:
            workers = max(1, settings.worker_options["num_workers"])
            advise_on_lanes(runtime.announcer, lanes, self.group, workers, bool(self._connect()))
        return self.with_division(position, lanes), lanes

    def _agreed(self, terms: dict[str, Any], message: Result) -> tuple[Position, list[Result]]:
        """Check that all ranks are at the same position. Return it with the ranks' seeds, and each rank's `message`."""
        position = self._position
        by_rank = [(position.layout.value.seed or 0, message)]
        if channel := self._connect():
            ahead = self.position_to_save().ahead if self._loaded else None
            by_rank = require_agreement(channel, self.runtime, position._replace(ahead=ahead), terms, by_rank[0])
        if not position.layout.value.rank_seeds:
            seeds = tuple(seed for seed, _ in by_rank)
            position = position.with_layout(seed=seeds[0], rank_seeds=seeds if len(set(seeds)) > 1 else seeds[:1])
        return position, [message for _, message in by_rank]

    def agree_on_seeds(self) -> None:
        """Record every rank's seed now, so that a state from before the first pass has them. Every rank calls it."""
        self.choose_seed()
        with self.moving:
            self._amend(self._agreed({}, None)[0])

    def _worker_options(self) -> dict[str, Any]:
        """Return the workers' options. Their RNG is seeded from the position, so a resume repeats no random values."""
        assert self._settings
        generator = torch.Generator(torch.get_default_device()).manual_seed(self.worker_seed())
        return {**self._settings.worker_options, "generator": generator}

    def _start_lanes(self, task: Task) -> Rounds:
        assert self._settings
        batching = self._settings.batching
        spec = self.runtime.builds.for_run(task.layout).spec
        if not self._settings.worker_options["num_workers"]:
            self._running = LaneGroup(spec, batching, task)
            return self._running
        if not (isinstance(self._running, WorkerPool) and self._running.spec is spec):
            self._stop_lanes()
            self._running = WorkerPool(spec, batching, self._worker_options())
        with self.runtime.announcer.collecting():
            self._running.start(task)
        return self._running

    def _advance(self, move: Callable[[EpochPass], Result]) -> Result:
        assert self._pass and self._settings
        began = perf_counter()
        try:
            if self._pass.position.layout is not self._position.layout:  # the lanes ran ahead on other weights
                self.end_pass()
                self._begin_pass(self._settings)
            if self._position.to_skip >= LEAST_STEPS_SKIPPED_UNMAPPED * self.group.world_size:
                self._skip_without_loading(self._settings)
            self._pass.position = self._position  # with any steps to skip
            if self._is_starting:
                self._is_starting = False
                with diagnostics.telling_if_slow("opening shards and filling the buffers for the first batch"):
                    self._pass.has_next()
            result = move(self._pass)
        except BaseException as error:
            self.close()
            if not (
                self._is_resuming and isinstance(error, DataChangedError) and self.runtime.positions.can_get_past(error)
            ):
                raise
            self._is_resuming = False
            lanes = self.state(self._position).lanes
            self._position = self.runtime.positions.get_past(
                error, self._position, lanes, self._share_user_code(self._settings)
            )
            self._begin_pass(self._settings)
            return self._advance(move)
        self._position = self._pass.position
        self.seconds["waiting"] += perf_counter() - began
        return result

    def _skip_without_loading(self, settings: PassSettings) -> None:
        """Make a long skip on a pipeline that neither maps nor collates, and then resume the real one."""
        if self.runtime.snapshot == "rows" or self.runtime.plan.traits.maybe_endless:  # a generator cannot seek
            return
        self.close()
        self._settings = settings._replace(batching=replace(settings.batching, collate=no_batch))
        try:
            with self.runtime.builds.replaced(unmapped):
                self._begin_pass(self._settings)
                assert self._pass
                self._pass.has_next()
                self._position = self._pass.position
        finally:
            self.close()
            self._settings = settings
        self._begin_pass(settings)

    def once_for_the_job(self, job: Callable[[], Result]) -> Result:
        """Run `job` on one rank, and return its result on all. Every rank must call it."""
        result: Result = self._share(run_here)([job])[0]
        return result

    def _share(self, run: Share) -> Share:
        channel = self._connect()
        return partial(collectives.share_jobs, channel, run) if channel else run

    def _share_user_code(self, settings: PassSettings) -> Share:
        datasets = self.runtime.positions.spec_at(self._position).datasets
        return self._share(partial(run_jobs, datasets, settings.worker_options))

    def _connect(self) -> Channel | None:
        group = self.group
        if len(group.members) < 2:
            return None
        if not self._channel or self._channel.broken or self._channel.group != group:
            self._channel = Channel(group, self.options.sync_timeout, "loader")
        return self._channel


def _resume_line(state: State, world_size: int) -> str:
    position = state.position
    line = (
        f"Resuming at epoch {position.epoch}, step {position.step}, with {position.rows} rows done: "
        f"{position.layout.value.shards} shards over {state.lanes} lanes on {world_size} ranks"
    )
    if state.lanes * len(position.layout.value.sources or ()) > MOST_CURSORS_IN_RESUME_LINE:
        return f"{line}."
    shards = progress_of(state)["shards"]
    return f"{line} ({shards['done']} pieces done, {shards['open']} open, {shards['waiting']} waiting)."
