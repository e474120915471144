"""The base classes of plans and streams. Their methods suit a node that passes on the rows of one other node."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resumable.order.assignment import Piece
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.layout import ReadPieces
from resumable.streams.context import Context
from resumable.streams.rows.checks import FirstChunks
from resumable.streams.rows.views import Rows

# How often a repeated source may come out empty before it counts as ended. A random filter may empty it by chance.
EMPTY_CYCLES = 16


@dataclass
class Reach:
    """How far the streams of one source have read in one lane. A change collects it. The keys are addresses."""

    read: dict[str, ReadPieces] = field(default_factory=dict)
    left: dict[str, list[Piece]] = field(default_factory=dict)
    parts: dict[str, tuple[int, int]] = field(default_factory=dict)  # each sequence's first and current part
    exhausted: set[str] = field(default_factory=set)  # members of mixtures that have run out
    ended: dict[str, bool] = field(default_factory=dict)  # whether each mixture has come to its end
    may_go_on: set[str] = field(default_factory=set)  # those mixtures whose end is final only if the other lanes agree
    unfinished: set[str] = field(default_factory=set)  # the stateful stages that have not flushed
    rows_to_repeat: int = 0  # rows that were yielded, and that `left` still contains


class Stream:
    """Yields one lane's rows.

    Invariant: the rows depend neither on the sizes of the `take` calls, nor on a reopening at a cursor.
    """

    inner: "Stream"

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        """Return the next rows.

        There are fewer than `count` only at the end. Each skipped row is added to `bad_rows` once.
        """
        raise NotImplementedError

    def cursor(self, by_value: bool = False) -> Cursor | None:
        """Return the position after the rows taken. With `by_value`, it also contains the buffered rows."""
        return self.inner.cursor(by_value)

    def children(self) -> list["Stream"]:
        return [self.inner]

    def restore(self) -> None:
        """Read and verify the rows that this stream had buffered at its cursor. Its children are restored first."""

    def pop_first_chunks(self) -> FirstChunks:
        """Return the first chunk of each piece that was begun since the last call.

        A `Check` uses them to name a shard that has changed, even if a filter dropped all its rows.
        """
        return {piece: chunk for child in self.children() for piece, chunk in child.pop_first_chunks().items()}

    def hand_over(self) -> dict[str, Cursor]:
        """Return the lane-wide states of this stream tree, such as a stateful stage's, by `ReadingList.name`.

        After a change, a lane reads a source through several streams in turn. Each starts from what the last handed
        over.
        """
        return {name: cursor for child in self.children() for name, cursor in child.hand_over().items()}

    def report(self, reach: Reach) -> None:
        """Add to `reach` how far this stream has read, including what it has read ahead."""
        for child in self.children():
            child.report(reach)


def restored(stream: Stream) -> Stream:
    """Restore a stream that has just been opened, from its innermost streams out. Whoever opens one calls this once."""
    for child in stream.children():
        restored(child)
    stream.restore()
    return stream


class Traits(NamedTuple):
    """Properties of a plan that the plans above it and the loader need to know."""

    # Each of these five applies if it applies for any plan beneath.
    maybe_endless: bool = False
    yields_packed_rows: bool = False  # some rows may contain several documents
    merges_rows: bool = False  # its output for one row depends on other rows
    lane_state: str | None = None  # the name of a part that keeps state for its lane, so that lanes cannot change
    iterates_a_class: bool = False  # each lane runs its own copy of the user's `IterableDataset`
    # These two describe its rows, so a plan that passes those on has them too.
    yields_lists: bool = False  # each row is a list of rows, which a loader must not batch again
    ends_with_first_source: bool = False  # they come from a mixture with until="first"
    # These two describe the plan itself.
    is_bare_mixture: bool = False  # such a mixture with no buffered rows above it, which can continue past its end
    loads_late: bool = False  # it runs the user's code on each row as that is taken, so none should be taken in vain


class Plan:
    """Describes how to open a stream. A plan is built once, keeps nothing open, and is pickled for the workers."""

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        """Open a stream at this cursor. The stream reads no row until it is restored."""
        raise NotImplementedError

    def children(self) -> list["Plan"]:
        return []

    def count(self, assignment: int, lanes: int) -> int | None:
        """Return the rows that a lane yields from one assignment of pieces, or None if only reading can tell."""
        return None

    def outline(self) -> list[Any]:
        """Return, as plain data, this plan's settings that affect the order. No change may touch them."""
        return []

    @property
    def traits(self) -> Traits:
        beneath = [child.traits for child in self.children()]
        return Traits(
            maybe_endless=any(traits.maybe_endless for traits in beneath),
            yields_packed_rows=any(traits.yields_packed_rows for traits in beneath),
            merges_rows=any(traits.merges_rows for traits in beneath),
            iterates_a_class=any(traits.iterates_a_class for traits in beneath),
            lane_state=next((traits.lane_state for traits in beneath if traits.lane_state), None),
        )


def walk(plan: Plan) -> Iterator[Plan]:
    yield plan
    for child in plan.children():
        yield from walk(child)


@dataclass
class Wrapping(Plan):
    """A plan over one other. Unless it says otherwise, it yields as many rows."""

    inner: Plan

    def children(self) -> list[Plan]:
        return [self.inner]

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.inner.count(assignment, lanes)

    @property
    def traits(self) -> Traits:
        return self.inner.traits._replace(is_bare_mixture=False, loads_late=False)

    def inner_context(self, context: Context) -> Context:
        """Return the context in which the inner plan is opened."""
        return context


@dataclass
class PassingOn(Wrapping):
    """A stage that keeps the order of its rows and buffers none, so that a change can add or remove it.

    What it does with a row must not depend on earlier rows: a change of lanes creates a new stream in mid-epoch. A
    subclass confirms that with `class Stage(PassingOn, is_stateless=True)`.
    """

    def __init_subclass__(cls, is_stateless: bool = False) -> None:
        if not is_stateless and PassingOn in cls.__bases__:
            raise TypeError(
                f"{cls.__name__} must treat each row alone, and confirm that with is_stateless=True. A stage that "
                "counts or remembers rows would start again at a resume. Use Pipeline.stateful or Pooling for that."
            )

    @property
    def traits(self) -> Traits:
        return self.inner.traits._replace(loads_late=False)
