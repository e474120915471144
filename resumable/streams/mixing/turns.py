"""Choosing which member of a mixture yields a lane's next row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import cast

from resumable.errors import require
from resumable.order.quota import furthest_behind, next_picks
from resumable.order.recipes import Recipe
from resumable.order.rng import entropy
from resumable.order.shares import ShareTree
from resumable.state.layout import Balance
from resumable.streams.context import Context
from resumable.streams.mixing.members import MeasuredMember, Member
from resumable.support.records import Record

MOST_MEMBERS_IN_PLAIN_TURNS = 16  # part of the state format; each plain turn looks at every member


@dataclass
class Stretch(Record, tag="stretch", writes_tag=False):
    """A part of a lane's run in which the weights and the members stay the same."""

    start: float  # what the lane had yielded when the stretch began
    turns: float  # the same, with the turns of members that had run out
    dues: tuple[float, ...]  # each member's share of those turns
    out: tuple[int, ...] = ()  # the members that were empty when the stretch began

    compresses = True


class Turns:
    """Takes the members in the same order in every lane, by `order.quota`. That suits a job of one lane."""

    stretch: Stretch | None = None

    def __init__(self, recipe: Recipe, members: Sequence[Member]) -> None:
        self._members = members
        self._names = recipe.names
        self._weights = [recipe.weights[name] for name in self._names]

    def of_rows(self, count: int) -> list[int]:
        """Return the members that yield the next rows, up to the requested count. It is empty if none will."""
        live = self._live()
        if len(live) < 2:
            return live * count
        return next_picks(self._weights, [member.picks for member in self._members], count)

    def next_member(self) -> int | None:
        """In a mixture by cost, return the member that yields the next row or must first look ahead."""
        live = self._live()
        return furthest_behind(self._weights, [member.given for member in self._members], live) if live else None

    def note(self, source: int, cost: float = 0) -> None:
        """Record that this member has yielded a row of this cost, or has looked ahead."""

    def is_awaited(self, source: int) -> bool:
        """Whether a member has any weight, now or later."""
        return True

    def wastes_turns(self) -> bool:
        """Whether an empty member still gets turns, which delays the other members."""
        return 1 < len(self._live()) < len(self._members)

    def _live(self) -> list[int]:
        return [source for source, member in enumerate(self._members) if not member.empty]


