"""What a pool has given of each source. With it, a pool can be done away with and no row is lost or repeated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from resumable.cursors import Record
from resumable.state.given import Given, combine, given_from
from resumable.state.layout import LaneStop
from resumable.streams.rows.origins import COST, COST_STEPS, LABEL, SOURCE, TRIM

# The columns of a ledger's table, which has a line for each document in the pool.
_SOURCE, _NUMBER, _TRIM, _COST, _LENGTH, _SIZE, _CUT, _GIVEN = range(8)


@dataclass
class SourceUse(Record, tag="use", writes_tag=False):
    """What a pool has given of one source since its cursor's `start`."""

    source: str
    rows: int
    tokens: float  # their cost; or, where that is their tokens, those that were really given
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
    """`passes` are the keys of the sources, by their number. Without them, it only counts overlong documents."""

    def __init__(self, passes: Sequence[str] | None, uses: Sequence[SourceUse]) -> None:
        self._passes = passes
        self._table = np.zeros((0, 8))
        self._added = {use.source: use.added for use in uses if use.added}
        self._uses = {source: SourceUse(source, 0, 0, Given(), True, 0, added) for source, added in self._added.items()}
        self._stale: set[float] = set()  # the sources whose use must be worked out again

    def add(
        self, origins: np.ndarray, lengths: Sequence[float], sizes: Sequence[int] | None, cuts: Sequence[int] | None
    ) -> None:
        lines = np.zeros((len(origins), 8))
        lines[:, :_LENGTH] = origins[:, [SOURCE, LABEL, TRIM, COST]]
        lines[:, _COST] /= COST_STEPS
        lines[:, _LENGTH] = lengths
        lines[:, _SIZE] = -1 if sizes is None else sizes
        lines[:, _CUT] = 0 if cuts is None else cuts
        lines[:, _GIVEN] = -1  # not even begun
        self._table = np.concatenate([self._table, lines])

    def give(self, documents: Sequence[int], tokens: Sequence[float] | None) -> None:
        places = np.array(documents, int)
        self._table[places, _GIVEN] = self._table[places, _LENGTH] if tokens is None else tokens
        self._stale.update(self._table[places, _SOURCE].tolist())

    def finish(self, start: int, stop: int, overlong: tuple[int, int] = (0, 0)) -> tuple[int, int]:
        """These documents are given whole. Returns the count of overlong ones and of their lost tokens, with theirs."""
        lines = self._table[start:stop]
        self._stale.update(lines[lines[:, _GIVEN] != lines[:, _LENGTH], _SOURCE].tolist())
        lines[:, _GIVEN] = lines[:, _LENGTH]
        cuts = lines[:, _CUT]
        return (overlong[0] + int(np.count_nonzero(cuts)), overlong[1] + int(cuts.sum())) if cuts.any() else overlong

    def drop(self, count: int) -> None:
        """The first so many documents lie before the cursor's `start` from now on."""
        lines, self._table = self._table[:count], self._table[count:]
        self._stale.update(lines[:, _SOURCE].tolist())
        beyond = _tokens_given(lines) - lines[:, _COST]
        for source, tokens in zip(*(each[beyond != 0].tolist() for each in (lines[:, _SOURCE], beyond)), strict=True):
            if self._passes:
                key = self._passes[int(source)]
                self._added[key] = self._added.get(key, 0) + _plain(tokens)

    def uses(self) -> tuple[SourceUse, ...]:
        for source in self._stale if self._passes else ():
            key = cast(Sequence[str], self._passes)[int(source)]
            lines = self._table[self._table[:, _SOURCE] == source]
            self._uses[key] = _use(key, lines, self._added.get(key, 0))
            if self._uses[key] == SourceUse(key, 0, 0, Given(), True):
                del self._uses[key]
        self._stale.clear()
        return tuple(self._uses[key] for key in sorted(self._uses))


def _tokens_given(lines: np.ndarray) -> np.ndarray:
    """For `SourceUse.tokens`. A document's cost is its tokens if the two are equal, or if it is the rest of one."""
    given = lines[:, _GIVEN].clip(0)
    counts_tokens = (lines[:, _COST] == lines[:, _SIZE]) | (lines[:, _TRIM] > 0)
    return np.where(counts_tokens, given, lines[:, _COST] * (lines[:, _GIVEN] >= 0))


def _use(key: str, lines: np.ndarray, added: float) -> SourceUse:
    begun = np.flatnonzero(lines[:, _GIVEN] >= 0)
    if not len(begun):
        return SourceUse(key, 0, 0, Given(), True, 0, added)
    lines = lines[: begun[-1] + 1]
    numbers, is_whole = lines[:, _NUMBER].astype(np.int64), lines[:, _GIVEN] == lines[:, _LENGTH]
    waiting = numbers[~is_whole]
    # A row that never reached the pool was dropped on its way, and so counts as given.
    given = Given(int(numbers[-1]) + 1)
    if len(waiting):
        whole = np.ones(given.leading - waiting[0], bool)
        whole[waiting - waiting[0]] = False
        cut = lines[~is_whole & (lines[:, _GIVEN] > 0)]
        partly = tuple((int(number), int(trim + tokens)) for number, trim, tokens in cut[:, [_NUMBER, _TRIM, _GIVEN]])
        given = Given(int(waiting[0]), given_from(whole, {}).bits, partly)
    tokens, cost = _plain(_tokens_given(lines).sum()), _plain(lines[begun, _COST].sum())
    return SourceUse(key, int(is_whole.sum()), tokens, given, True, cost, added)


def _plain(number: float) -> float:
    return int(number) if number % 1 == 0 else float(number)
