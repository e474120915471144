"""The totals behind `loader.metrics()`, kept up to date without parsing every lane's cursor."""

from collections.abc import Iterable

import numpy as np

from resumable.order.steps import LaneBatch
from resumable.state.metrics import lane_views, summed_totals
from resumable.state.saved import Position, WrittenLayout


class RunningTotals:
    """Caches each lane's totals together with the cursor that they belong to.

    In a large job, each lane reports its totals with every batch. Any other cursor is parsed when it is first needed.
    """

    def __init__(self) -> None:
        self._layout: WrittenLayout | None = None
        self._by_lane: dict[int, tuple[str, bytes]] = {}

    def record(self, layout: WrittenLayout, batches: Iterable[LaneBatch]) -> None:
        """Store the totals that these batches of one step have reported."""
        by_lane = self._cache_for(layout)
        for batch in batches:
            by_lane[batch.lane] = batch.cursor, batch.totals

    def at(self, position: Position) -> np.ndarray:
        """Return the sum over all lanes at this position."""
        layout = position.layout.value
        by_lane = self._cache_for(position.layout)
        unstarted = summed_totals(layout, lane_views(layout, [""]))
        found = []
        for lane, cursor in enumerate(position.cursors):
            if not cursor:
                continue
            known_cursor, totals = by_lane.get(lane, (None, b""))
            if not totals or known_cursor != cursor:
                totals = summed_totals(layout, lane_views(layout, [cursor])).tobytes()
                by_lane[lane] = cursor, totals
            found.append(totals)
        total: np.ndarray = np.frombuffer(b"".join(found)).reshape(-1, len(unstarted)).sum(axis=0)
        total += unstarted * position.cursors.count("")
        return total

    def _cache_for(self, layout: WrittenLayout) -> dict[int, tuple[str, bytes]]:
        if layout is not self._layout:
            self._layout = layout
            self._by_lane = {}
        return self._by_lane
