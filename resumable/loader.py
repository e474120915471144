"""The loader whose state, on any rank, is the whole job's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import notices
from resumable.arguments import optional_count, require_count
from resumable.dataset import ResumableDataset, wrapped_of
from resumable.engine.runner import Setup
from resumable.engine.tracker import GATHER_BYTES, Batches, Tracker
from resumable.engine.workers import WORKER_OPTIONS
from resumable.errors import OptionError, StateMismatchError
from resumable.order.steps import LastStep, count_steps
from resumable.progress import progress_of
from resumable.state import MOST_LANES, State
from resumable.streams.lane import Batching

SYNC_TIMEOUT = 1800.0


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
        self._tracker = Tracker(wrapped_of(dataset), lanes, self.num_workers, sync_timeout)

    @property
    def epoch(self) -> int:
        return self._tracker.now().epoch

    @property
    def step(self) -> int:
        """The steps given or skipped in this epoch."""
        position = self._tracker.now()
        return position.step + -(-position.to_skip // self._tracker.team.world_size)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Right after a load, the loaded epoch keeps its position."""
        self._tracker.set_epoch(require_count("epoch", epoch, 0))

    def skip_steps(self, n: int) -> None:
        """Move past the next `n` steps, at most to the epoch's end. Call it on every rank."""
        self._tracker.skip(require_count("n", n, 0) * self._tracker.team.world_size)

    def progress(self) -> dict[str, Any]:
        """The job's epoch, step, rows, shards, sources, skipped rows and lanes, as plain data."""
        return {**progress_of(self._state()), "step": self.step}

    def state_dict(self) -> dict[str, Any]:
        """The whole job's state. It communicates with nobody, so one rank may call it alone."""
        return self._state().dump()

    def gather_state_dict(self, max_bytes: int = GATHER_BYTES) -> dict[str, Any]:
        """The state with every rank's buffered rows, for `snapshot="rows"`. Call it on every rank."""
        tracker = self._tracker
        return tracker.state(tracker.with_all_buffers(tracker.now(), max_bytes)).dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = State.parse(state_dict)
        if state.lane is not None:
            raise StateMismatchError(
                f"This state holds only lane {state.lane} of {state.lanes}, and not a whole job. Load it into "
                "the ResumableDataset that it came from."
            )
        self._tracker.load(state)

    def __len__(self) -> int:
        recipe, team, lanes = self._tracker.wrapped.recipe, self._tracker.team, self._state().lanes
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

    def __iter__(self) -> Batches:
        options = {name: getattr(self, name) for name in WORKER_OPTIONS}
        # Without a generator of its own, a DataLoader draws from the training process's.
        options["generator"] = self.generator or torch.Generator()
        options["timeout"] = self.timeout or max(self.sync_timeout, SYNC_TIMEOUT)
        batching = Batching(self.batch_size, self.drop_last, self.collate_fn)
        return self._tracker.start(Setup(self._tracker.wrapped.recipe, batching, self.last_step, options))

    def _state(self) -> State:
        return self._tracker.state(self._tracker.now())


def tracker_of(loader: ResumableDataLoader) -> Tracker:
    return loader._tracker
