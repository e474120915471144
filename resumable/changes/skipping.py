"""Leaves out the rows that were trained on before a change."""

from dataclasses import dataclass

import numpy as np

from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, rewind
from resumable.state.given import Given, combine, divide, flags
from resumable.streams.base import Stream
from resumable.streams.context import Context
from resumable.streams.holding.blocks import Opener
from resumable.streams.rows import checks
from resumable.streams.rows.origins import TRIM, row_mark
from resumable.streams.rows.views import NO_ROWS, Rows

MOST_GIVEN = 1 << 26


@dataclass
class SkipCursor(Cursor, tag="k"):
    given: Given  # of the rows that follow `at`
    at: Cursor | None = None

    def rewound(self) -> tuple[Cursor, int]:
        at, rows = rewind(self.at)
        return SkipCursor(Given(), at), rows + int(flags(self.given).sum()) + len(self.given.partly)


class SkipStream(Stream):
    """Drops the rows that were consumed before a change. On restore, it reads up to the last of them at once."""

    def __init__(self, opener: Opener, context: Context, at: SkipCursor) -> None:
        require(max([at.given.leading, *(row for row, _ in at.given.partly)]) < MOST_GIVEN, "the rows already consumed")
        self._given = at.given
        self._start = at.at
        self._context = context
        self.inner = opener(context, at.at)
        if at.at is None and context.reading.handed:  # what was handed over is kept nowhere else from here on
            self._start = self.inner.cursor()
        self._rest: Rows | None = None if at.given != Given() else NO_ROWS
        self._taken = 0
        self.beyond = Given()  # what is yielded of the rows that follow this stream's end

    def restore(self) -> None:
        if self._rest is not None:
            return
        whole = flags(self._given)
        rows = self.inner.take(len(whole), [])  # their bad rows were reported before the change
        self._given, self.beyond = divide(self._given, len(rows))
        if self._given.last and self._given.last != row_mark(rows.origins[-1]):
            checks.found_other_rows(self._context)
        trims = rows.origins[:, TRIM].copy()
        for row, tokens in self._given.partly:
            trims[row] = tokens
        self._rest = rows.with_column(TRIM, trims)[np.flatnonzero(~whole[: len(rows)])]

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        if not self._rest:
            return self.inner.take(count, bad_rows)
        rows = self._rest[:count]
        self._rest = self._rest[count:]
        self._taken += len(rows)
        return rows if len(rows) == count else Rows.join([rows, self.inner.take(count - len(rows), bad_rows)])

    def cursor(self, by_value: bool = False) -> SkipCursor:
        if self._rest is None or len(self._rest):
            return SkipCursor(combine(self._given, Given(self._taken)), self._start)
        return SkipCursor(Given(), self.inner.cursor(by_value))
