"""What a dataset shares with its loaders and their workers: its pipeline, the ranks and the chosen epoch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info

from resumable import diagnostics, sources
from resumable.changes import format1, pipeline
from resumable.changes.apply import Share, apply, run_here
from resumable.changes.compare import Comparison, compare, described, difference, fixed_difference
from resumable.errors import StateMismatchError
from resumable.order.rules import BY_VERSION, CURRENT
from resumable.runtime.distributed.group import DataParallelGroup, stated_group, whole_job
from resumable.runtime.frameworks import inspect_callers
from resumable.runtime.workers.portable import portable
from resumable.sources.base import Options, Source
from resumable.state.lanes import read_lane
from resumable.state.layout import Layout
from resumable.state.progress import carried_over
from resumable.state.saved import Position, Snapshot, State, WrittenLayout
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan
from resumable.streams.lane import Lane, PipelineSpec
from resumable.streams.rows.origins import Origin

OnChange = Literal["refuse", "continue", "restart"]

# Slots of the shared memory through which persistent workers see the main process's choices.
_EPOCH, _CHOICES, _CHOICES_USED, _WARNED, _READ_ELSEWHERE = range(5)


class DatasetRuntime:
    def __init__(
        self,
        source: Any,
        options: Options,
        snapshot: Snapshot,
        max_bad_rows: int,
        on_change: OnChange,
        exclude: Sequence[Origin],
        group: DataParallelGroup | None,
        stated_ranks: tuple[int, int] | None,
    ) -> None:
        self.snapshot, self.on_change = snapshot, on_change
        self.announcer = diagnostics.Announcer()
        # Each of these three is by the version of the order rules.
        self.specs: dict[int, PipelineSpec] = {}
        self._layouts: dict[int, Layout] = {}
        self._sources: dict[int, Source] = {}
        adapted: Source | None = None
        for rules in BY_VERSION.values():
            if not adapted or rules.differ_in(options.rules, adapted.depends_on):
                options = replace(options, rules=rules)
                with diagnostics.telling_if_slow("listing the shards of the sources"):
                    adapted = sources.adapt(source, options)
                    plan, names, exclusions, layout = pipeline.build(adapted, rules.version, exclude)
                spec = PipelineSpec(
                    plan, names, adapted.seed, max_bad_rows, snapshot == "rows", options.retry_timeout, exclusions
                )
            self.specs[rules.version], self._sources[rules.version] = spec, adapted
            self._layouts[rules.version] = layout._replace(rules=rules.version)
        self._written = WrittenLayout(self._layouts[CURRENT.version])
        self._sizes: Any = None
        self._group, self._stated = group, stated_ranks or self._sources[CURRENT.version].stated_ranks
        self._job_at_pickling = DataParallelGroup()
        self._shared = torch.zeros(5, dtype=torch.int64, device="cpu").share_memory_()
        self._slots = self._shared.numpy().data

    def __getstate__(self) -> Any:
        # A spawned worker has neither its parent's stack nor its process group, so both are looked at now.
        self.check_callers()
        sources = {rules: _without_watches(source) for rules, source in self._sources.items()}
        return portable({**vars(self), "_job_at_pickling": whole_job(), "_slots": None, "_sources": sources})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._slots = self._shared.share_memory_().numpy().data

    @property
    def settings(self) -> dict[str, Any]:
        return described(self._layouts[CURRENT.version])

    @property
    def plan(self) -> Plan:
        """That of a fresh run."""
        return self.specs[CURRENT.version].plan

    @property
    def gives_batches(self) -> bool:
        """Whether its rows are lists of rows, which a loader must not batch again."""
        return self.plan.gives_lists

    # The epoch that `ResumableDataset.set_epoch` chose

    @property
    def epoch(self) -> int:
        return self._slots[_EPOCH]

    @property
    def choices(self) -> int:
        """How often an epoch was chosen."""
        return self._slots[_CHOICES]

    def choose_epoch(self, epoch: int) -> None:
        self._slots[_EPOCH] = epoch
        self._slots[_CHOICES] += 1

    def set_loaded_epoch(self, epoch: int) -> None:
        """Take the epoch of a loaded state, unless the user has chosen one since the last pass began."""
        if self._slots[_CHOICES] == self._slots[_CHOICES_USED]:
            self._slots[_EPOCH] = epoch

    def note_pass_began(self) -> None:
        self._slots[_CHOICES_USED] = self._slots[_CHOICES]

    @property
    def is_read_elsewhere(self) -> bool:
        """Whether the latest pass is a loader's or a worker's, of which the dataset in this process knows nothing."""
        return bool(self._slots[_READ_ELSEWHERE]) and not get_worker_info()

    def note_reader(self, is_elsewhere: bool) -> None:
        self._slots[_READ_ELSEWHERE] = is_elsewhere

    # Positions

    def spec_at(self, position: Position) -> PipelineSpec:
        return self.specs[position.layout.value.rules]

    def start_of(self, epoch: int, run: Position | None = None) -> Position:
        """The start of an epoch, in a fresh run or in the run that `run` belongs to."""
        if not run:
            return Position(self._written, epoch)
        old = run.layout.value
        layout = self._layout_for(old)._replace(changes=old.changes)
        if epoch > run.epoch:
            layout = carried_over(run, layout)
        elif epoch:  # what was given of an epoch that starts again does not count
            layout = carried_over(run._replace(cursors=()), layout)
            layout = layout._replace(balances=old.balances_at_start if old.generation else layout.balances)
        return Position(self._written if layout == self._written.value else WrittenLayout(layout), epoch)

    def _layout_for(self, run: Layout) -> Layout:
        """The dataset's layout, under the order rules that this run follows."""
        return self._layouts[run.rules] if run.staggers else self._layouts[run.rules].unstaggered()

    def with_sizes(self, position: Position, lanes: int, share: Share = run_here) -> Position:
        """At an epoch's start, put the files' sizes into the layout, so that a resume assigns them the same way."""
        layout = position.layout.value
        if position.cursors or lanes == 1 or not BY_VERSION[layout.rules].assigns_by_size:
            return position
        if self._sizes is None or share is not run_here:
            (self._sizes,) = share([self._list_sizes])
        if not any(map(any, self._sizes.values())):
            return position
        sources = {
            key: each._replace(
                tables=tuple(
                    table._replace(sizes=sizes or table.sizes)
                    for table, sizes in zip(each.tables, self._sizes[key], strict=True)
                )
            )
            for key, each in (self._layout_for(layout).sources or {}).items()
        }
        return position._replace(layout=WrittenLayout(layout._replace(sources=sources)))

    def _list_sizes(self) -> dict[str, list[tuple[int, ...]]]:
        spec = self.specs[CURRENT.version]
        retrier, nodes = Retrier(spec.retry_timeout, logs=True), pipeline.changeables(spec.plan)
        return self._sizes or {
            node.key: [leaf.size_classes(retrier) for leaf in pipeline.shard_lists(node)] for node in nodes
        }

    def accept(self, state: State, may_lack_rows: bool = False) -> Position:
        """The position to go on from. Under "continue" it may still need `apply_change`."""
        rules = state.position.layout.value.rules
        current, continues = self._layout_for(state.position.layout.value), self.on_change == "continue"
        position = format1.completed(state.position, current, self._sources[rules], self.specs[rules].plan, continues)
        saved = position.layout.value
        if found := difference(saved, current):
            if self.on_change == "restart":
                return self.restart(position, f"The state does not fit this dataset: {found}.")
            if self.on_change == "refuse":
                raise StateMismatchError(f"The state does not fit this dataset: {found}. {self._remedy(state)}")
            self._compare(saved)
            return position._replace(buffers=((),) * len(position.cursors))
        if self.snapshot != "rows":
            position = position._replace(buffers=((),) * len(position.cursors))
        elif (lacking := _lanes_without_rows(state)) and may_lack_rows:
            self.announcer.warn(
                "A distributed checkpoint keeps the buffered rows of one rank only, so the other lanes rebuild theirs "
                "from their positions. To keep all, save gather_state_dict() in place of the loader."
            )
        elif lacking:
            raise StateMismatchError(
                f'The state lacks the buffered rows of lane(s) {lacking[:8]}. Load it with snapshot="positions", '
                "which rebuilds the buffer from the cursors. To keep every rank's rows, save gather_state_dict()."
            )
        spec = self.spec_at(position)
        for lane, (cursor, buffers) in enumerate(zip(position.cursors, position.buffers, strict=True), state.lane or 0):
            context = spec.context(position.layout.value, position.epoch, lane, state.lanes, "job")
            Lane(spec.plan, context, cursor, buffers).validate()
        return position

    def _remedy(self, state: State) -> str:
        """It names "continue" only where that would work."""
        rules = state.position.layout.value.rules
        current = self._layout_for(state.position.layout.value)
        try:
            position = format1.completed(state.position, current, self._sources[rules], self.specs[rules].plan, True)
            self._compare(position.layout.value)
        except StateMismatchError:
            if fixed_difference(state.position.layout.value, current):
                return 'Build the dataset as it was, or pass on_change="restart" to start the data afresh.'
            return 'Build the dataset as it was. on_change="continue" cannot follow this, and "restart" starts afresh.'
        return (
            'Build the dataset as it was, or pass on_change="continue" to go on from there with the change, or '
            '"restart" to start the data afresh.'
        )

    def restart(self, position: Position, cause: str) -> Position:
        self.announcer.warn(
            f'{cause} The data starts afresh, at the beginning of epoch {position.epoch} (on_change="restart").'
        )
        fresh = self.start_of(position.epoch)
        # The run's counts go on, as the model's do.
        return fresh._replace(
            layout=WrittenLayout(carried_over(position, fresh.layout.value)._replace(last_epoch=None))
        )

    def needs_change(self, position: Position, lanes: int) -> bool:
        saved = position.layout.value
        moves_lanes = len(position.cursors) not in (0, lanes)
        return self.on_change == "continue" and (moves_lanes or bool(difference(saved, self._layouts[saved.rules])))

    def apply_change(self, position: Position, lanes: int, share: Share = run_here) -> Position:
        rules = position.layout.value.rules
        return apply(
            self._compare(position.layout.value), position, lanes, self._layouts[rules], self.specs[rules], share
        )

    def _compare(self, saved: Layout) -> Comparison:
        return compare(saved, self._layouts[saved.rules], self.specs[saved.rules].plan)

    # Ranks and callers

    def group(self, default: DataParallelGroup | None = None) -> DataParallelGroup:
        if self._group:
            return self._group
        default = default or whole_job()
        if get_worker_info() and not default.members:
            default = self._job_at_pickling
        return stated_group(*self._stated, default) if self._stated else default

    def check_callers(self) -> None:
        if warning := inspect_callers(self._group.world_size if self._group else (self._stated or whole_job())[1]):
            self._warn_once(warning)

    def check_before_pass(self, epoch: int) -> None:
        """Raise or warn of a set-up that would be wrong without any error."""
        self.check_callers()
        launched = os.environ.get("RANK") == "0" and os.environ.get("WORLD_SIZE", "1") != "1"
        if launched and not self._stated and not self.group().members:
            self._warn_once(
                "WORLD_SIZE is set but there is no process group yet, so every process reads all the data. Start "
                "the group before iterating, or pass rank= and world_size=."
            )
        source = self._sources[CURRENT.version]
        with self.announcer.collecting(shows=_is_first_worker()):
            for warning in filter(None, [*source.warnings, self.specs[CURRENT.version].exclusions.warning()]):
                diagnostics.warn(warning)
            for watch in source.watches:
                watch(epoch)

    def _warn_once(self, text: str) -> None:
        if not self._slots[_WARNED] and _is_first_worker():
            self._slots[_WARNED] = 1
            self.announcer.warn(text)


def _is_first_worker() -> bool:
    worker = get_worker_info()
    return not worker or not worker.id


def _without_watches(source: Source) -> Source:
    """They hold the user's own dataset, which only this process can steer."""
    members = {key: _without_watches(member) for key, member in source.members.items()}
    return replace(source, watches=(), appended_since=None, members=members)


def _lanes_without_rows(state: State) -> list[int]:
    lacking = []
    for lane, (cursor, buffers) in enumerate(zip(state.position.cursors, state.position.buffers, strict=True)):
        at = read_lane(cursor).at
        windows = at.saved_buffers() if at else []
        refers = any(saved and saved.expected for saved in windows)
        if (refers and not buffers) or (windows and state.snapshot != "rows"):
            lacking.append(lane)
    return lacking
