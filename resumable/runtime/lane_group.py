"""Runs a group of lanes in the current process, which is a worker or the training process."""

from collections.abc import Mapping
from time import perf_counter
from typing import NamedTuple

from resumable.order.steps import LaneBatch
from resumable.state.layout import Layout
from resumable.streams.context import Ending
from resumable.streams.lane import Batching, Lane, PipelineSpec
from resumable.support.diagnostics import Collector, Notice
from resumable.support.failures import Failure

SECONDS_BETWEEN_PROFILES = 0.005


class Seconds(dict[str, float]):
    """The seconds spent in each stage, by the stage's name."""

    def add(self, more: Mapping[str, float] | None) -> None:
        for name, seconds in (more or {}).items():
            self[name] = self.get(name, 0.0) + seconds


class LaneStart(NamedTuple):
    lane: int
    cursor: str = ""
    buffers: tuple[bytes, ...] = ()


class Task(NamedTuple):
    """The lanes that one process is to run, and where they start."""

    layout: Layout
    epoch: int
    lanes: int
    ending: Ending
    starts: list[LaneStart]
    sampling_lane: int = 0  # the one that samples the sources for its rank
    has_other_ranks: bool = False


class Round(NamedTuple):
    """One batch from each unfinished lane, and the warnings that were raised while making them."""

    batches: list[LaneBatch]
    notices: list[Notice]
    seconds: dict[str, float] | None = None  # by stage, since the last round that had any
    weight_requests: int = 0  # see `WeightRequests`
    cursor_deltas: dict[int, bytes] | None = None  # by lane, between ranks: see `CursorDeltas`

    @classmethod
    def join(cls, parts: list["Round"]) -> "Round":
        seconds = Seconds()
        for part in parts:
            seconds.add(part.seconds)
        requests = min(part.weight_requests for part in parts)
        batches = [batch for part in parts for batch in part.batches]
        return cls(batches, [notice for part in parts for notice in part.notices], dict(seconds) or None, requests)


class LaneGroup:
    def __init__(self, spec: PipelineSpec, batching: Batching, task: Task) -> None:
        self._collector = Collector()
        self._popped_at = 0.0
        self._batch_size = batching.size or 1
        self._lanes: dict[int, Lane] = {}
        for lane, cursor, buffers in task.starts:
            context = spec.context(task.layout, task.epoch, lane, task.lanes, task.ending)
            context.services.is_only_lane = len(task.starts) == 1
            context.services.sampling.samples_sources = lane == task.sampling_lane
            context.services.sampling.compares_ranks = task.has_other_ranks
            self._lanes[lane] = Lane(spec.plan, context, cursor, buffers)
        self._live = {number: lane.batches(batching) for number, lane in self._lanes.items()}

    @property
    def finished(self) -> bool:
        return not self._live

    def set_queue_rounds(self, rounds: int) -> None:
        for lane in self._lanes.values():
            lane.set_queue_rows(rounds * self._batch_size)

    def next_round(self) -> Round:
        made = []
        with self._collector:
            for lane, batches in list(self._live.items()):
                try:
                    made.append(next(batches))
                except Exception as error:
                    made.append(LaneBatch(lane, 0, "", failure=Failure(error)))
                if not made[-1].rows:
                    self._live.pop(lane).close()
        return Round(made, self._collector.drain(), self._pop_seconds())

    def _pop_seconds(self) -> dict[str, float] | None:
        """Return the profile since the last call, or None if that call was recent.

        Profiling costs more than a fast round.
        """
        if self._live and perf_counter() - self._popped_at < SECONDS_BETWEEN_PROFILES:
            return None
        self._popped_at = perf_counter()
        seconds = Seconds()
        for lane in self._lanes.values():
            seconds.add(lane.profile.pop_seconds())
        return dict(seconds)

    def close(self) -> None:
        while self._live:
            self._live.popitem()[1].close()
