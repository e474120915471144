"""Rows from several plans, in fixed proportions of rows or of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from resumable import diagnostics
from resumable.order.quota import furthest_behind, next_picks
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, MemberCursor, MixtureCursor, expect, find, require
from resumable.state.layout import repeats_of, step_into
from resumable.streams.base import Context, Plan, Stream
from resumable.streams.members import Member, Pass, TokenMember
from resumable.streams.rows import Rows
from resumable.streams.sequence import Repeated, total

# "each" gives every row once, and goes on without the sources that have run out.
Until = Literal["first", "all", "each"]
PICKS_AT_ONCE = 4096


@dataclass
class Mixed:
    plans: Mapping[str, Plan]
    weights: Mapping[str, int]
    until: Until
    by: str | None = None  # the column whose length counts
    repeats: Mapping[str, Plan] | None = None  # for "all", where they are not simply the plans again and again
    number: int | None = None  # in its source's layout; None if its own members are sources

    @property
    def maybe_endless(self) -> bool:
        return (all if self.until == "first" else any)(plan.maybe_endless for plan in self.plans.values())

    @property
    def ends_with_first_source(self) -> bool:
        return self.until == "first"

    def count(self, assignment: int, lanes: int) -> int | None:
        return total([plan.count(assignment, lanes) for plan in self.plans.values()]) if self.until == "each" else None

    def children(self) -> list[Plan]:
        return list(self.plans.values())

    def outline(self) -> list[Any]:
        return ["mixture", list(self.plans), self.until, self.by]

    def passes(self, name: str, context: Context) -> tuple[Pass, Pass | None]:
        """A member's first pass, and its repeats if it has any."""
        context = context.inside("source", name).at(name)._replace(in_mixture=True)
        first = Pass(self.plans[name], context if self.until == "first" else context.nested())
        if self.until != "all":
            return first, None
        again = first.context.repeated(1)._replace(address=repeats_of(context.address))
        return first, Pass(self.repeats[name] if self.repeats else Repeated(first.plan, None), again)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return MixtureStream(self, context, expect(cursor, MixtureCursor) or MixtureCursor({}))


class MixtureStream:
    def __init__(self, plan: Mixed, context: Context, at: MixtureCursor) -> None:
        self._plan, self._context = plan, context
        layout = context.remnant or context.source
        weights = (layout.weights or {})[str(plan.number)] if layout and plan.number is not None else plan.weights
        require(set(at.members) <= set(weights) == set(plan.plans), "a mixture's source")
        self._names, self._weights = list(weights), list(weights.values())
        self._reports = plan.until == "first" and context.ending in ("job", "extended")
        # Whether it ends only when no member has a row left.
        self._drains = self._reports and context.ending == "extended"
        if context.remnant:
            self._drains = context.address not in context.remnant.ended
        self._ended = at.ended and not self._drains
        self._members = [self._member(name, at.members.get(name, MemberCursor())) for name in weights]
        context.services.note_opened(context.address, self)
        uncounted = any(member.count(0, 1) is None for member in plan.plans.values())
        if plan.until == "first" and context.ending == "warn" and uncounted and context.services.reads:
            diagnostics.warn(
                'A mixture with until="first" ends in each lane when that lane\'s share of a source does, so with '
                "uneven shards no source may have been given whole. Only a ResumableDataLoader can agree on the end, "
                'and only where it is the epoch\'s end. Use that, or until="all", or one lane.'
            )

    @property
    def ended_by_rule(self) -> bool:
        return self._ended and not self._drains

    @property
    def exhausted_members(self) -> list[str]:
        return [name for name, member in zip(self._names, self._members, strict=True) if member.exhausted]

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
        if self._drains and not repeats and first.plan.ends_with_first_source:
            at = at._replace(exhausted=False)  # it only seemed so, and goes on now
        return TokenMember(first, repeats, at, self._plan.by) if self._plan.by else Member(first, repeats, at)

    def _exhausted(self, members: dict[str, MemberCursor]) -> tuple[str, ...]:
        names: list[str] = []
        for name, member in members.items():
            if self._plan.plans[name].ends_with_first_source:
                inner = find(member.at, MixtureCursor)
                names += (step_into("", name) + each for each in (inner.exhausted if inner else ()))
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
        drawn = [member.take(len(own), bad_rows) for member, own in zip(members, places, strict=True)]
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
