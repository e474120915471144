"""Plans one after another: a concatenation, or the repetitions of one plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, SequenceCursor, expect, require
from resumable.streams.base import Context, Plan, Stream
from resumable.streams.rows import Rows

EMPTY_CYCLES = 16  # more than one, as a filter that draws may empty a small source by chance


def total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


class Sequential:
    """A plan of numbered parts."""

    ends_with_first_source = False

    @property
    def parts(self) -> int | None:
        raise NotImplementedError

    def part(self, number: int, context: Context) -> tuple[Plan, Context]:
        raise NotImplementedError

    def patience(self, lanes: int) -> int:
        """After how many empty parts in a row it ends."""
        raise NotImplementedError

    def bounds(self, context: Context) -> tuple[int, int | None]:
        """The first part to read, and the one after the last."""
        if context.remnant:
            first, last = context.remnant.parts.get(context.address, (0, -1))
            return first, last + 1
        return context.remaining.first_parts.get(context.address, 0) if context.remaining else 0, self.parts

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return SequenceStream(self, context, cursor)


@dataclass
class Chained(Sequential):
    plans: Sequence[Plan]

    @property
    def maybe_endless(self) -> bool:
        return any(plan.maybe_endless for plan in self.plans)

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
    inner: Plan
    times: int | None

    @property
    def maybe_endless(self) -> bool:
        return self.times is None or self.inner.maybe_endless

    @property
    def parts(self) -> int | None:
        return self.times

    def part(self, number: int, context: Context) -> tuple[Plan, Context]:
        return self.inner, context.repeated(number).at(number).nested()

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


class SequenceStream:
    def __init__(self, plan: Sequential, context: Context, cursor: Cursor) -> None:
        self._plan, self._context = plan, context
        self.first, self._stop = plan.bounds(context)
        at = expect(cursor, SequenceCursor) or SequenceCursor(self.first)
        require(self._stop is None or at.part < max(1, self._stop), "the part of a sequence")
        self.part, self._empty = at.part, at.empty_parts
        self._stream = self._open(at.at) if self._stop != 0 else None
        # After a change, the first repetitions may have been read whole.
        self._patience = plan.patience(context.lanes) + (len(context.remaining.pieces) if context.remaining else 0)
        context.services.note_opened(context.address, self)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while self._stream:
            taken.append(rows := self._stream.take(count, bad_rows))
            count -= len(rows)
            if len(rows):
                self._empty = 0
            gives_up = self._empty >= self._patience and not self._context.remnant
            if not count or self.part + 1 == self._stop or gives_up:
                break
            self.part, self._empty = self.part + 1, self._empty + 1
            self._stream = self._open(None)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return SequenceCursor(self.part, self._stream.cursor(by_value) if self._stream else None, self._empty)

    def _open(self, cursor: Cursor) -> Stream:
        plan, context = self._plan.part(self.part, self._context)
        return plan.open(context, cursor)
