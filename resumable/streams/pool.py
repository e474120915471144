"""The documents that a packer has read and not yet given. Its cursor holds their positions, never their tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Check, Cursor, PoolCursor, SourceUse, expect, require
from resumable.state.given import given_from
from resumable.streams import checks
from resumable.streams.base import Context, Plan
from resumable.streams.origins import LABEL, TRIM
from resumable.streams.rows import NO_ROWS, Rows

# All are part of the state format.
BLOCK_DOCUMENTS = 128
POOL_DOCUMENTS = 1024
MOST_POOL_TOKENS = 1 << 24
MOST_BLOCKS = 1 << 20


class Block(NamedTuple):
    rows: Rows
    documents: list[Any]
    lengths: list[int]  # the tokens that each has to give: 0 if it is empty or skipped


Reader = Callable[[Rows, Key, list[BadRow]], Block]


class Pool:
    """Documents are numbered from the start of the first block that is still needed."""

    def __init__(self, inner: Plan, context: Context, cursor: Cursor, read: Reader, records_use: bool) -> None:
        self.at = at = expect(cursor, PoolCursor) or PoolCursor()
        require(at.loaded <= MOST_BLOCKS and at.finished <= at.loaded * BLOCK_DOCUMENTS, "a packer's position")
        self._context, self._read = context, read
        self._first_chunks: checks.FirstChunks = {}
        self._labels: list[str] | None = [] if records_use else None
        self._inner = inner.open(context._replace(first_chunks=self._first_chunks, labels=self._labels), at.start)
        self._number, self.finished = at.block, at.finished
        self._starts: list[Cursor] = []
        self._sizes: list[int] = []
        self._check: Check | None = None
        self.rows, self.documents, self.lengths = NO_ROWS, list[Any](), list[int]()
        self.ended = False
        self._replaying = at.loaded > 0
        context.services.restores.append(self.restore)

    @property
    def place(self) -> tuple[int, int]:
        """Tells this pool from the lane's others."""
        return self._number, self.finished

    def restore(self) -> None:
        if self._replaying:
            self._replaying = False
            while len(self._starts) < self.at.loaded and self.load([]):  # their bad rows were reported before
                pass
            self.finished = min(self.finished, len(self.lengths))
            names = self._context.services.names
            checks.verify(self.at.check, self._current_check(), self.rows.origins, self._first_chunks, names)

    def load(self, bad_rows: list[BadRow]) -> bool:
        if self.ended:
            return False
        start, context = self._inner.cursor(), self._context
        rows = self._inner.take(BLOCK_DOCUMENTS, bad_rows)
        self.ended = len(rows) < BLOCK_DOCUMENTS
        if not len(rows):
            return False
        block = self._read(rows, (context.seed, *context.key("pool", self._number + len(self._starts))), bad_rows)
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
            self._first_chunks.clear()

    def cursor(self, given: int, tokens: np.ndarray, columns: tuple[str, ...] | None = None) -> PoolCursor:
        """`tokens` are those given of each document after the finished ones."""
        if self._replaying:
            return self.at
        if not self._starts:
            return PoolCursor(self._number, self._inner.cursor(), columns=columns)
        use = () if self._labels is None else self._use(self._labels, tokens)
        start, loaded = self._starts[0], len(self._starts)
        return PoolCursor(self._number, start, loaded, self.finished, given, self._current_check(), use, columns)

    def _current_check(self) -> Check:
        self._check = self._check or checks.check_of(self.rows.origins, self._first_chunks, self.lengths)
        return self._check

    def _use(self, labels: list[str], tokens: np.ndarray) -> tuple[SourceUse, ...]:
        """By source, so that a change can tell what was given of each, whichever others it drops."""
        lengths = np.array(self.lengths[: self.finished + len(tokens)], np.int64)
        tokens = np.concatenate([lengths[: self.finished], tokens])[: len(lengths)]
        origins, uses = self.rows.origins[: len(lengths)], []
        for label, source in enumerate(labels):
            if len(own := np.flatnonzero(origins[:, LABEL] == label)):
                given, trims = tokens[own], origins[own, TRIM]
                whole = given == lengths[own]
                partly = {row: int(given[row] + trims[row]) for row in np.flatnonzero(~whole & (given > 0)).tolist()}
                uses.append(SourceUse(source, int(whole.sum()), int(given.sum()), given_from(whole, partly)))
        return tuple(sorted(uses))
