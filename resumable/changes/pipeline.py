"""From an adapted source to the plan that runs, and to the layout that describes it in a state."""

from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast

from resumable.changes.changeable import Changeable
from resumable.order.rng import digest
from resumable.sources.base import Source
from resumable.state.layout import Layout, MixtureLayout, SourceLayout, StageLayout, step_into
from resumable.streams.base import Plan, walk
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.rows.origins import ShardNames
from resumable.streams.shards.sharded import Sharded
from resumable.streams.stages.blocks import Staged

P = TypeVar("P")


def build(source: Source, rules: int) -> tuple[Plan, ShardNames, Layout]:
    names = ShardNames()
    source.plan.register_shards(names, None)
    mixtures: dict[str, MixtureLayout] = {}
    plan = source.plan.divided(_Divider(names, mixtures))
    sources = {node.key: source_layout(node, len(node.stages)) for node in changeables(plan)}
    return plan, names, Layout(source.settings, source.shards, rules, sources, mixtures or None)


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
    )


@dataclass(frozen=True)
class _Divider:
    """See `streams.base.Divider`. The mixtures that it divides are added to `mixtures`."""

    names: ShardNames
    mixtures: dict[str, MixtureLayout]
    key: str = ""
    repeats: bool = False
    is_outermost: bool = True
    divides_mixtures: bool = True

    def beneath_pool(self) -> Self:
        return replace(self, is_outermost=False)

    def member(self, name: str, mixture: MixtureLayout, repeats: bool) -> Self:
        self.mixtures[self.key] = mixture
        # What a member has given of its repeats, or of a block of tokens, cannot be divided among inner sources.
        divides = mixture.until != "all" and not mixture.by
        key = step_into(self.key, name)
        return replace(self, key=key, repeats=repeats, is_outermost=False, divides_mixtures=divides)

    def source(self, plan: Plan) -> Changeable:
        inner, stages = plan.split_stages()
        leading = inner.stages_in_pieces()
        for kind in (Sharded, Mixed):
            for number, node in enumerate(nodes_of(inner, kind)):
                node.number = number  # type: ignore[attr-defined]
        source = Changeable(inner, self.key, [*leading, *stages], len(leading), self.repeats, len(self.names.passes))
        self.names.passes.append(source.pass_key)
        return source
