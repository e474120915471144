"""Tracks batches that were yielded but not yet trained on. They keep the saved position behind the loader's."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from typing import Any, NamedTuple, cast

from resumable.errors import ResumableError
from resumable.state.ahead import Ahead, DoneSteps, Ticket, WeightChange
from resumable.state.saved import Position
from resumable.streams.rows.origins import BatchOrigins
from resumable.support.locks import PicklableLock

MOST_WAITING = 10_000


class _Waiting(NamedTuple):
    before: Position
    origins: BatchOrigins | None  # None while it is being fetched, and for a training stack's whole accumulation


class Acknowledgements:
    """Stores the unacknowledged batches, and any later steps that are already acknowledged.

    One thread may fetch while another acknowledges or saves.
    """

    def __init__(self) -> None:
        self.lock = PicklableLock()
        self.reset(None)

    def reset(self, ahead: Ahead | None) -> None:
        """Forget the unacknowledged batches. The loader calls this when it moves to another position."""
        with self.lock:
            self._waiting: OrderedDict[Ticket, _Waiting] = OrderedDict()
            self._done: list[DoneSteps] = list(ahead.done if ahead else ())  # in order
            self._changes_to_make = list(ahead.weight_changes if ahead else ())
            self._changes_made: list[WeightChange] = []

    @property
    def oldest(self) -> Position | None:
        """The position before the oldest unacknowledged batch."""
        with self.lock:
            return next(iter(self._waiting.values())).before if self._waiting else None

    @property
    def oldest_ticket(self) -> Ticket | None:
        with self.lock:
            return next(iter(self._waiting), None)

    @property
    def has_ahead(self) -> bool:
        return bool(self._done or self._changes_to_make or self._changes_made)

    # Batches

    def hold(self, before: Position) -> Ticket:
        """Mark the step after this position as unacknowledged. Call it before that step is fetched."""
        with self.lock:
            if len(self._waiting) >= MOST_WAITING:
                raise ResumableError(
                    f"{MOST_WAITING:,} batches wait for loader.ack(), and a resume would yield them all again. Call "
                    "ack() for each batch once it has been trained on, or leave out auto_ack=False."
                )
            ticket = before.epoch, before.step + 1
            self._waiting[ticket] = _Waiting(before, None)
            return ticket

    def note_yielded(self, ticket: Ticket, origins: BatchOrigins) -> None:
        with self.lock:
            self._waiting[ticket] = self._waiting[ticket]._replace(origins=origins)

    def cancel(self, ticket: Ticket) -> None:
        with self.lock:
            self._waiting.pop(ticket, None)

    def origins(self, ticket: object) -> BatchOrigins:
        with self.lock:
            origins = self._waiting[self._given(ticket)].origins
            assert origins
            return origins

    def acknowledge(self, ticket: object = None) -> None:
        with self.lock:
            epoch, step = known = self._given(next(iter(self._waiting), None) if ticket is None else ticket)
            del self._waiting[known]
            self.note_done(DoneSteps(epoch, step, step))
            self.forget_before(self._key_of(oldest) if (oldest := self.oldest) else known)

    def acknowledge_all(self, keep_last: bool) -> None:
        with self.lock:
            while len(self._waiting) > keep_last:
                self._waiting.popitem(last=False)
            if not self._waiting:
                self._changes_made.clear()

    def _given(self, ticket: Any) -> Ticket:
        key: Any = tuple(ticket) if isinstance(ticket, list | tuple) else ()
        if all(type(part) is int for part in key) and key in self._waiting and self._waiting[key].origins:
            return cast(Ticket, key)
        named = "No batch" if ticket is None else f"No batch with the ticket {ticket!r:.60}"
        raise ResumableError(
            f"{named} waits for ack(). Take each ticket from loader.ticket, and acknowledge it once. A new pass after "
            "a break, a load and a move to another epoch all make the earlier tickets void."
        )

    # Steps that are done

    def note_done(self, steps: DoneSteps) -> None:
        with self.lock:
            epoch, first, last = steps
            start = bisect_left(self._done, (epoch, first - 1), key=lambda done: (done.epoch, done.last))
            stop = bisect_right(self._done, (epoch, last + 1), key=lambda done: (done.epoch, done.first))
            joined = [steps, *self._done[start:stop]]
            first = min(done.first for done in joined)
            last = max(done.last for done in joined)
            self._done[start:stop] = [DoneSteps(epoch, first, last)]

    def done_after(self, epoch: int, step: int) -> int:
        """Return how many of the next steps are acknowledged already, up to the next change of weights."""
        with self.lock:
            place = bisect_right(self._done, (epoch, step), key=lambda done: (done.epoch, done.last))
            if place == len(self._done) or self._done[place][:2] > (epoch, step + 1):
                return 0
            changes = (change.step for change in self._changes_to_make if change.epoch == epoch and change.step > step)
            return min(self._done[place].last, next(changes, self._done[place].last)) - step

    def last_done(self) -> Ticket:
        with self.lock:
            return (self._done[-1].epoch, self._done[-1].last) if self._done else (0, 0)

    def forget_before(self, key: Ticket) -> None:
        with self.lock:
            del self._done[: bisect_right(self._done, key, key=lambda entry: (entry.epoch, entry.last))]
            del self._changes_made[: bisect_right(self._changes_made, key, key=lambda entry: entry[:2])]

    # Weights

    def plan_change(self, change: WeightChange) -> None:
        """Schedule a call of `set_weights`. It replaces any call that a resume had scheduled from that step on."""
        with self.lock:
            self._changes_to_make = [
                *(planned for planned in self._changes_to_make if planned[:2] < change[:2]),
                change,
            ]

    def pop_due_change(self, position: Position) -> WeightChange | None:
        with self.lock:
            due = None
            while self._changes_to_make and self._changes_to_make[0][:2] <= self._key_of(position):
                due = self._changes_to_make.pop(0)
            if due and self._waiting:
                self._changes_made.append(WeightChange(*self._key_of(position), due.weights))
            return due

    def ahead_of(self, epoch: int, step: int, skipped_to: int) -> Ahead:
        """Return what a state at this step must record about later steps. Its own skip ends at step `skipped_to`."""
        with self.lock:
            done = (steps for steps in self._done if (steps.epoch, steps.last) > (epoch, skipped_to))
            made = (change for change in self._changes_made if change[:2] > (epoch, step))
            return Ahead(tuple(done), (*made, *self._changes_to_make))

    @staticmethod
    def _key_of(position: Position) -> Ticket:
        return position.epoch, position.step
