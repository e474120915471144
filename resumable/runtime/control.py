"""Where a loader stands, and the one open pass that moves it on. It is all that a training stack needs of us."""

import os
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from resumable import diagnostics
from resumable.changes.apply import Share, run_here
from resumable.errors import DataChangedError, ResumableError
from resumable.order.rng import Key, digest, entropy
from resumable.order.steps import LastStep
from resumable.runtime.checks import advise_on_lanes, require_agreement
from resumable.runtime.dataset import DatasetRuntime
from resumable.runtime.distributed import collectives
from resumable.runtime.distributed.channel import Channel
from resumable.runtime.distributed.checkpoints import IdleState, note_iterating
from resumable.runtime.distributed.group import DataParallelGroup, whole_job
from resumable.runtime.estimate import StepShape, estimate
from resumable.runtime.lane_group import LaneGroup, Seconds, Task
from resumable.runtime.loading import accept
from resumable.runtime.steps import EpochPass, Step
from resumable.runtime.workers.pool import WorkerPool
from resumable.state.progress import progress_of
from resumable.state.saved import Position, State
from resumable.state.stock import StockState
from resumable.streams.lane import Batching

GATHER_BYTES = 1 << 30

Result = TypeVar("Result")


class PassSettings(NamedTuple):
    batching: Batching
    last_step: LastStep
    worker_options: dict[str, Any]


