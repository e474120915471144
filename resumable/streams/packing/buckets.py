"""Lists of rows that have the same key."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from resumable.errors import InvalidRowError
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.given import Given, flags, given_from
from resumable.streams.base import Stream, Traits
from resumable.streams.context import Context
from resumable.streams.holding.pool import Block, PoolCursor, Pooling, PoolStream, list_row
from resumable.streams.profile import name_of_function
from resumable.streams.rows.columns import decoded_singly
from resumable.streams.rows.origins import LABEL
from resumable.streams.rows.views import Rows

# Both are part of the state format. A row waits for the larger of these numbers of later rows.
LONGEST_WAIT_IN_ROWS = 4096
LONGEST_WAIT_IN_LISTS = 128


@dataclass
class Bucketed(Pooling):
    key: Callable[[Any], Hashable]
    batch_size: int

    @property
    def traits(self) -> Traits:
        return super().traits._replace(yields_lists=True)

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _BucketStream(self, context, PoolCursor.expect(cursor) or PoolCursor())

    def outline(self) -> list[Any]:
        return ["bucket", self.batch_size]


class _Keyed(NamedTuple):
    key: Hashable
    row: Any


class _BucketStream(PoolStream):
    """Puts each document into the bucket of its key.

    The cursor's `given` counts the documents after the finished ones that have been put into a bucket.
    """

    plan: Bucketed

    def __init__(self, plan: Bucketed, context: Context, at: PoolCursor) -> None:
        super().__init__(plan, context, at)
        self._name = name_of_function(plan.key)
        self._longest_wait = max(LONGEST_WAIT_IN_ROWS, LONGEST_WAIT_IN_LISTS * plan.batch_size)
        self._buckets: dict[Hashable, list[int]] = {}  # the one that has waited longest comes first

    def read_block(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        numbered = rows.with_column(LABEL, np.arange(len(rows)))
        keyed = self.context.services.bad_rows.run(self._keyed, numbered, key, bad_rows)[0] or {}
        documents = [keyed.get(place) for place in range(len(rows))]
        # Only the waiting rows are kept, so yielded rows take no memory.
        places = Rows.of([range(len(rows))], rows.origins, rows.groups)
        return Block(places, documents, [int(document is not None) for document in documents])

    def restore(self) -> None:
        super().restore()
        self.given = min(self.given, len(self.lengths) - self.finished)
        listed = flags(self.opened_at.listed or Given())
        for place in range(self.given):
            if place < len(listed) and listed[place]:
                self._release([self.finished + place])
            else:
                self._put(self.finished + place)

    def regroup(self, count: int, bad_rows: list[BadRow]) -> Rows:
        made: list[Rows] = []
        while len(made) < count and (documents := self._next_list(bad_rows)):
            made.append(
                list_row([self.documents[document].row for document in documents], self.rows[np.array(documents)])
            )
            self._release(documents)
            self._finish_leading()
        self._finish_leading()
        return Rows.join(made)

    def cursor(self, by_value: bool = False) -> PoolCursor:
        cursor = super().cursor()
        if self._buckets:
            listed = np.ones(self.given, bool)
            listed[[item - self.finished for waiting in self._buckets.values() for item in waiting]] = False
            cursor.listed = given_from(listed, {})
        return cursor

    def _keyed(self, rows: Rows) -> dict[int, _Keyed]:
        values = decoded_singly(rows)
        places = rows.origins[:, LABEL].tolist()
        with self.context.services.profile.of(self._name):
            return {
                place: _Keyed(_comparable(self.plan.key(row)), row) for place, row in zip(places, values, strict=True)
            }

    def _next_list(self, bad_rows: list[BadRow]) -> list[int]:
        """Return a bucket that is full or has waited too long, or any at the end. It is empty when none is left."""
        while True:
            document = self.finished + self.given
            oldest = next(iter(self._buckets), None)
            is_overdue = bool(self._buckets) and document - self._buckets[oldest][0] >= self._longest_wait
            if is_overdue or (document == len(self.lengths) and not self.load(bad_rows)):
                return self._pop(oldest) if self._buckets else []
            self.given += 1
            if self._put(document) >= self.plan.batch_size:
                return self._pop(self.documents[document].key)

    def _put(self, document: int) -> int:
        """Put a document into its bucket, and return the bucket's new size."""
        if not self.lengths[document]:
            return 0
        waiting = self._buckets.setdefault(self.documents[document].key, [])
        waiting.append(document)
        return len(waiting)

    def _pop(self, key: Hashable) -> list[int]:
        waiting = self._buckets.pop(key)
        size = self.plan.batch_size
        if len(waiting) > size:  # the user's keys have changed since the state was saved
            self._buckets = dict(
                sorted([*self._buckets.items(), (key, waiting[size:])], key=lambda bucket: bucket[1][0])
            )
        return waiting[:size]

    def _release(self, documents: list[int]) -> None:
        self.note_yielded(documents)
        for document in documents:
            self.documents[document] = None

    def _finish_leading(self) -> None:
        """Finish the documents before the one that has waited longest."""
        count = next(iter(self._buckets.values()))[0] - self.finished if self._buckets else self.given
        self.given -= count
        if dropped := self.finish(count):
            self._buckets = {key: [item - dropped for item in waiting] for key, waiting in self._buckets.items()}


def _comparable(key: Any) -> Hashable:
    """Convert a key to a hashable value. Tensors hash by identity, and lists and arrays do not hash."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, list | tuple):
        return tuple(map(_comparable, key))
    if not isinstance(key, Hashable):
        raise InvalidRowError(f"A bucket's key must be a number, a string or a tuple of those, not {key!r:.40}.")
    return key
