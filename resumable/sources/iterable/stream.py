"""One lane's rows of the user's `IterableDataset`, and how it gets back to a saved position.

A dataset without a state of its own is replayed from its start. One with `state_dict` and `load_state_dict` is restored
from an *anchor*: its state at the position itself, or one row before if it uses the global RNGs as it goes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from resumable.errors import ResumableError, require
from resumable.order.steps import BadRow
from resumable.sources.base import announce_epoch
from resumable.sources.iterable.checks import CHECKED_ROWS, LastRows, digest_if_distinct, last_rows, require_same_rows
from resumable.sources.iterable.workers import LaneWorker, Role
from resumable.state.cursors import Cursor
from resumable.streams.base import Stream
from resumable.streams.context import Context
from resumable.streams.rows.origins import COLUMNS, ROW, SHARD, SPAN
from resumable.streams.rows.randomness import RngStates
from resumable.streams.rows.snapshot import NotPlainError, as_text, from_text, has_state
from resumable.streams.rows.views import NO_ROWS, Rows, detached
from resumable.support import diagnostics
from resumable.support.failures import locate

SECONDS_BETWEEN_REPORTS = 10.0


class Anchor(NamedTuple):
    row: int = 0
    state: str = ""  # of the dataset and of its iterator, encoded; empty for the dataset's start
    rngs: str = ""  # the states of the global RNGs that it uses, encoded


@dataclass
class ClassCursor(Cursor, tag="i"):
    rows: int = 0
    ended: bool = False
    first: int = 0  # a digest of the lane's first rows, if those differ from each other
    last: LastRows | None = None  # for a position past the anchor
    anchor: Anchor | None = None
    rngs: str = ""  # as in `Anchor`, at the position
    later_state: str = ""  # as in `Anchor`, at the position, if that is past the anchor

    @property
    def state(self) -> str:
        return self.later_state or (self.anchor.state if self.anchor else "")


class ClassStream(Stream):
    def __init__(
        self, make_worker: Callable[[], LaneWorker], role: Role, shard: int, context: Context, at: ClassCursor
    ) -> None:
        require(not at.anchor or at.anchor.row <= at.rows, "the row of a dataset's own state")
        self._make_worker = make_worker
        self._role = role
        self._shard = shard
        self._context = context
        self._at = at
        self._worker: LaneWorker | None = None
        self._iterator: Iterator[Any] = iter(())
        self._rows: Iterator[Any] = self._iterator  # this lane's part of it
        self._count = 0  # the rows taken from that
        self._saves_state = False
        self._rngs_after_first_row: RngStates | None = None
        self._rngs_in_use = set(from_text(at.rngs)) if at.rngs else set()
        self._first_rows: list[Any] | None = None if at.rows else []

    def children(self) -> list[Stream]:
        return []

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._at

    def restore(self) -> None:
        if self._at.rows and not self._at.ended:
            self._started()

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        if self._at.ended or not count:
            return NO_ROWS
        worker = self._started()
        with self._context.services.profile.of("reading"), worker.running(self._rngs):
            rows = self._take(count, worker.dataset)
        origins = np.zeros((len(rows), COLUMNS), np.int64)
        origins[:, SHARD] = self._shard
        origins[:, ROW] = np.arange(self._count - len(rows), self._count)
        origins[:, SPAN] = 1
        return Rows.of([rows], origins)

    def _take(self, count: int, dataset: Any) -> list[Any]:
        anchor = self._at.anchor
        if self._rngs_in_use and self._saves_state:
            rows = self._next(count - 1)
            anchor = self._anchor(dataset, self._encoded(RngStates.current()))
            rows += self._next(1)
        else:
            rows = self._next(count)
        self._rngs = RngStates.current()
        ended = len(rows) < count
        if self._saves_state and self._rngs_after_first_row:
            self._rngs_in_use |= self._rngs.differing(self._rngs_after_first_row)
        state = self._anchor(dataset) if self._saves_state else None
        # One row does not show whether the dataset uses the global RNGs as it iterates.
        if ended or (self._count > 1 and not self._rngs_in_use):
            anchor = state
        replayed = self._count - (anchor.row if anchor else 0)
        last = last_rows(rows[-replayed:]) if replayed and rows and self._context.verifies else None
        rngs = self._encoded(self._rngs) if anchor else ""
        later = state.state if state and state is not anchor else ""
        self._at = ClassCursor(self._count, ended, self._first_digest(rows), last, anchor, rngs, later)
        return rows

    def _next(self, count: int) -> list[Any]:
        rows: list[Any] = []
        consumer = self._context.consumer
        is_kept = consumer.in_mixture or consumer.verdicts is not None  # the class may fill the same object again
        source = map(detached, self._rows) if is_kept else self._rows
        try:
            if count and self._saves_state and not self._rngs_after_first_row:
                rows.extend(islice(source, 1))
                self._rngs_after_first_row = RngStates.current()
                count = count if rows else 0
            rows.extend(islice(source, count - len(rows)))
        except Exception as error:
            if not isinstance(error, ResumableError):
                locate(error, f"in row {self._count + len(rows)} of lane {self._context.lane}")
            raise
        if len(rows) < count:
            self._rows = iter(())  # an iterator may start again once it has ended
        self._count += len(rows)
        return rows

    def _first_digest(self, rows: list[Any]) -> int:
        if self._first_rows is None:
            return self._at.first
        self._first_rows += rows
        if len(self._first_rows) < 2:
            return 0
        first = self._first_rows
        self._first_rows = None
        return digest_if_distinct(first)

    def _anchor(self, dataset: Any, rngs: str = "") -> Anchor | None:
        parts: tuple[Any, Any] = dataset, None if self._iterator is dataset else self._iterator
        states = [part.state_dict() if has_state(part) else None for part in parts]
        try:
            return Anchor(self._count, as_text(states), rngs)
        except NotPlainError as error:
            diagnostics.warn(
                f"The state_dict() of {type(dataset).__name__} contains a {error}, which a checkpoint cannot store "
                "safely, so a resume replays the epoch. Return only numbers, strings, containers, arrays and tensors."
            )
            self._saves_state = False
            return None

    def _encoded(self, rngs: RngStates) -> str:
        return as_text({name: getattr(rngs, name) for name in sorted(self._rngs_in_use)}) if self._rngs_in_use else ""

    def _started(self) -> LaneWorker:
        """Return the lane's worker, with its iterator advanced to the cursor."""
        if self._worker:
            return self._worker
        context = self._context
        worker = self._make_worker()
        first_rngs = worker.first_rngs(context)
        anchor = self._at.anchor or Anchor()
        with context.services.profile.of("replaying"), worker.running(first_rngs):
            if anchor.rngs:
                first_rngs._replace(**from_text(anchor.rngs)).restore()
            rows = self._replay(worker.dataset, anchor)
            if self._at.rngs:
                saved = RngStates.current()._replace(**from_text(self._at.rngs))
                if anchor.rngs and saved.differing(RngStates.current()):
                    # Its `__iter__` also uses them as it starts, as to shuffle its files, and needs their first states.
                    first_rngs.restore()
                    rows = self._replay(worker.dataset, anchor)
                    saved = RngStates.current()._replace(**from_text(self._at.rngs))
                saved.restore()
            self._rngs = RngStates.current()
        require_same_rows(self._at.last, rows, self._count == self._at.rows, type(worker.dataset).__name__, context)
        self._worker = worker
        return worker

    def _replay(self, dataset: Any, anchor: Anchor) -> list[Any]:
        """Start the dataset at the anchor, and read up to the cursor. Returns the first and last few rows."""
        own_state, iterator_state = from_text(anchor.state) if anchor.state else (None, None)
        if own_state is not None and not anchor.row:  # it is the state in which the previous epoch ended
            dataset.load_state_dict(own_state)
        # A persistent worker's copy misses the script's own calls, and a resumed job's would not.
        if self._context.reading.layout.sets_epochs or self._role.is_persistent:
            announce_epoch([dataset], self._context.epoch)
        if own_state is not None and anchor.row:
            dataset.load_state_dict(own_state)
        if not anchor.state and not self._at.rows and has_state(dataset):
            # Without workers, the object itself has moved on by the time that it is replayed.
            self._at.anchor = self._anchor(dataset)
        self._iterator = iterator = iter(dataset)
        if iterator_state is not None:
            iterator.load_state_dict(iterator_state)
        self._rows = islice(iterator, self._role.part, None, self._role.parts) if self._role.parts > 1 else iterator
        self._saves_state = self._role.parts == 1 and (has_state(dataset) or has_state(iterator))
        self._count = anchor.row
        wanted = self._at.rows
        rows = self._next(min(CHECKED_ROWS, wanted - self._count))
        reported_at = monotonic()
        for _ in islice(self._rows, max(0, wanted - CHECKED_ROWS - self._count)):
            self._count += 1
            if monotonic() - reported_at > SECONDS_BETWEEN_REPORTS and not self._context.lane:
                diagnostics.log(f"Replaying {type(dataset).__name__}: {self._count:,} of {wanted:,} rows of lane 0.")
                reported_at = monotonic()
        return rows + self._next(min(CHECKED_ROWS, wanted - self._count))