class LoaderControl:
    """Behind a `ResumableDataLoader`. It knows no framework.

    A stack marks a point by keeping `position`, returns to it with `move_to`, and saves it with `state_dict`. The
    iterator's `has_next` tells an epoch's last batch without taking another, and `group` says who the ranks are.
    """

    def __init__(self, runtime: DatasetRuntime, lanes: int | None, workers: int, sync_timeout: float) -> None:
        self.runtime = runtime
        self.default_group: DataParallelGroup | None = None  # a stack's data-parallel ranks
        self.is_saved_by_trainer = False  # then it does no harm if the user also saves the dataset's own state
        self.seeds_steps, self.advises_on_lanes = False, True
        self.last: Step | None = None  # the step just given, without its batch
        self.handed_out: dict[str, Any] | None = None  # the latest `public_state_dict`
        self.seconds = Seconds(waiting=0.0)  # for `profile()`
        self._lanes, self._workers, self._timeout = lanes, workers, sync_timeout
        self._position = runtime.start_of(0)
        self._loaded: Position | None = None  # until the next pass
        self._loaded_lanes: int | None = None
        self._choices_seen = 0
        self._pass: EpochPass | None = None
        self._settings: PassSettings | None = None
        self._is_starting = False  # whether the pass has yet to make its first batch
        self._is_resuming = False  # whether the open pass began at a loaded position, and has given nothing
        self._channel: Channel | None = None
        self._running: LaneGroup | WorkerPool | None = None
        self._pid = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(("_pass", "_settings", "_channel", "_running"))}

    # The position

    @property
    def group(self) -> DataParallelGroup:
        return self.runtime.group(self.default_group)

    @property
    def position(self) -> Position:
        """A `set_epoch` on the dataset takes effect here, and so does one on its source between two passes."""
        if not self._pass:
            self.runtime.follow_source_epoch(self._position)
        if self.runtime.choices.count != self._choices_seen:
            self.set_epoch(self.runtime.choices.epoch)
        return self._position

    @property
    def maybe_endless(self) -> bool:
        return self.runtime.spec_at(self._position).plan.maybe_endless

    def move_to(self, position: Position) -> None:
        """It ends the open pass, and overrules any earlier `set_epoch` on the dataset."""
        self.end_pass()
        self.runtime.follow_source_epoch(position)
        self._position, self._choices_seen = position, self.runtime.choices.count

    def start_of(self, epoch: int) -> Position:
        return self.runtime.start_of(epoch, self._position)

    def set_epoch(self, epoch: int) -> None:
        self.move_to(self._loaded if self._loaded and self._loaded.epoch == epoch else self.start_of(epoch))

    def skip(self, batches: int) -> None:
        position = self.position
        self._position = position._replace(to_skip=position.to_skip + batches)
        if self._loaded is position:
            self._loaded = self._position

    def load(self, state: State, may_lack_rows: bool = False) -> None:
        self._loaded, self._loaded_lanes = accept(self.runtime, state, may_lack_rows), state.lanes
        self.move_to(self._loaded)

    def adopt(self, stock: StockState) -> None:
        self.move_to(self.runtime.adopt(stock))

    def go_on_from(self, other: "LoaderControl") -> None:
        """Take over from another loader of the same data."""
        self.move_to(other._position)
        self._loaded_lanes = other._loaded_lanes

    def state(self, position: Position) -> State:
        known = len(position.cursors) or self._lanes or self._loaded_lanes
        return State(position, known or self.group.world_size * max(1, self._workers), None, self.runtime.snapshot)

    def state_dict(self, position: Position, gather: bool = False) -> dict[str, Any]:
        """With `gather`, every rank must call it, and it holds all ranks' saved rows unless they are too large."""
        try:
            position = self.with_all_buffers(position) if gather else position
        except collectives.TooManyRowsError:  # better a checkpoint without the rows than none
            warning = f"The checkpoints lack the other ranks' rows, which are over 1 GiB. {collectives.SMALLER}"
            self.runtime.announcer.warn(warning)
        return self.state(position).dump()

    def public_state_dict(self) -> dict[str, Any]:
        """The state for the user, who may hand it to `torch.distributed.checkpoint`."""
        state = self.state(self.position).dump()
        self.handed_out = IdleState(state, digest(self.runtime.settings)) if self._may_idle() else state
        return self.handed_out

    def _may_idle(self) -> bool:
        """Whether other ranks may be reading this loader, while this one has never begun to."""
        return self._settings is None and self.group.world_size < whole_job().world_size

    def with_all_buffers(self, position: Position, max_bytes: int = GATHER_BYTES) -> Position:
        channel = self._connect() if self.runtime.snapshot == "rows" else None
        return collectives.with_all_buffers(channel, position, max_bytes) if channel else position

    def step_key(self) -> Key:
        """For `seed_training`, before the batch just given is trained on."""
        position = self._position
        return self.runtime.spec_at(position).seed, "step", position.epoch, position.step, self.group.rank

    def worker_seed(self) -> int:
        """For the draws that no key seeds, such as those on the threads of a `map`."""
        position = self.position
        key = self.runtime.spec_at(position).seed, "workers", position.epoch, position.step, self.group.rank
        return entropy(key) >> 65

    def estimate(
        self, batching: Batching, last_step: LastStep, steps: int | None, epoch: int | None = None
    ) -> dict[str, Any]:
        lanes = self._lanes or self.state(self.position).lanes
        start = self.runtime.with_sizes(self.start_of(self._position.epoch if epoch is None else epoch), lanes)
        return estimate(self.runtime.spec_at(start), start, StepShape(lanes, batching, last_step, self.group), steps)

    # A pass

    def start(self, settings: PassSettings) -> None:
        position = self.position
        self.runtime.check_before_pass()
        if self.runtime.has_unread_state and not self._loaded and not self.is_saved_by_trainer:
            raise ResumableError(
                "A state was loaded into the ResumableDataset, but this loader keeps its own position and would start "
                "afresh. Save loader.state_dict(), and give that to loader.load_state_dict()."
            )
        self.runtime.has_unread_state = False
        self.runtime.choices.note_reader(is_elsewhere=not self.is_saved_by_trainer)
        if self._may_idle():
            note_iterating(digest(self.runtime.settings))
        self.move_to(position)
        self._settings, self._pid = settings, os.getpid()
        self._is_resuming = self._loaded is not None
        self._begin_pass(settings)
        self._loaded = None

    @property
    def open_pass(self) -> object:
        """Tells one pass from the next."""
        return self._pass and self._settings

    @property
    def own_rows(self) -> int:
        """Those of this rank's latest batch; 0 if that only pads a step."""
        return self.last.rows[self.group.rank] if self.last else 0

    def has_next(self) -> bool:
        return self._advance(EpochPass.has_next)

    def has_whole_step(self) -> bool:
        """After `has_next`: whether the next step has a batch for every rank."""
        return self._pass is not None and self._pass.waiting_batches >= self.group.world_size

    def next_step(self) -> Step | None:
        """None at the end, which moves the position to the next epoch."""
        step, self._is_resuming = self._advance(EpochPass.next_step), False
        if step is None:
            self.move_to(self.start_of(self._position.epoch + 1))
        else:
            self.last = Step(None, step.origins, step.rows)
        return step

    def end_pass(self) -> None:
        self._pass = None
        if self._running and not (self._settings and self._settings.worker_options["persistent_workers"]):
            self.close()

    def close(self) -> None:
        """End the pass, and stop persistent workers too."""
        self._pass = None
        # A forked worker may collect its copy of a loader, and must not stop the parent's lanes.
        if self._running and self._pid == os.getpid():
            running, self._running = self._running, None
            running.close()

    def _begin_pass(self, settings: PassSettings) -> None:
        runtime, position, group, channel = self.runtime, self._position, self.group, self._connect()
        lanes = (runtime.on_change == "continue" and self._lanes) or self.state(position).lanes
        if channel:
            require_agreement(channel, runtime, position, lanes, settings.batching, settings.last_step)
        share = self._share()
        if self._loaded and not runtime.needs_change(position, lanes):  # a change logs its own line
            diagnostics.log(_resume_line(self.state(position), group.world_size))
        if runtime.needs_change(position, lanes):
            position = runtime.apply_change(position, lanes, share)
        with runtime.announcer.collecting(), diagnostics.telling_if_slow("asking for the sizes of the files"):
            position = self._position = runtime.with_sizes(position, lanes, share)
        if self.advises_on_lanes:
            workers = max(1, settings.worker_options["num_workers"])
            advise_on_lanes(runtime.announcer, lanes, group, workers, bool(channel))
        spec, start = runtime.spec_at(position), self._start_lanes
        self._is_starting = True
        self._pass = EpochPass(
            position, lanes, spec, start, group, channel, settings.last_step, runtime.announcer, self.seconds
        )

    def _start_lanes(self, task: Task) -> LaneGroup | WorkerPool:
        assert self._settings
        batching, _, options = self._settings
        if not options["num_workers"]:
            self._running = LaneGroup(self.runtime.specs, batching, task)
            return self._running
        if not isinstance(self._running, WorkerPool):
            self._running = WorkerPool(self.runtime.specs, batching, options)
        with self.runtime.announcer.collecting():
            self._running.start(task)
        return self._running

    def _advance(self, move: Callable[[EpochPass], Result]) -> Result:
        assert self._pass and self._settings
        self._pass.position = self._position  # with any steps to skip
        began = perf_counter()
        try:
            if self._is_starting:
                self._is_starting = False
                with diagnostics.telling_if_slow("opening shards and filling the buffers for the first batch"):
                    self._pass.has_next()
            result = move(self._pass)
        except BaseException as error:
            self.close()
            if not (self._is_resuming and isinstance(error, DataChangedError) and self.runtime.can_get_past(error)):
                raise
            self._is_resuming, lanes = False, self.state(self._position).lanes
            self._position = self.runtime.get_past(error, self._position, lanes, self._share())
            self._begin_pass(self._settings)
            return self._advance(move)
        self._position = self._pass.position
        self.seconds["waiting"] += perf_counter() - began
        return result

    def _share(self) -> Share:
        channel = self._connect()
        return partial(collectives.share_jobs, channel) if channel else run_here

    def _connect(self) -> Channel | None:
        group = self.group
        if len(group.members) < 2:
            return None
        if not self._channel or self._channel.broken or self._channel.group != group:
            self._channel = Channel(group, self._timeout, "loader")
        return self._channel


def _resume_line(state: State, world_size: int) -> str:
    position, shards = state.position, progress_of(state)["shards"]
    return (
        f"Resuming at epoch {position.epoch}, step {position.step}, with {position.rows} rows done: "
        f"{position.layout.value.shards} shards over {state.lanes} lanes on {world_size} ranks "
        f"({shards['done']} pieces done, {shards['open']} open, {shards['waiting']} waiting)."
    )
