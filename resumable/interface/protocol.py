"""The methods that a training stack may call on a loader, and the values that they take and return."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from resumable.dataset import ResumableDataset
from resumable.order.rng import Key
from resumable.runtime.control import StackRules
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.estimate import Estimate
from resumable.state.saved import Position


class StackSettings(NamedTuple):
    """What a training stack tells a loader about itself. A field that keeps its default changes nothing."""

    saves_state: bool = False  # the stack saves the loader's state and starts its epochs
    group: DataParallelGroup | None = None  # with `saves_state`: the stack's data-parallel ranks
    rules: StackRules | None = None  # with `saves_state`: how it shards a sampler or an `IterableDataset`
    shuffle: Callable[[ResumableDataset], ResumableDataset] | None = None  # adds the stack's default shuffle
    splits_batches: bool = False  # the batch size is that of all ranks together; pass it again after a load
    calls_set_epoch: bool = False  # the user's dataset and sampler get `set_epoch` before each pass
    chose_lanes: bool = False  # the stack chose `lanes`, so the user gets no advice on it
    records_seeds: bool = False  # choose the run's seeds now, and not at the first pass; every rank must pass it


class LoaderInfo(NamedTuple):
    """Facts about a loader and its latest step."""

    dataset: ResumableDataset  # the one that it reads, which it may have wrapped or shuffled
    world_size: int  # the number of data-parallel ranks
    restarts_on_change: bool  # whether the dataset has `on_change="restart"`
    may_be_endless: bool
    is_stateful_class: bool  # whether it reads the user's `IterableDataset`, and that has a `state_dict`
    has_chosen_last_step: bool  # whether the user has set `last_step`
    was_measured: bool  # whether the script has called `len(loader)`
    is_holding: bool  # whether the saved position is behind the loader's, because of `hold` or `auto_ack=False`
    rows_by_rank: list[int]  # in the latest step; 0 for a batch that only pads it, and empty before the first step
    rank_rows: int  # this rank's entry of `rows_by_rank`


class StackPosition(NamedTuple):
    """A loader's position. A stack may replace `epoch` and `batches_to_skip`, and pass the result to `move_to`."""

    epoch: int
    batches_to_skip: int  # over all ranks
    step: int  # the steps consumed in this epoch, without those that are still to be skipped
    lanes: int
    has_begun: bool  # whether any batch of this epoch has been read
    is_left_unfinished: bool  # whether a loop has left this epoch with `break`
    seed_key: Key  # seeds the training step of the latest batch
    internal: Position  # only for `move_to`


class StackLoader(Protocol):
    """A `ResumableDataLoader` as a training stack sees it. `stack_loader(loader)` returns one.

    A stack calls `configure` once it has the loader. It then calls `hold` before the first batch of each optimizer
    step, `release` after that step, and `state_dict` at any time. It loads a state with the loader's public
    `load_state_dict`. The loader's iterator has `has_next`, which detects an epoch's last batch without fetching more.
    """

    def configure(self, settings: StackSettings) -> None:
        """Apply these settings in the order of their fields. Earlier settings stay in force."""

    def info(self) -> LoaderInfo:
        """Return facts about the loader. This changes nothing."""

    def position(self) -> StackPosition:
        """Apply any `set_epoch` that the script has called on the dataset, and return the position."""

    def move_to(self, position: StackPosition) -> None:
        """Go to a position that `position` returned. This ends the open pass, and releases any held batches."""

    def start_epoch(self, epoch: int, *, keeps_loaded: bool = True) -> None:
        """Go to the start of an epoch, without calling `set_epoch` on the user's dataset or sampler.

        With `keeps_loaded`, naming the epoch of a state that was just loaded keeps the position of that state.
        """

    def hold(self) -> None:
        """Keep the saved position here until `release`, so that a resume repeats the batches that follow."""

    def release(self, *, keep_last: bool = False) -> None:
        """Let the saved position catch up with the loader. With `keep_last`, it stops at the latest `hold`."""

    def are_all_ranks_saving(self) -> bool:
        """Wait briefly for the other ranks, and return whether `state_dict(gather=True)` may be called.

        It is for a stack in which one rank may save alone. It communicates only with `snapshot="rows"`.
        """

    def state_dict(self, *, gather: bool) -> dict[str, Any]:
        """Return the job's state. With `gather`, every rank must call it, and it includes all ranks' saved rows."""

    def continue_from(self, previous: "StackLoader | Mapping[str, Any]", *, is_limited: bool) -> None:
        """Continue from a loader that this one replaces, or from that loader's state.

        The same data continues, and other data starts at its beginning. If the stack ends epochs after a fixed number
        of batches (`is_limited`), an edited endless stream would then repeat its rows, so `on_change` decides.
        """

    def estimate(self, epoch: int | None = None) -> Estimate:
        """Estimate an epoch. None means the current one: every rank must then call it, and one does the work."""

    def steps_left(self) -> int:
        """Return this rank's remaining steps in the epoch. Raises a TypeError if the loader has no length."""

    def close(self) -> None:
        """End the open pass, and stop the workers, including persistent ones."""
