"""Implements `StackLoader` over the `LoaderControl` of a `ResumableDataLoader`."""

from collections.abc import Callable, Mapping
from typing import Any

from resumable.dataset import ResumableDataset
from resumable.formats.reading import parse_state
from resumable.interface.protocol import LoaderInfo, StackLoader, StackPosition, StackSettings
from resumable.loader import (
    ResumableDataLoader,
    control_of,
    estimate_epoch,
    has_chosen_last_step,
    replace_dataset,
    was_measured,
    wrapped_dataset,
)
from resumable.runtime.class_control import ClassControl
from resumable.runtime.estimate import Estimate
from resumable.runtime.torch_control import TorchControl


def stack_loader(loader: ResumableDataLoader) -> StackLoader:
    """Return the interface through which a training stack controls this loader."""
    return _Adapter(loader)


class _Adapter(StackLoader):
    def __init__(self, loader: ResumableDataLoader) -> None:
        self._loader = loader
        self._control = control = control_of(loader)
        self._is_stateful_class = isinstance(control, ClassControl) and not control.replay_advice()

    def configure(self, settings: StackSettings) -> None:
        control = self._control
        if settings.saves_state:
            control.attach_to_trainer(settings.group, settings.rules)
        if settings.shuffle:
            self._add_shuffle(settings.shuffle)
        if settings.splits_batches:
            control.split_batches()
            object.__setattr__(self._loader, "batch_size", control.batch_size)  # torch refuses a plain assignment
        if settings.calls_set_epoch:
            control.announce_epochs()
        if settings.chose_lanes:
            control.omit_advice_on_lanes()
        if settings.records_seeds:
            control.choose_seed()
            if isinstance(control, TorchControl):
                control.agree_on_seeds()

    def _add_shuffle(self, shuffle: Callable[[ResumableDataset], ResumableDataset]) -> None:
        """Add a stack's default shuffle. A sampler, a user's class and a run that has begun keep their order."""
        position = self._control.current_position()
        if isinstance(self._control, TorchControl) or position.cursors or position.layout.value.seed is not None:
            return
        replace_dataset(self._loader, shuffle(wrapped_dataset(self._loader)))

    def info(self) -> LoaderInfo:
        control = self._control
        return LoaderInfo(
            dataset=wrapped_dataset(self._loader),
            world_size=control.group.world_size,
            restarts_on_change=control.runtime.on_change == "restart",
            may_be_endless=control.maybe_endless,
            is_stateful_class=self._is_stateful_class,
            has_chosen_last_step=has_chosen_last_step(self._loader),
            was_measured=was_measured(self._loader),
            is_holding=control.acknowledgements.oldest is not None,
            rows_by_rank=control.last.rows if control.last else [],
            rank_rows=control.own_rows,
        )

    def position(self) -> StackPosition:
        control = self._control
        position = control.current_position()
        return StackPosition(
            epoch=position.epoch,
            batches_to_skip=position.to_skip,
            step=position.step,
            lanes=control.state(position).lanes,
            has_begun=bool(position.cursors),
            is_left_unfinished=control.has_unfinished_pass(),
            seed_key=control.step_key(),
            internal=position,
        )

    def move_to(self, position: StackPosition) -> None:
        self._control.move_to(position.internal._replace(epoch=position.epoch, to_skip=position.batches_to_skip))

    def start_epoch(self, epoch: int, *, keeps_loaded: bool = True) -> None:
        if keeps_loaded:
            self._control.set_epoch(epoch)
        else:
            self._control.move_to(self._control.start_of(epoch))

    def hold(self) -> None:
        self._control.acknowledgements.hold(self._control.current_position())

    def release(self, *, keep_last: bool = False) -> None:
        self._control.acknowledgements.acknowledge_all(keep_last)

    def are_all_ranks_saving(self) -> bool:
        return self._control.can_gather_rows()

    def state_dict(self, *, gather: bool) -> dict[str, Any]:
        return self._control.state_dict(gather)

    def continue_from(self, previous: StackLoader | Mapping[str, Any], *, is_limited: bool) -> None:
        control = self._control
        if isinstance(previous, _Adapter) and previous._control.runtime.own_layout == control.runtime.own_layout:
            control.continue_from(previous._control)
            return
        state = previous if isinstance(previous, Mapping) else previous.state_dict(gather=True)
        saved = parse_state(state).position
        positions = control.runtime.positions
        would_repeat = is_limited and saved.cursors and control.maybe_endless
        if positions.fits(saved) or (would_repeat and positions.shares_rows_with(saved)):
            batches_to_skip = control.current_position().to_skip
            self._loader.load_state_dict(state)
            control.skip(batches_to_skip)

    def estimate(self, epoch: int | None = None) -> Estimate:
        if epoch is None:
            return self._control.once_for_the_job(self._loader.estimate)
        return estimate_epoch(self._loader, epoch)

    def steps_left(self) -> int:
        return self._control.steps_left(self._loader.drop_last, self._loader.last_step)

    def close(self) -> None:
        self._control.close()
