"""The two protocols that every part of a lane follows."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from resumable.order.chance import Key
from resumable.order.steps import BadRow
from resumable.streams.guard import Guard
from resumable.streams.rows import Finisher, Rows

Cursor = Any  # lists, dicts and integers; None is the start


class Stream(Protocol):
    """Invariant: the rows do not depend on the sizes of the `take` calls, nor on a reopening at a cursor."""

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        """The next rows: fewer than `count` only at the end. Each skipped row is reported once."""

    def cursor(self, by_value: bool = False) -> Cursor:
        """The position after the rows taken. By value, it also holds rows that are read and not taken."""


@dataclass
class Pace:
    """When a window reads ahead. It has no effect on the order, so a lane may change it at any time."""

    rows: int = 512  # at once, at most
    lag: int = 0  # rows that may be given before as many are read


@dataclass(frozen=True)
class Context:
    """What a stream knows of the lane that it runs in."""

    seed: int
    epoch: int
    lane: int
    lanes: int
    guard: Guard
    keep_rows: bool = False
    in_mixture: bool = False
    run_rows: int = 1  # a later stage batches so many neighbouring rows, so strides keep them together
    path: Key = ()  # tells the sources of one lane apart
    laps: tuple[int, ...] = ()  # of each enclosing repeat
    pace: Pace = field(default_factory=Pace)
    cleanup: ExitStack = field(default_factory=ExitStack)
    resources: dict[int, Any] = field(default_factory=dict)

    @property
    def hand(self) -> int:
        """Each lap takes the next lane's hand, so that a small hand is not seen more often than a large."""
        return (self.lane + sum(self.laps)) % self.lanes

    def key(self, *parts: int | str) -> Key:
        return (self.epoch, self.lane, *self.path, *self.laps, *parts)

    def inside(self, *parts: int | str) -> "Context":
        return replace(self, path=(*self.path, *parts))

    def on_lap(self, lap: int) -> "Context":
        return replace(self, laps=(*self.laps, lap))


class Plan(Protocol):
    """How to build a stream. Plans are made once, hold nothing open, and are pickled for workers."""

    @property
    def maybe_endless(self) -> bool: ...

    def open(self, context: Context, cursor: Cursor) -> Stream: ...

    def count(self, hand: int, lanes: int) -> int | None:
        """The rows of a hand in any epoch, where that is known without reading."""


@dataclass
class Wrapping:
    """A plan that gives as many rows as the one inside it."""

    inner: Plan

    @property
    def maybe_endless(self) -> bool:
        return self.inner.maybe_endless

    def count(self, hand: int, lanes: int) -> int | None:
        return self.inner.count(hand, lanes)


@dataclass
class Finished(Wrapping):
    """The top of one source's plan: it says how the rows are to be finished."""

    finisher: Finisher

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _FinishedStream(self.inner.open(context, cursor), copy.copy(self.finisher))  # it may keep a cache


@dataclass
class _FinishedStream:
    inner: Stream
    finisher: Finisher

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        return self.inner.take(count, bad_rows).finished_by(self.finisher)

    def cursor(self, by_value: bool = False) -> Cursor:
        return self.inner.cursor(by_value)
