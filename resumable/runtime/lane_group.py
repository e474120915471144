"""Runs some lanes, in whichever process it is made."""

from collections.abc import Mapping
from typing import NamedTuple

from resumable.diagnostics import Collector, Notice
from resumable.failures import Failure
from resumable.order.steps import LaneBatch
from resumable.state.layout import Layout
from resumable.streams.context import Ending
from resumable.streams.lane import Batching, Lane, PipelineSpec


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


class Round(NamedTuple):
    """One batch from each live lane, and the warnings that making them raised."""

    batches: list[LaneBatch]
    notices: list[Notice]

    @classmethod
    def join(cls, parts: list["Round"]) -> "Round":
        return cls([each for part in parts for each in part.batches], [each for part in parts for each in part.notices])


class LaneGroup:
    def __init__(self, specs: Mapping[int, PipelineSpec], batching: Batching, task: Task) -> None:
        spec = specs[task.layout.rules]
        self._collector = Collector()
        self._batch_size = batching.size or 1
        self._lanes = {
            lane: Lane(spec.plan, spec.context(task.layout, task.epoch, lane, task.lanes, task.ending), cursor, buffers)
            for lane, cursor, buffers in task.starts
        }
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
        return Round(made, self._collector.drain())

    def close(self) -> None:
        while self._live:
            self._live.popitem()[1].close()
