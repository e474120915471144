"""Running the user's code on rows: seeded, and with a failure traced to its row."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from resumable.errors import ResumableError
from resumable.failures import Failure, locate
from resumable.order.chance import Key
from resumable.order.steps import BadRow, Position
from resumable.streams.randomness import seeded
from resumable.streams.retry import is_transient, retrying
from resumable.streams.rows import Rows

Result = TypeVar("Result")


class Guard:
    """One lane's allowance of bad rows. The loader holds the sum over all lanes to the same limit."""

    def __init__(self, max_bad_rows: int) -> None:
        self.max_bad_rows = max_bad_rows
        self._left = max_bad_rows

    def run(self, work: Callable[[Rows], Result], rows: Rows, key: Key | None, bad_rows: list[BadRow]) -> Result | None:
        """The result for the rows that do not raise, or None if all of them do."""
        while len(rows):
            try:
                return self._attempt(work, rows, key)
            except ResumableError:
                raise
            except Exception as caught:
                error = caught
            culprits = [] if is_transient(error) else self._culprits(work, rows, key, error)
            found = list(islice(culprits, self._left + 1))
            if not found:
                raise locate(error, f"in {rows.place()}")
            for position, error in found:
                place = rows[position : position + 1].place()
                locate(error, f"in {place}")
                if not self._left:
                    raise _over_limit(error, self.max_bad_rows)
                self._left -= 1
                bad_rows.append(BadRow(place, Failure(error)))
            rows = rows[np.delete(np.arange(len(rows)), [position for position, _ in found])]
        return None

    def _attempt(self, work: Callable[[Rows], Result], rows: Rows, key: Key | None) -> Result:
        def once() -> Result:
            # A function may change Python rows in place, and must not see its own changes on a second try.
            fresh = Rows.of(copy.deepcopy(rows.runs()), rows.places) if copies else rows
            with seeded(key):
                return work(fresh)

        exposed = any(isinstance(data, list) and not finisher for data, finisher in rows.parts)
        copies = exposed and self.max_bad_rows > 0
        try:
            return once()
        except Exception as error:
            if not is_transient(error) or (exposed and not copies):
                raise
        return retrying(once)

    def _culprits(
        self, work: Callable[[Rows], object], rows: Rows, key: Key | None, error: Exception, first: int = 0
    ) -> Iterator[tuple[int, Exception]]:
        """Halve rows that raise together until single rows do."""
        if len(rows) == 1:
            yield first, error
            return
        middle = len(rows) // 2
        for start, half in ((0, rows[:middle]), (middle, rows[middle:])):
            try:
                self._attempt(work, half, key)
            except Exception as caught:
                if isinstance(caught, ResumableError) or is_transient(caught):
                    raise
                yield from self._culprits(work, half, key, caught, first + start)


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
        f"That is one bad row more than max_bad_rows={limit} allows in an epoch. Mend it, or raise the limit."
        if limit
        else "To skip rows that raise, set max_bad_rows= on the ResumableDataset."
    )
    return error
