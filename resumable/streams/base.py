"""The base classes of plans and streams. Their methods are right for a node that passes on one other node's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from resumable.order.assignment import Piece
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.layout import MixtureLayout, ReadPieces
from resumable.streams.context import Context
from resumable.streams.reading_list import ReadingList
from resumable.streams.rows.checks import FirstChunks
from resumable.streams.rows.origins import ShardNames
from resumable.streams.rows.views import Rows


@dataclass
class Reach:
    """How far the streams of one source have really read in one lane, by address."""

    read: dict[str, ReadPieces] = field(default_factory=dict)
    left: dict[str, list[Piece]] = field(default_factory=dict)
    parts: dict[str, tuple[int, int]] = field(default_factory=dict)  # each sequence's first and current part
    exhausted: set[str] = field(default_factory=set)  # members of mixtures that have run out
    ended: dict[str, bool] = field(default_factory=dict)  # whether each mixture has come to its end
    may_go_on: set[str] = field(default_factory=set)  # those mixtures whose end holds only if the other lanes agree
    unfinished: set[str] = field(default_factory=set)  # see `Stream.hand_over`
    rows_to_repeat: int = 0  # rows that were given, and that `left` holds all the same


class Reader(NamedTuple):
    """One lane, at a node of the plan that it has not finished."""

    context: Context
    reach: Reach | None  # None if it has not come to this node


@dataclass
class Unread:
    """What no lane has read of one source, prepared for the lanes that are to read it."""

    reading: ReadingList  # the files that there are now
    lanes: int
    pieces: dict[str, tuple[Piece, ...]] = field(default_factory=dict)  # by address
    first_parts: dict[str, int] = field(default_factory=dict)


class Stream:
    """Gives one lane's rows.

    Invariant: the rows depend neither on the sizes of the `take` calls, nor on a reopening at a cursor.
    """

    inner: "Stream"

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        """The next rows: fewer than `count` only at the end. Each skipped row is added to `bad_rows` once."""
        raise NotImplementedError

    def cursor(self, by_value: bool = False) -> Cursor | None:
        """The position after the rows taken. By value, it also holds the rows that are read and not taken."""
        return self.inner.cursor(by_value)

    def children(self) -> list["Stream"]:
        return [self.inner]

    def restore(self) -> None:
        """Rebuild and check what this stream had in hand at its cursor. Its children are restored by then."""

    def pop_first_chunks(self) -> FirstChunks:
        """The pieces begun since the last call. They let a `Check` name a shard whose rows were all dropped."""
        return {piece: chunk for child in self.children() for piece, chunk in child.pop_first_chunks().items()}

    def hand_over(self) -> dict[str, Cursor]:
        """What its streams keep for the lane, by their `ReadingList.name`.

        A lane's reading of a source may be interrupted, and go on in other streams. Those get this as their cursor.
        """
        return {name: cursor for child in self.children() for name, cursor in child.hand_over().items()}

    def report(self, reach: Reach) -> None:
        """Add how far it has read, counting what it has read ahead."""
        for child in self.children():
            child.report(reach)


def restored(stream: Stream) -> Stream:
    """Restore a stream that has just been opened, from its innermost streams out. Whoever opens one calls this once."""
    for child in stream.children():
        restored(child)
    stream.restore()
    return stream


class Plan:
    """Says how to open a stream. A plan is made once, holds nothing open, and is pickled for the workers."""

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        """A stream at this cursor. It reads no row until it is restored."""
        raise NotImplementedError

    def children(self) -> list["Plan"]:
        return []

    @property
    def maybe_endless(self) -> bool:
        return any(child.maybe_endless for child in self.children())

    @property
    def ends_with_first_source(self) -> bool:
        """Whether it is a mixture with until="first", or passes on the rows of one."""
        return False

    @property
    def is_bare_mixture(self) -> bool:
        """Whether it is such a mixture with no rows held back above it. Only then can it go on past its end."""
        return False

    @property
    def gives_lists(self) -> bool:
        """Whether each of its rows is a list of rows, which a loader must not batch again."""
        return False

    @property
    def gives_packed_rows(self) -> bool:
        """Whether some of its rows may hold several documents."""
        return any(child.gives_packed_rows for child in self.children())

    @property
    def loads_late(self) -> bool:
        """Whether it runs the user's code on each row as that is taken, so that no row should be taken in vain."""
        return False

    @property
    def merges_rows(self) -> bool:
        """Whether what it gives for one row depends on other rows."""
        return False

    @property
    def keeps_for_lane(self) -> str | None:
        """If its stream has something to hand over, which no other lane can take: the words that name it."""
        return None

    def count(self, assignment: int, lanes: int) -> int | None:
        """The rows of one lane's assignment in any epoch, where that is known without reading."""
        return None

    def outline(self) -> list[Any]:
        """Its own settings that shape the order and that no change may touch, as plain data."""
        return []

    def branches(self, context: Context) -> list[tuple["Plan", Context]]:
        """The plans that it may open at once, each with its context."""
        return []

    def register_shards(self, names: ShardNames, source: str | None) -> None:
        """Give each shard beneath it a number, for `origins()`."""
        for child in self.children():
            child.register_shards(names, source)

    def divided(self, divider: "Divider") -> "Plan":
        """This plan with its sources marked. Most plans are one source, with all that lies beneath them."""
        return divider.source(self)

    def split_stages(self) -> tuple["Plan", Sequence[Any]]:
        """The plan beneath the wrapped library's last stages, and those stages."""
        return self, ()

    def stages_in_pieces(self) -> Sequence[Any]:
        """The row-wise stages that it runs itself, with no shuffle after them."""
        return ()

    def expected(self, estimator: Any, context: Context) -> Any:
        """How many rows it will give in an epoch: an `Expected`, from an `Estimator` of `streams.estimating`."""
        raise NotImplementedError

    def collect_unread(self, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
        """Add what these lanes have not read beneath this plan. `whole` is the context of their common shares."""
        raise NotImplementedError


class Divider(Protocol):
    """Divides a plan into its sources, which keep their positions, and the nodes above them, which start afresh."""

    @property
    def is_outermost(self) -> bool:
        """Whether no mixture and no node that reads ahead lies above."""

    @property
    def divides_mixtures(self) -> bool:
        """Whether a mixture's members are sources here. If not, the mixture is one source."""

    def source(self, plan: Plan) -> Plan:
        """Mark a plan as one source."""

    def beneath_pool(self) -> "Divider": ...

    def member(self, name: str, mixture: MixtureLayout, repeats: bool) -> "Divider":
        """For the first pass over one member of a mixture, or for its repeats."""


def walk(plan: Plan) -> Iterator[Plan]:
    yield plan
    for child in plan.children():
        yield from walk(child)


@dataclass
class Wrapping(Plan):
    """A plan over one other. Unless it says otherwise, it gives as many rows."""

    inner: Plan

    @property
    def ends_with_first_source(self) -> bool:
        return self.inner.ends_with_first_source

    @property
    def gives_lists(self) -> bool:
        return self.inner.gives_lists

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.inner.count(assignment, lanes)

    def children(self) -> list[Plan]:
        return [self.inner]

    def inner_context(self, context: Context) -> Context:
        return context

    def expected(self, estimator: Any, context: Context) -> Any:
        return estimator.by_sample(self, context)

    def branches(self, context: Context) -> list[tuple[Plan, Context]]:
        return [(self.inner, self.inner_context(context))]

    def collect_unread(self, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
        inside = [Reader(self.inner_context(context), reach) for context, reach in readers]
        self.inner.collect_unread(unread, self.inner_context(whole), inside)


@dataclass
class PassingOn(Wrapping):
    """A plan that keeps the order of its rows and holds none back, so that it can stand above the sources."""

    @property
    def is_bare_mixture(self) -> bool:
        return self.inner.is_bare_mixture

    def divided(self, divider: Divider) -> Plan:
        return replace(self, inner=self.inner.divided(divider))
