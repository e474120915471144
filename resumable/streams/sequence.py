"""Plans one after another: a concatenation, or the laps of a repeat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from resumable.order.steps import BadRow
from resumable.streams.base import Context, Cursor, Plan, Stream
from resumable.streams.rows import Rows

EMPTY_CIRCUITS = 16  # more than one, as a filter that draws may empty a small source by chance


def total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


@dataclass
class Chained:
    plans: Sequence[Plan]

    @property
    def maybe_endless(self) -> bool:
        return any(plan.maybe_endless for plan in self.plans)

    def count(self, hand: int, lanes: int) -> int | None:
        return total([plan.count(hand, lanes) for plan in self.plans])

    def open(self, context: Context, cursor: Cursor) -> Stream:
        def open_part(part: int, cursor: Cursor) -> Stream:
            return self.plans[part].open(context.inside("part", part), cursor)

        return _SequenceStream(open_part, len(self.plans), len(self.plans), cursor)


@dataclass
class Repeated:
    inner: Plan
    times: int | None

    @property
    def maybe_endless(self) -> bool:
        return self.times is None or self.inner.maybe_endless

    def count(self, hand: int, lanes: int) -> int | None:
        if self.times is None:
            return None
        circuits, rest = divmod(self.times, lanes)
        counts = [self.inner.count((hand + lap) % lanes, lanes) for lap in range(min(lanes, self.times))]
        return total([count and count * (circuits + (lap < rest)) for lap, count in enumerate(counts)])

    def open(self, context: Context, cursor: Cursor) -> Stream:
        def open_lap(lap: int, cursor: Cursor) -> Stream:
            return self.inner.open(context.on_lap(lap), cursor)

        # As many laps as lanes visit every hand. If several such circuits are empty, so is the source.
        return _SequenceStream(open_lap, self.times, EMPTY_CIRCUITS * context.lanes, cursor)


class _SequenceStream:
    def __init__(
        self, opener: Callable[[int, Cursor], Stream], parts: int | None, patience: int, cursor: Cursor
    ) -> None:
        self._opener, self._parts, self._patience = opener, parts, patience
        cursor = cursor or {"part": 0, "dry": 0, "at": None}
        self._part, self._dry = cursor["part"], cursor["dry"]
        self._stream = opener(self._part, cursor["at"]) if parts != 0 else None

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while self._stream:
            taken.append(rows := self._stream.take(count, bad_rows))
            count -= len(rows)
            if len(rows):
                self._dry = 0
            if not count or self._part + 1 == self._parts or self._dry >= self._patience:
                break
            self._part, self._dry = self._part + 1, self._dry + 1
            self._stream = self._opener(self._part, None)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return {"part": self._part, "dry": self._dry, "at": self._stream and self._stream.cursor(by_value)}
