"""Counts a loader's steps, for sources whose rows can be counted without reading them."""

from collections.abc import Sequence

from resumable.order.steps import LastStep, count_steps
from resumable.runtime.loader_position import LoaderPosition
from resumable.state.lanes import read_lane
from resumable.streams.lane import rows_of_lane


def steps_left(control: LoaderPosition, drop_last: bool, last_step: LastStep) -> int:
    """Return the remaining steps of this epoch.

    After a change it is an upper bound, since the lanes' shares are unknown.
    """
    position = control.current_position()
    ranks = control.group.world_size
    lanes = max(control.options.lanes or 0, len(position.cursors))
    if not position.layout.value.is_undisturbed or control.runtime.positions.needs_change(position, lanes):
        rows = (control.runtime.positions.spec_at(position).plan.count(0, 1) or 0) - position.rows
        return max(0, rows) // ((control.batch_size or 1) * ranks) + -(-(lanes + 1) // ranks)
    given = [read_lane(cursor).rows for cursor in position.cursors]
    return max(0, epoch_steps(control, drop_last, last_step, given) - position.to_skip // ranks)


def epoch_steps(control: LoaderPosition, drop_last: bool, last_step: LastStep, given: Sequence[int] = ()) -> int:
    """Return this rank's steps in an epoch, not counting the rows that each lane has already yielded (`given`)."""
    batches = []
    current = control.current_position()
    spec = control.runtime.positions.spec_at(current)
    lanes = control.state(current).lanes
    position = current if given else control.start_of(current.epoch)
    layout = control.with_division(position, lanes).layout.value
    for lane in range(lanes):
        rows = rows_of_lane(spec.plan, layout, lane, lanes)
        if rows is None or spec.max_bad_rows:
            raise TypeError("This loader has no length: its rows are not counted, or may be dropped.")
        whole, rest = divmod(rows - (given[lane] if given else 0), control.batch_size or 1)
        batches.append(whole + bool(rest and not drop_last))
    return count_steps(batches, control.group.world_size, control.group.rank, last_step)
