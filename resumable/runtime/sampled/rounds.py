"""One rank's lane in one pass: it joins the sampler's cursors with the batches that were loaded for them."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from resumable.order.steps import BadRow, LaneBatch
from resumable.runtime.lane_group import Round
from resumable.runtime.sampled.fetching import BatchLoader, Fetched
from resumable.runtime.sampled.indices import IndexBatch, IndexPass
from resumable.runtime.sampled.workers import FetchingPool
from resumable.streams.rows.origins import BatchOrigins
from resumable.streams.rows.randomness import seeded
from resumable.support.diagnostics import Collector
from resumable.support.failures import Failure


class _Requested(NamedTuple):
    batch: IndexBatch
    rows: int
    cursor: str


class SampledLane:
    def __init__(self, lane: int, indices: IndexPass, collates_lists: bool) -> None:
        self._lane = lane
        self._indices = indices
        self._collates_lists = collates_lists
        self._requested: deque[_Requested] = deque()
        self._fetched: Iterator[Fetched] = iter(())
        self._failure: Failure | None = None  # of the sampler, which is raised after the batches before it
        self._collector = Collector()
        self._pool: FetchingPool | None = None
        self._has_ended = False
        with self._collector:
            try:
                indices.open()
            except Exception as error:
                self._failure = Failure(error)

    def load_here(self, fetcher: BatchLoader) -> None:
        self._fetched = self._loaded_here(fetcher)

    def load_in(self, pool: FetchingPool, announced_epoch: int | None, may_read_far: bool) -> None:
        self._pool = pool
        self._fetched = pool.start(self._batches(), announced_epoch, may_read_far)

    def next_round(self) -> Round:
        if self._has_ended:
            return Round([], [])
        bad_rows: list[BadRow] = []
        notices = []
        for fetched in self._fetched:
            batch, rows, cursor = self._requested.popleft()
            indices = list(batch.indices) if self._collates_lists else [batch.indices]
            notices += fetched.notices + self._collector.drain()
            if fetched.bad_rows:
                bad_rows += fetched.bad_rows.values()
                indices = [index for place, index in enumerate(indices) if place not in fetched.bad_rows]
                if not (rows := len(indices)):
                    continue
            origins = BatchOrigins(indices, None)
            self._has_ended = fetched.failure is not None
            made = LaneBatch(self._lane, rows, cursor, bad_rows, fetched.failure, (), b"", None, fetched.batch, origins)
            return Round([made], notices, {"reading": fetched.seconds})
        self._has_ended = True
        end = LaneBatch(self._lane, 0, self._indices.cursor(), bad_rows, self._failure)
        return Round([end], notices + self._collector.drain())

    def close(self) -> None:
        self._fetched = iter(())
        if self._pool:
            self._pool.close()

    def _loaded_here(self, fetcher: BatchLoader) -> Iterator[Fetched]:
        for batch in self._batches():
            with seeded(batch.key, shows_worker=True):
                fetched = fetcher.fetch(batch, self._collector)
            yield fetched

    def _batches(self) -> Iterator[IndexBatch]:
        while not self._failure:
            try:
                found = self._indices.next_batch()
            except Exception as error:
                self._failure = Failure(error)
                return
            if not found:
                return
            self._requested.append(_Requested(*found, self._indices.cursor()))
            yield found[0]
