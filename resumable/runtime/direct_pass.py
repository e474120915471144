"""Iterating a `ResumableDataset` without a `ResumableDataLoader`."""

import os

from resumable.order.steps import BadRow
from resumable.state.saved import State
from resumable.streams.lane import Lane, PipelineSpec
from resumable.streams.rows.bad_rows import admit
from resumable.support import diagnostics


class DirectPass:
    """One pass of a dataset that is iterated directly, or by another library's loader."""

    def __init__(self, spec: PipelineSpec, start: State) -> None:
        self.pid = os.getpid()
        self._start = start
        self._position = start.position
        self._limit = spec.max_bad_rows
        position = start.position
        (cursor,) = position.cursors or ("",)
        (buffers,) = position.buffers or ((),)
        context = spec.context(position.layout.value, position.epoch, start.lane or 0, start.lanes, "warn")
        self.lane = Lane(spec.plan, context, cursor, buffers)
        self._earlier_rows = position.rows - self.lane.rows  # those before a change

    def report(self, bad_row: BadRow) -> None:
        self._position = admit(bad_row, self._position, self._limit, diagnostics.warn)

    def state(self) -> State:
        cursor, buffers = self.lane.cursor()
        rows = self._earlier_rows + self.lane.rows
        return self._start._replace(position=self._position._replace(rows=rows, cursors=(cursor,), buffers=(buffers,)))
