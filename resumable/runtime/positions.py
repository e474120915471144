"""The positions of a dataset's runs: where an epoch starts, and how a saved position continues after a change."""

from collections.abc import Sequence

from resumable.changes import building, format1_layout
from resumable.changes.apply import Share, apply, earlier_names, run_here
from resumable.changes.compare import Comparison, compare, difference
from resumable.changes.edits import is_edited
from resumable.errors import (
    DataChangedError,
    OtherRowsError,
    StateMismatchError,
)
from resumable.formats.rules import order_id, rules_of
from resumable.runtime.builds import Builds, OnChange
from resumable.state.layout import Layout
from resumable.state.progress import carried_over
from resumable.state.saved import Position, WrittenLayout
from resumable.state.stock import StockState
from resumable.storage.retry import Retrier
from resumable.streams.lane import PipelineSpec
from resumable.support import diagnostics


class Positions:
    """Computes positions without storing any, so that a dataset and all its loaders can share one instance."""

    def __init__(self, builds: Builds, on_change: OnChange, announcer: diagnostics.Announcer) -> None:
        self._builds = builds
        self._on_change = on_change
        self._announcer = announcer
        self._written = WrittenLayout(builds.fresh.layout)
        self._sizes: dict[str, list[tuple[int, ...]]] | None = None

    def spec_at(self, position: Position) -> PipelineSpec:
        return self._builds.for_run(position.layout.value).spec

    def start_of(self, epoch: int, run: Position | None = None) -> Position:
        """Return the start of an epoch, in a fresh run or in the run that the position `run` belongs to."""
        if not run:
            return Position(self._written, epoch)
        old = run.layout.value
        layout = (
            self.layout_for(old)
            ._replace(changes=old.changes, live_weights=old.live_weights, earlier_names=old.earlier_names)
            .in_run_of(old)
        )
        if epoch > run.epoch:
            layout = carried_over(run, layout)
        elif epoch:  # what was yielded of an epoch that starts again does not count
            layout = carried_over(run._replace(cursors=()), layout)
            layout = layout._replace(balances=old.balances_at_start if old.generation else layout.balances)
        return Position(self._written if layout == self._written.value else WrittenLayout(layout), epoch)

    def source_names(self, position: Position) -> list[str]:
        """Return the names of the sources, including any that a change at the next pass will add."""
        saved = position.layout.value
        if not self.needs_change(position, len(position.cursors)):
            return saved.source_names
        earlier = earlier_names(saved, self.compare(saved))
        return self._builds.for_run(saved).layout._replace(earlier_names=earlier).source_names

    def layout_for(self, run: Layout) -> Layout:
        """Return the dataset's layout under the order rules of this run."""
        return self._builds.layout_in(order_id(run))

    def with_sizes(self, position: Position, lanes: int, share: Share = run_here) -> Position:
        """At an epoch's start, put the files' sizes into the layout, so that a resume assigns them the same way."""
        layout = position.layout.value
        if position.cursors or lanes == 1 or not rules_of(layout).assigns_by_size:
            return position
        by_source = self._sizes = share([self._list_sizes])[0]
        if not any(map(any, by_source.values())):
            return position
        sources = {
            key: source._replace(
                tables=tuple(
                    table._replace(sizes=sizes or table.sizes)
                    for table, sizes in zip(source.tables, by_source[key], strict=True)
                )
            )
            for key, source in (self.layout_for(layout).sources or {}).items()
        }
        return position._replace(layout=WrittenLayout(layout._replace(sources=sources)))

    def _list_sizes(self) -> dict[str, list[tuple[int, ...]]]:
        spec = self._builds.fresh.spec
        retrier = Retrier(spec.retry_timeout, logs=True)
        nodes = building.changeables(spec.plan)
        return self._sizes or {
            node.key: [leaf.size_classes(retrier) for leaf in building.shard_lists(node)] for node in nodes
        }

    def completed(self, position: Position, continues: bool) -> Position:
        """Fill in any part of an old state's layout that only the dataset can supply."""
        layout = position.layout.value
        build = self._builds.for_run(layout)
        return format1_layout.completed(position, self.layout_for(layout), build.source, build.spec.plan, continues)

    def restart(self, position: Position, cause: str) -> Position:
        self._announcer.warn(
            f'{cause} The data restarts, at the beginning of epoch {position.epoch} (on_change="restart").'
        )
        fresh = self.start_of(position.epoch)
        # The run's totals continue, as the model's do.
        return fresh._replace(
            layout=WrittenLayout(carried_over(position, fresh.layout.value)._replace(last_epoch=None))
        )

    def adopt(self, stock: StockState) -> Position:
        """Return the position for another library's state. Such a state only tells which epoch to start."""
        if self._on_change != "restart":
            raise stock.refusal()
        return self.restart(self.start_of(stock.epoch), stock.cause)

    def can_get_past(self, error: BaseException) -> bool:
        """Whether `on_change` can handle this error, which a resume has raised while reading."""
        if self._on_change == "continue":
            return isinstance(error, OtherRowsError)
        return self._on_change == "restart" and isinstance(error, DataChangedError)

    def get_past(self, error: DataChangedError, position: Position, lanes: int, share: Share = run_here) -> Position:
        if self._on_change == "restart":
            return self.restart(position, error.cause)
        try:
            return self.apply_change(position, lanes, share, ["the rows that a filter keeps"])
        except OtherRowsError as again:
            remedy = (
                'on_change="continue" cannot follow this edit, since the state does not list the rows that were '
                'dropped. Restore the function and add a filter after the shuffle, or pass on_change="restart".'
            )
            raise OtherRowsError(again.cause, remedy) from None

    def needs_change(self, position: Position, lanes: int) -> bool:
        saved = position.layout.value
        moves_lanes = len(position.cursors) not in (0, lanes)
        return self._on_change == "continue" and (
            moves_lanes or bool(difference(saved, self._builds.for_run(saved).layout))
        )

    def apply_change(
        self, position: Position, lanes: int, share: Share = run_here, found: Sequence[str] = ()
    ) -> Position:
        """Translate a position to the dataset as it is now. `found` lists changes that only reading has revealed."""
        build = self._builds.for_run(position.layout.value)
        comparison = self.compare(position.layout.value)
        comparison.changes.extend(found)
        doing = "reading the old lanes' buffers, to carry them over the change"
        with self._announcer.collecting(), diagnostics.telling_if_slow(doing):
            position = apply(comparison, position, lanes, build.layout, build.spec, share)
        change = position.layout.value.changes[-1]
        diagnostics.log(f"Continuing at epoch {change.epoch}, step {change.step} with a change: {change.text}.")
        return position

    def fits(self, position: Position) -> bool:
        """Whether this position belongs to exactly the same data, without any edit."""
        saved = self.completed(position, continues=False).layout.value
        current = self.layout_for(saved)
        return not difference(saved, current) and not is_edited(saved.settings, current.settings)

    def shares_rows_with(self, position: Position) -> bool:
        """Whether this dataset and the position's share a source, with the same order and some of the same files."""
        try:
            carried = self.compare(self.completed(position, continues=True).layout.value).carried.values()
        except StateMismatchError:
            return False
        tables = (pair for item in carried for pair in zip(item.old.tables, item.tables, strict=True))
        return any(len(after.removed) < before.files for before, after in tables)

    def compare(self, saved: Layout) -> Comparison:
        """Return the differences from a saved layout. Raises unless on_change="continue" supports all of them."""
        return compare(saved, self._builds.for_run(saved).layout, self._builds.for_run(saved).spec.plan)
