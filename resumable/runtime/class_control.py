"""A loader over the user's own `IterableDataset`, whose lanes act as the workers of torch's DataLoader."""

from collections.abc import Sized

from resumable.changes.building import nodes_of
from resumable.changes.changeable import SourceCursor
from resumable.errors import OptionError, StateMismatchError
from resumable.order.steps import LastStep
from resumable.runtime.control import PassSettings
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.torch_control import TorchControl
from resumable.sources.base import ShardedBy
from resumable.sources.iterable.plan import Iterated
from resumable.sources.iterable.stream import Anchor, ClassCursor
from resumable.sources.iterable.workers import shards_by_rank, shards_by_worker
from resumable.state import codec
from resumable.state.lanes import LaneCursor, read_lane
from resumable.state.saved import Position, State
from resumable.state.torch_layouts import ClassLanes
from resumable.streams.rows.snapshot import from_text, has_state
from resumable.support import diagnostics


class ClassControl(TorchControl):
    _lanes_of_workers: ClassLanes | None = None  # those for which the running workers have set up their datasets
    _has_advised = False

    @property
    def classes(self) -> list[Iterated]:
        return nodes_of(self.runtime.plan, Iterated)

    @property
    def sharded_by(self) -> ShardedBy:
        return self.classes[0].sharded_by or self.stack.sharded_by

    @property
    def group(self) -> DataParallelGroup:
        """A process that cannot reach the other ranks runs only its own lanes, as a job of one rank."""
        group = super().group
        return group if group.members or not shards_by_rank(self.sharded_by) else DataParallelGroup()

    @property
    def _reads_a_round_ahead(self) -> bool:
        return self.options.num_workers > 0

    def replay_advice(self) -> str | None:
        """Return a message about the cost of a late resume, or None if no dataset has to be replayed."""
        names = [type(plan.dataset).__name__ for plan in self.classes if not has_state(plan.dataset)]
        if not names:
            return None
        return (
            f"{names[0]} has no state_dict and load_state_dict, so a resume reads each lane again from the epoch's "
            "start, without collating. Late in an epoch, that takes about as long as reading the epoch. Add those two "
            "methods to avoid it."
        )

    def state(self, position: Position) -> State:
        return super().state(position)._replace(lanes=len(position.cursors) or self._fresh_lanes(False).lanes)

    def epoch_steps(self, drop_last: bool, last_step: LastStep) -> int:
        """Compute the steps from the dataset's length as torch's DataLoader does. That length is one rank's."""
        dataset = self.classes[0].dataset
        settings = self.runtime.own_layout.settings
        if settings.members or settings.transforms or not isinstance(dataset, Sized):
            raise TypeError("This loader has no length, since its IterableDataset has none.")
        size = (self.batch_size or 1) * (1 if shards_by_rank(self.sharded_by) else self.group.world_size)
        return len(dataset) // size if drop_last else -(-len(dataset) // size)

    def steps_left(self, drop_last: bool, last_step: LastStep) -> int:
        return max(0, self.epoch_steps(drop_last, last_step) - self.step_of(self.current_position()))

    def start_of(self, epoch: int) -> Position:
        """Return an epoch's start. A dataset object that outlives a pass keeps its state into the next epoch."""
        position = super().start_of(epoch)
        lanes = self._position.layout.value.class_lanes
        if lanes and self._position.cursors and self._is_bare and (lanes.is_persistent or not lanes.workers):
            lanes = lanes._replace(states=_states_in(self._position))
        return position.with_layout(class_lanes=lanes if lanes and any(lanes.states) else None)

    def load(self, state: State, may_lack_rows: bool = False) -> None:
        super().load(state, may_lack_rows)
        lanes = self._position.layout.value.class_lanes
        if lanes and self._is_bare and not lanes.workers and lanes[:2] == self._fresh_lanes(False)[:2]:
            # Now, since the script may go on to call the dataset's `set_epoch`, or leave this epoch.
            states = _states_in(self._position) or lanes.states
            encoded = states[self.group.rank % lanes.ranks] if states else ""
            if encoded and (own_state := from_text(encoded)[0]) is not None:
                self.classes[0].dataset.load_state_dict(own_state)

    @property
    def _is_bare(self) -> bool:
        settings = self.runtime.own_layout.settings
        return not (settings.members or settings.transforms or settings.shuffle_buffer)

    def _fresh_lanes(self, is_persistent: bool) -> ClassLanes:
        ranks = self.group.world_size if shards_by_rank(self.sharded_by) else 1
        workers = self.options.num_workers if shards_by_worker(self.sharded_by) else min(1, self.options.num_workers)
        if self.options.lanes and self.options.lanes != ranks * max(1, workers):
            if self.options.lanes % ranks or not shards_by_worker(self.sharded_by):
                raise OptionError(
                    f"Each lane of an IterableDataset acts as a worker of one of the {ranks} ranks that it shards "
                    f"by, so lanes={self.options.lanes} cannot work. Leave lanes= out."
                )
            workers = self.options.lanes // ranks
        return ClassLanes(ranks, workers, is_persistent)

    def _prepare_pass(self, settings: PassSettings) -> tuple[Position, int]:
        position = self._position
        saved = position.layout.value.class_lanes
        fresh = self._fresh_lanes(settings.worker_options["persistent_workers"])
        lanes = saved if saved and position.cursors else fresh
        position, _ = self._agreed({"lanes": lanes.lanes, "last_step": settings.last_step}, None)
        if lanes.ranks != fresh.ranks:
            raise StateMismatchError(
                f"The state was saved in the middle of an epoch on {lanes.ranks} rank(s), and the IterableDataset "
                f"divides its data among the ranks itself, so {fresh.ranks} cannot continue it. Resume on "
                f"{lanes.ranks}, or from the end of an epoch. If it does not shard by rank, say so with sharded_by=."
            )
        if saved and saved.states and fresh.is_persistent and saved[:3] == fresh[:3]:
            position = position._replace(cursors=tuple(map(_cursor_from, saved.states)), buffers=((),) * lanes.lanes)
        if self._lanes_of_workers != lanes:
            self._stop_lanes()
            self._lanes_of_workers = lanes
        if not self._has_advised and (advice := self.replay_advice()):
            self._has_advised = True
            diagnostics.log(advice)
        self._log_resume(position)
        sets_epochs = position.layout.value.sets_epochs or self.runtime.starts_with_set_epoch
        return position.with_layout(class_lanes=lanes, sets_epochs=sets_epochs), lanes.lanes


def _states_in(position: Position) -> tuple[str, ...]:
    cursors = (ClassCursor.find(read_lane(lane).at) for lane in position.cursors)
    return tuple(cursor.state if cursor else "" for cursor in cursors)


def _cursor_from(state: str) -> str:
    """Return the cursor of a lane whose dataset starts an epoch in this state."""
    return codec.write(LaneCursor(at=SourceCursor(at=ClassCursor(anchor=Anchor(0, state)))))
