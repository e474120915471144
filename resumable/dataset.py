"""The wrapper that makes a source resumable."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset, get_worker_info

from resumable import notices, sources
from resumable.distributed.team import Team, stated_team, team_of, whole_job
from resumable.errors import OptionError, StateMismatchError, optional_count, require_count
from resumable.order.steps import BadRow, Position
from resumable.sources.base import Options
from resumable.state import State, settings_text
from resumable.streams.guard import admit
from resumable.streams.lane import Lane, Recipe

# Slots of the shared memory through which persistent workers see the main process's choices.
_EPOCH, _CHOICES, _CHOICES_USED, _WARNED = range(4)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class ResumableDataset(IterableDataset[Any]):
    """A source, dealt to ranks and workers, whose state resumes on exactly the next row.

    >>> from datasets import Dataset
    >>> source = Dataset.from_dict({"x": range(6)}).to_iterable_dataset().shuffle(seed=0, buffer_size=4)
    >>> dataset = ResumableDataset(source)
    >>> rows = iter(dataset)
    >>> first, state = next(rows), dataset.state_dict()
    >>> resumed = ResumableDataset(source)
    >>> resumed.load_state_dict(state)
    >>> list(resumed) == list(rows)
    True
    """

    def __init__(
        self,
        source: Any,
        *,
        shuffle_buffer: int | None = None,
        seed: int | None = None,
        open_shards: int | None = None,
        snapshot: Literal["positions", "rows"] = "positions",
        max_bad_rows: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        group: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options = Options(
            optional_count("shuffle_buffer", shuffle_buffer, 0),
            optional_count("seed", seed, 0),
            optional_count("open_shards", open_shards, 1),
            cache_dir,
            _in_bytes(cache_size),
        )
        max_bad_rows = require_count("max_bad_rows", max_bad_rows, 0)
        rank, world_size = optional_count("rank", rank, 0), optional_count("world_size", world_size, 1)
        if snapshot not in ("positions", "rows"):
            raise OptionError(f'snapshot must be "positions" or "rows", not {snapshot!r}.')
        if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
            raise OptionError(f"Give rank and world_size together, with rank the smaller; not {rank} and {world_size}.")
        if group is not None and rank is not None:
            raise OptionError("Give either group, or rank and world_size.")

        self._source = sources.adapt(source, options)
        self._recipe = Recipe(self._source.plan, self._source.seed, max_bad_rows, snapshot == "rows")
        self._settings, self._snapshot = settings_text(self._source.settings), snapshot
        self._group = None if group is None else team_of(group)
        self._stated = (rank, world_size) if rank is not None and world_size else self._source.stated_ranks
        self._job_at_pickling = Team()
        self._shared = torch.zeros(4, dtype=torch.int64, device="cpu").share_memory_()
        self._slots = self._shared.numpy().data
        self._announcer = notices.Announcer()
        self._loaded: State | None = None
        self._reading: _Reading | None = None

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next pass. The epoch of a loaded state keeps its position."""
        self._slots[_EPOCH] = require_count("epoch", epoch, 0)
        self._slots[_CHOICES] += 1
        self._reading = None

    def state_dict(self) -> dict[str, Any]:
        """The position of this process's one lane. `ResumableDataLoader.state_dict` has the whole job's."""
        if self._reading and self._reading.pid == os.getpid():
            return self._reading.state().dump()
        return self._start().dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = State.parse(state_dict)
        if state.lane is None:
            raise StateMismatchError("This is the state of a whole job. Load it into a ResumableDataLoader.")
        state = state._replace(position=state.position_for(self._source.settings, self._snapshot))
        self._check_lane(state)
        self._loaded, self._reading = state, None
        if self._slots[_CHOICES] == self._slots[_CHOICES_USED]:
            self._slots[_EPOCH] = state.position.epoch
        position = state.position
        if state.lane == 0 and position.epoch == self._slots[_EPOCH]:
            notices.log(f"Resuming at epoch {position.epoch}: lane 0 of {state.lanes} has given {position.rows} rows.")

    def __iter__(self) -> Iterator[Any]:
        self._check_surroundings()
        start, self._loaded = self._start(), None
        self._reading = _Reading(self._recipe, start)
        return self._rows(self._reading)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it is told what its parent found.
        if notices.called_by_plain_trainer():
            self._check_surroundings()
        return {**vars(self), "_job_at_pickling": whole_job(), "_reading": None, "_slots": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._slots = self._shared.share_memory_().numpy().data

    def _rows(self, reading: "_Reading") -> Iterator[Any]:
        self._slots[_CHOICES_USED] = self._slots[_CHOICES]
        with closing(reading.lane.single_rows(reading.report)) as rows:
            yield from rows

    def _team(self, default: Team | None = None) -> Team:
        if self._group:
            return self._group
        default = default or whole_job()
        if get_worker_info() and not default.members:
            default = self._job_at_pickling
        return stated_team(*self._stated, default) if self._stated else default

    def _chosen_epoch(self) -> tuple[int, int]:
        """How often `set_epoch` was called, and its last argument."""
        return self._slots[_CHOICES], self._slots[_EPOCH]

    def _state(self, lanes: int, lane: int | None, position: Position) -> State:
        return State(self._settings, self._source.shards, lanes, lane, self._snapshot, position)

    def _own_lane(self) -> tuple[int, int]:
        team, worker = self._team(), get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return team.rank + team.world_size * index, team.world_size * workers

    def _check_lane(self, state: State) -> None:
        lane, lanes = self._own_lane()
        if (state.lane, state.lanes) != (lane, lanes):
            raise StateMismatchError(
                f"The state is from another rank, world size or number of workers: it holds lane {state.lane} of "
                f"{state.lanes}, and rank {self._team().rank} reads lane {lane} of {lanes} here. Save one state "
                "for each rank, or use ResumableDataLoader, whose state fits any."
            )

    def _start(self) -> State:
        epoch = self._slots[_EPOCH]
        if self._loaded and self._loaded.position.epoch == epoch:
            self._check_lane(self._loaded)
            return self._loaded._replace(snapshot=self._snapshot)
        lane, lanes = self._own_lane()
        return self._state(lanes, lane, Position(epoch))

    def _check_surroundings(self) -> None:
        """Warn of a set-up that would be wrong without any error."""
        worker = get_worker_info()
        if self._slots[_WARNED] or (worker and worker.id):
            return
        if notices.called_by_plain_trainer():
            self._slots[_WARNED] = 1
            self._announcer.warn(
                "This Trainer will not resume the data exactly. Add ResumableDataModuleMixin to the datamodule, or "
                "ResumeCallback to the Trainer's callbacks (both in resumable.lightning), and give the "
                "ResumableDataset straight to the loader."
            )
        launched = os.environ.get("RANK") == "0" and os.environ.get("WORLD_SIZE", "1") != "1"
        if launched and not self._stated and not self._team().members:
            self._slots[_WARNED] = 1
            self._announcer.warn(
                "WORLD_SIZE is set but there is no process group yet, so every process reads all the data. Start "
                "the group before iterating, or pass rank= and world_size=."
            )


class _Reading:
    """One pass of a dataset that is iterated directly, or by a loader that is not ours."""

    def __init__(self, recipe: Recipe, start: State) -> None:
        self.pid = os.getpid()
        self._start, self._position, self._limit = start, start.position, recipe.max_bad_rows
        (cursor,), (buffers,) = start.position.cursors or ("",), start.position.buffers or ((),)
        self.lane = Lane(recipe, start.position.epoch, start.lane or 0, start.lanes, cursor, buffers)

    def report(self, bad_row: BadRow) -> None:
        self._position = admit(bad_row, self._position, self._limit, notices.warn)

    def state(self) -> State:
        cursor, buffers = self.lane.cursor()
        position = self._position._replace(rows=self.lane.rows, cursors=(cursor,), buffers=(buffers,))
        return self._start._replace(position=position)


def _in_bytes(size: int | str | None) -> int | None:
    if isinstance(size, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)b?", size.lower())):
        size = int(float(match[1]) * _UNITS[match[2]])
    if size is None or (type(size) is int and size > 0):
        return size
    raise OptionError(f'cache_size must be a positive number of bytes, or a size such as "20GB"; not {size!r}.')
