"""Lists of rows of similar cost, within a budget."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from resumable.order.packing import length_batches
from resumable.order.rng import Key, permutation
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import Stream, Traits
from resumable.streams.context import Context
from resumable.streams.holding.pool import Block, PlannedStream, PoolCursor, Pooling, list_row
from resumable.streams.rows.costs import Cost, cost_name, measured
from resumable.streams.rows.views import Rows
from resumable.support import diagnostics

LENGTH_POOL_BATCHES = 32  # part of the state format: a pool contains at least the budget of this many batches


@dataclass
class ByLength(Pooling):
    cost: Cost
    max_tokens: float

    @property
    def traits(self) -> Traits:
        return super().traits._replace(yields_lists=True)

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _LengthStream(self, context, PoolCursor.expect(cursor) or PoolCursor())

    def outline(self) -> list[Any]:
        return ["batch by length", cost_name(self.cost), self.max_tokens]


class _LengthStream(PlannedStream):
    plan: ByLength

    def read_block(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        rows, costs = measured(rows, self.plan.cost, self.context, key, counts_text=False)
        return Block(rows, costs, costs)

    def plan_pool(self, bad_rows: list[BadRow]) -> tuple[int, list[Any]]:
        costs, _ = self.fill(LENGTH_POOL_BATCHES * self.plan.max_tokens, bad_rows)
        batches = length_batches(costs, self.plan.max_tokens)
        key = (self.context.seed, *self.context.key("lengths", *self.place))
        return len(costs), [batches[place] for place in permutation(len(batches), key)]

    def make(self, planned: list[np.ndarray], bad_rows: list[BadRow]) -> Rows:
        made = []
        for batch in planned:
            if self.lengths[self.finished + batch[0]] > self.plan.max_tokens:
                diagnostics.warn(
                    f"Some rows are longer than max_tokens={self.plan.max_tokens}. Each comes in a batch of its "
                    "own, which is over the budget. Truncate them in a map, or raise max_tokens."
                )
            rows = self.rows[self.finished + batch]
            decoded, kept = self.context.services.bad_rows.run(Rows.decode, rows, None, bad_rows)
            if decoded:
                made.append(list_row(decoded, rows if kept is None else rows[kept]))
        return Rows.join(made)
