"""A loader's current position, and the position that its state saves."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from resumable.changes.building import is_one_indexed_source
from resumable.errors import OptionError, StateMismatchError
from resumable.formats.rules import rules_of
from resumable.order.dealing import Dealing
from resumable.order.recipes import Weights, scaled
from resumable.order.rng import Key, seed_from
from resumable.runtime.acknowledgements import Acknowledgements
from resumable.runtime.dataset_runtime import DatasetRuntime
from resumable.runtime.distributed.group import DataParallelGroup, whole_job
from resumable.runtime.loading import accept
from resumable.runtime.options import LoaderOptions
from resumable.runtime.weight_requests import WeightRequests
from resumable.sources.base import announce_epoch
from resumable.state.ahead import Ahead, DoneSteps, Ticket, WeightChange
from resumable.state.saved import Position, State, WrittenLayout
from resumable.state.stock import StockState
from resumable.support.locks import PicklableLock

LEAST_UNCHOSEN_SEED = 1 << 32  # in a script that sets no seed, torch's has 64 random bits


class LoaderPosition:
    """The part of a `LoaderControl` that reads no data and involves no other rank.

    Any thread may call any method. A method that moves the position acquires `moving`, and so waits for a running
    fetch. Saving, acknowledging and `set_weights` do not wait. `moving` is acquired before the acknowledgements' lock.
    """

    def __init__(self, runtime: DatasetRuntime, options: LoaderOptions) -> None:
        self.runtime = runtime
        self.options = options
        self.batch_size = options.batch_size  # of one rank
        self.default_group: DataParallelGroup | None = None  # a stack's data-parallel ranks
        self.acknowledgements = Acknowledgements()
        self._position = runtime.positions.start_of(0)
        self._loaded: Position | None = None  # until the next pass
        self._loaded_lanes: int | None = None
        self._choices_seen = 0
        self._begun: tuple[WrittenLayout, WrittenLayout] | None = None  # the layout before and after a pass's start
        self.moving = PicklableLock()
        self._fetching_thread: int | None = None  # the one that asked for the latest batch
        self._weight_requests = WeightRequests()
        self._fetched_epoch = 0  # of a loaded state: see `Ahead`
        self._runs_on_to = 0  # the open pass continues through the ends of earlier epochs than this

    @property
    def has_open_pass(self) -> bool:
        raise NotImplementedError

    def end_pass(self) -> None:
        raise NotImplementedError

    @property
    def group(self) -> DataParallelGroup:
        return self.runtime.group(self.default_group)

    @property
    def epoch_and_step(self) -> tuple[int, int]:
        """The epoch and the step that `current_position` would return. Reading them moves nothing."""
        epoch = None if self.has_open_pass else self.runtime.new_source_epoch(self._position)
        if epoch is None and self.runtime.choices.count != self._choices_seen:
            epoch = self.runtime.choices.epoch
        position = self._position if epoch is None else self._loaded_position_for(epoch)
        return (position.epoch, self.step_of(position)) if position else (epoch or 0, 0)

    @property
    def source_names(self) -> list[str]:
        return self.runtime.positions.source_names(self._position)

    def current_position(self) -> Position:
        """Apply any `set_epoch` on the dataset or, between two passes, on its source. Return the position."""
        if not self.has_open_pass:
            self.runtime.follow_source_epoch(self._position)
        if self.runtime.choices.count != self._choices_seen:
            with self.moving:
                if self.runtime.choices.count != self._choices_seen:
                    self.set_epoch(self.runtime.choices.epoch)
                    self.announce_epochs()
        return self._position

    def position_to_save(self) -> Position:
        """Return the position from which a resume continues. It is before the oldest unacknowledged batch."""
        self.choose_seed()
        with self.acknowledgements.lock:
            current = self._position
            position = self._completed(self.acknowledgements.oldest or current)
            fetched_epoch = max(current.epoch, self._fetched_epoch)
            requested = self._weight_requests.latest
            if not (self.acknowledgements.has_ahead or requested or fetched_epoch > position.epoch):
                return position
            ahead = self.acknowledgements.ahead_of(position.epoch, position.step, self.step_of(position))
            if requested:
                ahead = ahead._replace(weight_changes=(*ahead.weight_changes, self._weight_change(requested)))
        if fetched_epoch > position.epoch:
            ahead = ahead._replace(fetched_epoch=fetched_epoch)
        if ahead.done:
            ahead = ahead._replace(world_size=self.group.world_size, batch_size=self.batch_size or 0)
        return position if ahead == Ahead() else position._replace(ahead=ahead)

    @property
    def maybe_endless(self) -> bool:
        return self.runtime.positions.spec_at(self._position).plan.traits.maybe_endless

    def step_of(self, position: Position) -> int:
        """Return the number of steps yielded or skipped at this position."""
        return position.step + -(-position.to_skip // self.group.world_size)

    def state(self, position: Position) -> State:
        known = len(position.cursors) or self.options.lanes or self._loaded_lanes
        return State(
            position, known or self.group.world_size * max(1, self.options.num_workers), None, self.runtime.snapshot
        )

    # Moves

    def move_to(self, position: Position) -> None:
        """Go to this position.

        This ends the open pass, forgets the unacknowledged batches, and overrides an earlier `set_epoch` on the
        dataset.
        """
        with self.moving:
            self.end_pass()
            with self.acknowledgements.lock:
                self._continue_at(position._replace(ahead=None))
                self.acknowledgements.reset(position.ahead)
                self._fetched_epoch = position.ahead.fetched_epoch if position.ahead else 0
                self._runs_on_to = 0

    def set_option(self, name: str, value: Any) -> None:
        """Called by the loader when the script assigns one of its attributes."""
        self.options = self.options._replace(**{name: value})

    def replace_dataset(self, runtime: DatasetRuntime) -> None:
        """Read another form of the same dataset. Call it before the first pass."""
        position = self.current_position()
        self.runtime = runtime
        self.move_to(runtime.positions.start_of(position.epoch)._replace(to_skip=position.to_skip))

    def split_batches(self) -> None:
        """Treat the loader's batch size as that of all ranks together, unless a resumed run began without that."""
        ranks = self.group.world_size
        total = self.options.batch_size
        if ranks == 1:
            return
        if not total or total % ranks:
            raise OptionError(
                f"split_batches=True needs a batch size that is a multiple of the {ranks} ranks, and not {total}. "
                "Change the batch size, or leave that option out."
            )
        is_split = rules_of(self._position.layout.value).follows_trainer_options
        self.batch_size = total // ranks if is_split else total

    def start_of(self, epoch: int) -> Position:
        return self.runtime.positions.start_of(epoch, self._position)

    def set_epoch(self, epoch: int) -> None:
        with self.moving:
            if loaded := self._loaded_position_for(epoch):
                # The uninterrupted run also trained on the waiting batches of an earlier epoch after this call.
                self.move_to(loaded)
                self._runs_on_to = epoch
            elif epoch == self._position.epoch and not self._position.step:  # earlier batches may still wait
                self._continue_at(self.start_of(epoch))
            else:
                self.move_to(self.start_of(epoch))

    def _loaded_position_for(self, epoch: int) -> Position | None:
        """Return the loaded position, if `set_epoch(epoch)` keeps it."""
        loaded = self._loaded
        return loaded if loaded and loaded.epoch <= epoch <= max(loaded.epoch, self._fetched_epoch) else None

    def announce_epochs(self) -> None:
        """Call `set_epoch` on the user's dataset and sampler: now, and at the start of each later pass."""
        with self.moving:
            announce_epoch(self._epoch_listeners(), self._position.epoch)
            if not self._position.layout.value.sets_epochs:
                self._amend(self._position.with_layout(sets_epochs=True))

    def _epoch_listeners(self) -> list[Any]:
        return list(self.runtime.positions.spec_at(self._position).datasets)

    def with_division(self, position: Position, lanes: int) -> Position:
        """Record how this loader divides the data, where that differs from a plain DataLoader.

        It follows Parquet's row groups, and deals the batches of an indexed source to the lanes in turn.
        """
        position = position.with_layout(follows_row_groups=rules_of(position.layout.value).follows_row_groups)
        layout = position.layout.value
        is_indexed = is_one_indexed_source(self.runtime.positions.spec_at(position).plan)
        if position.cursors or not is_indexed or not rules_of(layout).deals_indexed_batches:
            return position
        dealing = Dealing(self.batch_size or 1, lanes) if lanes > 1 else None
        return position.with_layout(sources={"": (layout.sources or {})[""]._replace(dealing=dealing)})

    def skip(self, batches: int) -> None:
        with self.moving:
            before = self.current_position()
            after = before._replace(to_skip=before.to_skip + batches)
            if batches and self.acknowledgements.oldest:
                self.acknowledgements.note_done(DoneSteps(before.epoch, self.step_of(before) + 1, self.step_of(after)))
            self._amend(after)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        _require_members(self.current_position(), weights)
        with self.acknowledgements.lock:
            if self._fetching_thread not in (None, threading.get_ident()) or self._weight_requests.latest:
                self._weight_requests.add(scaled(weights))
                return
        with self.moving:
            self._apply_weights(scaled(weights))

    def load(self, state: State, may_lack_rows: bool = False) -> None:
        if state.position.layout.value.seed is None:  # an earlier format, which followed no script's seed
            state = state._replace(position=state.position.with_layout(seed=0, rank_seeds=(0,)))
        position = self._accepted(state, may_lack_rows)
        self._require_same_steps(position, state.lanes)
        with self.moving:
            self._loaded = position
            self._loaded_lanes = state.lanes
            self._weight_requests.clear()
            self._fetching_thread = None
            self.move_to(position)

    def _accepted(self, state: State, may_lack_rows: bool) -> Position:
        return accept(self.runtime, state, may_lack_rows)

    def _completed(self, position: Position) -> Position:
        """Prepare a position for saving. One from before the pass began gets the layout that the pass then chose."""
        if self._begun and position.layout is self._begun[0] and position is not self._position:
            return position._replace(layout=self._begun[1])
        return position

    def adopt(self, stock: StockState) -> None:
        self.move_to(self.runtime.positions.adopt(stock))

    def continue_from(self, other: "LoaderPosition") -> None:
        """Take over the position of another loader of the same data."""
        self.move_to(other._position)
        self._loaded_lanes = other._loaded_lanes

    # Random keys

    def choose_seed(self) -> None:
        """Record the script's seed, unless the run has one. At the first pass, that of rank 0 replaces it."""
        if self.current_position().layout.value.seed is None:
            with self.moving:
                self._amend(self._position.with_layout(seed=self._script_seed()))

    def _script_seed(self) -> int:
        source = self.runtime.builds.fresh.source
        # Ranks outside the group cannot be asked for their seed, and some of them may need the same batches.
        if source.names_seed or self.group.world_size != whole_job().world_size:
            return 0
        if self.options.generator:
            return self.options.generator.initial_seed()
        if source.default_seed is not None:
            return source.default_seed
        return torch.initial_seed() if torch.initial_seed() < LEAST_UNCHOSEN_SEED else 0

    def _key(self, purpose: str, epoch: int, step: int) -> Key:
        position = self._position
        seed = self.runtime.positions.spec_at(position).seed
        return seed, purpose, epoch, step, self.group.rank, *position.layout.value.root_path

    def step_key(self, ticket: Ticket | None = None) -> Key:
        """Return the key that `seed_training` takes for a batch. None means the latest batch."""
        position = self._position
        epoch, step = ticket or (position.epoch, position.step)
        return self._key("step", epoch, step)

    def worker_seed(self) -> int:
        """Return a seed for the random values that no key covers, such as those on the threads of a `map`."""
        return seed_from(self._key("workers", self._position.epoch, self._position.step))

    def _continue_at(self, position: Position) -> None:
        self.end_pass()
        self.runtime.follow_source_epoch(position)
        self._position = position
        self._choices_seen = self.runtime.choices.count

    def _amend(self, position: Position) -> None:
        """Move within the epoch. The move also applies if `set_epoch` then names a loaded state's epoch."""
        self._position = position
        if self._loaded and self._loaded.epoch == position.epoch:
            self._loaded = self.position_to_save()

    def _apply_weights(self, weights: Weights) -> None:
        self.acknowledgements.plan_change(self._weight_change(weights))
        self._make_due_weight_change()
        self._amend(self._position)

    def _weight_change(self, weights: Weights) -> WeightChange:
        # Steps that a resume has yet to pass over were trained on with the earlier weights.
        epoch, step = max((self._position.epoch, self._position.step), self._last_done_ahead())
        return WeightChange(epoch, step, weights)

    def _last_done_ahead(self) -> tuple[int, int]:
        last = self.acknowledgements.last_done()
        return last if last > (self._position.epoch, self.step_of(self._position)) else (0, 0)

    def _make_due_weight_change(self) -> None:
        with self.acknowledgements.lock:
            change = self.acknowledgements.pop_due_change(self._position)
            layout = self._position.layout.value
            if change and change.weights != layout.live_weights:
                layout = layout._replace(live_weights=change.weights)
                self._position = self._position._replace(layout=WrittenLayout(layout))

    def _require_same_steps(self, position: Position, lanes: int) -> None:
        ahead = position.ahead
        if not ahead or not ahead.done:
            return
        is_alike = (ahead.world_size, ahead.batch_size) == (self.group.world_size, self.batch_size or 0)
        if not is_alike or self.runtime.positions.needs_change(position, self.options.lanes or lanes):
            raise StateMismatchError(
                "The state was saved while an earlier batch waited for ack() and later ones were done. Those are known "
                f"by their steps, so resume on {ahead.world_size} rank(s), with batch_size={ahead.batch_size or None} "
                "and the same data. A state that is saved once the waiting batches are acknowledged fits any."
            )


def _require_members(position: Position, weights: Mapping[str, float]) -> None:
    mixture = (position.layout.value.mixtures or {}).get("")
    if not mixture:
        raise OptionError(
            "set_weights needs a mixture with only map, filter or one packer above it. Put a stateful stage or a "
            "shuffle on each source, beneath mix()."
        )
    recipe = mixture.recipe
    if set(weights) != set(recipe.weights):
        raise OptionError(f"The weights must name exactly the sources {list(recipe.weights)}, not {list(weights)}.")
    if unread := [name for name in recipe.weights.keys() - recipe.names if weights[name]]:
        raise OptionError(
            f"Source {unread[0]!r} has weight 0 in mix(), so it was never opened. Give it a tiny weight there, such as "
            "1e-9, and set_weights can raise it."
        )
