"""Plans one after another: a concatenation, or the repetitions of one plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import EMPTY_CYCLES, Plan, Reach, Stream, Traits, restored
from resumable.streams.context import Context
from resumable.streams.rows.views import Rows


def total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


class Sequential(Plan):
    """A plan of numbered parts."""

    @property
    def parts(self) -> int | None:
        raise NotImplementedError

    def part(self, number: int, context: Context) -> tuple[Plan, Context]:
        raise NotImplementedError

    def patience(self, lanes: int) -> int:
        """Return how many consecutive empty parts end the sequence."""
        raise NotImplementedError

    def first_unread(self, current_parts: Sequence[int], last: int) -> int:
        """Return the part at which new lanes continue, from the parts that the earlier lanes were reading."""
        return 0

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _SequenceStream(self, context, SequenceCursor.expect(cursor))


@dataclass
class Chained(Sequential):
    """A concatenation."""

    plans: Sequence[Plan]

    @property
    def parts(self) -> int:
        return len(self.plans)

    def part(self, number: int, context: Context) -> tuple[Plan, Context]:
        return self.plans[number], context.inside("part", number).at(number).nested()

    def patience(self, lanes: int) -> int:
        return len(self.plans)

    def count(self, assignment: int, lanes: int) -> int | None:
        return total([plan.count(assignment, lanes) for plan in self.plans])

    def children(self) -> list[Plan]:
        return list(self.plans)

    def outline(self) -> list[Any]:
        return ["chain", len(self.plans)]


@dataclass
class Repeated(Sequential):
    """One plan, repeated a number of `times` or without end."""

    inner: Plan
    times: int | None

    @property
    def traits(self) -> Traits:
        beneath = super().traits
        return beneath._replace(maybe_endless=self.times is None or beneath.maybe_endless)

    @property
    def parts(self) -> int | None:
        return self.times

    def part(self, number: int, context: Context) -> tuple[Plan, Context]:
        return self.inner, context.repeated(number).at(number).nested()

    def first_unread(self, current_parts: Sequence[int], last: int) -> int:
        return min(current_parts, default=last)

    def patience(self, lanes: int) -> int:
        # As many repetitions as lanes visit every assignment. If several such cycles are empty, so is the source.
        return EMPTY_CYCLES * lanes

    def count(self, assignment: int, lanes: int) -> int | None:
        if self.times is None:
            return None
        cycles, rest = divmod(self.times, lanes)
        counts = [self.inner.count((assignment + number) % lanes, lanes) for number in range(min(lanes, self.times))]
        return total([count and count * (cycles + (number < rest)) for number, count in enumerate(counts)])

    def children(self) -> list[Plan]:
        return [self.inner]

    def outline(self) -> list[Any]:
        return ["repeat", self.times]


@dataclass
class SequenceCursor(Cursor, tag="q"):
    part: int = 0
    at: Cursor | None = None
    empty_parts: int = 0  # consecutive ones, just before this part
    parts: int = 0  # 0 where they have no end

    def repetition(self) -> int:
        return self.part

    def endless_parts(self) -> tuple[int, ...]:
        return (*([] if self.parts else [self.part]), *super().endless_parts())

    def fraction(self) -> float:
        return (self.part + super().fraction()) / self.parts if self.parts else 0.0


class _SequenceStream(Stream):
    def __init__(self, plan: Sequential, context: Context, at: SequenceCursor | None) -> None:
        self._plan = plan
        self._context = context
        self._first, self._stop, known_empty = context.reading.parts(plan.parts)
        at = at or SequenceCursor(self._first)
        require(self._stop is None or at.part < self._stop or at.part == self._first, "the part of a sequence")
        self._part = at.part
        self._empty = at.empty_parts
        self._patience = math.inf if known_empty is None else plan.patience(context.lanes) + known_empty
        self._stream = self._open(at.at) if self._stop is None or at.part < self._stop else None
        self._finished: list[Stream] = []

    def children(self) -> list[Stream]:
        return [*self._finished, self._stream] if self._stream else []

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while self._stream:
            taken.append(rows := self._stream.take(count, bad_rows))
            count -= len(rows)
            if len(rows):
                self._empty = 0
            if not count or self._part + 1 == self._stop or self._empty >= self._patience:
                break
            if self._context.services.purpose == "survey":
                self._finished.append(self._stream)
            self._part += 1
            self._empty += 1
            self._stream = restored(self._open(None))
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return SequenceCursor(
            self._part, self._stream.cursor(by_value) if self._stream else None, self._empty, self._plan.parts or 0
        )

    def report(self, reach: Reach) -> None:
        super().report(reach)
        reach.parts[self._context.reading.address] = (self._first, self._part)

    def _open(self, cursor: Cursor | None) -> Stream:
        plan, context = self._plan.part(self._part, self._context)
        return plan.open(context, cursor)
