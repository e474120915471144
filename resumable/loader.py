"""`ResumableDataLoader`, whose state on any rank is the state of the whole job."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable.dataset import ResumableDataset, runtime_of
from resumable.errors import OptionError, ResumableError, StateMismatchError
from resumable.formats.reading import parse_state
from resumable.order.steps import LastStep
from resumable.reading import reading_of
from resumable.runtime.batches import Batches
from resumable.runtime.class_control import ClassControl
from resumable.runtime.control import GATHER_BYTES, LoaderControl, PassSettings
from resumable.runtime.estimate import MOST_FOOTERS_WHEN_QUICK, Estimate, StepShape, estimate, estimate_by_length
from resumable.runtime.frameworks import offer_members_to_fabric, refuse_sharded_fabric_save, refusing
from resumable.runtime.options import LoaderOptions
from resumable.runtime.sampled.control import SampledControl
from resumable.runtime.workers.jobs import run_jobs
from resumable.runtime.workers.pool import WORKER_OPTIONS
from resumable.state.ahead import Ticket
from resumable.state.progress import Progress, progress_of
from resumable.state.saved import MOST_LANES, SAVED_ALONE, Position, State
from resumable.state.stock import stock_state
from resumable.streams.lane import Batching, PipelineSpec
from resumable.streams.rows.origins import Origin
from resumable.support import diagnostics
from resumable.support.arguments import optional_count, require_choice, require_count, require_seconds, require_weights
from resumable.support.torch_internals import can_pin

SYNC_TIMEOUT = 1800.0
_TORCH_SIGNATURE = inspect.signature(DataLoader)


class ResumableDataLoader(StatefulDataLoader[Any]):  # type: ignore[misc]
    """A DataLoader that resumes on exactly the next batch, from the state of any one rank.

    It takes any dataset, and all the arguments of torch's DataLoader. `len(loader)` is this rank's steps in an
    undisturbed epoch. It raises a TypeError where rows are not counted, or may be dropped.

    Args:
        dataset: A map-style dataset, an IterableDataset, or any source of a `ResumableDataset`. Each `iter()` starts
            a new pass, as in torch. Wrap it in a `ResumableDataset` to set options. The loader then divides it among
            the ranks unless it has a sampler, and continues the pass after a `break`.
        *args: As for torch's DataLoader, beginning with `batch_size`.
        lanes: The number of independent streams, which fixes the order. None means one for each worker of the job,
            or as many as a loaded state has. It has no effect on a sampler's order.
        last_step: What an epoch's last step does when it has too few batches for all ranks: "pad" repeats some,
            "drop" leaves it out, and "uneven" leaves some ranks without a batch. None means "pad", or "drop" with
            `drop_last`.
        sync_timeout: The seconds that a rank waits for the others, 1800 by default.
        seed_steps: Before each batch is trained on, seed `random`, NumPy and torch from the seed, the epoch, the
            step and the data rank. Dropout is then reproducible after a resume.
        auto_ack: With False, a batch counts as consumed only after `ack`. Use it if anything fetches ahead of the
            loop.
        **kwargs: As for torch's DataLoader. Batches are always in order, whatever `in_order` says. `timeout`
            also bounds a call on the threads of a `map`. Its default is the largest of 1800 s, `sync_timeout` and
            twice the dataset's `retry_timeout`.

    Examples:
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

    dataset: Any

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        lanes: int | None = None,
        last_step: LastStep | None = None,
        sync_timeout: float = SYNC_TIMEOUT,
        seed_steps: bool = False,
        auto_ack: bool = True,
        **kwargs: Any,
    ) -> None:
        lanes = optional_count("lanes", lanes, 1)
        if lanes and lanes > MOST_LANES:
            raise OptionError(f"lanes must be at most {MOST_LANES}, not {lanes}. One a worker is enough.")
        if last_step is not None:
            require_choice("last_step", last_step, "pad", "drop", "uneven")
        require_seconds("sync_timeout", sync_timeout)
        kwargs.pop("snapshot_every_n_steps", None)  # a StatefulDataLoader's, which has a state at every step here
        arguments = _TORCH_SIGNATURE.bind(dataset, *args, **kwargs).arguments
        reading = reading_of(arguments)
        with diagnostics.Collector():  # its warnings would come from every rank; those that matter come again
            DataLoader.__init__(self, **reading.torch_arguments)
        object.__setattr__(self, "dataset", dataset)
        self.last_step: LastStep = last_step or ("drop" if self.drop_last else "pad")
        self._has_chosen_last_step = last_step is not None
        self.lanes = lanes
        self.sync_timeout = sync_timeout
        self.seed_steps = bool(seed_steps)
        self.auto_ack = bool(auto_ack)
        self._was_measured = False
        self._wrapped = reading.wrapped
        options = LoaderOptions(**{name: getattr(self, name) for name in LoaderOptions._fields})
        self._control = reading.control(runtime_of(reading.wrapped), options)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning and Fabric rebuild a loader from its `__dict__`, so the options cannot be properties.
        is_built = hasattr(self, "_control")
        if is_built and name in ("lanes", "sync_timeout"):
            raise AttributeError(f"{name} cannot be set on an existing loader. Pass it to the constructor.")
        if name == "last_step":
            require_choice("last_step", value, "pad", "drop", "uneven")
            self._has_chosen_last_step = True
        super().__setattr__(name, value)
        if is_built and name in ("seed_steps", "auto_ack", "num_workers", "prefetch_factor", "generator"):
            self._control.set_option(name, value)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._control.epoch_and_step[0]

    @property
    def step(self) -> int:
        """The steps yielded or skipped in this epoch."""
        return self._control.epoch_and_step[1]

    @property
    def ticket(self) -> Ticket:
        """Identifies the latest batch, for `ack` and `origins`. It is the pair of the batch's epoch and step."""
        if not self._control.ticket:
            raise ResumableError("This loader has yielded no batch yet. Ask for its ticket or its origins() after one.")
        return self._control.ticket

    @property
    def source_names(self) -> list[str]:
        """The names of the outermost mixture's sources. A source keeps its index in `pack(source_ids=True)`."""
        return self._control.source_names

    @property
    def is_padding(self) -> bool:
        """Whether the latest batch only repeats another to fill the last step. Leave it out of your metrics."""
        return self._control.last is not None and not self._control.own_rows

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Right after a load, the loaded epoch keeps its position.

        It also calls `set_epoch` on your dataset and sampler if they have it, now and before each later pass.
        """
        self._control.set_epoch(require_count("epoch", epoch, 0))
        self._control.announce_epochs()

    def skip_steps(self, n: int) -> None:
        """Move past the next `n` steps, at most to the epoch's end. Call it on every rank."""
        self._control.skip(require_count("n", n, 0) * self._control.group.world_size)

    def ack(self, ticket: Ticket | None = None) -> None:
        """Mark a batch as trained on, for a loader with `auto_ack=False`. Any thread may call it.

        Args:
            ticket: What `loader.ticket` was for that batch. None means the oldest unacknowledged batch.

        Examples:
            >>> def make():
            ...     return ResumableDataLoader(ResumableDataset(range(4)), batch_size=None, auto_ack=False)
            >>> loader, resumed = make(), make()
            >>> tickets = [loader.ticket for _ in loader]
            >>> loader.ack(), loader.ack(tickets[2])
            (None, None)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> list(resumed)
            [1, 3]
        """
        if self.auto_ack:
            raise OptionError("This loader counts each batch as it yields it. To use ack(), pass auto_ack=False.")
        self._control.acknowledge(ticket)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Replace the weights or the schedule of the outermost mixture. Call it on every rank, at the same step.

        The new weights apply from the next step, apart from what a packer has already read. The state keeps them. If
        another thread fetches the batches, they apply from the first step that no rank has begun to fetch.

        Args:
            weights: A share for each source, in any scale. A source with weight 0 keeps its position.

        Examples:
            >>> from resumable import mix
            >>> loader = ResumableDataLoader(ResumableDataset(mix({"a": ["a"] * 9, "b": ["b"] * 9})), batch_size=4)
            >>> batches = iter(loader)
            >>> next(batches), loader.set_weights({"a": 0, "b": 1}), next(batches)
            (['a', 'b', 'a', 'b'], None, ['b', 'b', 'b', 'b'])
        """
        self._control.set_weights(require_weights(weights))

    def metrics(self) -> dict[str, float]:
        """Return this epoch's metrics for a logger, as a flat dict of numbers. No other rank is involved.

        `data/waiting` is the share of the time since the first pass that this rank has spent waiting for batches.

        Examples:
            >>> from resumable import mix
            >>> loader = ResumableDataLoader(ResumableDataset(mix({"web": range(9), "code": range(9)})), batch_size=4)
            >>> batch = next(iter(loader))
            >>> loader.metrics()["data/web/share"]
            0.5
        """
        return self._control.metrics()

    def progress(self) -> Progress:
        """Return the job's progress as plain data. Between two epochs, it describes the finished epoch.

        Examples:
            >>> loader = ResumableDataLoader(ResumableDataset(range(8)), batch_size=2)
            >>> [loader.progress()["fraction"] for batch in loader]
            [0.25, 0.5, 0.75, 1.0]
        """
        return {**progress_of(self._state()), "step": self.step}

    def estimate(self, steps: int | None = None) -> Estimate:
        """Estimate this rank's `steps` in an epoch, and the `passes` over each of the `sources`.

        The key `exact` says whether the steps are exact. If metadata does not count the rows, the pipeline runs on a
        sample of each source. The call does not move the loader or involve other ranks. Every rank gets the same
        passes.

        Args:
            steps: Count the passes over this many steps from the current epoch's start, instead of over one epoch.

        Examples:
            >>> from resumable import mix
            >>> data = mix({"web": range(900), "wiki": range(50)}, {"web": 9, "wiki": 1}, until="all")
            >>> ResumableDataLoader(ResumableDataset(data), batch_size=10).estimate()
            {'steps': 100, 'exact': True, 'sources': {'web': {'passes': 1.0}, 'wiki': {'passes': 2.0}}}
        """
        # The Hub limits the requests of an account.
        most_footers = MOST_FOOTERS_WHEN_QUICK if self._control.runtime.own_layout.hub_files else math.inf
        return self._estimate(None, optional_count("steps", steps, 0), most_footers)

    def profile(self) -> dict[str, float]:
        """Return the seconds that this rank and its workers have spent in each stage, with the largest first.

        Your functions are listed by their names. `waiting` is how long the loop has waited for its batches.

        Examples:
            >>> loader = ResumableDataLoader(ResumableDataset(range(8)), batch_size=2)
            >>> len(list(loader)), sorted(loader.profile())
            (4, ['collating', 'reading', 'waiting'])
        """
        return dict(sorted(self._control.seconds.items(), key=lambda item: -item[1]))

    def origins(self, ticket: Ticket | None = None) -> list[tuple[Origin, ...]]:
        """Return, for each row of the latest batch, the raw rows that it was made from.

        A packed row has several origins. If a batched stage hides which row became which, each row lists all
        candidates.

        Args:
            ticket: Describe this unacknowledged batch instead of the latest one.

        Examples:
            >>> loader = ResumableDataLoader(ResumableDataset([10, 11, 12]), batch_size=2)
            >>> [loader.origins() for batch in loader][-1]
            [(Origin(source=None, shard='dataset', row=2, offset=None),)]
        """
        control = self._control
        is_last = (ticket is None and self.ticket) or ticket == control.ticket
        origins = control.last.origins if is_last and control.last else control.acknowledgements.origins(ticket)
        assert origins
        return control.runtime.positions.spec_at(control.current_position()).names.origins(
            origins, self.batch_size is not None
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the whole job. No other rank is involved, so one rank may call it alone."""
        refuse_sharded_fabric_save()
        return self._control.public_state_dict()

    def gather_state_dict(self, max_bytes: int = GATHER_BYTES) -> dict[str, Any]:
        """Return the state with every rank's buffered rows, for `snapshot="rows"`. Call it on every rank.

        Args:
            max_bytes: Raise an error if the rows take more bytes than this. The default is 1 GiB.
        """
        control = self._control
        return control.state(control.with_all_buffers(control.position_to_save(), max_bytes)).dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a state that `state_dict` returned. Load the same state on every rank."""
        # `torch.distributed.checkpoint` fills the dict that it was passed, with each key from any one rank.
        by_key = state_dict is self._control.handed_out
        if stock := stock_state(state_dict):
            return self._control.adopt(stock)
        state = parse_state(state_dict, by_key)
        if state.lane is not None:
            raise StateMismatchError(
                f"This state contains only lane {state.lane} of {state.lanes}, and not a whole job. Load it into "
                "the ResumableDataset that it came from."
            )
        return self._control.load(state, may_lack_rows=by_key or SAVED_ALONE in state_dict)

    def __getattribute__(self, name: str) -> Any:
        if name == "__dict__":
            offer_members_to_fabric(self, self._epoch_of_next_pass)
        return super().__getattribute__(name)

    def __len__(self) -> int:
        steps = self._control.epoch_steps(self.drop_last, self.last_step)
        self._was_measured = True
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Batches:
        return self._iterate(self.last_step)

    def _iterate(self, last_step: LastStep) -> Batches:
        if refusal := self._control.runtime.refusal_of_callers():
            return cast(Batches, refusing(refusal))
        with self._control.moving:
            return self._start_pass(last_step)

    def _start_pass(self, last_step: LastStep) -> Batches:
        self._control.end_pass()
        self._control.return_to_waiting_batches()
        if not is_wrapped(self) and not self._control.is_saved_by_trainer:
            self._control.leave_unfinished_pass()
        options = worker_options(self)
        options["pin_memory"] = pins = self.pin_memory and can_pin()
        options["timeout"] = self._batching().timeout
        self._control.start(PassSettings(self._batching(), last_step, options))
        return Batches(self._control, pins)

    def _epoch_of_next_pass(self) -> int:
        return self.epoch + (not is_wrapped(self) and self._control.has_unfinished_pass())

    def _batching(self) -> Batching:
        retry_timeout = self._control.runtime.positions.spec_at(self._control.current_position()).retry_timeout
        timeout = self.timeout or max(self.sync_timeout, SYNC_TIMEOUT, 2 * retry_timeout)
        return Batching(self.batch_size, self.drop_last, self.collate_fn, timeout, self.worker_init_fn)

    def _estimate(self, epoch: int | None, steps: int | None, most_footers: float = math.inf) -> Estimate:
        if isinstance(self._control, SampledControl | ClassControl):
            return estimate_by_length(self, isinstance(self._control, SampledControl), steps)
        spec, start, shape = epoch_to_estimate(self, epoch)
        job = partial(estimate, spec, start, shape, steps, most_footers)
        if spec.plan.count(0, 1) is not None:  # no row has to be read
            return job()
        return run_jobs(spec.datasets, worker_options(self), [job])[0]

    def _state(self) -> State:
        return self._control.state(self._control.current_position())


def control_of(loader: ResumableDataLoader) -> LoaderControl:
    return loader._control


def wrapped_dataset(loader: ResumableDataLoader) -> ResumableDataset:
    """Return the dataset that the loader reads. It differs from `loader.dataset` if that was wrapped or shuffled."""
    return loader._wrapped


def is_wrapped(loader: Any) -> bool:
    """Whether the user has passed a `ResumableDataset` to this loader."""
    return isinstance(getattr(loader, "dataset", None), ResumableDataset)


def epoch_to_estimate(
    loader: ResumableDataLoader, epoch: int | None = None
) -> tuple[PipelineSpec, Position, StepShape]:
    return loader._control.epoch_to_estimate(loader._batching(), loader.last_step, epoch)


def replace_dataset(loader: ResumableDataLoader, dataset: ResumableDataset) -> None:
    """Make the loader read another wrapper of the same source. `loader.dataset` stays what the user passed."""
    loader._wrapped = dataset
    loader._control.replace_dataset(runtime_of(dataset))


def has_chosen_last_step(loader: ResumableDataLoader) -> bool:
    """Whether the user has set `last_step`."""
    return loader._has_chosen_last_step


def was_measured(loader: ResumableDataLoader) -> bool:
    """Whether `len(loader)` has been called."""
    return loader._was_measured


def worker_options(loader: ResumableDataLoader) -> dict[str, Any]:
    """Return the `DataLoader` arguments that configure the loader's workers."""
    return {name: getattr(loader, name) for name in WORKER_OPTIONS}


def estimate_epoch(loader: ResumableDataLoader, epoch: int) -> Estimate:
    """Estimate a whole epoch, whatever the loader's position is."""
    return loader._estimate(epoch, None)


def iterate(loader: ResumableDataLoader, last_step: LastStep) -> Batches:
    """Start a pass with another `last_step` than the loader's own."""
    return loader._iterate(last_step)
