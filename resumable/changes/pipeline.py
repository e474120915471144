"""From an adapted source to the plan that runs, and to the layout that describes it in a state."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from resumable.order.rng import digest
from resumable.sources.base import Source
from resumable.state.layout import Layout, MixtureLayout, SourceLayout, StageLayout, step_into
from resumable.state.saved import plain_settings
from resumable.streams.base import Decoding, Plan, walk
from resumable.streams.mixture import Mixed
from resumable.streams.origins import ShardNames
from resumable.streams.packers import Pooling
from resumable.streams.segments import Changeable
from resumable.streams.shard import Shard
from resumable.streams.sharded import Sharded
from resumable.streams.stages import Staged


def build(source: Source, rules: int) -> tuple[Plan, ShardNames, Layout]:
    names = ShardNames()
    _number_shards(source.plan, None, names, {})
    plan, mixtures = source.plan, dict[str, MixtureLayout]()
    if isinstance(plan, Pooling):
        plan = replace(plan, inner=_with_changeables(plan.inner, "", mixtures), outermost=True)
    else:
        plan = _with_changeables(plan, "", mixtures)
    sources = {node.key: source_layout(node, len(node.stages)) for node in changeables(plan)}
    return plan, names, Layout(plain_settings(source.settings), source.shards, rules, sources, mixtures or None)


def changeables(plan: Plan) -> Iterator[Changeable]:
    return (node for node in walk(plan) if isinstance(node, Changeable))


def leaves(node: Changeable) -> list[Sharded]:
    return [plan for plan in walk(node.inner) if isinstance(plan, Sharded)]


def source_layout(node: Changeable, depth: int) -> SourceLayout:
    """At an epoch's start, for the source with its first so many stages."""
    inner = node.inner.with_stages(()) if node.in_pieces and isinstance(node.inner, Sharded) else node.inner
    stages, top = node.stages[:depth], Staged(inner, list(node.stages[node.in_pieces : depth]))
    weights = {str(plan.number): dict(plan.weights) for plan in walk(inner) if isinstance(plan, Mixed)}
    buffers = (leaf.shuffle.buffer for leaf in leaves(node) if leaf.shuffle and leaf.derives_buffer)
    return SourceLayout(
        structure=digest([plan.outline() for plan in walk(inner)])[:8],
        tables=tuple(leaf.table for leaf in leaves(node)),
        stages=tuple(
            StageLayout(digest(each.settings())[:6], each.batch_rows == 1, each.keeps_count) for each in stages
        ),
        weights=weights or None,
        staged=bool(top.stages),
        runs=top.own_runs() or (1, False),
        buffer=next(buffers, 0),
    )


def _number_shards(plan: Plan, source: str | None, names: ShardNames, numbers: dict[int, int]) -> None:
    def number_of(source: str | None, shard: Shard) -> int:
        if id(shard) not in numbers:
            numbers[id(shard)] = names.add(source, shard.name)
        return numbers[id(shard)]

    if isinstance(plan, Sharded):
        plan.entries = [each._replace(number=each.shard.register(partial(number_of, source))) for each in plan.entries]
    elif isinstance(plan, Mixed):
        for name, member in plan.plans.items():
            _number_shards(member, name if source is None else f"{source}/{name}", names, numbers)
    else:
        for child in plan.children():
            _number_shards(child, source, names, numbers)


def _with_changeables(plan: Plan, key: str, mixtures: dict[str, MixtureLayout] | None, repeats: bool = False) -> Plan:
    """With no `mixtures` to add to, a mixture is one source and not several."""
    if isinstance(plan, Decoding):
        return replace(plan, inner=_with_changeables(plan.inner, key, mixtures, repeats))
    if not isinstance(plan, Mixed) or mixtures is None:
        return _changeable(plan, key, repeats)
    mixtures[key] = MixtureLayout(plan.until, plan.by, dict(plan.weights))
    # What a member has given of its repeats, or of a block of tokens, cannot be divided among inner sources.
    inner = None if plan.until == "all" or plan.by else mixtures

    def members(repeats: bool) -> dict[str, Plan]:
        return {
            name: _with_changeables(each, step_into(key, name), inner, repeats) for name, each in plan.plans.items()
        }

    return replace(plan, plans=members(False), repeats=members(True) if plan.until == "all" else None)


def _changeable(plan: Plan, key: str, repeats: bool) -> Changeable:
    inner, stages = (plan.inner, plan.stages) if isinstance(plan, Staged) else (plan, [])
    in_pieces = {entry.stages for entry in inner.entries} if isinstance(inner, Sharded) and not inner.shuffle else set()
    leading = in_pieces.pop() if len(in_pieces) == 1 else ()
    leading = leading if all(stage.batch_rows == 1 for stage in leading) else ()
    for kind in (Sharded, Mixed):
        for number, each in enumerate(each for each in walk(inner) if isinstance(each, kind)):
            each.number = number
    return Changeable(inner, key, [*leading, *stages], len(leading), repeats)
