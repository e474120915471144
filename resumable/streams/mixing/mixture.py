"""A mixture of several plans, in set proportions of rows or of cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from resumable.formats.rules import Rules
from resumable.order.recipes import Recipe
from resumable.state.cursors import Cursor
from resumable.state.layout import MixtureLayout
from resumable.streams.base import Plan, Stream, Traits
from resumable.streams.context import Context
from resumable.streams.mixing.members import Pass
from resumable.streams.mixing.sequence import Repeated, total
from resumable.streams.mixing.stream import MixtureCursor, MixtureStream
from resumable.streams.rows.costs import Cost, cost_name

# "each" yields every row once, and continues without the sources that have run out.
Until = Literal["first", "all", "each"]


@dataclass
class Mixed(Plan):
    """The plan of a mixture."""

    plans: Mapping[str, Plan]  # without the members that never have any weight
    recipe: Recipe  # stored in the layout, from which the streams read it
    until: Until
    by: Cost | None = None
    repeats: Mapping[str, Plan] | None = None  # where they are not simply the plans again and again
    number: int = 0  # among the mixtures of its source, if it lies inside one

    @property
    def layout(self) -> MixtureLayout:
        return MixtureLayout(self.until, cost_name(self.by) if self.by else None, self.recipe)

    @cached_property
    def enders(self) -> set[str]:
        """Return the members that end the mixture when they are exhausted."""
        return {name for name in self.plans if self.until == "first" and self.recipe.cap(name) is None}

    @property
    def traits(self) -> Traits:
        return self._traits

    @cached_property
    def _traits(self) -> Traits:
        members = {name: plan.traits for name, plan in self.plans.items()}
        beneath = super().traits
        is_endless = all(members[name].maybe_endless for name in self.enders) if self.enders else beneath.maybe_endless
        return beneath._replace(
            maybe_endless=is_endless,
            lane_state="a Schedule beneath another stage or mixture" if self.recipe.later else beneath.lane_state,
            yields_lists=all(member.yields_lists for member in members.values()),
            ends_with_first_source=bool(self.enders),
            is_bare_mixture=bool(self.enders),
            loads_late=not self.by and any(member.loads_late for member in members.values()),
        )

    def extends(self, name: str, rules: Rules) -> bool:
        """Whether this member is itself a mixture, and continues past its end whenever this one does."""
        if name not in self._inner_enders:
            return False
        return self.plans[name].traits.is_bare_mixture or not rules.extends_only_bare_mixtures

    @cached_property
    def _inner_enders(self) -> set[str]:
        return {name for name in self.enders if self.plans[name].traits.ends_with_first_source}

    def count(self, assignment: int, lanes: int) -> int | None:
        return total([plan.count(assignment, lanes) for plan in self.plans.values()]) if self.until == "each" else None

    def children(self) -> list[Plan]:
        return list(self.plans.values())

    def outline(self) -> list[Any]:
        caps = [self.recipe.max_passes] if self.recipe.max_passes else []
        return ["mixture", list(self.plans), self.until, self.layout.by, *caps]

    def passes(self, name: str, context: Context) -> tuple[Pass, Pass | None]:
        """Return the plans of a member's first pass, and of its repeats if it has any."""
        context = context.inside("source", name).at(name).consumed(in_mixture=True)
        ends_alone = name in self._inner_enders and not self.extends(name, context.rules)
        first = Pass(self.plans[name], context.nested() if name not in self.enders or ends_alone else context)
        if not self.layout.repeats(name):
            return first, None
        again = first.context.repeated(1)._replace(reading=context.reading.for_repeats())
        cap = self.recipe.cap(name)
        return first, Pass(self.repeats[name] if self.repeats else Repeated(first.plan, cap and cap - 1), again)

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return MixtureStream(self, context, MixtureCursor.expect(cursor))
