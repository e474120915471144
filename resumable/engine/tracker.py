"""Where a loader stands, and the one open pass that moves it on."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from resumable import notices
from resumable.distributed.team import Team
from resumable.engine.epoch_pass import END, EpochPass
from resumable.engine.parcels import pinned
from resumable.engine.runner import Runner, Setup
from resumable.errors import ResumableError
from resumable.order.steps import Position
from resumable.progress import progress_of
from resumable.state import State
from resumable.wrapped import Wrapped

GATHER_BYTES = 1 << 30

Result = TypeVar("Result")


class Tracker:
    """Behind a ResumableDataLoader. The Lightning package steers a loader through it."""

    def __init__(self, wrapped: Wrapped, lanes: int | None, workers: int, sync_timeout: float) -> None:
        self.wrapped = wrapped
        self.default_team: Team | None = None
        self._lanes, self._workers = lanes, workers
        self._runner = Runner(sync_timeout, wrapped.announcer)
        self._position = Position()
        self._loaded: Position | None = None  # until the next pass
        self._loaded_lanes: int | None = None
        self._choices_seen = 0
        self._batches: weakref.ref[Batches] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": None}

    @property
    def team(self) -> Team:
        return self.wrapped.team(self.default_team)

    def now(self) -> Position:
        """A `set_epoch` on the dataset takes effect here."""
        if self.wrapped.choices != self._choices_seen:
            self.set_epoch(self.wrapped.epoch)
        return self._position

    def state(self, position: Position) -> State:
        known = len(position.cursors) or self._lanes or self._loaded_lanes
        return self.wrapped.state(known or self.team.world_size * max(1, self._workers), None, position)

    def with_all_buffers(self, position: Position, max_bytes: int = GATHER_BYTES) -> Position:
        if self.wrapped.snapshot != "rows":
            return position
        return self._runner.with_all_buffers(position, self.team, max_bytes)

    def move(self, position: Position) -> None:
        """It ends the open pass, and overrules any earlier `set_epoch` on the dataset."""
        self._end_pass()
        self._position, self._choices_seen = position, self.wrapped.choices

    def set_epoch(self, epoch: int) -> None:
        self.move(self._loaded if self._loaded and self._loaded.epoch == epoch else Position(epoch))

    def load(self, state: State) -> None:
        self._loaded, self._loaded_lanes = self.wrapped.position_in(state), state.lanes
        self.move(self._loaded)

    def go_on_from(self, other: "Tracker") -> None:
        self.move(other._position)
        self._loaded_lanes = other._loaded_lanes

    def skip(self, batches: int) -> None:
        position = self.now()
        self._position = position._replace(to_skip=position.to_skip + batches)
        if self._loaded is position:
            self._loaded = self._position

    def start(self, setup: Setup) -> "Batches":
        self.wrapped.check_surroundings()
        position, team = self.now(), self.team
        self.move(position)
        state = self.state(position)
        if self._loaded:
            notices.log(_resume_line(state, team.world_size))
        self._loaded = None
        pins = setup.worker_options["pin_memory"] and torch.accelerator.is_available()
        batches = Batches(self, self._runner.start(state, team, setup), pins)
        self._batches = weakref.ref(batches)
        return batches

    def close(self) -> None:
        """Stop persistent workers too."""
        self._end_pass()
        self._runner.stop(persistent_too=True)

    def _end_pass(self) -> None:
        if batches := self._batches and self._batches():
            batches.close()


class Batches(Iterator[Any]):
    """The tracker holds it weakly, so the workers stop when a loop breaks."""

    def __init__(self, tracker: Tracker, epoch_pass: EpochPass, pins: bool) -> None:
        self._tracker, self._pins = tracker, pins
        self._pass: EpochPass | None = epoch_pass
        self._ended = False

    @property
    def is_open(self) -> bool:
        return self._pass is not None

    def has_next(self) -> bool:
        return not self._ended and self._advance(EpochPass.has_next)

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        batch = self._advance(EpochPass.next_batch)
        if batch is END:
            self._ended = True
            self.close()
            self._tracker._position = Position(self._tracker._position.epoch + 1)
            raise StopIteration
        return pinned(batch) if self._pins else batch

    def close(self) -> None:
        if self._pass:
            self._pass = None
            self._tracker._runner.stop()

    __del__ = close

    def _advance(self, move: Callable[[EpochPass], Result]) -> Result:
        tracker, epoch_pass = self._tracker, self._pass
        if not epoch_pass:
            raise ResumableError(
                "This iterator is spent: the loader has since failed, been iterated again, or been moved by "
                "set_epoch or load_state_dict. Call iter(loader) for a new one."
            )
        epoch_pass.position = tracker._position  # with any steps to skip
        try:
            result = move(epoch_pass)
        except BaseException:
            tracker.close()
            raise
        tracker._position = epoch_pass.position
        return result


def _resume_line(state: State, world_size: int) -> str:
    position, shards = state.position, progress_of(state)["shards"]
    return (
        f"Resuming at epoch {position.epoch}, step {position.step}, with {position.rows} rows done: "
        f"{state.shards} shards over {state.lanes} lanes on {world_size} ranks "
        f"({shards['done']} pieces done, {shards['open']} open, {shards['waiting']} waiting)."
    )
