"""From lanes to steps.

The job's sequence takes one batch from each live lane, again and again, and a step is its next `world_size`
batches. Every rank plans this from the same reports, so each knows the whole job's position.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from resumable.support.failures import Failure

LastStep = Literal["pad", "drop", "uneven"]


class BadRow(NamedTuple):
    place: str
    failure: Failure


@dataclass(slots=True)
class LaneBatch:
    """A lane's next batch and its cursor after it. With no rows, it is the lane's end or its failure."""

    lane: int
    rows: int
    cursor: str
    bad_rows: Sequence[BadRow] = ()
    failure: Failure | None = None
    exhausted: tuple[str, ...] = ()  # the sources of a mixture of which this lane has yielded its whole share
    totals: bytes = b""  # in a large job, the lane's `state.metrics.totals_of` after this batch
    # These stay with the rank that hosts the lane. `buffers` is None while they are unchanged.
    buffers: tuple[bytes, ...] | None = ()
    batch: Any = None
    origins: Any = None  # like the batch, they are only carried here

    def __reduce__(self) -> tuple[Any, ...]:
        # Several times faster than a dataclass's own, and each rank unpickles one for every lane.
        return LaneBatch, (*self._reported(), self.buffers, self.batch, self.origins)

    def report(self) -> "LaneBatch":
        """Return the part of this batch that is sent to the other ranks."""
        return LaneBatch(*self._reported())

    def _reported(self) -> tuple[Any, ...]:
        return self.lane, self.rows, self.cursor, self.bad_rows or (), self.failure, self.exhausted, self.totals


def rank_of(lane: int, world_size: int) -> int:
    """Return the rank that hosts a lane."""
    return lane % world_size


def assign_batches(lanes: Sequence[int], world_size: int, pad: bool) -> list[int | None]:
    """Return the index of the batch that each rank takes in a step. `lanes` are the lanes of the batches."""
    taken: list[int | None] = [None] * world_size
    surplus = []
    for batch, lane in enumerate(lanes):
        rank = rank_of(lane, world_size)
        if taken[rank] is None:
            taken[rank] = batch
        else:
            surplus.append(batch)
    if pad:
        surplus += (batch % len(lanes) for batch in range(world_size - len(lanes)))
    without = (rank for rank, batch in enumerate(taken) if batch is None)
    for batch, rank in zip(surplus, without, strict=False):
        taken[rank] = batch
    return taken


def count_steps(batches: Sequence[int], world_size: int, rank: int, last_step: LastStep) -> int:
    """Return the steps that a rank takes in an epoch whose lanes have these numbers of batches."""
    steps, rest = divmod(sum(batches), world_size)
    if not rest or last_step == "drop":
        return steps
    last = sorted((number, lane) for lane, count in enumerate(batches) for number in range(max(0, count - rest), count))
    taken = assign_batches([lane for _, lane in last[-rest:]], world_size, last_step == "pad")
    return steps + (taken[rank] is not None)


class Sequencer:
    """Queues the lanes' batches, and yields them in the job's order.

    A round is one `LaneBatch` from each live lane. With `exhausted`, the sources that each lane has run out of,
    the sequence also ends as soon as one source has run out in every lane.
    """

    def __init__(self, lanes: int, next_lane: int, exhausted: Sequence[tuple[str, ...]] | None = None) -> None:
        self._lanes = lanes
        self._queue: deque[LaneBatch] = deque()
        self.batches = 0
        self.failed = False
        self.ends: dict[int, LaneBatch] = {}  # by lane, whether or not they have been yielded
        self.restart(next_lane, exhausted)

    def restart(self, next_lane: int, exhausted: Sequence[tuple[str, ...]] | None) -> None:
        """Treat every lane as unfinished again. Queued batches stay in front."""
        self._first = next_lane
        self._exhausted = None if exhausted is None else list(exhausted)
        self._live = 0 if exhausted and any_source_whole(exhausted) else self._lanes

    @property
    def ended(self) -> bool:
        """Whether no further round can add a batch."""
        return self.failed or not self._live

    def add_round(self, batches: list[LaneBatch]) -> None:
        if len(batches) > 1:
            batches = sorted(batches, key=lambda batch: (batch.lane - self._first) % self._lanes)
        for batch in batches:
            self._queue.append(batch)
            if batch.failure:
                self.failed = True
                return
            if batch.rows:
                self.batches += 1
            else:
                self._live -= 1
                self.ends[batch.lane] = batch
            if self._exhausted is not None and batch.exhausted != self._exhausted[batch.lane]:
                self._exhausted[batch.lane] = batch.exhausted
                if any_source_whole(self._exhausted):
                    self._live = 0
                    return

    def pop(self, batches: int) -> list[LaneBatch]:
        """Remove and return the next `batches` batches, with any lane ends between them.

        Fewer are returned at the end.
        """
        popped = []
        while batches and self._queue:
            popped.append(self._queue.popleft())
            if popped[-1].rows:
                batches -= 1
                self.batches -= 1
        return popped


def any_source_whole(exhausted: Sequence[tuple[str, ...]]) -> bool:
    return len(exhausted) in Counter(name for names in exhausted for name in names).values()
