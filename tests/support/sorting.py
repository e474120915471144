"""A stage that sorts each block of rows. architecture.md shows this file from its first class on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from resumable.streams.holding.pool import Block, PlannedStream, PoolCursor, Pooling
from resumable.streams.rows.columns import decoded_rows, decoded_singly
from resumable.transforms.packing import regrouped


@dataclass
class Sorted(Pooling):
    key: Callable
    size: int

    def open(self, context, cursor):
        return SortedStream(self, context, PoolCursor.expect(cursor) or PoolCursor())

    def outline(self):
        return ["sort", self.size]


class SortedStream(PlannedStream):
    def read_block(self, rows, key, bad_rows):
        values = self.context.services.bad_rows.attempt(decoded_singly, rows, key)
        return Block(decoded_rows(values, rows), [self.plan.key(row) for row in values], [1] * len(rows))

    def plan_pool(self, bad_rows):
        lengths, _ = self.fill(1, bad_rows, wanted=self.plan.size)
        wanted = sorted(np.flatnonzero(lengths), key=lambda place: self.documents[self.finished + place])
        return len(lengths), [np.array([place]) for place in wanted]

    def make(self, planned, bad_rows):
        return self.rows[self.finished + np.array(planned, int).reshape(-1)]


def sort_blocks(source, key, size):
    return regrouped(source, lambda inner: Sorted(inner, key, size), f"sort_blocks({size})")
