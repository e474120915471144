"""The two protocols that every part of a lane follows, and what a stream knows of its lane."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from resumable.order.rng import Key
from resumable.order.rules import BY_VERSION, Rules
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.layout import Layout, Remaining, Remnant, SourceLayout, step_into
from resumable.storage.retry import Retrier
from resumable.streams.bad_rows import BadRowPolicy
from resumable.streams.origins import ShardNames
from resumable.streams.rows import RowDecoder, Rows

# What happens when a mixture with until="first" runs out of a source in one lane:
#   "lane"      the lane ends
#   "warn"      the same, with a warning, as the source may have rows left in other lanes
#   "job"       the lane ends, and its cursor says which source it was
#   "extended"  the lane goes on with its other sources, and its cursor says which have run out
Ending = Literal["lane", "warn", "job", "extended"]


class Stream(Protocol):
    """Invariant: the rows do not depend on the sizes of the `take` calls, nor on a reopening at a cursor."""

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        """The next rows: fewer than `count` only at the end. Each skipped row is reported once."""

    def cursor(self, by_value: bool = False) -> Cursor:
        """The position after the rows taken. By value, it also holds rows that are read and not taken."""


@dataclass
class WindowPace:
    """When a window reads ahead. It has no effect on the order, so a lane may change it at any time."""

    rows: int = 512  # at once, at most
    lag: int = 0  # rows that may be given before as many are read


@dataclass
class LaneServices:
    """What all the streams of one lane share."""

    names: ShardNames
    retrier: Retrier
    bad_rows: BadRowPolicy
    reads: bool = True  # False while a cursor is opened only to check it
    pace: WindowPace = field(default_factory=WindowPace)
    cleanup: ExitStack = field(default_factory=ExitStack)
    shared: dict[int, Any] = field(default_factory=dict)  # by the id of the plan that made it
    restores: list[Callable[[], object]] = field(default_factory=list)
    # Only while a change replays an old lane:
    opened: dict[tuple[str, type], list[Any]] | None = None  # the streams, by address and kind
    refuses_removed: bool = False  # whether to raise when a removed file is read

    def restore(self) -> None:
        """Rebuild and check what the streams had in hand at their cursors, from the innermost out."""
        while self.restores:
            restores, self.restores = self.restores, []
            for restore in restores:
                restore()

    def note_opened(self, address: str, stream: object) -> None:
        if self.opened is not None:
            self.opened.setdefault((address, type(stream)), []).append(stream)


class Context(NamedTuple):
    """What a stream knows of its lane, and of the streams around it."""

    seed: int
    epoch: int
    lane: int
    lanes: int
    services: LaneServices
    layout: Layout
    keep_rows: bool = False
    ending: Ending = "lane"
    in_mixture: bool = False
    in_window: bool = False
    runs: tuple[int, bool] = (1, False)  # the neighbouring rows that a later stage batches, and if it drops a rest
    first_chunks: dict[int, tuple[int, int]] | None = None  # collects for the `Check` of the stream around it
    labels: list[str] | None = None  # collects the keys of the sources, for a packer
    # These three go into random keys.
    path: Key = ()
    repetitions: tuple[int, ...] = ()  # the number of each enclosing repeat
    generation: int = 0
    # Inside one source: which pieces it reads. See `state.layout`.
    address: str = ""
    source: SourceLayout | None = None
    remaining: Remaining | None = None
    remnant: Remnant | None = None

    @property
    def rules(self) -> Rules:
        return BY_VERSION[self.layout.rules]

    @property
    def assignment(self) -> int:
        """Each repetition takes the next lane's pieces, so that a small share is not seen more often than a large."""
        return (self.lane + sum(self.repetitions)) % self.lanes

    def key(self, *parts: int | str) -> Key:
        change = ("change", self.generation) if self.generation else ()
        return (self.epoch, self.lane, *change, *self.path, *self.repetitions, *parts)

    def inside(self, *parts: int | str) -> "Context":
        return self._replace(path=(*self.path, *parts))

    def at(self, step: int | str) -> "Context":
        return self._replace(address=step_into(self.address, step))

    def repeated(self, number: int) -> "Context":
        return self._replace(repetitions=(*self.repetitions, number))

    def nested(self) -> "Context":
        """For a stream whose end is not its lane's, and so cannot be agreed on with the other lanes."""
        return self if self.ending == "lane" else self._replace(ending="warn")


class Plan(Protocol):
    """How to build a stream. Plans are made once, hold nothing open, and are pickled for workers."""

    @property
    def maybe_endless(self) -> bool: ...

    @property
    def ends_with_first_source(self) -> bool:
        """Whether it is a mixture with until="first", or passes on the rows of one."""

    def open(self, context: Context, cursor: Cursor) -> Stream: ...

    def count(self, assignment: int, lanes: int) -> int | None:
        """The rows of one lane's assignment in any epoch, where that is known without reading."""

    def children(self) -> list["Plan"]: ...

    def outline(self) -> list[Any]:
        """Its own settings that shape the order and that no change may touch, as plain data."""


def walk(plan: Plan) -> Iterator[Plan]:
    yield plan
    for child in plan.children():
        yield from walk(child)


@dataclass
class Wrapping:
    """A plan over one other. Unless it says otherwise, it gives as many rows."""

    inner: Plan

    @property
    def maybe_endless(self) -> bool:
        return self.inner.maybe_endless

    @property
    def ends_with_first_source(self) -> bool:
        return self.inner.ends_with_first_source

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.inner.count(assignment, lanes)

    def children(self) -> list[Plan]:
        return [self.inner]

    def outline(self) -> list[Any]:
        return []

    def inner_context(self, context: Context) -> Context:
        return context

    def open(self, context: Context, cursor: Cursor) -> Stream:
        raise NotImplementedError


@dataclass
class Decoding(Wrapping):
    """The top of one source's plan: it says how its rows are decoded, and leaves them in their order."""


@dataclass
class Decoded(Decoding):
    decoder: RowDecoder

    def open(self, context: Context, cursor: Cursor) -> Stream:
        decoder = copy.copy(self.decoder)  # it may keep a cache
        return MarkingStream(self.inner.open(context, cursor), lambda rows: rows.decoded_by(decoder))


@dataclass
class MarkingStream:
    """Passes on another stream's rows, one for one."""

    inner: Stream
    mark: Callable[[Rows], Rows]

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        return self.mark(self.inner.take(count, bad_rows))

    def cursor(self, by_value: bool = False) -> Cursor:
        return self.inner.cursor(by_value)
