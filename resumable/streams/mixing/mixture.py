"""Rows from several plans, in fixed proportions of rows or of tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from resumable import diagnostics
from resumable.cursors import Cursor
from resumable.errors import require
from resumable.order.quota import furthest_behind, next_picks
from resumable.order.rules import Rules
from resumable.order.steps import BadRow
from resumable.state.lanes import stops_beneath
from resumable.state.layout import LaneStop, MixtureLayout, Recipe, repeats_of, step_into
from resumable.state.progress import Tally
from resumable.streams.base import Divider, Plan, Reach, Reader, Stream, Unread
from resumable.streams.context import Context
from resumable.streams.mixing.members import Member, MemberCursor, Pass, TokenMember
from resumable.streams.mixing.sequence import Repeated, SequenceCursor, total
from resumable.streams.rows.origins import ShardNames
from resumable.streams.rows.views import Rows

# "each" gives every row once, and goes on without the sources that have run out.
Until = Literal["first", "all", "each"]
PICKS_AT_ONCE = 4096


@dataclass
class Mixed(Plan):
    plans: Mapping[str, Plan]  # without the members whose weight is 0
    recipe: Recipe  # it goes into the layout, where the streams find it
    until: Until
    by: str | None = None  # the column whose length counts
    repeats: Mapping[str, Plan] | None = None  # for "all", where they are not simply the plans again and again
    number: int = 0  # among the mixtures of its source, if it lies inside one

    @property
    def maybe_endless(self) -> bool:
        return (all if self.until == "first" else any)(plan.maybe_endless for plan in self.plans.values())

    @property
    def ends_with_first_source(self) -> bool:
        return self.until == "first"

    @property
    def is_bare_mixture(self) -> bool:
        return self.until == "first"

    def extends(self, name: str, rules: Rules) -> bool:
        """Whether this member is a mixture that goes on past its own end when this one does."""
        plan = self.plans[name]
        return plan.is_bare_mixture if rules.extends_only_bare_mixtures else plan.ends_with_first_source

    def count(self, assignment: int, lanes: int) -> int | None:
        return total([plan.count(assignment, lanes) for plan in self.plans.values()]) if self.until == "each" else None

    def children(self) -> list[Plan]:
        return list(self.plans.values())

    def outline(self) -> list[Any]:
        return ["mixture", list(self.plans), self.until, self.by]

    def passes(self, name: str, context: Context) -> tuple[Pass, Pass | None]:
        """A member's first pass, and its repeats if it has any."""
        context = context.inside("source", name).at(name).consumed(in_mixture=True)
        ends_alone = self.plans[name].ends_with_first_source and not self.extends(name, context.rules)
        first = Pass(self.plans[name], context.nested() if self.until != "first" or ends_alone else context)
        if self.until != "all":
            return first, None
        again = first.context.repeated(1)._replace(reading=context.reading.for_repeats())
        return first, Pass(self.repeats[name] if self.repeats else Repeated(first.plan, None), again)

    def branches(self, context: Context) -> list[tuple[Plan, Context]]:
        return [each for name in self.plans for each in self.passes(name, context) if each]

    def register_shards(self, names: ShardNames, source: str | None) -> None:
        for name, plan in self.plans.items():
            plan.register_shards(names, name if source is None else f"{source}/{name}")

    def divided(self, divider: Divider) -> Plan:
        if not divider.divides_mixtures:
            return divider.source(self)
        layout = MixtureLayout(self.until, self.by, self.recipe)

        def members(repeats: bool) -> dict[str, Plan]:
            return {name: plan.divided(divider.member(name, layout, repeats)) for name, plan in self.plans.items()}

        return replace(self, plans=members(False), repeats=members(True) if self.until == "all" else None)

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _MixtureStream(self, context, MixtureCursor.expect(cursor) or MixtureCursor({}))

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


