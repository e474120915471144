"""The base of every stage that yields its rows in another order or shape, such as a packer.

Such a stage buffers a *pool* of blocks, which `BlockReader` reads. Its `Ledger` records the consumed rows of each
source, so the stage can be added or removed in mid-epoch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np

from resumable.errors import require
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, rewind
from resumable.state.given import Given
from resumable.state.lanes import stops_beneath
from resumable.state.layout import LaneStop, MixtureLayout
from resumable.state.metrics import Tally
from resumable.streams.base import Stream, Traits, Wrapping
from resumable.streams.context import Context
from resumable.streams.holding.ledger import Ledger, SourceUse
from resumable.streams.holding.reader import BlockReader
from resumable.streams.rows import checks
from resumable.streams.rows.checks import Check, FirstChunks
from resumable.streams.rows.columns import ALREADY_DECODED
from resumable.streams.rows.origins import EXCLUDED, Members, groups_of, object_array
from resumable.streams.rows.verdicts import Verdicts
from resumable.streams.rows.views import NO_ROWS, Rows

# All are part of the state format.
BLOCK_DOCUMENTS = 128
POOL_DOCUMENTS = 1024
MOST_POOL_TOKENS = 1 << 24
MOST_BLOCKS = 1 << 20

_DIGEST_VALUES = 1 << 24

PackedType = Literal["int64", "float32", "bool"]


class Block(NamedTuple):
    """One block of input rows, as a `PoolStream` has read them. Input rows are called documents here."""

    rows: Rows
    documents: list[Any]
    lengths: Sequence[float]  # the tokens to yield from each document: 0 if it is empty or skipped
    sizes: Sequence[int] | None = None  # for a packer: each document's tokens, before any were added or truncated
    cuts: Sequence[int] | None = None  # for a packer: the tokens that are left out of each


@dataclass
class Pooling(Wrapping):
    """A plan that regroups its source's rows."""

    # The outermost such plan lies above the sources, so its cursor records the consumed rows of each source.
    is_outermost: bool = field(default=False, kw_only=True)
    activity: ClassVar[str] = "batching"  # its name in `profile()`

    @property
    def traits(self) -> Traits:
        return super().traits._replace(merges_rows=True, yields_lists=False)

    def count(self, assignment: int, lanes: int) -> int | None:
        return None


