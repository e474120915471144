"""The state that a dataset shares with its loaders and their workers: its pipeline, its epoch and the ranks."""

from typing import Any

from torch.utils.data import get_worker_info

from resumable.changes.compare import described
from resumable.changes.edits import without_values
from resumable.errors import (
    OptionError,
    UnsupportedSourceError,
)
from resumable.formats.rules import order_id, rules_of
from resumable.runtime.builds import Builds, DatasetArguments
from resumable.runtime.choices import SharedChoices
from resumable.runtime.distributed.group import DataParallelGroup, launched_group, stated_group, whole_job
from resumable.runtime.frameworks import refusal_of_callers
from resumable.runtime.positions import Positions
from resumable.runtime.workers.portable import portable
from resumable.state.layout import Layout
from resumable.state.saved import Position, WrittenLayout
from resumable.streams.base import Plan
from resumable.support import diagnostics
from resumable.support.scopes import reads_for_all_ranks


class DatasetRuntime:
    def __init__(self, arguments: DatasetArguments) -> None:
        self.snapshot = arguments.snapshot
        self.on_change = arguments.on_change
        self.verifies = arguments.verify
        self.has_unread_state = False  # whether a state was loaded into the dataset itself, and no pass has begun
        self.announcer = diagnostics.Announcer()
        self.builds = Builds(arguments)
        self.positions = Positions(self.builds, self.on_change, self.announcer)
        self._group = arguments.group
        self._stated = arguments.stated_ranks or self.builds.fresh.source.stated_ranks
        self._job_at_pickling = DataParallelGroup()
        self._refusal_at_pickling: str | None = None
        self.choices = SharedChoices(tuple(epoch.unset for epoch in self.builds.fresh.source.epochs))
        self.starts_with_set_epoch = False  # whether its lanes must get `set_epoch`, whatever the script calls
        self._source_epochs: tuple[int, ...] = ()  # as this process saw them last; a worker's copies may stay behind

    def __getstate__(self) -> Any:
        # A spawned worker has neither its parent's stack nor its process group, so both are looked at now.
        parent = {"_job_at_pickling": whole_job(), "_refusal_at_pickling": self.refusal_of_callers()}
        return portable({**vars(self), **parent})

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that must be equal on all ranks."""
        layout = self.builds.fresh.layout
        return described(layout._replace(settings=without_values(layout.settings)))

    @property
    def own_layout(self) -> Layout:
        """The layout of a fresh run."""
        return self.builds.fresh.layout

    @property
    def plan(self) -> Plan:
        """The plan of a fresh run."""
        return self.builds.fresh.spec.plan

    @property
    def yields_batches(self) -> bool:
        """Whether the dataset's rows are lists of rows, which a loader must not batch again."""
        return self.plan.traits.yields_lists

    # The run and the epoch

    def in_loaded_run(self, run: Position) -> Position:
        """Return the position under the order rules of a loaded state, if there is one.

        A worker that is restarted for each epoch must follow a state that an earlier worker loaded.
        """
        loaded = self.choices.loaded_order
        if loaded in (0, order_id(run.layout.value)):
            return run
        return Position(WrittenLayout(self.builds.layout_in(loaded)))

    def follow_source_epoch(self, run: Position) -> None:
        """Treat a `set_epoch` on a wrapped source, since the last call, as one on the dataset."""
        epochs = self._current_source_epochs()
        if (epoch := self._changed_source_epoch(epochs, run)) is not None:
            self.choices.follow_sources(epochs, epoch)
            self._source_epochs = epochs

    def new_source_epoch(self, run: Position) -> int | None:
        """Return the epoch that `follow_source_epoch` would choose, if any."""
        epochs = self._current_source_epochs()
        epoch = self._changed_source_epoch(epochs, run)
        return None if self.choices.has_followed(epochs) else epoch

    def _current_source_epochs(self) -> tuple[int, ...]:
        return tuple(int(source.current) for source in self.builds.fresh.source.epochs)

    def _changed_source_epoch(self, epochs: tuple[int, ...], run: Position) -> int | None:
        if epochs == self._source_epochs or not rules_of(run.layout.value).follows_source_epoch:
            return None
        sources = self.builds.fresh.source.epochs
        chosen = {epoch for epoch, source in zip(epochs, sources, strict=True) if epoch != source.unset} or {epochs[0]}
        if len(chosen) > 1:
            raise OptionError(
                f"The sources were set to different epochs, {sorted(chosen)}, and a dataset has only one. Give them "
                "the same, or call set_epoch on the loader or on the ResumableDataset."
            )
        return chosen.pop()

    def ignore_saved_rows(self) -> None:
        """Rebuild the shuffle buffers from positions, for a tool that has not read a checkpoint's saved rows."""
        self.snapshot = "positions"

    # Ranks and callers

    def group(self, default: DataParallelGroup | None = None) -> DataParallelGroup:
        if reads_for_all_ranks.get():
            return DataParallelGroup()
        if self._group:
            return self._group
        default = default or whole_job()
        if get_worker_info() and not default.members:
            default = self._job_at_pickling
        if self._stated:
            return stated_group(*self._stated, default)
        return default if default.members else launched_group()

    def refusal_of_callers(self) -> str | None:
        """Return an error message if a framework on the call stack would read this dataset incorrectly."""
        world_size = self._group.world_size if self._group else (self._stated or whole_job())[1]
        return self._refusal_at_pickling or refusal_of_callers(world_size)

    @property
    def lacks_process_group(self) -> bool:
        """Whether a launcher has started several processes, and this one cannot know its share yet."""
        return not self._stated and self.group().world_size > 1 and not self.group().members

    def check_before_pass(self, run: Position) -> None:
        """Raise for a set-up that would silently produce wrong data."""
        rules = rules_of(run.layout.value)
        for doubt in self.builds.for_run(run.layout.value).source.doubts[:1]:
            if rules.refuses_doubtful_rows and self.verifies:
                raise UnsupportedSourceError(doubt)
            self.announcer.warn(doubt)
        for watch in self.builds.fresh.source.watches:
            watch()
        if (warning := self.builds.fresh.spec.exclusions.warning()) and _is_first_worker():
            self.announcer.warn(warning)


def _is_first_worker() -> bool:
    worker = get_worker_info()
    return not worker or not worker.id
