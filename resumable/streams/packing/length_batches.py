"""Lists of rows of similar cost, within a budget."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from resumable.order.packing import length_batches
from resumable.order.rng import Key, permutation
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import Stream
from resumable.streams.context import Context
from resumable.streams.packing.pool import Block, PlannedStream, PoolCursor, Pooling, list_row
from resumable.streams.rows.costs import Cost, cost_name, measured
from resumable.streams.rows.views import Rows
from resumable.support import diagnostics

LENGTH_POOL_BATCHES = 32  # part of the state format: a pool holds at least the budget of so many


@dataclass
class ByLength(Pooling):
    cost: Cost
    max_tokens: float

    gives_lists = True

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _LengthStream(self, context, PoolCursor.expect(cursor) or PoolCursor())

    def outline(self) -> list[Any]:
        return ["batch by length", cost_name(self.cost), self.max_tokens]


class _LengthStream(PlannedStream):
    def __init__(self, plan: ByLength, context: Context, at: PoolCursor) -> None:
        super().__init__(plan, context, at)
        self._plan = plan

    def read_block(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        rows, costs = measured(rows, self._plan.cost, self.context, key, counts_text=False)
        return Block(rows, costs, costs)

    def plan_pool(self, bad_rows: list[BadRow]) -> tuple[int, list[Any]]:
        costs, _ = self.fill(LENGTH_POOL_BATCHES * self._plan.max_tokens, bad_rows)
        batches = length_batches(costs, self._plan.max_tokens)
        key = (self.context.seed, *self.context.key("lengths", *self.place))
        return len(costs), [batches[place] for place in permutation(len(batches), key)]

    def note_planned_given(self, planned: list[np.ndarray]) -> None:
        self.note_given([self.finished + row for batch in planned for row in batch.tolist()])

    def make(self, planned: list[np.ndarray], bad_rows: list[BadRow]) -> Rows:
        made = []
        for batch in planned:
            if self.lengths[self.finished + batch[0]] > self._plan.max_tokens:
                diagnostics.warn(
                    f"Some rows are longer than max_tokens={self._plan.max_tokens}. Each comes in a batch of its "
                    "own, which is over the budget. Truncate them in a map, or raise max_tokens."
                )
            rows = self.rows[self.finished + batch]
            decoded, kept = self.context.services.bad_rows.run(Rows.decode, rows, None, bad_rows)
            if decoded:
                made.append(list_row(decoded, rows if kept is None else rows[kept]))
        return Rows.join(made)
