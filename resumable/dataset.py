"""The wrapper that makes a source resumable."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Literal

from torch.utils.data import IterableDataset, get_worker_info

from resumable import notices, sources
from resumable.arguments import optional_bytes, optional_count, require_count
from resumable.distributed.team import team_of
from resumable.errors import OptionError, StateMismatchError
from resumable.order.steps import BadRow, Position
from resumable.sources.base import Options
from resumable.state import State
from resumable.streams.guard import admit
from resumable.streams.lane import Lane, Recipe
from resumable.wrapped import Wrapped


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
            optional_bytes("cache_size", cache_size),
        )
        max_bad_rows = require_count("max_bad_rows", max_bad_rows, 0)
        rank, world_size = optional_count("rank", rank, 0), optional_count("world_size", world_size, 1)
        if snapshot not in ("positions", "rows"):
            raise OptionError(f'snapshot must be "positions" or "rows", not {snapshot!r}.')
        if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
            raise OptionError(f"Give rank and world_size together, with rank the smaller; not {rank} and {world_size}.")
        if group is not None and rank is not None:
            raise OptionError("Give either group, or rank and world_size.")

        stated = (rank, world_size) if rank is not None and world_size else None
        team = None if group is None else team_of(group)
        self._wrapped = Wrapped(sources.adapt(source, options), snapshot, max_bad_rows, team, stated)
        self._loaded: State | None = None
        self._reading: _Reading | None = None

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch of the next pass. The epoch of a loaded state keeps its position."""
        self._wrapped.choose_epoch(require_count("epoch", epoch, 0))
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
        state = state._replace(position=self._wrapped.position_in(state))
        self._check_lane(state)
        self._loaded, self._reading = state, None
        position = state.position
        self._wrapped.suggest_epoch(position.epoch)
        if state.lane == 0 and position.epoch == self._wrapped.epoch:
            notices.log(f"Resuming at epoch {position.epoch}: lane 0 of {state.lanes} has given {position.rows} rows.")

    def __iter__(self) -> Iterator[Any]:
        self._wrapped.check_surroundings()
        start, self._loaded = self._start(), None
        self._reading = _Reading(self._wrapped.recipe, start)
        return self._rows(self._reading)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reading": None}

    def _rows(self, reading: "_Reading") -> Iterator[Any]:
        self._wrapped.use_choice()
        with closing(reading.lane.single_rows(reading.report)) as rows:
            yield from rows

    def _own_lane(self) -> tuple[int, int]:
        team, worker = self._wrapped.team(), get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return team.rank + team.world_size * index, team.world_size * workers

    def _check_lane(self, state: State) -> None:
        lane, lanes = self._own_lane()
        if (state.lane, state.lanes) != (lane, lanes):
            raise StateMismatchError(
                f"The state is from another rank, world size or number of workers: it holds lane {state.lane} of "
                f"{state.lanes}, and rank {self._wrapped.team().rank} reads lane {lane} of {lanes} here. Save one "
                "state for each rank, or use ResumableDataLoader, whose state fits any."
            )

    def _start(self) -> State:
        epoch = self._wrapped.epoch
        if self._loaded and self._loaded.position.epoch == epoch:
            self._check_lane(self._loaded)
            return self._loaded._replace(snapshot=self._wrapped.snapshot)
        lane, lanes = self._own_lane()
        return self._wrapped.state(lanes, lane, Position(epoch))


def wrapped_of(dataset: ResumableDataset) -> Wrapped:
    return dataset._wrapped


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
