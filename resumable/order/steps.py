"""From lanes to steps.

The job's sequence takes one batch from each live lane in turn, and a step is its next `world_size`
batches. Every rank runs this same planning on the same reports, so each knows the whole job's position.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from resumable.failures import Failure

LastStep = Literal["pad", "drop", "uneven"]
BAD_PLACES_KEPT = 3


class BadRow(NamedTuple):
    place: str
    failure: Failure


@dataclass(slots=True)
class Slot:
    """A lane's turn: a batch, or with no rows the lane's end or its failure."""

    lane: int
    rows: int
    cursor: str
    bad_rows: Sequence[BadRow] = ()
    failure: Failure | None = None
    # These two stay with the rank that hosts the lane. `buffers` is None while they are unchanged.
    buffers: tuple[bytes, ...] | None = ()
    batch: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Several times faster than a dataclass's own, and each rank unpickles a slot for every lane.
        return Slot, (self.lane, self.rows, self.cursor, self.bad_rows or (), self.failure, self.buffers, self.batch)


class Position(NamedTuple):
    """Where a job stands. With no cursors, it stands at the start of the epoch."""

    epoch: int = 0
    step: int = 0
    rows: int = 0
    turn: int = 0
    to_skip: int = 0  # batches, so that it means the same on another number of ranks
    bad_rows: int = 0
    bad_places: tuple[str, ...] = ()
    cursors: tuple[str, ...] = ()
    buffers: tuple[tuple[bytes, ...], ...] = ()

    def with_bad_row(self, bad_row: BadRow) -> "Position":
        places = (*self.bad_places, bad_row.place[-80:])[-BAD_PLACES_KEPT:]
        return self._replace(bad_rows=self.bad_rows + 1, bad_places=places)


def host_of(lane: int, world_size: int) -> int:
    return lane % world_size


def assign(lanes: Sequence[int], world_size: int, pad: bool) -> list[int | None]:
    """For each rank, which batch of a step it takes. `lanes` are the lanes that the batches came from."""
    taken: list[int | None] = [None] * world_size
    surplus = []
    for batch, lane in enumerate(lanes):
        host = host_of(lane, world_size)
        if taken[host] is None:
            taken[host] = batch
        else:
            surplus.append(batch)
    if pad:
        surplus += (batch % len(lanes) for batch in range(world_size - len(lanes)))
    empty_handed = (rank for rank, batch in enumerate(taken) if batch is None)
    for batch, rank in zip(surplus, empty_handed, strict=False):
        taken[rank] = batch
    return taken


def count_steps(batches: Sequence[int], world_size: int, rank: int, last_step: LastStep) -> int:
    """The steps that a rank takes in an epoch whose lanes have these numbers of batches."""
    steps, rest = divmod(sum(batches), world_size)
    if not rest or last_step == "drop":
        return steps
    last_turns = sorted(
        (turn, lane) for lane, count in enumerate(batches) for turn in range(max(0, count - rest), count)
    )[-rest:]
    taken = assign([lane for _, lane in last_turns], world_size, last_step == "pad")
    return steps + (taken[rank] is not None)


class Sequencer:
    """Queues the lanes' slots round by round, and gives them out in order."""

    def __init__(self, lanes: int, turn: int) -> None:
        self._lanes = lanes
        self._first = turn
        self._live = lanes
        self._queue: deque[Slot] = deque()
        self.batches = 0
        self.failed = False

    @property
    def ended(self) -> bool:
        """Whether no further round can add a batch."""
        return self.failed or not self._live

    def add_round(self, slots: list[Slot]) -> None:
        if len(slots) > 1:
            slots = sorted(slots, key=lambda slot: (slot.lane - self._first) % self._lanes)
        for slot in slots:
            self._queue.append(slot)
            if slot.failure:
                self.failed = True
                return
            if slot.rows:
                self.batches += 1
            else:
                self._live -= 1

    def pop(self, batches: int) -> list[Slot]:
        """The slots up to the next so many batches, or all that are left."""
        slots = []
        while batches and self._queue:
            slots.append(self._queue.popleft())
            if slots[-1].rows:
                batches -= 1
                self.batches -= 1
        return slots

    def advance(self, position: Position, slots: Sequence[Slot]) -> Position:
        """The position after a step made of these slots."""
        cursors = list(position.cursors or ("",) * self._lanes)
        buffers = list(position.buffers or ((),) * self._lanes)
        rows = position.rows
        for slot in slots:
            cursors[slot.lane] = slot.cursor
            if slot.buffers is not None:
                buffers[slot.lane] = slot.buffers
            rows += slot.rows
        epoch, step, _, _, to_skip, bad_rows, bad_places, _, _ = position
        turn = (slots[-1].lane + 1) % self._lanes
        return Position(epoch, step + 1, rows, turn, to_skip, bad_rows, bad_places, tuple(cursors), tuple(buffers))
