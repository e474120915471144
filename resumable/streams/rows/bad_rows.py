"""Running the user's code on rows: seeded, retried, and with a failure traced to its row."""

import copy
import os
import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from resumable import errors
from resumable.errors import InvalidRowError, ResumableError
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.saved import Position
from resumable.storage.retry import Retrier, is_transient
from resumable.streams.rows.origins import EXCLUDED, ShardNames
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.views import Rows
from resumable.support.failures import Failure, locate

Result = TypeVar("Result")

_OUR_FOLDER = os.path.dirname(errors.__file__) + os.sep


def blames_row(error: Exception) -> bool:
    """Whether an error can be a row's fault. Errors of the network or of `resumable` cannot."""
    if isinstance(error, ResumableError):
        return isinstance(error, InvalidRowError)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return not frame.f_code.co_filename.startswith(_OUR_FOLDER) and not is_transient(error)


class BadRowPolicy:
    """Skips one lane's bad rows up to a limit. The loader applies the same limit to the sum over all lanes."""

    def __init__(self, limit: int, names: ShardNames, retrier: Retrier) -> None:
        self.limit = self._left = limit
        self._names = names
        self._retrier = retrier

    def another(self, retrier: Retrier) -> "BadRowPolicy":
        return BadRowPolicy(self.limit, self._names, retrier)

    def run(
        self, work: Callable[[Rows], Result], rows: Rows, key: Key | None, bad_rows: list[BadRow]
    ) -> tuple[Result | None, np.ndarray | None]:
        """Run `work` on the rows, and skip those that raise.

        Returns the result, or None if no row is left. Also returns the places of the kept rows, or None if all are
        kept.
        """
        kept: np.ndarray | None = None
        while len(rows):
            try:
                return self.attempt(work, rows, key), kept
            except Exception as caught:
                error = caught
            if isinstance(error, ResumableError) and not blames_row(error):
                raise error
            found = (
                list(islice(self._failing_rows(work, rows, key, error), self._left + 1)) if blames_row(error) else []
            )
            if not found:
                raise locate(error, f"in {rows.place(self._names)}")
            for position, error in found:
                self.skip(rows[position : position + 1], error, bad_rows)
            others = np.delete(np.arange(len(rows)), [position for position, _ in found])
            rows = rows[others]
            kept = others if kept is None else kept[others]
        return None, kept

    def skip(self, row: Rows, error: Exception, bad_rows: list[BadRow]) -> None:
        """Skip one row that raised this error, or raise if skipping is not allowed."""
        place = row.place(self._names)
        if not blames_row(error):
            raise error if isinstance(error, ResumableError) else locate(error, f"in {place}")
        if row.origins[0, EXCLUDED]:
            return
        locate(error, f"in {place}")
        if not self._left:
            raise _over_limit(error, self.limit)
        self._left -= 1
        bad_rows.append(BadRow(place, Failure(error)))

    def attempt(self, work: Callable[[Rows], Result], rows: Rows, key: Key | None) -> Result:
        def once() -> Result:
            # A function may change Python rows in place, and must not see its own changes on a second try.
            fresh = Rows.of(copy.deepcopy(rows.runs()), rows.origins, rows.groups) if exposed and self.limit else rows
            with seeded(key):
                return work(fresh)

        exposed = any(isinstance(data, list) and not decoder for data, decoder in rows.parts)
        return once() if exposed and not self.limit else self._retrier.call(once)

    def _failing_rows(
        self, work: Callable[[Rows], object], rows: Rows, key: Key | None, error: Exception, first: int = 0
    ) -> Iterator[tuple[int, Exception]]:
        """Find the rows that raise, by bisection. Return them with their indices and errors."""
        if len(rows) == 1:
            yield first, error
            return
        middle = len(rows) // 2
        for start, half in ((0, rows[:middle]), (middle, rows[middle:])):
            try:
                self.attempt(work, half, key)
            except Exception as caught:
                if not blames_row(caught):
                    raise
                yield from self._failing_rows(work, half, key, caught, first + start)


def admit(bad_row: BadRow, position: Position, limit: int, warn: Callable[[str], None]) -> Position:
    """Count a skipped row against the epoch's limit."""
    error = bad_row.failure.error
    if position.bad_rows >= limit:
        raise _over_limit(error, limit)
    warn(
        f"Skipped bad row {position.bad_rows + 1} of at most {limit} in epoch {position.epoch}. "
        f"{type(error).__name__} in {bad_row.place}: {str(error).removesuffix(f' (in {bad_row.place})')!r}"
    )
    return position.with_bad_row(bad_row)


def _over_limit(error: Exception, limit: int) -> Exception:
    error.add_note(
        f"That is one bad row more than max_bad_rows={limit} allows in an epoch. Fix it, or raise the limit."
        if limit
        else "To skip rows that raise, set max_bad_rows= on the ResumableDataset."
    )
    return error
