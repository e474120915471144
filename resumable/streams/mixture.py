"""Rows from several plans, in fixed proportions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from resumable.errors import OptionError
from resumable.order.quota import next_picks
from resumable.order.steps import BadRow
from resumable.streams.base import Context, Cursor, Plan, Stream
from resumable.streams.rows import NO_ROWS, Rows
from resumable.streams.sequence import Repeated, total

# "each" gives every row once, and goes on without the sources that have run out.
Until = Literal["first", "all", "each"]
WEIGHT_STEPS = 10**9
PICKS_AT_ONCE = 4096


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Shares as integers, so that the order is the same on every machine and for any scale of weights."""
    whole = sum(weights.values())
    return {name: max(1, round(weights[name] / whole * WEIGHT_STEPS)) for name in sorted(weights)}


@dataclass
class Mixed:
    plans: Mapping[str, Plan]
    weights: Mapping[str, int]
    until: Until

    @property
    def maybe_endless(self) -> bool:
        return (all if self.until == "first" else any)(plan.maybe_endless for plan in self.plans.values())

    def count(self, hand: int, lanes: int) -> int | None:
        if self.until != "each":
            return None
        return total([plan.count(hand, lanes) for plan in self.plans.values()])

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _MixStream(self, context, cursor or {"sources": {}, "ended": False})


class _Member:
    """One source within one lane."""

    def __init__(self, name: str, plan: Plan, until: Until, context: Context, cursor: Cursor) -> None:
        self._name, self._plan, self._until = name, plan, until
        self._context = replace(context.inside("source", name), in_mixture=True)
        cursor = cursor or {"picks": 0, "rows": 0, "seen": False, "at": None}
        self.picks, self.rows, self.seen = cursor["picks"], cursor["rows"], cursor["seen"]
        if plan.count(context.hand, context.lanes) == 0:
            self._refuse_empty()
        self._stream = self._open(cursor["at"])

    def take(self, count: int, bad_rows: list[BadRow]) -> tuple[Rows, int | None]:
        """The rows, and after how many of them the source was first seen whole, if that happened now."""
        self.picks += count
        rows = NO_ROWS if self.seen and self._until != "all" else self._stream.take(count, bad_rows)
        ran_out = None
        if len(rows) < count and not self.seen:
            self.seen, ran_out = True, len(rows)
            if not self.rows + len(rows):
                self._refuse_empty()
            if self._until == "all":
                self._stream = self._open(None)
                rows = Rows.join([rows, self._stream.take(count - len(rows), bad_rows)])
        self.rows += len(rows)
        return rows, ran_out

    def cursor(self, by_value: bool) -> Cursor:
        at = self._stream.cursor(by_value)
        return {"picks": self.picks, "rows": self.rows, "seen": self.seen, "at": at}

    def _open(self, cursor: Cursor) -> Stream:
        if self.seen and self._until == "all":
            return Repeated(self._plan, None).open(self._context.on_lap(1), cursor)
        return self._plan.open(self._context, cursor)

    def _refuse_empty(self) -> None:
        if self._until != "each":
            raise OptionError(
                f"Source {self._name!r} of the mixture is too small to reach every lane: it has no row for "
                f"lane {self._context.lane} of {self._context.lanes}. Set a smaller lanes=, or add rows to it."
            )


class _MixStream:
    def __init__(self, plan: Mixed, context: Context, cursor: Cursor) -> None:
        self._plan = plan
        self._ended: bool = cursor["ended"]
        self._members = [
            _Member(name, plan.plans[name], plan.until, context, cursor["sources"].get(name)) for name in plan.weights
        ]

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and not self._ended:
            taken.append(rows := self._draw(min(count, PICKS_AT_ONCE), bad_rows))
            count -= len(rows)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        cursors = (member.cursor(by_value) for member in self._members)
        return {"sources": dict(zip(self._plan.weights, cursors, strict=True)), "ended": self._ended}

    def _draw(self, count: int, bad_rows: list[BadRow]) -> Rows:
        weights, members = list(self._plan.weights.values()), self._members
        picks = np.array(next_picks(weights, [member.picks for member in members], count))
        drawn, turns, ran_out_at = [], [], []
        for source, member in enumerate(members):
            own_turns = np.flatnonzero(picks == source)
            if len(own_turns):
                rows, ran_out = member.take(len(own_turns), bad_rows)
                drawn.append(rows)
                turns.append(own_turns[: len(rows)])
                if ran_out is not None:
                    ran_out_at.append(own_turns[ran_out])
        first = self._plan.until == "first"
        if ran_out_at and (first or all(member.seen for member in members)):
            self._ended, count = True, min(ran_out_at) if first else max(ran_out_at)
        turn_of_row = np.concatenate(turns)
        return Rows.join(drawn)[np.argsort(turn_of_row)[: np.count_nonzero(turn_of_row < count)]]
