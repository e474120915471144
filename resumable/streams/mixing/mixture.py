"""Rows from several plans, in given proportions of rows or of cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from resumable.order.recipes import Recipe
from resumable.order.rules import Rules
from resumable.state.cursors import Cursor
from resumable.state.layout import MixtureLayout
from resumable.streams.base import Divider, Plan, Reader, Stream, Unread
from resumable.streams.context import Context
from resumable.streams.mixing.members import Pass
from resumable.streams.mixing.sequence import Repeated, total
from resumable.streams.mixing.stream import MixtureCursor, MixtureStream
from resumable.streams.rows.costs import Cost, cost_name
from resumable.streams.rows.origins import ShardNames

# "each" gives every row once, and goes on without the sources that have run out.
Until = Literal["first", "all", "each"]


@dataclass
class Mixed(Plan):
    plans: Mapping[str, Plan]  # without the members that never have any weight
    recipe: Recipe  # it goes into the layout, where the streams find it
    until: Until
    by: Cost | None = None
    repeats: Mapping[str, Plan] | None = None  # where they are not simply the plans again and again
    number: int = 0  # among the mixtures of its source, if it lies inside one

    @property
    def layout(self) -> MixtureLayout:
        return MixtureLayout(self.until, cost_name(self.by) if self.by else None, self.recipe)

    @cached_property
    def enders(self) -> set[str]:
        """The members that end the mixture when they run out."""
        return {name for name in self.plans if self.until == "first" and self.recipe.cap(name) is None}

    @property
    def maybe_endless(self) -> bool:
        if self.enders:
            return all(self.plans[name].maybe_endless for name in self.enders)
        return super().maybe_endless

    @property
    def ends_with_first_source(self) -> bool:
        return bool(self.enders)

    is_bare_mixture = ends_with_first_source

    @property
    def gives_lists(self) -> bool:
        return all(plan.gives_lists for plan in self.plans.values())

    @property
    def loads_late(self) -> bool:
        return not self.by and any(plan.loads_late for plan in self.plans.values())

    @property
    def keeps_for_lane(self) -> str | None:
        return "a Schedule beneath another stage or mixture" if self.recipe.later else None

    def extends(self, name: str, rules: Rules) -> bool:
        """Whether this member is a mixture that goes on past its own end when this one does."""
        plan = self.plans[name]
        return name in self.enders and (
            plan.is_bare_mixture if rules.extends_only_bare_mixtures else plan.ends_with_first_source
        )

    def count(self, assignment: int, lanes: int) -> int | None:
        return total([plan.count(assignment, lanes) for plan in self.plans.values()]) if self.until == "each" else None

    def children(self) -> list[Plan]:
        return list(self.plans.values())

    def outline(self) -> list[Any]:
        caps = [self.recipe.max_passes] if self.recipe.max_passes else []
        return ["mixture", list(self.plans), self.until, self.layout.by, *caps]

    def passes(self, name: str, context: Context) -> tuple[Pass, Pass | None]:
        """A member's first pass, and its repeats if it has any."""
        context = context.inside("source", name).at(name).consumed(in_mixture=True)
        ends_alone = self.plans[name].ends_with_first_source and not self.extends(name, context.rules)
        first = Pass(self.plans[name], context.nested() if name not in self.enders or ends_alone else context)
        if not self.layout.repeats(name):
            return first, None
        again, cap = first.context.repeated(1)._replace(reading=context.reading.for_repeats()), self.recipe.cap(name)
        return first, Pass(self.repeats[name] if self.repeats else Repeated(first.plan, cap and cap - 1), again)

    def branches(self, context: Context) -> list[tuple[Plan, Context]]:
        return [each for name in self.plans for each in self.passes(name, context) if each]

    def register_shards(self, names: ShardNames, source: str | None) -> None:
        for name, plan in self.plans.items():
            plan.register_shards(names, name if source is None else f"{source}/{name}")

    def divided(self, divider: Divider) -> Plan:
        if not divider.divides_mixtures:
            return divider.source(self)
        layout, plans = self.layout, self.plans.items()
        firsts = {name: plan.divided(divider.member(name, layout, False)) for name, plan in plans}
        repeats = {
            name: plan.divided(divider.member(name, layout, True)) for name, plan in plans if layout.repeats(name)
        }
        return replace(self, plans=firsts, repeats=repeats)

    def expected(self, estimator: Any, context: Context) -> Any:
        return estimator.of_mixture(self, context)

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return MixtureStream(self, context, MixtureCursor.expect(cursor))

    def collect_unread(self, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
        for name in self.plans:
            first, repeats = self.passes(name, whole)
            in_first, in_repeats = [], []
            for context, reach in readers:
                own, again = self.passes(name, context)
                if again and reach and first.context.reading.address in reach.exhausted:
                    in_repeats.append(Reader(again.context, reach))
                    continue
                in_first.append(Reader(own.context, reach))
                if again:
                    in_repeats.append(Reader(again.context, None))
            first.plan.collect_unread(unread, first.context, in_first)
            if repeats:
                repeats.plan.collect_unread(unread, repeats.context, in_repeats)