@dataclass
class PoolCursor(Cursor, tag="o"):
    block: int = 0  # the number of the first block of documents that is still needed
    start: Cursor | None = None  # the inner stream's, at that block's start
    loaded: int = 0  # blocks from there on
    finished: int = 0  # documents from there on that lie before the pool
    given: int = 0  # the progress after the finished documents, in a unit that the subclass chooses
    check: Check | None = None
    use: tuple[SourceUse, ...] = ()
    columns: tuple[str, ...] | None = None  # the other packed columns; None until the first block shows them
    types: tuple[PackedType, ...] | None = None
    # The documents that were truncated or dropped, and their tokens that were left out.
    overlong: tuple[int, int] = (0, 0)
    listed: Given | None = None  # for buckets: which documents after the finished ones have been yielded
    yielded: int = 0  # a digest of which documents of a planned pool have been yielded; 0 is unknown

    def rewound(self) -> tuple[Cursor, int]:
        start, rows = rewind(self.start)
        return PoolCursor(self.block, start, columns=self.columns, types=self.types), rows + self.finished + self.given

    def stops(self, key: str, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
        stops = stops_beneath(self.start, key, mixtures)
        for use in self.use:
            stops[use.source] = use.added_to(stops.get(use.source, LaneStop()))
        return stops

    def tally(self, tally: Tally) -> None:
        tally.overlong_rows += self.overlong[0]
        tally.overlong_tokens += self.overlong[1]


class PoolStream(Stream):
    """The base class of streams that regroup rows.

    A subclass measures each block in `read_block`, and reports its progress with `note_yielded` and `finish`. Documents
    are numbered from the start of the first block that is still needed.
    """

    def __init__(self, plan: Pooling, context: Context, at: PoolCursor) -> None:
        require(at.loaded <= MOST_BLOCKS and at.finished <= at.loaded * BLOCK_DOCUMENTS, "a packer's position")
        self.plan = plan
        self.context = context
        self.opened_at = at
        self._blocks = BlockReader(context)
        self._verdicts: list[Verdicts] = []  # the filters' verdicts for each block
        self.inner = plan.inner.open(self._blocks.inner_context(context), at.start)
        self.finished = at.finished
        self.given = at.given
        self.rows = NO_ROWS
        self.documents = list[Any]()
        self.lengths = list[float]()
        self._ledger = Ledger(context.services.names.passes if plan.is_outermost else None, at.use)
        self._number = at.block
        self._ended = False
        self._is_restored = not at.loaded
        self._starts: list[Cursor | None] = []
        self._sizes: list[int] = []
        self._check: Check | None = None
        self._first_chunks: FirstChunks = {}
        self._overlong = at.overlong

    def read_block(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        """Measure the rows of one block. `key` seeds any user code that this calls."""
        raise NotImplementedError

    def regroup(self, count: int, bad_rows: list[BadRow]) -> Rows:
        """Return the next output rows, under the contract of `Stream.take`."""
        raise NotImplementedError

    @property
    def place(self) -> tuple[int, int]:
        """Return numbers that distinguish this pool from the lane's other pools, for use in an RNG key."""
        return self._number, self.finished

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        with self.context.services.profile.of(self.plan.activity):
            return self.regroup(count, bad_rows)

    def restore(self) -> None:
        if self._is_restored:
            return
        while len(self._starts) < self.opened_at.loaded and self.load([]):  # their bad rows were reported before
            pass
        self.finished = min(self.finished, len(self.lengths))
        self._is_restored = True
        self._ledger.finish(0, self.finished)
        checks.verify(self.opened_at.check, self._current_check(), self.rows.origins, self._first_chunks, self.context)

    def load(self, bad_rows: list[BadRow]) -> bool:
        """Read one more block. Returns False if there is none."""
        if self._ended:
            return False
        context = self.context
        start, rows, verdicts = self._blocks.read(self.inner, BLOCK_DOCUMENTS, bad_rows)
        self._ended = len(rows) < BLOCK_DOCUMENTS
        if not len(rows):
            return False
        block = self.read_block(rows, (context.seed, *context.key("pool", self._number + len(self._starts))), bad_rows)
        lengths = list(block.lengths)
        for row in np.flatnonzero(rows.origins[:, EXCLUDED]).tolist():
            lengths[row] = 0
        self._first_chunks |= self.inner.pop_first_chunks()
        self._starts.append(start)
        self._verdicts.append(verdicts)
        self._sizes.append(len(rows))
        self.rows = Rows.join([self.rows, block.rows])
        self._check = None
        self.documents += block.documents
        self.lengths += lengths
        self._ledger.add(rows.origins, lengths, block.sizes, block.cuts)
        return True

    def fill(self, least_tokens: float, bad_rows: list[BadRow], wanted: int | None = None) -> tuple[list[Any], bool]:
        """Load the next pool. Return its documents' lengths, and whether the input ends with them.

        The pool has at least `least_tokens`. It also has the `wanted` number of documents, unless they are very long.
        """
        end = self.finished
        tokens = 0.0
        wanted = wanted or POOL_DOCUMENTS
        while tokens < least_tokens or (end - self.finished < wanted and tokens < MOST_POOL_TOKENS):
            if end == len(self.lengths) and not self.load(bad_rows):
                return self.lengths[self.finished : end], True
            tokens += self.lengths[end]
            end += 1
        return self.lengths[self.finished : end], False

    def note_yielded(self, documents: Sequence[int], tokens: Sequence[float] | None = None) -> None:
        """Record that these documents were yielded, either whole or up to a token count each."""
        self._ledger.give(documents, tokens)

    def finish(self, count: int) -> int:
        """Record that the next `count` documents were yielded, and drop the blocks that are done.

        Returns by how much this lowers the documents' numbers.
        """
        self._overlong = self._ledger.finish(self.finished, self.finished + count, self._overlong)
        self.finished += count
        dropped = 0
        while self._sizes and self._sizes[0] <= self.finished - dropped:
            dropped += self._sizes.pop(0)
            del self._starts[0], self._verdicts[0]
            self._number += 1
        if dropped:
            self.finished -= dropped
            del self.documents[:dropped], self.lengths[:dropped]
            self.rows = self.rows[dropped:].without_unused_parts()
            self._check = None
            self._first_chunks = {}
            self._ledger.drop(dropped)
        return dropped

    def cursor(self, by_value: bool = False) -> PoolCursor:
        if not self._is_restored:
            return cast(PoolCursor, self.opened_at.replace())
        if not self._starts:
            return PoolCursor(self._number, self.inner.cursor(), use=self._ledger.uses(), overlong=self._overlong)
        position = self._number, self._starts[0], len(self._starts), self.finished, self.given
        return PoolCursor(*position, self._current_check(), self._ledger.uses(), overlong=self._overlong)

    def _current_check(self) -> Check:
        if not self._check:
            verdicts = {block: places for verdicts in self._verdicts for block, places in verdicts.items()}
            self._check = checks.check_of(self.rows.origins, self._first_chunks, self.lengths, verdicts)
        return self._check


class PlannedStream(PoolStream):
    """A pool stream that arranges a whole pool before yielding it. `given` counts the pool's yielded rows."""

    _planned: list[Any] | None = None
    _size = 0
    _yielded = 0

    def plan_pool(self, bad_rows: list[BadRow]) -> tuple[int, list[Any]]:
        """Return the number of documents in the next pool, and a plan for each output row.

        A plan numbers the documents from the pool's first, which is document `self.finished`.
        """
        raise NotImplementedError

    def note_planned_yielded(self, planned: list[Any]) -> None:
        """Record that these planned rows were yielded. The default suits rows of whole documents."""
        documents = [document for row in planned for document in row.tolist()]
        self._yielded = (self._yielded + sum(hash((document, 1)) for document in documents)) % _DIGEST_VALUES
        self.note_yielded([self.finished + document for document in documents])

    def make(self, planned: list[Any], bad_rows: list[BadRow]) -> Rows:
        """Build the output rows for some of the plans that `plan_pool` returned."""
        raise NotImplementedError

    def restore(self) -> None:
        super().restore()
        if self.given:
            self._size, self._planned = self.plan_pool([])
            self.note_planned_yielded(self._planned[: self.given])
            if self.opened_at.yielded not in (0, self._yielded):  # the same rows are arranged in another way
                checks.found_other_rows(self.context)

    def cursor(self, by_value: bool = False) -> PoolCursor:
        cursor = super().cursor(by_value)
        cursor.yielded = self._yielded if self._is_restored else cursor.yielded
        return cursor

    def regroup(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count:
            if self._planned is None:
                self._size, self._planned = self.plan_pool(bad_rows)
            if not self._size:
                break
            chosen = self._planned[self.given : self.given + count]
            taken.append(self.make(chosen, bad_rows))
            self.note_planned_yielded(chosen)
            self.given += len(chosen)
            count -= len(taken[-1])
            if self.given >= len(self._planned):
                self.finish(self._size)
                self._planned = None
                self.given = self._yielded = 0
        return Rows.join(taken)


def list_row(values: list[Any], rows: Rows) -> Rows:
    """Return a single row whose value is the list `values`, with the origins of `rows`."""
    members = Members(groups_of(rows.origins[:, :3].tolist(), rows.groups))
    return Rows.of([[values]], rows.origins[:1], object_array([members])).decoded_by(ALREADY_DECODED)
