"""Records what a pool has yielded of each source, so that a change can remove the pool without losing or repeating
rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resumable.state.given import Given, combine, given_from, marked
from resumable.state.layout import LaneStop
from resumable.streams.rows.origins import COST, COST_STEPS, LABEL, SOURCE, TRIM, row_mark
from resumable.support.records import Record

# The lines of a ledger's table, which has a column for each document in the pool.
_SOURCE, _NUMBER, _TRIM, _COST, _LENGTH, _CUT = range(6)
_PER_TOKEN = 6
_AT_ONCE = 7  # what `SourceUse.tokens` gains: by each token that is yielded, and when it is begun
_BEGUN = 8
_GIVEN = 9  # 0 or 1; its tokens so far
_MARK = 10
_LINES = 11


@dataclass
class SourceUse(Record, tag="use", writes_tag=False):
    """What a pool has yielded of one source since its cursor's `start`."""

    source: str
    rows: int
    tokens: float  # their cost; or, where that is their tokens, those that were really yielded
    given: Given
    is_numbered: bool = False  # whether `given` counts from the lane's first row of the source, and not from `start`
    cost: float = 0  # of the documents that were begun
    added: float = 0  # the tokens beyond their cost, such as `eos`, of the documents before `start`

    compresses = True

    def added_to(self, stop: LaneStop) -> LaneStop:
        stop = (
            stop.given_through(self.given) if self.is_numbered else stop._replace(given=combine(stop.given, self.given))
        )
        tokens = stop.tokens + self.tokens + self.added
        return stop._replace(rows=stop.rows + self.rows, cost=stop.cost + self.cost, tokens=tokens)


class Ledger:
    """Records which documents of a pool were yielded, by source.

    `passes` are the keys of the sources, by their number. Without them, it only counts overlong documents.
    """

    def __init__(self, passes: Sequence[str] | None, uses: Sequence[SourceUse]) -> None:
        self._passes = passes
        self._table = np.zeros((_LINES, 0))
        self._added = {use.source: use.added for use in uses if use.added}
        self._uses = {source: SourceUse(source, 0, 0, Given(), True, 0, added) for source, added in self._added.items()}
        self._stale: set[float] = set()  # the sources whose use must be worked out again

    def add(
        self, origins: np.ndarray, lengths: Sequence[float], sizes: Sequence[int] | None, cuts: Sequence[int] | None
    ) -> None:
        new = np.zeros((_LINES, len(origins)))
        new[:_LENGTH] = origins[:, [SOURCE, LABEL, TRIM, COST]].T
        new[_COST] /= COST_STEPS
        new[_LENGTH] = lengths
        new[_MARK] = row_mark(origins)
        new[_CUT] = 0 if cuts is None else cuts
        # A document's cost is its tokens if the two are equal, or if it is the rest of one.
        new[_PER_TOKEN] = (new[_COST] == (-1 if sizes is None else sizes)) | (new[_TRIM] > 0)
        new[_AT_ONCE] = new[_COST] * (1 - new[_PER_TOKEN])
        self._table = np.concatenate([self._table, new], axis=1)

    def give(self, documents: Sequence[int], tokens: Sequence[float] | None) -> None:
        table = self._table
        places = np.array(documents, int)
        table[_BEGUN][places] = 1
        table[_GIVEN][places] = table[_LENGTH][places] if tokens is None else tokens
        self._stale.update(table[_SOURCE][places].tolist())

    def finish(self, start: int, stop: int, overlong: tuple[int, int] = (0, 0)) -> tuple[int, int]:
        """Record that these documents were fully read.

        `overlong` counts the truncated documents and their lost tokens. Returns it with these added.
        """
        table = self._table[:, start:stop]
        self._stale.update(table[_SOURCE].tolist())
        table[_BEGUN] = 1
        table[_GIVEN] = table[_LENGTH]
        cuts = list(filter(None, table[_CUT].tolist()))
        return overlong[0] + len(cuts), overlong[1] + int(sum(cuts))

    def drop(self, count: int) -> None:
        """Forget the first `count` documents, since the cursor's `start` has moved past them."""
        table = self._table[:, :count]
        self._table = self._table[:, count:]
        self._stale.update(table[_SOURCE].tolist())
        beyond = table[_GIVEN] * table[_PER_TOKEN] + table[_BEGUN] * table[_AT_ONCE] - table[_COST]
        for source, tokens in zip(*(line[beyond != 0].tolist() for line in (table[_SOURCE], beyond)), strict=True):
            if self._passes:
                key = self._passes[int(source)]
                self._added[key] = self._added.get(key, 0) + _plain(tokens)

    def uses(self) -> tuple[SourceUse, ...]:
        passes = self._passes or ()
        for source in self._stale if passes else ():
            key = passes[int(source)]
            table = self._table if len(passes) == 1 else self._table[:, self._table[_SOURCE] == source]
            use = self._uses[key] = _use(key, table, self._added.get(key, 0))
            if not use.given.leading and use == SourceUse(key, 0, 0, Given(), True):
                del self._uses[key]
        self._stale.clear()
        return tuple(self._uses[key] for key in sorted(self._uses))


def _use(key: str, table: np.ndarray, added: float) -> SourceUse:
    (begun,) = table[_BEGUN].nonzero()
    if not len(begun):
        return SourceUse(key, 0, 0, Given(), True, 0, added)
    table = table[:, : begun[-1] + 1]
    numbers = table[_NUMBER]
    is_begun = table[_BEGUN]
    given = table[_GIVEN]
    (waiting,) = ((given != table[_LENGTH]) | (is_begun == 0)).nonzero()
    tokens = _plain(given.dot(table[_PER_TOKEN]) + is_begun.dot(table[_AT_ONCE]))
    cost = _plain(is_begun.dot(table[_COST]))
    rows = marked(_given(table.take(waiting, 1), int(numbers[-1]) + 1), int(table[_MARK, -1]))
    return SourceUse(key, len(numbers) - len(waiting), tokens, rows, True, cost, added)


def _given(waiting: np.ndarray, stop: int) -> Given:
    """Mark all rows before `stop` as consumed, except the `waiting` ones.

    A row that never reached the pool was dropped.
    """
    if not waiting.shape[1]:
        return Given(stop)
    first = int(waiting[_NUMBER, 0])
    bits = b""
    if first + 1 < stop:
        whole = np.ones(stop - first, bool)
        whole[waiting[_NUMBER].astype(np.int64) - first] = False
        bits = given_from(whole, {}).bits
    cut = waiting.take(waiting[_GIVEN].nonzero()[0], 1).T.tolist()
    return Given(first, bits, tuple((int(column[_NUMBER]), int(column[_TRIM] + column[_GIVEN])) for column in cut))


def _plain(number: float) -> float:
    number = float(number)
    return int(number) if number.is_integer() else number
