"""A dataset's arguments, and the pipeline that is built from them under each version of the order rules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from resumable import sources
from resumable.changes import building
from resumable.errors import OptionError
from resumable.formats.rules import BY_VERSION, CURRENT, RecordingRules, Rules, layout_in_order
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.sources.base import Options, Source
from resumable.state.layout import Layout
from resumable.state.saved import Snapshot
from resumable.streams.lane import PipelineSpec
from resumable.streams.rows.origins import Origin
from resumable.support import diagnostics
from resumable.support.garbage import without_garbage_collection

OnChange = Literal["refuse", "continue", "restart"]


class DatasetArguments(NamedTuple):
    """The validated arguments of a `ResumableDataset`."""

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
    flags: dict[str, bool]  # the order rules that were read while it was built

    def is_valid_under(self, rules: Rules) -> bool:
        return all(getattr(rules, flag) == value for flag, value in self.flags.items())


class Builds:
    """Caches the dataset's pipeline for each version of the order rules. A loaded state decides which one a run uses.

    An older version is built when a state first needs it, and only if it differs in a flag that a build has read.
    """

    def __init__(self, arguments: DatasetArguments) -> None:
        self._arguments: DatasetArguments | None = arguments
        self._builds: dict[int, Build] = {}
        self._change: Callable[[PipelineSpec], PipelineSpec] | None = None
        self._of_version(CURRENT.version)

    def __getstate__(self) -> dict[str, Any]:
        # The user's source stays behind, and a spawned worker may still be asked to load an older state.
        builds = {version: self._of_version(version) for version in BY_VERSION}
        builds = {version: build._replace(source=_without_watches(build.source)) for version, build in builds.items()}
        return {"_builds": builds, "_arguments": None, "_change": None}

    @property
    def fresh(self) -> Build:
        """The build for a run that has loaded no state."""
        return self._of_version(CURRENT.version)

    def for_run(self, run: Layout) -> Build:
        build = self._of_version(run.rules)
        return build._replace(spec=self._change(build.spec)) if self._change else build

    def layout_in(self, order: int) -> Layout:
        """Return the dataset's layout for a run with this `order_id`."""
        return layout_in_order(lambda version: self._of_version(version).layout, order)

    @contextmanager
    def replaced(self, change: Callable[[PipelineSpec], PipelineSpec]) -> Iterator[None]:
        """Inside the block, every pass runs `change(pipeline)` instead of the pipeline."""
        self._change = change
        try:
            yield
        finally:
            self._change = None

    def _of_version(self, version: int) -> Build:
        if version not in self._builds:
            assert self._arguments
            rules = BY_VERSION[version]
            valid = (build for build in self._builds.values() if build.is_valid_under(rules))
            build = next(valid, None) or _build(self._arguments, rules)
            self._builds[version] = build._replace(layout=build.layout._replace(rules=version))
        return self._builds[version]


@without_garbage_collection()
def _build(arguments: DatasetArguments, rules: Rules) -> Build:
    recording = RecordingRules(*rules)
    options = replace(arguments.options, rules=recording)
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
        datasets=source.datasets,
        follows_edits=arguments.on_change == "continue",
    )
    if plan.traits.iterates_a_class:
        require_plain_options(arguments, "an IterableDataset class of your own, or with sharded_by=")
    return Build(source, spec, layout, {flag: getattr(rules, flag) for flag in recording.flags_read})


def require_plain_options(arguments: DatasetArguments, reader: str) -> None:
    """Refuse the options that need to know which raw rows lie behind a position."""
    chosen = {
        'on_change="continue"': arguments.on_change == "continue",
        'snapshot="rows"': arguments.snapshot == "rows",
        "exclude=": bool(arguments.exclude),
    }
    if refused := [option for option, is_chosen in chosen.items() if is_chosen]:
        raise OptionError(
            f"{refused[0]} does not work with {reader}, since the user's code then decides which rows follow a "
            "position. Leave that option out."
        )


def _without_watches(source: Source) -> Source:
    """Remove the callbacks that refer to the user's dataset, since a worker does not need them."""
    members = {key: _without_watches(member) for key, member in source.members.items()}
    return replace(source, watches=(), appended_since=None, members=members)