class StaggeredTurns(Turns):
    """Offsets each lane's order of members, so that the shares are met over the whole job. See `order.shares`."""

    def __init__(
        self, recipe: Recipe, members: Sequence[Member], context: Context, balance: Balance, stretch: Stretch | None
    ) -> None:
        super().__init__(recipe, members)
        self._recipe = recipe
        self._balance = balance
        self._lanes = context.lanes
        self._is_share = context.reading.is_share
        draw = context.reading.key if context.reading.source else (balance.phases,)
        key = (context.seed, context.epoch, *draw, *context.path, *context.repetitions, "phases")
        # A mixture inside a source restarts at each change. A random offset keeps that fair on few lanes too.
        offset = entropy((*key, "offset")) % 1000 / 1000 if context.reading.source and draw else 0.5
        self._tree = ShareTree(len(members), context.lane, context.lanes, key, offset)
        self._given = sum(member.given for member in members)
        self.stretch = stretch
        self._begin(stretch or first_stretch(recipe, balance, context.lane))

    def of_rows(self, count: int) -> list[int]:
        self._given = sum(member.given for member in self._members) if self._recipe.later else self._given
        self._catch_up()
        if all(self._members[source].empty for source in self._active) and self._active:
            self._turn(self._given)
        if len(self._active) < 2:
            return self._active * int(min(count, self._end - self._given))
        tree = self._tree
        sources = []
        for _ in range(int(min(count, self._end - self._given))):
            sources.append(source := tree.next_source)
            tree.update(source, 1, 1)
        return sources

    def next_member(self) -> int | None:
        self._catch_up()
        while self._unseen:
            source = self._unseen[-1]
            if (cost := cast(MeasuredMember, self._members[source]).next_cost) is None:
                return source
            self._tree.update(self._unseen.pop(), 0, cost)
        return self._tree.next_source if self._active else None

    def note(self, source: int, cost: float = 0) -> None:
        member = cast(MeasuredMember, self._members[source])
        self._given += cost
        if member.empty:
            self._turn(self._given)
        elif source not in self._unseen[-1:]:
            self._tree.update(source, cost, member.next_cost or 0)
            self._unseen += [source] if member.next_cost is None else []

    def is_awaited(self, source: int) -> bool:
        coming = self._recipe.coming(self._position(self._current.start))
        return bool(self._shares[source]) or any(weights[self._names[source]] for weights in coming)

    def wastes_turns(self) -> bool:
        return any(self._members[source].empty for source in self._active)

    def begin_stretch(self, recipe: Recipe) -> None:
        self._given = sum(member.given for member in self._members)
        self._catch_up()
        self._recipe = recipe
        self._turn(self._given)

    def _position(self, given: float) -> float:
        """Return the whole job's position, assuming that every lane has yielded as much as this one."""
        return self._balance.position + given * self._lanes

    def _catch_up(self) -> None:
        while self._given >= self._end:
            self._turn(self._end)

    def _turn(self, start: float) -> None:
        """Begin a new stretch at this position of the lane."""
        turns = sum(member.turns for member in self._members) - (self._given - start)
        dues = dues_after(self._current, self._shares, turns)
        out = tuple(source for source, member in enumerate(self._members) if member.empty)
        self.stretch = Stretch(start, turns, dues, out)
        self._begin(self.stretch)

    def _begin(self, stretch: Stretch) -> None:
        require(len(stretch.dues) == len(self._members), "the dues of a mixture's members")
        self._current = stretch
        position = self._position(stretch.start)
        self._shares, end = shares_in(stretch, self._recipe, position, self._lanes)
        # Rows that were read for it are yielded, whatever their weight.
        if not self._is_share and not any(self._shares):
            self._shares = [float(source not in stretch.out) for source in range(len(self._members))]
        self._end = (
            end
            if end == math.inf
            else max(math.floor(stretch.start) + 1, math.ceil((end - self._balance.position) / self._lanes))
        )
        self._active = [source for source, share in enumerate(self._shares) if share]
        self._unseen = self._active[::-1]
        self._tree.start(self._shares, stretch.dues, [member.turns for member in self._members])


def turns_for(
    recipe: Recipe, members: Sequence[Member], context: Context, balance: Balance, stretch: Stretch | None
) -> Turns:
    has_nothing_to_stagger = context.lanes == 1 and not context.reading.key and not recipe.later and not stretch
    if not recipe.staggered or (has_nothing_to_stagger and len(members) <= MOST_MEMBERS_IN_PLAIN_TURNS):
        return Turns(recipe, members)
    return StaggeredTurns(recipe, members, context, balance, stretch)


def first_stretch(recipe: Recipe, balance: Balance, lane: int) -> Stretch:
    owed = balance.owed[lane % len(balance.owed)] if balance.owed else {}
    return Stretch(0, 0, tuple(owed.get(name, 0) for name in recipe.names))


def shares_in(stretch: Stretch, recipe: Recipe, position: float, lanes: int) -> tuple[list[float], float]:
    """Return the members' weights in a stretch that begins at this job position, and the position where it ends.

    If every member with a weight is empty, the schedule's next weights for the others apply early.
    """
    weights, end = recipe.stretch(position, lanes)
    out = set(stretch.out)
    shares: list[float] = []
    for candidate in chain([weights], recipe.coming(position)):
        shares = [0 if source in out else candidate[name] for source, name in enumerate(recipe.names)]
        if any(shares):
            break
    return shares, end


def dues_after(stretch: Stretch, shares: Sequence[float], turns: float) -> tuple[float, ...]:
    """Return how many turns each member is owed once the lane has had this total."""
    rate = (turns - stretch.turns) / (sum(shares) or 1)
    return tuple(due + share * rate for due, share in zip(stretch.dues, shares, strict=True))
