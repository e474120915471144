"""One pass over what is left of an epoch: rounds in, this rank's batches out."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from resumable.distributed.channel import Channel
from resumable.distributed.team import Team
from resumable.engine.host import Round
from resumable.engine.parcels import to_bytes
from resumable.failures import Failure, locate
from resumable.notices import Announcer
from resumable.order.steps import LastStep, Position, Sequencer, Slot, assign, host_of
from resumable.streams.guard import admit

END = object()


class Rounds(Protocol):
    def next_round(self) -> Round: ...


class EpochPass:
    """Invariant: all ranks start the same collectives in the same order, as they plan from the same reports.

    With no channel, `rounds` covers every lane.
    """

    def __init__(
        self,
        position: Position,
        lanes: int,
        rounds: Rounds,
        team: Team,
        channel: Channel | None,
        last_step: LastStep,
        max_bad_rows: int,
        announcer: Announcer,
    ) -> None:
        self.position = position
        self._rounds, self._team, self._channel = rounds, team, channel
        self._last_step, self._max_bad_rows, self._announcer = last_step, max_bad_rows, announcer
        self._sequencer = Sequencer(lanes, position.turn)
        self._pending: Callable[[], Round] | None = None

    def has_next(self) -> bool:
        """Whether the job has another step, or an error to raise in its place. It gives out nothing."""
        sequencer, size = self._sequencer, self._team.world_size
        while self._fill() and self.position.to_skip:
            slots = self._step(min(size, self.position.to_skip))
            self.position = self.position._replace(to_skip=self.position.to_skip - len(slots))
        if self.position.to_skip and not sequencer.failed:  # the epoch's end stops a skip
            self.position = self.position._replace(to_skip=0)
        return sequencer.failed or sequencer.batches >= (size if self._last_step == "drop" else 1)

    def next_batch(self) -> Any:
        """This rank's batch of the next step, or END."""
        more = self.has_next()
        slots = self._step(self._team.world_size)
        return self._own_batch(slots) if more else END

    def _fill(self) -> int:
        while self._sequencer.batches < self._team.world_size and not self._sequencer.ended:
            channel = self._channel
            slots, notices = (self._pending or self._start_exchange(channel))() if channel else self._own_round()
            self._sequencer.add_round(slots)
            if notices:
                self._announcer.show(notices)
            # A round ahead, so that the training step hides the exchange.
            self._pending = self._start_exchange(channel) if channel and not self._sequencer.ended else None
        return self._sequencer.batches

    def _own_round(self) -> Round:
        try:
            return self._rounds.next_round()
        except Exception as error:  # a worker died or timed out: the other ranks must hear of it
            return Round([Slot(self._team.rank, 0, "", failure=Failure(error))], [])

    def _start_exchange(self, channel: Channel) -> Callable[[], Round]:
        rank, own = self._team.rank, self._own_round()
        report = Round([replace(slot, batch=None, buffers=()) for slot in own.slots], own.notices)
        what = f"the other ranks' batches after step {self.position.step} of epoch {self.position.epoch}"
        finish = channel.start_gather(report, what)
        return lambda: Round.join([own if other == rank else theirs for other, theirs in enumerate(finish())])

    def _step(self, batches: int) -> list[Slot]:
        """Move past the next so many batches. An error leaves the position before them."""
        slots, position = self._sequencer.pop(batches), self.position
        for slot in slots:
            for bad_row in slot.bad_rows:
                position = admit(bad_row, position, self._max_bad_rows, self._announcer.warn)
            if slot.failure:
                if self._channel:
                    slot.failure.error.add_note(f"Raised on rank {host_of(slot.lane, self._team.world_size)}.")
                raise slot.failure.error
        if slots:
            self.position = self._sequencer.advance(position, slots)
        return [slot for slot in slots if slot.rows]

    def _own_batch(self, slots: list[Slot]) -> Any:
        rank, size, _ = self._team
        if size == 1:
            return slots[0].batch
        taken = assign([slot.lane for slot in slots], size, self._last_step == "pad")
        given = {other: slots[batch] for other, batch in enumerate(taken) if batch is not None}
        if self._channel:
            hosts = {other: host_of(slot.lane, size) for other, slot in given.items()}
            outgoing = {other: _packed(given[other]) for other, host in hosts.items() if host == rank != other}
            sender = None if hosts.get(rank, rank) == rank else hosts[rank]
            if outgoing or sender is not None:
                what = f"a batch to change ranks at step {self.position.step} of epoch {self.position.epoch}"
                if arrived := self._channel.trade(outgoing, sender, what):
                    return pickle.loads(arrived)
        return given[rank].batch if rank in given else END


def _packed(slot: Slot) -> bytes:
    try:
        return to_bytes(slot.batch)
    except Exception as error:
        locate(error, "in a batch for another rank: collate_fn must return what pickle can store")
        raise
