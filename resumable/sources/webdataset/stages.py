"""Runs webdataset's own row-wise stages, and its `batched` and `with_epoch`, in a lane."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from resumable.order.steps import BadRow
from resumable.sources.webdataset.shards import Stage
from resumable.state.cursors import Cursor
from resumable.streams.base import PassingOn, Stream, Traits, Wrapping
from resumable.streams.context import Context
from resumable.streams.rows.columns import decoded_rows
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.views import Rows
from resumable.streams.stages.dropping import take_kept
from resumable.streams.stages.rowwise import RowCursor


@dataclass
class WebStages(PassingOn, is_stateless=True):
    """Stages that yield at most one row for each `rows_in` rows, and remember nothing."""

    stages: Sequence[Stage]
    number: int  # tells its random values from those of the stages before it
    rows_in: int = 1

    @property
    def traits(self) -> Traits:
        return super().traits._replace(loads_late=True)

    def count(self, assignment: int, lanes: int) -> int | None:
        return None

    def outline(self) -> list[Any]:
        return ["webdataset", self.rows_in]

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _StagesStream(self, context, RowCursor.expect(cursor) or RowCursor())


class _StagesStream(Stream):
    def __init__(self, plan: WebStages, context: Context, at: RowCursor) -> None:
        self._plan = plan
        self._context = context
        self._seen = at.seen
        self._key = (context.seed, *context.key("webdataset", plan.number))
        self._place = 0  # of the last row that the stages have read
        self.inner = plan.inner.open(context, at.at)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        return take_kept(partial(self._take, bad_rows), count, self.inner, self._context.lanes)

    def cursor(self, by_value: bool = False) -> Cursor:
        return RowCursor(self._seen, self.inner.cursor(by_value))

    def _take(self, bad_rows: list[BadRow], count: int) -> tuple[Rows, int]:
        services = self._context.services
        rows = self.inner.take(count * self._plan.rows_in, bad_rows)
        waiting = enumerate(rows.decode() if len(rows) else [])
        places = []
        results = []
        with services.profile.of("webdataset stages"), seeded((*self._key, self._seen)):
            while True:
                try:
                    for result in self._run(waiting):
                        places.append(self._place)
                        results.append(result)
                    break
                except Exception as error:
                    services.bad_rows.skip(rows[self._place : self._place + 1], error, bad_rows)
        self._seen += len(rows)
        return decoded_rows(results, rows[np.array(places, int)]), len(rows) // self._plan.rows_in

    def _run(self, waiting: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        rows = self._noting_places(waiting)
        for stage in self._plan.stages:
            rows = stage(rows)
        return rows

    def _noting_places(self, waiting: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        for place, row in waiting:
            self._place = place
            yield dict(row) if type(row) is dict else row  # a stage may change it in place


@dataclass
class LaneLimit(Wrapping):
    """Implements `with_epoch`. Each lane acts as one worker, and yields `rows` rows in an epoch."""

    rows: int

    @property
    def traits(self) -> Traits:
        return super().traits._replace(maybe_endless=False, lane_state="with_epoch")

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.rows if self.inner.traits.maybe_endless else None

    def outline(self) -> list[Any]:
        return ["with_epoch", self.rows]

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _LimitedStream(self, context, RowCursor.expect(cursor) or RowCursor())


class _LimitedStream(Stream):
    def __init__(self, plan: LaneLimit, context: Context, at: RowCursor) -> None:
        self._limit = plan.rows
        self._seen = at.seen
        self.inner = plan.inner.open(context, at.at)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        rows = self.inner.take(min(count, self._limit - self._seen), bad_rows)
        self._seen += len(rows)
        return rows

    def cursor(self, by_value: bool = False) -> Cursor:
        return RowCursor(self._seen, self.inner.cursor(by_value))