@dataclass
class MixtureCursor(Cursor, tag="m"):
    members: dict[str, MemberCursor]
    ended: bool = False
    exhausted: tuple[str, ...] = ()  # the sources, nested ones too, that may end the job's epoch

    has_members = True

    def children(self) -> list[Cursor]:
        return list(self.members.values())

    def rewound(self) -> tuple[Cursor, int]:
        rewound = {name: member.rewound() for name, member in self.members.items()}
        members = {name: member for name, (member, _) in rewound.items()}
        return self.replace(members=members), sum(rows for _, rows in rewound.values())

    def stops(self, key: str, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
        stops = {}
        for name, member in self.members.items():
            inner = step_into(key, name)
            if member.exhausted and mixtures[key].until == "all":
                stops[inner], inner = LaneStop(done=True), repeats_of(inner)
            stops |= stops_beneath(member.at, inner, mixtures, member.skip)
        return stops

    def exhausted_sources(self) -> tuple[str, ...]:
        return self.exhausted

    def tally(self, tally: Tally) -> None:
        if tally.repeats is not None:  # an outer mixture came first
            return
        tally.repeats = {}
        for name, member in self.members.items():
            tally.rows[name] += member.rows
            tally.tokens[name] += member.tokens or 0
            if member.exhausted:
                tally.repeats[name] = 1 + (SequenceCursor.find(member.at) or SequenceCursor()).part


class _MixtureStream(Stream):
    def __init__(self, plan: Mixed, context: Context, at: MixtureCursor) -> None:
        self._plan, self._context = plan, context
        weights = {name: weight for name, weight in context.reading.recipe(plan.number).weights.items() if weight}
        require(set(at.members) <= set(weights) == set(plan.plans), "a mixture's source")
        self._names, self._weights = list(weights), list(weights.values())
        ending = context.consumer.ending
        self._reports = plan.until == "first" and ending in ("job", "extended")
        self._drains = context.reading.drains(self._reports and ending == "extended")
        self._ended = at.ended and not self._drains
        self._members = [self._member(name, at.members.get(name, MemberCursor())) for name in weights]
        uncounted = any(member.count(0, 1) is None for member in plan.plans.values())
        if plan.until == "first" and ending == "warn" and uncounted and context.services.reads:
            diagnostics.warn(
                'A mixture with until="first" ends in each lane when that lane\'s share of a source does, so with '
                "uneven shards no source may have been given whole. Only a ResumableDataLoader can agree on the end, "
                'and only where it is the epoch\'s end. Use that, or until="all", or one lane.'
            )

    def children(self) -> list[Stream]:
        return list(self._members)

    def report(self, reach: Reach) -> None:
        reach.exhausted -= {self._context.reading.at(name).address for name in self._names}  # of an earlier opening
        super().report(reach)
        reach.ended[self._context.reading.address] = self._ended and not self._drains

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        draw = self._draw_tokens if self._plan.by else self._draw_rows
        while count and not self._ended:
            taken.append(rows := draw(min(count, PICKS_AT_ONCE), bad_rows))
            count -= len(rows)
            self._ended = self._ended or all(member.empty for member in self._members)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        members = {name: member.cursor(by_value) for name, member in zip(self._names, self._members, strict=True)}
        return MixtureCursor(members, self._ended, self._exhausted(members) if self._reports else ())

    def _member(self, name: str, at: MemberCursor) -> Member:
        first, repeats = self._plan.passes(name, self._context)
        if self._drains and not repeats and self._plan.extends(name, self._context.rules):
            at = at.replace(exhausted=False)  # it only seemed so, and goes on now
        return TokenMember(first, repeats, at, self._plan.by) if self._plan.by else Member(first, repeats, at)

    def _exhausted(self, members: dict[str, MemberCursor]) -> tuple[str, ...]:
        names: list[str] = []
        for name, member in members.items():
            if self._plan.extends(name, self._context.rules):
                names += (step_into("", name) + each for each in member.exhausted_sources())
            elif member.exhausted:
                names.append(step_into("", name))
        return tuple(names)

    def _ends_now(self) -> bool:
        """Whether a member that has just run out ends the mixture."""
        return not self._drains and (self._plan.until == "first" or all(each.exhausted for each in self._members))

    def _draw_rows(self, count: int, bad_rows: list[BadRow]) -> Rows:
        members = self._members
        live = [source for source, member in enumerate(members) if not member.empty]
        if len(live) == 1:
            picks = np.full(count, live[0])
        else:
            picks = np.array(next_picks(self._weights, [member.picks for member in members], count))
        places = [np.flatnonzero(picks == source) for source in range(len(members))]
        drawn = [member.draw(len(own), bad_rows) for member, own in zip(members, places, strict=True)]
        ran_out_at = [own[given] for own, (_, given) in zip(places, drawn, strict=True) if given is not None]
        if ran_out_at and self._ends_now():
            self._ended, count = True, (min if self._plan.until == "first" else max)(ran_out_at)
            for member, own in zip(members, places, strict=True):
                member.keep_only(int(np.count_nonzero(own < count)), ran_out=count in own)
        place_of_row = np.concatenate([own[: len(rows)] for own, (rows, _) in zip(places, drawn, strict=True)])
        order = np.argsort(place_of_row)[: np.count_nonzero(place_of_row < count)]
        return Rows.join([rows for rows, _ in drawn])[order]

    def _draw_tokens(self, count: int, bad_rows: list[BadRow]) -> Rows:
        members = [member for member in self._members if isinstance(member, TokenMember)]
        tokens = [member.tokens for member in members]
        live = [source for source, member in enumerate(members) if not member.empty]
        picks: list[int] = []
        while live and len(picks) < count:
            member = members[source := furthest_behind(self._weights, tokens, live)]
            if member.pick(bad_rows):
                picks.append(source)
                tokens[source] = member.tokens
            elif member.empty:
                live.remove(source)
            if member.just_ran_out() and self._ends_now():
                self._ended = True
                break
        rows = Rows.join([member.picked() for member in members])
        return rows[np.argsort(np.argsort(picks, kind="stable"))]
