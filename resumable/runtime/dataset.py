"""What a dataset shares with its loaders and their workers: its pipeline, its positions and the ranks."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from torch.utils.data import get_worker_info

from resumable import diagnostics, sources
from resumable.changes import format1, pipeline
from resumable.changes.apply import Share, apply, run_here
from resumable.changes.compare import Comparison, compare, described, difference
from resumable.garbage import without_garbage_collection
from resumable.order.rules import BY_VERSION, CURRENT
from resumable.runtime.choices import SharedChoices
from resumable.runtime.distributed.group import DataParallelGroup, stated_group, whole_job
from resumable.runtime.frameworks import inspect_callers
from resumable.runtime.workers.portable import portable
from resumable.sources.base import Options, Source
from resumable.state.layout import Layout
from resumable.state.progress import carried_over
from resumable.state.saved import Position, Snapshot, WrittenLayout
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan
from resumable.streams.lane import PipelineSpec
from resumable.streams.rows.origins import Origin

OnChange = Literal["refuse", "continue", "restart"]


class DatasetArguments(NamedTuple):
    """Those of a `ResumableDataset`, once they are checked."""

    source: Any
    options: Options
    snapshot: Snapshot
    max_bad_rows: int
    on_change: OnChange
    exclude: Sequence[Origin]
    group: DataParallelGroup | None
    stated_ranks: tuple[int, int] | None


class DatasetRuntime:
    def __init__(self, arguments: DatasetArguments) -> None:
        source, options, snapshot, max_bad_rows, on_change, exclude, group, stated_ranks = arguments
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
                with diagnostics.telling_if_slow("listing the shards of the sources"), without_garbage_collection():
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
        self.choices = SharedChoices()

    def __getstate__(self) -> Any:
        # A spawned worker has neither its parent's stack nor its process group, so both are looked at now.
        self.check_callers()
        sources = {rules: _without_watches(source) for rules, source in self._sources.items()}
        return portable({**vars(self), "_job_at_pickling": whole_job(), "_sources": sources})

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

    # Positions

    def spec_at(self, position: Position) -> PipelineSpec:
        return self.specs[position.layout.value.rules]

    def start_of(self, epoch: int, run: Position | None = None) -> Position:
        """The start of an epoch, in a fresh run or in the run that `run` belongs to."""
        if not run:
            return Position(self._written, epoch)
        old = run.layout.value
        layout = self.layout_for(old)._replace(changes=old.changes)
        if epoch > run.epoch:
            layout = carried_over(run, layout)
        elif epoch:  # what was given of an epoch that starts again does not count
            layout = carried_over(run._replace(cursors=()), layout)
            layout = layout._replace(balances=old.balances_at_start if old.generation else layout.balances)
        return Position(self._written if layout == self._written.value else WrittenLayout(layout), epoch)

    def layout_for(self, run: Layout) -> Layout:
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
            for key, each in (self.layout_for(layout).sources or {}).items()
        }
        return position._replace(layout=WrittenLayout(layout._replace(sources=sources)))

    def _list_sizes(self) -> dict[str, list[tuple[int, ...]]]:
        spec = self.specs[CURRENT.version]
        retrier, nodes = Retrier(spec.retry_timeout, logs=True), pipeline.changeables(spec.plan)
        return self._sizes or {
            node.key: [leaf.size_classes(retrier) for leaf in pipeline.shard_lists(node)] for node in nodes
        }

    def completed(self, position: Position, continues: bool) -> Position:
        """The same position, with what format 1 did not record."""
        layout = position.layout.value
        source, plan = self._sources[layout.rules], self.specs[layout.rules].plan
        return format1.completed(position, self.layout_for(layout), source, plan, continues)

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
            self.compare(position.layout.value), position, lanes, self._layouts[rules], self.specs[rules], share
        )

    def compare(self, saved: Layout) -> Comparison:
        """Raises unless on_change="continue" can follow the differences."""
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
        if _is_first_worker() and self.choices.claim_warning():
            self.announcer.warn(text)


def _is_first_worker() -> bool:
    worker = get_worker_info()
    return not worker or not worker.id


def _without_watches(source: Source) -> Source:
    """They hold the user's own dataset, which only this process can steer."""
    members = {key: _without_watches(member) for key, member in source.members.items()}
    return replace(source, watches=(), appended_since=None, members=members)
