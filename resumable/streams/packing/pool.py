"""The documents that a packer has read and not yet given. Its cursor holds their positions, never their tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from resumable.cursors import Cursor, rewind
from resumable.errors import require
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.given import Given, combine, given_from
from resumable.state.lanes import stops_beneath
from resumable.state.layout import LaneStop, MixtureLayout
from resumable.state.progress import Tally
from resumable.streams.base import Divider, Plan, Wrapping
from resumable.streams.context import Context
from resumable.streams.rows import checks
from resumable.streams.rows.checks import Check, FirstChunks
from resumable.streams.rows.origins import SOURCE, TRIM
from resumable.streams.rows.views import NO_ROWS, Rows

# All are part of the state format.
BLOCK_DOCUMENTS = 128
POOL_DOCUMENTS = 1024
MOST_POOL_TOKENS = 1 << 24
MOST_BLOCKS = 1 << 20


class Block(NamedTuple):
    rows: Rows
    documents: list[Any]
    lengths: list[int]  # the tokens that each has to give: 0 if it is empty or skipped


PackedType = Literal["int64", "float32", "bool"]
BlockReader = Callable[[Rows, Key, list[BadRow]], Block]


@dataclass
class Pooling(Wrapping):
    """A plan that regroups its source's rows."""

    # The outermost one stands above the sources, so its cursor says what it has given of each.
    is_outermost: bool = field(default=False, kw_only=True)

    def count(self, assignment: int, lanes: int) -> int | None:
        return None

    def divided(self, divider: Divider) -> Plan:
        if not divider.is_outermost:
            return divider.source(self)
        return replace(self, inner=self.inner.divided(divider.beneath_pool()), is_outermost=True)


class SourceUse(NamedTuple):
    """What a packer has given of one source since its cursor's `start`."""

    source: str
    rows: int
    tokens: int
    given: Given


@dataclass
class PoolCursor(Cursor, tag="o"):
    block: int = 0  # the number of the first block of documents that is still needed
    start: Cursor | None = None  # the inner stream's, at that block's start
    loaded: int = 0  # blocks from there on
    finished: int = 0  # documents from there on that lie before the pool
    given: int = 0  # rows of the pool, or tokens of the document that is being cut
    check: Check | None = None
    use: tuple[SourceUse, ...] = ()
    columns: tuple[str, ...] | None = None  # the others that are packed; None until the first block shows them
    types: tuple[PackedType, ...] | None = None

    def rewound(self) -> tuple[Cursor, int]:
        start, rows = rewind(self.start)
        return PoolCursor(self.block, start, columns=self.columns, types=self.types), rows + self.finished + self.given

    def stops(self, key: str, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
        stops = stops_beneath(self.start, key, mixtures)
        for use in self.use:
            stop = stops.get(use.source, LaneStop())
            stops[use.source] = stop._replace(given=combine(stop.given, use.given))
        return stops

    def tally(self, tally: Tally) -> None:
        tally.packed += ((use.source, use.rows, use.tokens) for use in self.use)


class Pool:
    """Documents are numbered from the start of the first block that is still needed."""

    def __init__(self, plan: Pooling, context: Context, at: PoolCursor, read: BlockReader) -> None:
        require(at.loaded <= MOST_BLOCKS and at.finished <= at.loaded * BLOCK_DOCUMENTS, "a packer's position")
        self._at, self._context, self._read = at, context, read
        self._records_use = plan.is_outermost
        self.inner = plan.inner.open(context, at.start)
        self._number, self.finished = at.block, at.finished
        self._starts: list[Cursor | None] = []
        self._sizes: list[int] = []
        self._check: Check | None = None
        self._first_chunks: FirstChunks = {}
        self.rows, self.documents, self.lengths = NO_ROWS, list[Any](), list[int]()
        self.ended = False
        self._is_restored = not at.loaded

    @property
    def place(self) -> tuple[int, int]:
        """Tells this pool from the lane's others."""
        return self._number, self.finished

    def restore(self) -> None:
        if self._is_restored:
            return
        while len(self._starts) < self._at.loaded and self.load([]):  # their bad rows were reported before
            pass
        self.finished, self._is_restored = min(self.finished, len(self.lengths)), True
        checks.verify(
            self._at.check, self._current_check(), self.rows.origins, self._first_chunks, self._context.services.names
        )

    def load(self, bad_rows: list[BadRow]) -> bool:
        if self.ended:
            return False
        start, context = self.inner.cursor(), self._context
        rows = self.inner.take(BLOCK_DOCUMENTS, bad_rows)
        self.ended = len(rows) < BLOCK_DOCUMENTS
        if not len(rows):
            return False
        block = self._read(rows, (context.seed, *context.key("pool", self._number + len(self._starts))), bad_rows)
        self._first_chunks |= self.inner.pop_first_chunks()
        self._starts.append(start)
        self._sizes.append(len(rows))
        self.rows, self._check = Rows.join([self.rows, block.rows]), None
        self.documents += block.documents
        self.lengths += block.lengths
        return True

    def fill(self, least_tokens: int, bad_rows: list[BadRow]) -> tuple[list[int], bool]:
        """The lengths of the next pool's documents, and whether they are the last."""
        end, tokens = self.finished, 0
        while tokens < least_tokens or (end - self.finished < POOL_DOCUMENTS and tokens < MOST_POOL_TOKENS):
            if end == len(self.lengths) and not self.load(bad_rows):
                return self.lengths[self.finished : end], True
            tokens += self.lengths[end]
            end += 1
        return self.lengths[self.finished : end], False

    def finish(self, count: int) -> None:
        """The next so many documents have been given. This numbers the documents anew."""
        self.finished += count
        dropped = 0
        while self._sizes and self._sizes[0] <= self.finished - dropped:
            dropped += self._sizes.pop(0)
            del self._starts[0]
            self._number += 1
        if dropped:
            self.finished -= dropped
            del self.documents[:dropped], self.lengths[:dropped]
            self.rows, self._check = self.rows[dropped:].without_unused_parts(), None
            self._first_chunks = {}

    def cursor(self, given: int, tokens: np.ndarray) -> PoolCursor:
        """`tokens` are those given of each document after the finished ones."""
        if not self._is_restored:
            return self._at
        if not self._starts:
            return PoolCursor(self._number, self.inner.cursor())
        use = self._use(tokens) if self._records_use else ()
        start, loaded = self._starts[0], len(self._starts)
        return PoolCursor(self._number, start, loaded, self.finished, given, self._current_check(), use)

    def _current_check(self) -> Check:
        self._check = self._check or checks.check_of(self.rows.origins, self._first_chunks, self.lengths)
        return self._check

    def _use(self, tokens: np.ndarray) -> tuple[SourceUse, ...]:
        """By source, so that a change can tell what was given of each, whichever others it drops."""
        lengths = np.array(self.lengths[: self.finished + len(tokens)], np.int64)
        tokens = np.concatenate([lengths[: self.finished], tokens])[: len(lengths)]
        origins, uses = self.rows.origins[: len(lengths)], []
        for label, source in enumerate(self._context.services.names.passes):
            if len(own := np.flatnonzero(origins[:, SOURCE] == label)):
                given, trims = tokens[own], origins[own, TRIM]
                whole = given == lengths[own]
                partly = {row: int(given[row] + trims[row]) for row in np.flatnonzero(~whole & (given > 0)).tolist()}
                uses.append(SourceUse(source, int(whole.sum()), int(given.sum()), given_from(whole, partly)))
        return tuple(sorted(uses))
