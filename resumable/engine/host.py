"""Runs some lanes, in whichever process it is made."""

from typing import NamedTuple

from resumable.failures import Failure
from resumable.notices import Collector, Notice
from resumable.order.steps import Slot
from resumable.streams.lane import Batching, Lane, Recipe


class Start(NamedTuple):
    lane: int
    cursor: str
    buffers: tuple[bytes, ...]


class Assignment(NamedTuple):
    epoch: int
    lanes: int
    starts: list[Start]


class Round(NamedTuple):
    """A slot from each live lane, and the warnings that making them raised."""

    slots: list[Slot]
    notices: list[Notice]

    @classmethod
    def join(cls, parts: list["Round"]) -> "Round":
        return cls([each for part in parts for each in part.slots], [each for part in parts for each in part.notices])


class Host:
    def __init__(self, recipe: Recipe, batching: Batching, assignment: Assignment) -> None:
        epoch, lanes, starts = assignment
        self._collector = Collector()
        self._batch_size = batching.size or 1
        self._lanes = {lane: Lane(recipe, epoch, lane, lanes, cursor, buffers) for lane, cursor, buffers in starts}
        self._live = {number: lane.batches(batching) for number, lane in self._lanes.items()}

    @property
    def finished(self) -> bool:
        return not self._live

    def set_room(self, rounds: int) -> None:
        for lane in self._lanes.values():
            lane.set_room(rounds * self._batch_size)

    def next_round(self) -> Round:
        slots = []
        with self._collector:
            for lane, batches in list(self._live.items()):
                try:
                    slots.append(next(batches))
                except Exception as error:
                    slots.append(Slot(lane, 0, "", failure=Failure(error)))
                if not slots[-1].rows:
                    self._live.pop(lane).close()
        return Round(slots, self._collector.drain())

    def close(self) -> None:
        while self._live:
            self._live.popitem()[1].close()
