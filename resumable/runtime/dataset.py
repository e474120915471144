"""What a dataset shares with its loaders and their workers: its pipeline, its positions and the ranks."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from torch.utils.data import get_worker_info

from resumable import sources
from resumable.changes import format1, pipeline
from resumable.changes.apply import Share, apply, earlier_names, run_here
from resumable.changes.compare import Comparison, compare, described, difference
from resumable.changes.unverified import without_values
from resumable.errors import (
    DataChangedError,
    OptionError,
    OtherRowsError,
    ResumableError,
    StateMismatchError,
    UnsupportedSourceError,
)
from resumable.garbage import without_garbage_collection
from resumable.order.rules import BY_VERSION, CURRENT
from resumable.runtime.choices import SharedChoices
from resumable.runtime.distributed.group import DataParallelGroup, stated_group, whole_job
from resumable.runtime.frameworks import refusal_of_callers
from resumable.runtime.workers.portable import portable
from resumable.sources.base import Options, Source
from resumable.state.layout import Layout
from resumable.state.progress import carried_over
from resumable.state.saved import Position, Snapshot, WrittenLayout
from resumable.state.stock import StockState
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan
from resumable.streams.lane import PipelineSpec
from resumable.streams.rows.origins import Origin
from resumable.support import diagnostics

OnChange = Literal["refuse", "continue", "restart"]


class DatasetArguments(NamedTuple):
    """Those of a `ResumableDataset`, once they are checked."""

    source: Any
    options: Options
    snapshot: Snapshot
    max_bad_rows: int
    on_change: OnChange
    exclude: Sequence[Origin]
    verify: bool
    group: DataParallelGroup | None
    stated_ranks: tuple[int, int] | None


class DatasetRuntime:
    def __init__(self, arguments: DatasetArguments) -> None:
        source, options, snapshot, max_bad_rows, on_change, exclude, verify, group, stated_ranks = arguments
        self.snapshot, self.on_change, self.verifies = snapshot, on_change, verify
        self.has_unread_state = False  # whether a state was loaded into the dataset itself, and no pass has begun
        self.announcer = diagnostics.Announcer()
        # Each of these three is by the version of the order rules.
        self.specs: dict[int, PipelineSpec] = {}
        self._layouts: dict[int, Layout] = {}
        self._sources: dict[int, Source] = {}
        adapted: Source | None = None
        depends_on: frozenset[str] = frozenset()
        for rules in BY_VERSION.values():
            if not adapted or rules.differ_in(options.rules, depends_on):
                options = replace(options, rules=rules)
                with diagnostics.telling_if_slow("listing the shards of the sources"), without_garbage_collection():
                    adapted = sources.adapt(source, options)
                    plan, names, exclusions, layout = pipeline.build(adapted, rules.version, exclude)
                depends_on = adapted.depends_on | exclusions.depends_on
                saves_rows = snapshot == "rows"
                spec = PipelineSpec(
                    plan, names, adapted.seed, max_bad_rows, saves_rows, options.retry_timeout, exclusions, verify
                )
            self.specs[rules.version], self._sources[rules.version] = spec, adapted
            self._layouts[rules.version] = layout._replace(rules=rules.version)
        self._written = WrittenLayout(self._layouts[CURRENT.version])
        self._sizes: Any = None
        self._group, self._stated = group, stated_ranks or self._sources[CURRENT.version].stated_ranks
        self._job_at_pickling = DataParallelGroup()
        self._refusal_at_pickling: str | None = None
        self.choices = SharedChoices(tuple(each.unset for each in self._sources[CURRENT.version].epochs))
        self._source_epochs: tuple[int, ...] = ()  # as this process saw them last; a worker's copies may stay behind

    def __getstate__(self) -> Any:
        # A spawned worker has neither its parent's stack nor its process group, so both are looked at now.
        parent = {"_job_at_pickling": whole_job(), "_refusal_at_pickling": self.refusal_of_callers()}
        sources = {rules: _without_watches(source) for rules, source in self._sources.items()}
        return portable({**vars(self), **parent, "_sources": sources})

    @property
    def settings(self) -> dict[str, Any]:
        """All that the ranks must agree on."""
        layout = self._layouts[CURRENT.version]
        return described(layout if self.verifies else layout._replace(settings=without_values(layout.settings)))

    @property
    def own_layout(self) -> Layout:
        """That of a fresh run."""
        return self._layouts[CURRENT.version]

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
        layout = self.layout_for(old)._replace(
            changes=old.changes, live_weights=old.live_weights, earlier_names=old.earlier_names
        )
        if epoch > run.epoch:
            layout = carried_over(run, layout)
        elif epoch:  # what was given of an epoch that starts again does not count
            layout = carried_over(run._replace(cursors=()), layout)
            layout = layout._replace(balances=old.balances_at_start if old.generation else layout.balances)
        return Position(self._written if layout == self._written.value else WrittenLayout(layout), epoch)

    def in_loaded_run(self, run: Position) -> Position:
        """A worker that is started anew for each epoch must follow the rules of a state that an earlier one loaded."""
        own, loaded = run.layout.value, self.choices.run
        if not loaded or loaded == (own.rules, own.staggers):
            return run
        return Position(WrittenLayout(self.layout_for(own._replace(rules=loaded[0], staggers=loaded[1]))))

    def follow_source_epoch(self, run: Position) -> None:
        """A `set_epoch` on a wrapped source, since the last call, counts as one on the dataset."""
        own = self._sources[CURRENT.version].epochs
        epochs = tuple(int(each.current) for each in own)
        if epochs == self._source_epochs or not BY_VERSION[run.layout.value.rules].follows_source_epoch:
            return
        chosen = {epoch for epoch, each in zip(epochs, own, strict=True) if epoch != each.unset} or {epochs[0]}
        if len(chosen) > 1:
            raise OptionError(
                f"The sources were set to different epochs, {sorted(chosen)}, and a dataset has only one. Give them "
                "the same, or call set_epoch on the loader or on the ResumableDataset."
            )
        self.choices.follow_sources(epochs, chosen.pop())
        self._source_epochs = epochs

    def source_names(self, position: Position) -> list[str]:
        """A change that the next pass will make may add some."""
        saved = position.layout.value
        if not self.needs_change(position, len(position.cursors)):
            return saved.source_names
        earlier = earlier_names(saved, self.compare(saved))
        return self._layouts[saved.rules]._replace(earlier_names=earlier).source_names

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

    def adopt(self, stock: StockState) -> Position:
        """Another library's state can only tell which epoch to start."""
        if self.on_change != "restart":
            raise stock.refusal()
        return self.restart(self.start_of(stock.epoch), stock.cause)

    def can_get_past(self, error: BaseException) -> bool:
        """Whether `on_change` has an answer to what a resume has found."""
        if self.on_change == "continue":
            return isinstance(error, OtherRowsError)
        return self.on_change == "restart" and isinstance(error, DataChangedError)

    def get_past(self, error: DataChangedError, position: Position, lanes: int, share: Share = run_here) -> Position:
        if self.on_change == "restart":
            return self.restart(position, error.cause)
        return self.apply_change(position, lanes, share, ["the rows that a filter keeps"])

    def needs_change(self, position: Position, lanes: int) -> bool:
        saved = position.layout.value
        moves_lanes = len(position.cursors) not in (0, lanes)
        return self.on_change == "continue" and (moves_lanes or bool(difference(saved, self._layouts[saved.rules])))

    def apply_change(
        self, position: Position, lanes: int, share: Share = run_here, found: Sequence[str] = ()
    ) -> Position:
        """`found` are the changes that only reading has shown."""
        rules, comparison = position.layout.value.rules, self.compare(position.layout.value)
        comparison.changes.extend(found)
        doing = "reading the old lanes' buffers, to carry them over the change"
        with self.announcer.collecting(), diagnostics.telling_if_slow(doing):
            position = apply(comparison, position, lanes, self._layouts[rules], self.specs[rules], share)
        change = position.layout.value.changes[-1]
        diagnostics.log(f"Continuing at epoch {change.epoch}, step {change.step} with a change: {change.text}.")
        return position

    def fits(self, position: Position) -> bool:
        saved = position.layout.value
        return not difference(self.completed(position, continues=False).layout.value, self.layout_for(saved))

    def shares_rows_with(self, position: Position) -> bool:
        """Whether some source of this position's dataset is here too, with the same order and some of its files."""
        try:
            carried = self.compare(self.completed(position, continues=True).layout.value).carried.values()
        except StateMismatchError:
            return False
        tables = (pair for each in carried for pair in zip(each.old.tables, each.tables, strict=True))
        return any(len(after.removed) < before.files for before, after in tables)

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

    def refusal_of_callers(self) -> str | None:
        """Why the framework that is calling must not read this data, if there is such a one."""
        world_size = self._group.world_size if self._group else (self._stated or whole_job())[1]
        return self._refusal_at_pickling or refusal_of_callers(world_size)

    def check_before_pass(self, run: Position) -> None:
        """Refuse a set-up that would be wrong without any error."""
        launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        if launched and not self._stated and not self.group().members:
            raise ResumableError(
                "WORLD_SIZE is set but there is no process group yet, so every process would read all the data. Start "
                "the group before iterating, or pass rank= and world_size=. With rank=0, world_size=1, each process "
                "reads all of it on purpose."
            )
        rules = BY_VERSION[run.layout.value.rules]
        for doubt in self._sources[CURRENT.version].doubts[:1]:
            if rules.refuses_doubtful_rows:
                raise UnsupportedSourceError(doubt)
            self.announcer.warn(doubt)
        for watch in self._sources[CURRENT.version].watches:
            watch()
        if (warning := self.specs[CURRENT.version].exclusions.warning()) and _is_first_worker():
            self.announcer.warn(warning)


def _is_first_worker() -> bool:
    worker = get_worker_info()
    return not worker or not worker.id


def _without_watches(source: Source) -> Source:
    """They hold the user's own dataset, which only this process can steer."""
    members = {key: _without_watches(member) for key, member in source.members.items()}
    return replace(source, watches=(), appended_since=None, members=members)
