"""Builds the runnable plan of an adapted source, and the layout that describes it in a state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, singledispatch, singledispatchmethod
from typing import Self, TypeVar, cast
from urllib.parse import unquote

from resumable.changes.changeable import Changeable
from resumable.changes.refusals import source_name
from resumable.errors import OptionError
from resumable.formats.rules import Rules
from resumable.order.rng import digest
from resumable.sources.base import Source
from resumable.sources.iterable.plan import Iterated
from resumable.state import hub_files
from resumable.state.layout import Layout, MixtureLayout, SourceLayout, StageLayout, step_into
from resumable.streams.base import PassingOn, Plan, walk
from resumable.streams.holding.blocks import Stage, Staged, split_stages
from resumable.streams.holding.pool import Pooling
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.rows.exclusions import Exclusions
from resumable.streams.rows.origins import Origin, ShardNames
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded

P = TypeVar("P")


def build(source: Source, rules: Rules, exclude: Sequence[Origin]) -> tuple[Plan, ShardNames, Exclusions, Layout]:
    names = ShardNames()
    _register_shards(source.plan, names, None)
    exclusions = Exclusions(exclude, names, rules)
    mixtures: dict[str, MixtureLayout] = {}
    plan = _Divider(names, exclusions, mixtures).divided(source.plan)
    sources = {}
    for node in changeables(plan):
        _require_no_repeated_schedule(node, mixtures)
        excluded = exclusions.digest(source_name(node.key)) if node.traits.merges_rows else None
        sources[node.key] = source_layout(node, len(node.stages))._replace(excluded=excluded)
    settings = source.settings._replace(exclude=exclusions.digest())
    layout = Layout(settings, source.shards, rules.version, sources, mixtures or None, staggers=True)
    return plan, names, exclusions, layout._replace(hub_files=hub_files.packed(names.hub_blobs))


@singledispatch
def _register_shards(plan: Plan, names: ShardNames, source: str | None) -> None:
    """Assign a number to each shard beneath this plan, for `origins()`."""
    for child in plan.children():
        _register_shards(child, names, source)


@_register_shards.register
def _register_members(plan: Mixed, names: ShardNames, source: str | None) -> None:
    for name, member in plan.plans.items():
        _register_shards(member, names, name if source is None else f"{source}/{name}")


@_register_shards.register
def _register_list(plan: Sharded, names: ShardNames, source: str | None) -> None:
    number_of = partial(names.register, source)
    plan.entries = [Entry(shard, stages, shard.register(number_of)) for shard, stages, _ in plan.entries]


@_register_shards.register
def _register_class(plan: Iterated, names: ShardNames, source: str | None) -> None:
    plan.number = names.register(source, plan.shard)


def _require_no_repeated_schedule(node: Changeable, mixtures: dict[str, MixtureLayout]) -> None:
    """Refuse to repeat a mixture that has a schedule, since each repetition would restart the schedule."""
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
    """Return the node for the first pass over each source."""
    return nodes_of(plan, Changeable)


def is_one_indexed_source(plan: Plan) -> bool:
    """Whether the plan yields the rows of one indexed dataset, with at most row-wise stages above it."""
    while isinstance(plan, PassingOn | Changeable):
        plan = plan.inner
    return isinstance(plan, Sharded) and len(plan.entries) == 1 and plan.entries[0].shard.is_indexed


def shard_lists(node: Changeable) -> list[Sharded]:
    return nodes_of(node.inner, Sharded)


def source_layout(node: Changeable, depth: int) -> SourceLayout:
    """Return the source's layout at an epoch's start, with only its first `depth` stages."""
    inner = cast(Sharded, node.inner).with_stages(()) if node.in_pieces else node.inner
    top = Staged(inner, list(node.stages[node.in_pieces : depth]))
    lists = shard_lists(node)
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
    """Divides a plan into its sources, which keep their positions over a change, and the nodes above them.

    The mixtures that it divides are added to `mixtures`.
    """

    names: ShardNames
    exclusions: Exclusions
    mixtures: dict[str, MixtureLayout]
    key: str = ""
    repeats: bool = False
    max_passes: int | None = None
    is_outermost: bool = True  # whether no mixture and no pool lies above
    divides_mixtures: bool = True  # if not, a mixture here is one source

    @singledispatchmethod
    def divided(self, plan: Plan) -> Plan:
        """Wrap the sources in this plan. By default, a plan and everything beneath it is one source."""
        return self._source(plan)

    @divided.register
    def _passing_on(self, plan: PassingOn) -> Plan:
        return replace(plan, inner=self.divided(plan.inner))

    @divided.register
    def _pool(self, plan: Pooling) -> Plan:
        if not self.is_outermost:
            return self._source(plan)
        return replace(plan, inner=replace(self, is_outermost=False).divided(plan.inner), is_outermost=True)

    @divided.register
    def _mixture(self, plan: Mixed) -> Plan:
        if not self.divides_mixtures:
            return self._source(plan)
        layout = self.mixtures[self.key] = plan.layout
        firsts = {name: self._member(name, layout, False).divided(member) for name, member in plan.plans.items()}
        repeated = filter(layout.repeats, plan.plans)
        repeats = {name: self._member(name, layout, True).divided(plan.plans[name]) for name in repeated}
        return replace(plan, plans=firsts, repeats=repeats)

    def _member(self, name: str, mixture: MixtureLayout, repeats: bool) -> Self:
        # What a member has yielded of its repeats, or of a block of tokens, cannot be divided among inner sources.
        divides = not mixture.repeats(name) and not mixture.by
        key = step_into(self.key, name)
        cap = mixture.recipe.cap(name)
        return replace(self, key=key, repeats=repeats, max_passes=cap, is_outermost=False, divides_mixtures=divides)

    def _source(self, plan: Plan) -> Changeable:
        inner, stages = split_stages(plan)
        leading = _stages_in_pieces(inner)
        for kind in (Sharded, Mixed):
            for number, node in enumerate(nodes_of(inner, kind)):
                node.number = number  # type: ignore[attr-defined]
        source = Changeable(inner, self.key, [*leading, *stages], len(leading), self.repeats, len(self.names.passes))
        source.max_passes = self.max_passes
        source.is_outermost = self.is_outermost
        source.excludes_rows = self.exclusions.bears_on(source_name(self.key))
        self.names.passes.append(source.pass_key)
        return source


def _stages_in_pieces(plan: Plan) -> Sequence[Stage]:
    """Return the row-wise stages that run inside a list of shards, if no shuffle follows them."""
    if not isinstance(plan, Sharded) or plan.shuffle:
        return ()
    chains = {entry.stages for entry in plan.entries}
    stages = chains.pop() if len(chains) == 1 else ()
    return stages if all(stage.batch_rows == 1 for stage in stages) else ()
