"""From an adapted source to the plan that runs, and to the layout that describes it in a state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast
from urllib.parse import unquote

from resumable.changes.changeable import Changeable
from resumable.changes.refusals import source_name
from resumable.errors import OptionError
from resumable.order.rng import digest
from resumable.order.rules import BY_VERSION
from resumable.sources.base import Source
from resumable.state import hub_files
from resumable.state.layout import Layout, MixtureLayout, SourceLayout, StageLayout, step_into
from resumable.streams.base import Plan, walk
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.rows.exclusions import Exclusions
from resumable.streams.rows.origins import Origin, ShardNames
from resumable.streams.shards.sharded import Sharded
from resumable.streams.stages.blocks import Staged

P = TypeVar("P")


def build(source: Source, rules: int, exclude: Sequence[Origin]) -> tuple[Plan, ShardNames, Exclusions, Layout]:
    names = ShardNames()
    source.plan.register_shards(names, None)
    exclusions = Exclusions(exclude, names, BY_VERSION[rules])
    mixtures: dict[str, MixtureLayout] = {}
    plan = source.plan.divided(_Divider(names, exclusions, mixtures))
    sources = {}
    for node in changeables(plan):
        _require_no_repeated_schedule(node, mixtures)
        merges_rows = any(each.merges_rows for each in walk(node.inner))
        excluded = exclusions.digest(source_name(node.key)) if merges_rows else None
        sources[node.key] = source_layout(node, len(node.stages))._replace(excluded=excluded)
    settings = source.settings._replace(exclude=exclusions.digest())
    layout = Layout(settings, source.shards, rules, sources, mixtures or None, staggers=True)
    return plan, names, exclusions, layout._replace(hub_files=hub_files.packed(names.hub_blobs))


def _require_no_repeated_schedule(node: Changeable, mixtures: dict[str, MixtureLayout]) -> None:
    """Each repetition is a new stream, which would begin the schedule anew."""
    outer, _, step = node.key.rpartition("/")
    repeated: list[Plan] = [node] if node.key and mixtures[outer].repeats(unquote(step)) else []
    for mixture in nodes_of(node, Mixed):
        repeated += (plan for name, plan in mixture.plans.items() if mixture.layout.repeats(name))
    if any(mixture.recipe.later for plan in repeated for mixture in nodes_of(plan, Mixed)):
        raise OptionError(
            'A mixture with a Schedule cannot be repeated by another one, through until="all" or max_passes. Put all '
            "the sources into one mixture, with one Schedule."
        )


def nodes_of(plan: Plan, kind: type[P]) -> list[P]:
    return [node for node in walk(plan) if isinstance(node, kind)]


def changeables(plan: Plan) -> list[Changeable]:
    """The first pass over each source."""
    return nodes_of(plan, Changeable)


def shard_lists(node: Changeable) -> list[Sharded]:
    return nodes_of(node.inner, Sharded)


def source_layout(node: Changeable, depth: int) -> SourceLayout:
    """The layout at an epoch's start, for the source with its first `depth` stages."""
    inner = cast(Sharded, node.inner).with_stages(()) if node.in_pieces else node.inner
    top, lists = Staged(inner, list(node.stages[node.in_pieces : depth])), shard_lists(node)
    stages = (
        StageLayout(digest(stage.settings())[:6], stage.batch_rows == 1, stage.keeps_count)
        for stage in node.stages[:depth]
    )
    buffers = (shards.shuffle.buffer for shards in lists if shards.shuffle and shards.derives_buffer)
    return SourceLayout(
        structure=digest([plan.outline() for plan in walk(inner)])[:8],
        tables=tuple(shards.table for shards in lists),
        stages=tuple(stages),
        recipes={str(mixture.number): mixture.recipe for mixture in nodes_of(inner, Mixed)} or None,
        staged=bool(top.stages),
        runs=top.own_runs() or (1, False),
        buffer=next(buffers, 0),
        rows=replace(node, excludes_rows=False).count(0, 1) or 0,
        max_passes=node.max_passes,
    )


@dataclass(frozen=True)
class _Divider:
    """See `streams.base.Divider`. The mixtures that it divides are added to `mixtures`."""

    names: ShardNames
    exclusions: Exclusions
    mixtures: dict[str, MixtureLayout]
    key: str = ""
    repeats: bool = False
    max_passes: int | None = None
    is_outermost: bool = True
    divides_mixtures: bool = True

    def beneath_pool(self) -> Self:
        return replace(self, is_outermost=False)

    def member(self, name: str, mixture: MixtureLayout, repeats: bool) -> Self:
        self.mixtures[self.key] = mixture
        # What a member has given of its repeats, or of a block of tokens, cannot be divided among inner sources.
        divides = not mixture.repeats(name) and not mixture.by
        key, cap = step_into(self.key, name), mixture.recipe.cap(name)
        return replace(self, key=key, repeats=repeats, max_passes=cap, is_outermost=False, divides_mixtures=divides)

    def source(self, plan: Plan) -> Changeable:
        inner, stages = plan.split_stages()
        leading = inner.stages_in_pieces()
        for kind in (Sharded, Mixed):
            for number, node in enumerate(nodes_of(inner, kind)):
                node.number = number  # type: ignore[attr-defined]
        source = Changeable(inner, self.key, [*leading, *stages], len(leading), self.repeats, len(self.names.passes))
        source.max_passes, source.is_outermost = self.max_passes, self.is_outermost
        source.excludes_rows = self.exclusions.bears_on(source_name(self.key))
        self.names.passes.append(source.pass_key)
        return source
