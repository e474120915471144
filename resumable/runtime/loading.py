"""Decides whether a loaded state fits a dataset, and applies `on_change` if it does not."""

from itertools import islice

from resumable.changes.compare import difference, fixed_difference
from resumable.changes.edits import edits_between, with_current_values
from resumable.errors import DataChangedError, StateMismatchError
from resumable.runtime.dataset_runtime import DatasetRuntime
from resumable.state import hub_files
from resumable.state.lanes import read_lane
from resumable.state.saved import MOST_LANES_VALIDATED, Position, State, WrittenLayout
from resumable.streams.lane import Lane
from resumable.streams.rows.sampling import require_same_rows
from resumable.support.garbage import without_garbage_collection


@without_garbage_collection()
def accept(runtime: DatasetRuntime, state: State, may_lack_rows: bool = False) -> Position:
    """Validate a state, and return the position to continue from. Under "continue" it may still need `apply_change`."""
    position = runtime.positions.completed(state.position, continues=runtime.on_change == "continue")
    saved = position.layout.value
    if changed := hub_files.changed_file(saved.hub_files, runtime.positions.spec_at(position).names.hub_blobs):
        error = DataChangedError(f"{changed} on the Hub", "To read the earlier commit, name it as the revision.")
        if runtime.on_change != "restart":
            raise error
        return runtime.positions.restart(position, error.cause)
    current = runtime.positions.layout_for(saved)
    try:
        with runtime.announcer.collecting():
            for edit in (
                edits_between(saved.settings, current.settings) if runtime.verifies and position.cursors else ()
            ):
                require_same_rows(*edit, accepts_edits=runtime.on_change == "continue")
    except DataChangedError as error:
        if runtime.on_change != "restart":
            raise
        return runtime.positions.restart(position, error.cause)
    if (edited := with_current_values(saved, current, trusts_old_states=not runtime.verifies)) is not saved:
        saved = edited
        position = position._replace(layout=WrittenLayout(saved))
    if found := difference(saved, runtime.positions.layout_for(state.position.layout.value)):
        if runtime.on_change == "restart":
            return runtime.positions.restart(position, f"The state does not fit this dataset: {found}.")
        if runtime.on_change == "refuse":
            raise StateMismatchError(f"The state does not fit this dataset: {found}. {_remedy(runtime, state)}")
        runtime.positions.compare(saved)
        return _without_rows(position)
    if runtime.snapshot == "rows":
        _require_rows(runtime, state, may_lack_rows)
    else:
        position = _without_rows(position)
    spec = runtime.positions.spec_at(position)
    lanes = islice(zip(position.cursors, position.buffers, strict=True), MOST_LANES_VALIDATED)
    for lane, (cursor, buffers) in enumerate(lanes, state.lane or 0):
        Lane(spec.plan, spec.context(saved, position.epoch, lane, state.lanes, "job"), cursor, buffers).validate()
    return position


def _without_rows(position: Position) -> Position:
    return position._replace(buffers=((),) * len(position.cursors))


def _remedy(runtime: DatasetRuntime, state: State) -> str:
    """Return advice for a state that does not fit. It mentions "continue" only if that would work."""
    saved = state.position.layout.value
    try:
        runtime.positions.compare(runtime.positions.completed(state.position, continues=True).layout.value)
    except StateMismatchError:
        if fixed_difference(saved, runtime.positions.layout_for(saved)):
            return 'Build the dataset as it was, or pass on_change="restart" to restart the data.'
        return 'Build the dataset as it was. on_change="continue" cannot follow this, and "restart" restarts the data.'
    return (
        'Build the dataset as it was, or pass on_change="continue" to continue from there with the change, or '
        '"restart" to restart the data.'
    )


def _require_rows(runtime: DatasetRuntime, state: State, may_lack_rows: bool) -> None:
    lacking = _lanes_without_rows(state)
    if lacking and may_lack_rows:
        runtime.announcer.warn(
            "The checkpoint has the buffered rows of one rank only, so the other lanes rebuild theirs from their "
            "positions. To keep all, save gather_state_dict() on every rank."
        )
    elif lacking:
        raise StateMismatchError(
            f'The state lacks the buffered rows of lane(s) {lacking[:8]}. Load it with snapshot="positions", '
            "which rebuilds the buffer from the cursors. To keep every rank's rows, save gather_state_dict()."
        )


def _lanes_without_rows(state: State) -> list[int]:
    lacking = []
    for lane, (cursor, buffers) in enumerate(zip(state.position.cursors, state.position.buffers, strict=True)):
        at = read_lane(cursor).at
        windows = at.saved_buffers() if at else []
        refers = any(saved and saved.expected for saved in windows)
        if (refers and not buffers) or (windows and state.snapshot != "rows"):
            lacking.append(lane)
    return lacking
