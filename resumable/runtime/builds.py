"""A dataset's arguments, and the pipeline that is built of them under each set of order rules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from resumable import sources
from resumable.changes import building
from resumable.formats.rules import BY_VERSION, CURRENT, layout_in_order
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.sources.base import Options, Source
from resumable.state.layout import Layout
from resumable.state.saved import Snapshot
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


class Build(NamedTuple):
    source: Source
    spec: PipelineSpec
    layout: Layout  # at an epoch's start


class Builds:
    """One build for each set of order rules, since a loaded state decides which a run follows.

    Most datasets come out the same under all, and are built once.
    """

    def __init__(self, arguments: DatasetArguments) -> None:
        self._builds: dict[int, Build] = {}
        options, depends_on, build = arguments.options, frozenset[str](), None
        for rules in BY_VERSION.values():
            if not build or rules.differ_in(options.rules, depends_on):
                options = replace(options, rules=rules)
                build = _build(arguments, options)
                depends_on = build.source.depends_on | build.spec.exclusions.depends_on
            self._builds[rules.version] = build._replace(layout=build.layout._replace(rules=rules.version))

    def __getstate__(self) -> dict[str, dict[int, Build]]:
        builds = {rules: each._replace(source=_without_watches(each.source)) for rules, each in self._builds.items()}
        return {"_builds": builds}

    @property
    def fresh(self) -> Build:
        """The build for a run that has loaded no state."""
        return self._builds[CURRENT.version]

    @property
    def specs(self) -> dict[int, PipelineSpec]:
        """The pipelines, by a layout's `rules`."""
        return {rules: build.spec for rules, build in self._builds.items()}

    def for_run(self, run: Layout) -> Build:
        return self._builds[run.rules]

    def layout_in(self, order: int) -> Layout:
        """The dataset's layout for a run with this `order_id`."""
        return layout_in_order({rules: build.layout for rules, build in self._builds.items()}, order)

    @contextmanager
    def replaced(self, change: Callable[[PipelineSpec], PipelineSpec]) -> Iterator[None]:
        """Meanwhile, passes run what `change` makes of each pipeline."""
        builds = self._builds
        self._builds = {rules: build._replace(spec=change(build.spec)) for rules, build in builds.items()}
        try:
            yield
        finally:
            self._builds = builds


def _build(arguments: DatasetArguments, options: Options) -> Build:
    with diagnostics.telling_if_slow("listing the shards of the sources"):
        source = sources.adapt(arguments.source, options)
        plan, names, exclusions, layout = building.build(source, options.rules, arguments.exclude)
    spec = PipelineSpec(
        plan,
        names,
        source.seed,
        arguments.max_bad_rows,
        saves_rows=arguments.snapshot == "rows",
        retry_timeout=options.retry_timeout,
        exclusions=exclusions,
        verifies=arguments.verify,
    )
    return Build(source, spec, layout)


def _without_watches(source: Source) -> Source:
    """The source without the functions that hold the user's own dataset, which a worker does not need."""
    members = {key: _without_watches(member) for key, member in source.members.items()}
    return replace(source, watches=(), appended_since=None, members=members)
