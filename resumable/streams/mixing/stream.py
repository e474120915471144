"""The stream of one lane of a mixture, and its cursor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from resumable.errors import require
from resumable.order.recipes import Recipe, Weights
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.lanes import stops_beneath
from resumable.state.layout import LaneStop, MixtureLayout, repeats_of, step_into
from resumable.state.metrics import Tally
from resumable.streams.base import Reach, Stream
from resumable.streams.context import Context
from resumable.streams.mixing.members import MeasuredMember, Member, MemberCursor
from resumable.streams.mixing.turns import StaggeredTurns, Stretch, turns_for
from resumable.streams.rows.views import NO_ROWS, Rows
from resumable.streams.steering import Steering
from resumable.support import diagnostics

if TYPE_CHECKING:
    from resumable.streams.mixing.mixture import Mixed

PICKS_AT_ONCE = 4096
PICKS_BETWEEN_DROPS = 256  # part of the state format: at this interval, empty members lose their turns


@dataclass
class MixtureCursor(Cursor, tag="m"):
    members: dict[str, MemberCursor]
    ended: bool = False
    exhausted: tuple[str, ...] = ()  # the sources, nested ones too, that may end the job's epoch
    stretch: Stretch | None = None  # None until the weights or the members first change
    outlasts_first: bool = False  # whether it continues when a member runs out, which `fraction` needs to know
    # These two are for a mixture with a schedule that lies inside a source.
    key: str = ""  # its `inner_key`
    earlier: float = 0  # what the lane had yielded of it before this stream began

    has_members = True

    @property
    def given(self) -> float:
        return sum(member.rows if member.tokens is None else member.cost for member in self.members.values())

    @property
    def rows(self) -> int:
        return sum(member.rows for member in self.members.values())

    def children(self) -> list[Cursor]:
        return list(self.members.values())

    def rewound(self) -> tuple[Cursor, int]:
        rewound = {name: member.rewound() for name, member in self.members.items()}
        members = {name: member for name, (member, _) in rewound.items()}
        return self.replace(members=members), sum(rows for _, rows in rewound.values())

    def fraction(self) -> float:
        fractions = (1.0 if member.exhausted else member.fraction() for member in self.members.values())
        return (min if self.outlasts_first else max)(fractions, default=0.0)

    def stops(self, key: str, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
        require(key in mixtures, "a mixture's key")
        stops = {key: LaneStop(self)}
        for name, member in self.members.items():
            inner = step_into(key, name)
            if member.exhausted and mixtures[key].repeats(name):
                stops[inner] = LaneStop(done=True, used=member.first_pass_rows)
                inner = repeats_of(inner)
            stops |= stops_beneath(member.at, inner, mixtures, member.skip, member.through, member.last)
            if inner not in mixtures:
                stop = stops.get(inner, LaneStop())
                stops[inner] = stop._replace(rows=member.rows, cost=member.cost, tokens=member.cost)
        return stops

    def exhausted_sources(self) -> tuple[str, ...]:
        return self.exhausted

    def tally(self, tally: Tally) -> None:
        if self.key:
            tally.scheduled[self.key] = max(tally.scheduled.get(self.key, 0), self.earlier + self.given)


class MixtureStream(Stream):
    def __init__(self, plan: "Mixed", context: Context, at: MixtureCursor | None) -> None:
        self._plan = plan
        self._context = context
        reading = context.reading
        self._recipe = recipe = reading.recipe(plan.number)
        self._key = reading.mixture_key(plan.number) if reading.source and recipe.later else ""
        at = at or MixtureCursor.expect(reading.handed_to("mixture")) or MixtureCursor({})
        self._names = recipe.names
        self._earlier = at.earlier
        ending = context.consumer.ending
        require(set(at.members) <= set(self._names) == set(plan.plans), "a mixture's source")
        self._reports = bool(plan.enders) and ending in ("job", "extended")
        self._drains = reading.drains(self._reports and ending == "extended")
        self._ended = at.ended and not self._drains
        self._members = [self._member(name, at.members.get(name, MemberCursor())) for name in self._names]
        balance = reading.balance(plan.number)
        self._balance = balance._replace(position=balance.position + at.earlier * context.lanes)
        self._steering = context.services.steering if reading.is_outermost else Steering()
        self._steering.rows = at.rows
        self._steering.has_ended = self._ended
        if weights := self._steering.in_force():
            self._recipe = self._steered(weights)
        self._turns = turns_for(self._recipe, self._members, context, self._balance, at.stretch)
        self._picks = sum(member.picks for member in self._members)
        # With many members, few of them move in one batch. The others keep their cursors.
        self._cursors = dict.fromkeys(self._names, MemberCursor())
        self._exhausted: dict[str, tuple[str, ...]] = {}
        self._moved = set(range(len(self._members)))
        if plan.enders and ending == "warn" and context.services.reads:
            self._warn_of_lone_end()

    def children(self) -> list[Stream]:
        return list(self._members)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        draw = self._draw_by_cost if self._plan.by else self._draw_rows
        with self._context.services.profile.of("mixing"):
            while count and not self._ended:
                most = self._follow_steering(min(count, PICKS_AT_ONCE))
                taken.append(rows := NO_ROWS if self._ended else draw(most, bad_rows))
                count -= len(rows)
                self._steering.rows += len(rows)
            self._steering.has_ended = self._ended
            return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> MixtureCursor:
        for source in range(len(self._members)) if by_value else self._moved:
            name = self._names[source]
            self._cursors[name] = cursor = self._members[source].cursor(by_value)
            if self._reports and (keys := self._exhausted_keys(name, cursor)) != self._exhausted.get(name, ()):
                self._exhausted[name] = keys
        self._moved = set(range(len(self._members))) if by_value else set()
        exhausted = tuple(key for name in sorted(self._exhausted) for key in self._exhausted[name])
        stretch = self._turns.stretch
        outlasts_first = bool(self._context.reading.source) and not self._plan.enders
        return MixtureCursor(
            dict(self._cursors), self._ended, exhausted, stretch, outlasts_first, self._key, self._earlier
        )

    def hand_over(self) -> dict[str, Cursor]:
        handed = MixtureCursor({}, key=self._key, earlier=self._earlier + self.cursor().given)
        return super().hand_over() | ({self._context.reading.name("mixture"): handed} if self._key else {})

    def report(self, reach: Reach) -> None:
        reach.exhausted -= {self._context.reading.at(name).address for name in self._names}  # of an earlier opening
        super().report(reach)
        reach.ended[self._context.reading.address] = self._ended and not self._drains
        if self._reports:
            reach.may_go_on.add(self._context.reading.address)

    def _member(self, name: str, at: MemberCursor) -> Member:
        plan = self._plan
        (first, repeats) = self._plan.passes(name, self._context)
        if self._drains and plan.extends(name, self._context.rules):
            at = at.replace(exhausted=False)  # the inner mixture continues past its end too
        return (
            MeasuredMember(first, repeats, at, plan.by, self._recipe.staggered)
            if plan.by
            else Member(first, repeats, at, may_be_cut=bool(plan.enders) or not repeats)
        )

    def _exhausted_keys(self, name: str, member: MemberCursor) -> tuple[str, ...]:
        if self._plan.extends(name, self._context.rules):
            return tuple(step_into("", name) + key for key in member.exhausted_sources())
        return (step_into("", name),) if member.exhausted and name in self._plan.enders else ()

    def _warn_of_lone_end(self) -> None:
        if any(member.count(0, 1) is None for member in self._plan.plans.values()):
            diagnostics.warn(
                'A mixture with until="first" ends in each lane when that lane\'s share of a source does, so with '
                "uneven shards no source may have been fully read. Only a ResumableDataLoader can agree on the end, "
                'and only where it is the epoch\'s end. Use that, or until="all", or one lane.'
            )

    def _all_are_whole(self) -> bool:
        """Whether until="all" is met. A member whose weight stays 0 from now on is ignored."""
        waits = (not member.exhausted and self._turns.is_awaited(source) for source, member in enumerate(self._members))
        return self._plan.until != "first" and not self._drains and not any(waits)

    def _ends_with(self, source: int) -> bool:
        """Whether a member that has just run out ends the mixture."""
        return not self._drains if self._names[source] in self._plan.enders else self._all_are_whole()

    def _log_if_it_left(self, source: int) -> None:
        name = self._names[source]
        if self._members[source].empty and (cap := self._recipe.cap(name)) and self._context.services.purpose == "read":
            diagnostics.log_once(
                f"Source {name!r} has reached max_passes={cap} in epoch {self._context.epoch}. It leaves each lane as "
                "that lane's last pass ends, and the other sources share its weight."
            )

    def _steered(self, weights: Weights) -> Recipe:
        require(weights.keys() == self._recipe.weights.keys(), "the names of a mixture's weights")
        return self._recipe.steered(weights)

    def _follow_steering(self, count: int) -> int:
        """Switch to any weights that begin here. Returns how many of `count` rows come before the next switch."""
        if not self._steering.switches:
            return count
        if (weights := self._steering.due()) and (recipe := self._steered(weights)) != self._recipe:
            self._begin_stretch(recipe)
            self._ended = self._all_are_whole()
        return int(min(count, self._steering.rows_to_next_switch()))

    def _begin_stretch(self, recipe: Recipe) -> None:
        """Follow this recipe from now on, and skip the members that are empty."""
        if not isinstance(self._turns, StaggeredTurns):
            self._turns = StaggeredTurns(self._recipe, self._members, self._context, self._balance, None)
        self._turns.begin_stretch(recipe)
        self._recipe = recipe

    def _draw_rows(self, count: int, bad_rows: list[BadRow]) -> Rows:
        stretch = self._turns.stretch
        if self._context.rules.drops_empty_members:
            # Members leave only at fixed counts, so that the order depends neither on interruptions nor on the size of
            # a `take`.
            if not self._picks % PICKS_BETWEEN_DROPS and self._turns.wastes_turns():
                self._begin_stretch(self._recipe)
            count = min(count, PICKS_BETWEEN_DROPS - self._picks % PICKS_BETWEEN_DROPS)
        picks = np.array(self._turns.of_rows(count), int)
        self._picks += len(picks)
        if not len(picks) or (stretch is not self._turns.stretch and self._all_are_whole()):
            self._ended = True
            return NO_ROWS
        by_source = np.argsort(picks, kind="stable")
        sources, starts = np.unique(picks[by_source], return_index=True)
        places = dict(zip(sources.tolist(), np.split(by_source, starts[1:]), strict=True))
        self._moved.update(places)
        drawn = {}
        ran_out_at = {}
        end = len(picks)
        for source, source_places in places.items():
            was_empty = self._members[source].empty
            drawn[source], given = self._members[source].draw(len(source_places), bad_rows)
            if given is not None:
                ran_out_at[source] = int(source_places[given])
            if not was_empty:
                self._log_if_it_left(source)
        if ends := [place for source, place in ran_out_at.items() if self._ends_with(source)]:
            self._ended = True
            end = min(ends) if self._plan.enders else max(ends)
            for source, source_places in places.items():
                self._members[source].keep_only(
                    int(np.count_nonzero(source_places < end)), ends_mixture=end in source_places
                )
        place_of_row = np.concatenate([places[source][: len(rows)] for source, rows in drawn.items()])
        order = np.argsort(place_of_row)[: np.count_nonzero(place_of_row < end)]
        return Rows.join(list(drawn.values()))[order]

    def _draw_by_cost(self, count: int, bad_rows: list[BadRow]) -> Rows:
        members = cast(list[MeasuredMember], self._members)
        turns = self._turns
        picks: list[int] = []
        while len(picks) < count and not self._ended:
            stretch = turns.stretch
            source = turns.next_member()
            if source is None or (stretch is not turns.stretch and self._all_are_whole()):
                self._ended = True
                break
            self._moved.add(source)
            if members[source].next_cost is None:
                self._ended = members[source].look_ahead(bad_rows) and self._ends_with(source)
                self._log_if_it_left(source)
                turns.note(source)
            else:
                turns.note(source, members[source].pick())
                picks.append(source)
        rows = Rows.join([members[source].picked() for source in sorted(set(picks))])
        return rows[np.argsort(np.argsort(picks, kind="stable"))]
