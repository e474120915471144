"""The wrapper that makes a source resumable."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from resumable.errors import DataChangedError, OptionError, ResumableError, StateMismatchError
from resumable.formats.reading import parse_state
from resumable.formats.rules import order_id
from resumable.runtime.builds import DatasetArguments, OnChange, require_plain_options
from resumable.runtime.dataset_runtime import DatasetRuntime
from resumable.runtime.direct_pass import DirectPass
from resumable.runtime.distributed.group import group_of, no_process_group
from resumable.runtime.frameworks import refusing
from resumable.runtime.loading import accept
from resumable.sources.base import Options, ShardedBy, announce_epoch, length_of
from resumable.sources.iterable.own_part import OwnPart
from resumable.state.saved import Snapshot, State
from resumable.state.stock import stock_state
from resumable.storage.retry import RETRY_TIMEOUT
from resumable.streams.rows.exclusions import flattened
from resumable.support import diagnostics
from resumable.support.arguments import optional_bytes, optional_count, require_choice, require_count, require_seconds
from resumable.support.failures import scrubbed

MOST_ROWS_PEEKED = 1024


class ResumableDataset(IterableDataset[Any]):
    """Wraps a source and shards it among ranks and workers. A saved state resumes on exactly the next row.

    Args:
        source: A `datasets` IterableDataset or Dataset, a litdata or Mosaic StreamingDataset, a WebDataset, a torch
            Dataset or IterableDataset, or a `Pipeline`, as `mix` and `pack` return. The attributes, `len()` and
            `set_epoch` of your own dataset are reachable through the wrapper.
        shuffle_buffer: The rows in each lane's shuffle buffer; 0 turns shuffling off. None follows the source.
        seed: Seeds the shuffle and the RNGs of your functions. None follows the source. If the source names no seed
            either, a `ResumableDataLoader` follows its `generator` or `torch.manual_seed`.
        sharded_by: What the source divides its data among by itself: "ranks", "workers", "both" or "none". The rest is
            divided for you. None means "none", except for a torch IterableDataset, where it means what your training
            stack assumes.
        open_shards: How many shards feed a buffer at once. None follows the source, or means 10 to 20.
        snapshot: "positions" rebuilds the buffer at a resume. "rows" saves it in the state.
        max_bad_rows: How many rows that raise are skipped in an epoch, over the whole job.
        on_change: What a resume does when the state does not fit. "refuse" raises. "continue" continues from the
            same point with other lanes, weights, sources, files, exclusions or later stages.
            "restart" starts the epoch's data from its beginning.
        exclude: Rows to leave out in every epoch: the `Origin`s that `loader.origins()` returned, in any nesting of
            lists.
        verify: Refuse a source whose rows differ between ranks, lanes or runs. False trusts them and continues by
            counting rows. Files are checked either way.
        retry_timeout: The seconds for which a transient failure of a store is retried, 600 by default.
        cache_dir: Where litdata and MDS chunks are cached. None follows the source.
        cache_size: The cache's limit, in bytes or as in "20GB".
        group: The data-parallel process group or one-dimensional DeviceMesh. None means the whole job.
        rank: This process's data rank, where there is no process group.
        world_size: The number of data ranks, with `rank`.

    Examples:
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
        sharded_by: ShardedBy | None = None,
        open_shards: int | None = None,
        snapshot: Snapshot = "positions",
        max_bad_rows: int = 0,
        on_change: OnChange = "refuse",
        exclude: Iterable[Any] = (),
        verify: bool = True,
        retry_timeout: float = RETRY_TIMEOUT,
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
            require_seconds("retry_timeout", retry_timeout, zero=True),
            sharded_by=sharded_by,
        )
        if sharded_by is not None:
            require_choice("sharded_by", sharded_by, "ranks", "workers", "both", "none")
        max_bad_rows = require_count("max_bad_rows", max_bad_rows, 0)
        rank = optional_count("rank", rank, 0)
        world_size = optional_count("world_size", world_size, 1)
        require_choice("snapshot", snapshot, "positions", "rows")
        require_choice("on_change", on_change, "refuse", "continue", "restart")
        if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
            raise OptionError(f"Pass rank and world_size together, with rank the smaller; not {rank} and {world_size}.")
        if group is not None and rank is not None:
            raise OptionError("Pass either group, or rank and world_size.")

        stated = (rank, world_size) if rank is not None and world_size else None
        ranks = None if group is None else group_of(group)
        origins = list(flattened(exclude))
        self._arguments: DatasetArguments | None = DatasetArguments(
            source, options, snapshot, max_bad_rows, on_change, origins, bool(verify), ranks, stated
        )
        self._begin(self._arguments)

    def _begin(self, arguments: DatasetArguments) -> None:
        self._runtime = DatasetRuntime(arguments)
        if arguments.options.sharded_by in ("ranks", "both") and not self._runtime.plan.traits.iterates_a_class:
            self._runtime = _runtime_for_own_part(arguments)
        # A list or a table has no attributes that a worker's copy could follow, so only other sources are sent along.
        self._source = arguments.source if self._is_users(arguments.source) else None
        self._length = length_of(arguments.source)
        self._loaded: State | None = None
        self._run = self._runtime.positions.start_of(0)  # any position of this run, for the order rules that it follows
        self._reading: DirectPass | None = None

    def _is_users(self, source: Any) -> bool:
        return any(dataset is source for dataset in self._runtime.builds.fresh.source.datasets)

    def __len__(self) -> int:
        """Return the source's length. Raises a TypeError if the source has none."""
        length = self._length if self._source is None else length_of(self._source)
        if length is None:
            raise TypeError("This ResumableDataset has no len(), since its source has none.")
        return length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "_source" in vars(self):
            if self._source is not None:
                return getattr(self._source, name)
            # A method of a library's dataset, such as `map`, would return something that is no longer wrapped.
            if self._arguments and not callable(value := getattr(self._arguments.source, name, type)):
                return value
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        arguments = vars(self).get("_arguments")
        if name.startswith("_") or "_source" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        elif self._source is not None:
            setattr(self._source, name, value)
        elif arguments and hasattr(arguments.source, name):
            raise AttributeError(
                f"The {type(arguments.source).__name__} was read when it was wrapped, so setting {name!r} would have "
                "no effect. Set it first, and wrap the source again."
            )
        else:
            super().__setattr__(name, value)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. Naming the epoch of a loaded state keeps that state's position."""
        if refusal := self._runtime.refusal_of_callers():
            raise ResumableError(refusal)
        self._runtime.follow_source_epoch(self._run)
        self._runtime.choices.choose_epoch(require_count("epoch", epoch, 0))
        announce_epoch(self._runtime.builds.fresh.source.datasets, epoch)
        if self._reading and self._reading.pid == os.getpid():
            self._run = self._reading.state().position
        self._reading = None

    def state_dict(self) -> dict[str, Any]:
        """Return this process's position, for a script that iterates the dataset directly.

        Under a loader, call the loader's `state_dict` instead.
        """
        if self._runtime.choices.is_read_elsewhere:
            raise ResumableError(
                "A loader has been reading this dataset, and the dataset's own state_dict() does not follow that, so a "
                "resume would start the epoch again. Save loader.state_dict() of a ResumableDataLoader or a "
                "StatefulDataLoader. The resumable trainers and the Lightning mixin save it themselves."
            )
        if self._reading and self._reading.pid == os.getpid():
            return self._reading.state().dump()
        self._runtime.follow_source_epoch(self._run)
        return self._start().dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a state that `state_dict` returned on the same rank and worker."""
        if stock := stock_state(state_dict):
            return self.set_epoch(self._runtime.positions.adopt(stock).epoch)
        runtime = self._runtime
        state = parse_state(state_dict)
        if state.lane is None:
            raise StateMismatchError("This is the state of a whole job. Load it into a ResumableDataLoader.")
        position = accept(runtime, state)
        self._check_lane(state)
        if runtime.positions.needs_change(position, 1):
            if state.lanes > 1:
                raise StateMismatchError(
                    'The state does not fit this dataset, and on_change="continue" needs the state of a whole job. '
                    "Use ResumableDataLoader, or build the dataset as it was."
                )
            position = runtime.positions.apply_change(position, 1)
        self._loaded = state._replace(position=position)
        self._run = position
        self._reading = None
        runtime.has_unread_state = True
        runtime.choices.note_loaded_order(order_id(position.layout.value))
        runtime.choices.set_loaded_epoch(position.epoch)
        if state.lane == 0 and position.epoch == runtime.choices.epoch:
            diagnostics.log(
                f"Resuming at epoch {position.epoch}: lane 0 of {state.lanes} has given {position.rows} rows."
            )

    def __iter__(self) -> Iterator[Any]:
        if refusal := self._runtime.refusal_of_callers():
            return refusing(refusal)
        self._runtime.check_before_pass(self._run)
        if self._reading and self._reading.pid == os.getpid():
            self._run = self._reading.state().position
        self._run = self._runtime.in_loaded_run(self._run)
        self._runtime.follow_source_epoch(self._run)
        self._runtime.has_unread_state = False
        self._runtime.choices.note_reader(is_elsewhere=get_worker_info() is not None)
        start = self._start()
        self._loaded = None
        if self._runtime.choices.count or self._runtime.starts_with_set_epoch:  # a persistent worker missed the call
            announce_epoch(self._runtime.builds.fresh.source.datasets, start.position.epoch)
        is_scheduled = any(recipe.later for recipe in start.position.layout.value.recipes.values())
        if is_scheduled and start.position.epoch and (start.lanes > 1 or get_worker_info()):
            raise ResumableError(
                "A Schedule continues from what the whole job yielded in the epochs before, which only a "
                "ResumableDataLoader knows. Use that in place of this loader."
            )
        start = start._replace(position=self._runtime.positions.with_sizes(start.position, start.lanes))
        self._reading = DirectPass(self._runtime.positions.spec_at(start.position), start)
        if self._runtime.lacks_process_group:
            return self._peeked_rows(self._reading)
        return self._rows(self._reading)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reading": None, "_arguments": None}

    def _rows(self, reading: DirectPass) -> Iterator[Any]:
        runtime = self._runtime
        start = reading.state()
        runtime.choices.note_pass_began()
        try:
            with closing(reading.lane.single_rows(reading.report)) as rows:
                yield from rows
        except DataChangedError as error:
            # The other lanes would not know of it, so only a job of one lane can follow on_change now.
            if (
                not runtime.positions.can_get_past(error)
                or start.lanes > 1
                or start.position.rows != reading.state().position.rows
            ):
                raise
            start = start._replace(position=runtime.positions.get_past(error, start.position, 1))
            self._reading = DirectPass(runtime.positions.spec_at(start.position), start)
            yield from self._rows(self._reading)
        except Exception as error:
            raise scrubbed(error)  # noqa: B904 (a stand-in must not show the error that it replaces)

    def _peeked_rows(self, reading: DirectPass) -> Iterator[Any]:
        """Yield the first rows without a process group. Reading more than that counts as training, and raises."""
        self._reading = None
        yield from islice(self._rows(reading), MOST_ROWS_PEEKED)
        raise no_process_group()

    def _own_lane(self) -> tuple[int, int]:
        group = self._runtime.group()
        worker = get_worker_info()
        index, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return group.rank + group.world_size * index, group.world_size * workers

    def _check_lane(self, state: State) -> None:
        lane, lanes = self._own_lane()
        if (state.lane, state.lanes) != (lane, lanes):
            raise StateMismatchError(
                f"The state is from another rank, world size or number of workers: it contains lane {state.lane} of "
                f"{state.lanes}, and rank {self._runtime.group().rank} reads lane {lane} of {lanes} here. Save one "
                "state for each rank, or use ResumableDataLoader, whose state fits any."
            )

    def _start(self) -> State:
        runtime = self._runtime
        if self._loaded and self._loaded.position.epoch == runtime.choices.epoch:
            self._check_lane(self._loaded)
            return self._loaded._replace(snapshot=runtime.snapshot)
        lane, lanes = self._own_lane()
        return State(runtime.positions.start_of(runtime.choices.epoch, self._run), lanes, lane, runtime.snapshot)


def _runtime_for_own_part(arguments: DatasetArguments) -> DatasetRuntime:
    """Build the runtime for a source that contains only this rank's data.

    The source is read as a stateful `IterableDataset` that shards by rank and worker.
    """
    require_plain_options(arguments, "sharded_by=")
    part = ResumableDataset.__new__(ResumableDataset)
    options = replace(arguments.options, sharded_by=None)
    part._arguments = arguments._replace(options=options, group=None, stated_ranks=(0, 1))
    part._begin(part._arguments)
    runtime = DatasetRuntime(arguments._replace(source=OwnPart(part), options=Options(sharded_by="both")))
    runtime.starts_with_set_epoch = True
    return runtime


def runtime_of(dataset: ResumableDataset) -> DatasetRuntime:
    return dataset._runtime


def users_dataset(dataset: Any) -> Any:
    """Return the user's dataset object behind a wrapper, or None if it has none. Other values pass through."""
    return dataset._source if isinstance(dataset, ResumableDataset) else dataset


def arguments_of(dataset: ResumableDataset) -> DatasetArguments:
    if not dataset._arguments:
        raise OptionError("This needs the ResumableDataset as it was built, and not a copy of it. Build it here.")
    return dataset._arguments


def rebuilt(dataset: ResumableDataset, **changes: Any) -> ResumableDataset:
    """Return a copy of the dataset with other values for some of its `DatasetArguments`."""
    other = copy.copy(dataset)
    other._arguments = arguments_of(dataset)._replace(**changes)
    other._begin(other._arguments)
    return other


def undivided(dataset: ResumableDataset, **changes: Any) -> ResumableDataset:
    """Like `rebuilt`, but every rank reads the whole copy."""
    return rebuilt(dataset, group=None, stated_ranks=(0, 1), **changes)
