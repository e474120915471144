"""The types of an estimate, and placeholder plans that let a node run on a sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resumable.errors import ResumableError
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import Plan, Stream
from resumable.streams.context import Context
from resumable.streams.rows.columns import ALREADY_DECODED
from resumable.streams.rows.origins import COLUMNS
from resumable.streams.rows.views import Rows
from resumable.streams.shards.piece import PieceCursor

PASS_POINTS = np.linspace(0, 1, 257)  # the shares of an epoch at which a source's passes are noted


class NoLengthError(ResumableError):
    """An epoch has no end, or none that can be told without reading it."""


class Portion(NamedTuple):
    """One kind of rows among those of a plan, such as those of one member of a mixture."""

    rows: np.ndarray  # by lane
    sample: Callable[[], Rows]  # it reads only when it is called


class Expected(NamedTuple):
    """The rows that a plan yields in one epoch."""

    portions: list[Portion]
    exact: bool
    # A plan that yields as many rows in each lane without reading any, where there is one.
    stand_in: Plan | None = None
    passes: dict[str, np.ndarray] | None = None  # over each member of the outermost mixture, at `PASS_POINTS`
    amount: float = 0  # what that mixture yields, as it counts
    shares: dict[str, float] | None = None  # of that amount, by member

    @property
    def rows(self) -> np.ndarray:
        return sum((portion.rows for portion in self.portions[1:]), self.portions[0].rows)


@dataclass
class Sampled(Plan):
    """Yields these rows, in every lane."""

    rows: Rows

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _SampledStream(self.rows)


@dataclass
class _SampledStream(Stream):
    rest: Rows

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        rows = self.rest[:count]
        self.rest = self.rest[count:]
        return rows.without_unused_parts()

    def cursor(self, by_value: bool = False) -> None:
        return None

    def children(self) -> list[Stream]:
        return []


@dataclass
class Counted(Plan):
    """Yields a fixed number of blank rows for each lane's assignment."""

    rows: np.ndarray

    def count(self, assignment: int, lanes: int) -> int | None:
        return int(self.rows[assignment])

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        at = PieceCursor.expect(cursor) or PieceCursor(0)
        return _CountedStream(at.row, int(self.rows[context.assignment]))


@dataclass
class _CountedStream(Stream):
    taken: int
    size: int

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        count = min(count, self.size - self.taken)
        self.taken += count
        return Rows.of([np.zeros(count, int)], np.zeros((count, COLUMNS), np.int64)).decoded_by(ALREADY_DECODED)

    def cursor(self, by_value: bool = False) -> Cursor:
        return PieceCursor(self.taken)

    def children(self) -> list[Stream]:
        return []
