"""The loader whose state, on any rank, is the whole job's."""

import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import notices
from resumable.dataset import ResumableDataset
from resumable.distributed.team import Team
from resumable.engine.epoch_pass import END, EpochPass
from resumable.engine.parcels import pinned
from resumable.engine.runner import Runner, Setup
from resumable.errors import OptionError, ResumableError, StateMismatchError, optional_count, require_count
from resumable.order.steps import LastStep, Position, count_steps
from resumable.progress import progress_of
from resumable.state import MOST_LANES, State
from resumable.streams.lane import Batching

SYNC_TIMEOUT = 1800.0
GATHER_BYTES = 1 << 30

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class ResumableDataLoader(StatefulDataLoader[Any]):
    """A StatefulDataLoader whose ranks finish together, and whose state fits any ranks and workers.

    >>> from datasets import Dataset
    >>> def make():
    ...     return ResumableDataLoader(ResumableDataset(Dataset.from_dict({"x": range(6)})), batch_size=2)
    >>> loader, resumed = make(), make()
    >>> next(iter(loader))
    {'x': tensor([0, 1])}
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed)
    [{'x': tensor([2, 3])}, {'x': tensor([4, 5])}]
    """

    dataset: ResumableDataset

    def __init__(
        self,
        dataset: ResumableDataset,
        *args: Any,
        lanes: int | None = None,
        last_step: LastStep | None = None,
        sync_timeout: float = SYNC_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        if not isinstance(dataset, ResumableDataset):
            raise OptionError(f"Wrap the {type(dataset).__name__} first: ResumableDataLoader(ResumableDataset(...)).")
        if type(dataset).__iter__ is not ResumableDataset.__iter__:
            raise OptionError(f"{type(dataset).__name__} overrides __iter__, which would never run. Use a map instead.")
        lanes = optional_count("lanes", lanes, 1)
        if lanes and lanes > MOST_LANES:
            raise OptionError(f"lanes must be at most {MOST_LANES}, not {lanes}. One a worker is enough.")
        if last_step not in (None, "pad", "drop", "uneven"):
            raise OptionError(f'last_step must be "pad", "drop" or "uneven", not {last_step!r}.')
        if not isinstance(sync_timeout, int | float) or not 0 < sync_timeout < math.inf:
            raise OptionError(f"sync_timeout must be a positive number of seconds, not {sync_timeout!r}.")
        with notices.Collector():  # its warnings would come from every rank; those that matter come again
            super().__init__(dataset, *args, **kwargs)
        self.lanes = lanes
        self.last_step: LastStep = last_step or ("drop" if self.drop_last else "pad")
        self.sync_timeout = sync_timeout
        self._runner = Runner(sync_timeout, dataset._announcer)
        self._default_team: Team | None = None
        self._position = Position()
        self._loaded: Position | None = None  # until the next `iter`
        self._loaded_lanes: int | None = None
        self._choices_seen = 0
        self._batches: weakref.ref[_Batches] | None = None

    @classmethod
    def _like(cls, loader: DataLoader[Any], last_step: LastStep | None = None) -> "ResumableDataLoader":
        if isinstance(loader, cls):
            return loader
        if type(loader).__iter__ not in (DataLoader.__iter__, StatefulDataLoader.__iter__):
            raise OptionError(
                f"{type(loader).__name__} overrides __iter__, which would never run. Use a plain DataLoader."
            )
        names = ("dataset", "batch_size", "drop_last", "collate_fn", *_WORKER_OPTIONS)
        return cls(**{name: getattr(loader, name) for name in names}, last_step=last_step)

    @property
    def epoch(self) -> int:
        return self._now().epoch

    @property
    def step(self) -> int:
        """The steps given or skipped in this epoch."""
        position = self._now()
        return position.step + -(-position.to_skip // self._team().world_size)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Right after a load, the loaded epoch keeps its position."""
        epoch = require_count("epoch", epoch, 0)
        self._choices_seen = self.dataset._chosen_epoch()[0]
        self._move(self._loaded if self._loaded and self._loaded.epoch == epoch else Position(epoch))

    def skip_steps(self, n: int) -> None:
        """Move past the next `n` steps, at most to the epoch's end. Call it on every rank."""
        n = require_count("n", n, 0)
        position = self._now()
        self._position = position._replace(to_skip=position.to_skip + n * self._team().world_size)
        if self._loaded is position:
            self._loaded = self._position

    def progress(self) -> dict[str, Any]:
        """The job's epoch, step, rows, shards, sources, skipped rows and lanes, as plain data."""
        return {**progress_of(self._state(self._now())), "step": self.step}

    def state_dict(self) -> dict[str, Any]:
        """The whole job's state. It communicates with nobody, so one rank may call it alone."""
        return self._state(self._now()).dump()

    def gather_state_dict(self, max_bytes: int = GATHER_BYTES) -> dict[str, Any]:
        """The state with every rank's buffered rows, for `snapshot="rows"`. Call it on every rank."""
        return self._state(self._with_all_buffers(self._now(), max_bytes)).dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = State.parse(state_dict)
        if state.lane is not None:
            raise StateMismatchError(
                f"This state holds only lane {state.lane} of {state.lanes}, and not a whole job. Load it into "
                "the ResumableDataset that it came from."
            )
        self._loaded = state.position_for(self.dataset._source.settings, self.dataset._snapshot)
        self._loaded_lanes = state.lanes
        self._choices_seen = self.dataset._chosen_epoch()[0]
        self._move(self._loaded)

    def __len__(self) -> int:
        recipe, team, lanes = self.dataset._recipe, self._team(), self._lane_count(self._now())
        batches = []
        for lane in range(lanes):
            rows = recipe.plan.count(lane, lanes)
            if rows is None or recipe.max_bad_rows:
                raise TypeError("This loader has no length: its rows are not counted, or may be dropped.")
            whole, rest = divmod(rows, self.batch_size or 1)
            batches.append(whole + bool(rest and not self.drop_last))
        return count_steps(batches, team.world_size, team.rank, self.last_step)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "_Batches":
        self.dataset._check_surroundings()
        position, team = self._now(), self._team()
        self._move(position)
        state = self._state(position)
        if self._loaded:
            notices.log(_resume_line(state, team.world_size))
        self._loaded = None
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
        # Without a generator of its own, a DataLoader draws from the training process's.
        options["generator"] = self.generator or torch.Generator()
        options["timeout"] = self.timeout or max(self.sync_timeout, SYNC_TIMEOUT)
        batching = Batching(self.batch_size, self.drop_last, self.collate_fn)
        setup = Setup(self.dataset._recipe, batching, self.last_step, options)
        batches = _Batches(self, self._runner.start(state, team, setup))
        self._batches = weakref.ref(batches)
        return batches

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": None}

    def _team(self) -> Team:
        return self.dataset._team(self._default_team)

    def _now(self) -> Position:
        choices, epoch = self.dataset._chosen_epoch()
        if choices != self._choices_seen:
            self.set_epoch(epoch)
        return self._position

    def _move(self, position: Position) -> None:
        if batches := self._batches and self._batches():
            batches.close()
        self._position = position

    def _lane_count(self, position: Position) -> int:
        known = len(position.cursors) or self.lanes or self._loaded_lanes
        return known or self._team().world_size * max(1, self.num_workers)

    def _state(self, position: Position) -> State:
        return self.dataset._state(self._lane_count(position), None, position)

    def _with_all_buffers(self, position: Position, max_bytes: int = GATHER_BYTES) -> Position:
        if self.dataset._snapshot != "rows":
            return position
        return self._runner.with_all_buffers(position, self._team(), max_bytes)

    def _close(self) -> None:
        self._move(self._position)
        self._runner.stop(persistent_too=True)


class _Batches(Iterator[Any]):
    """The loader holds it weakly, so the workers stop when a loop breaks."""

    def __init__(self, loader: ResumableDataLoader, epoch_pass: EpochPass) -> None:
        self._loader = loader
        self._pass: EpochPass | None = epoch_pass
        self._ended = False
        self._pins = loader.pin_memory and torch.accelerator.is_available()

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
            self._loader._move(Position(self._loader._position.epoch + 1))
            raise StopIteration
        return pinned(batch) if self._pins else batch

    def close(self) -> None:
        if self._pass:
            self._pass = None
            self._loader._runner.stop()

    __del__ = close

    def _advance(self, move: Any) -> Any:
        loader, epoch_pass = self._loader, self._pass
        if not epoch_pass:
            raise ResumableError(
                "This iterator is spent: the loader has since failed, been iterated again, or been moved by "
                "set_epoch or load_state_dict. Call iter(loader) for a new one."
            )
        epoch_pass.position = loader._position  # with any steps to skip
        try:
            result = move(epoch_pass)
        except BaseException:
            loader._close()
            raise
        loader._position = epoch_pass.position
        return result


def _resume_line(state: State, world_size: int) -> str:
    position, shards = state.position, progress_of(state)["shards"]
    return (
        f"Resuming at epoch {position.epoch}, step {position.step}, with {position.rows} rows done: "
        f"{state.shards} shards over {state.lanes} lanes on {world_size} ranks "
        f"({shards['done']} pieces done, {shards['open']} open, {shards['waiting']} waiting)."
    )
