"""Collects the workers' replies ahead of the training loop, on a thread. No function of the user's runs here."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from resumable.engine.host import Assignment, Round
from resumable.engine.parcels import Parcel, pinned
from resumable.errors import ResumableError

# None of these affects the order. The workers may run far enough ahead to hide a window's turn or a slow
# block, but that allowance grows only as batches are taken.
LEAST_ROUNDS = 2
ROUNDS_AHEAD = 512
BYTES_AHEAD_A_WORKER = 32 << 20
GROWTH = 8


def stuck(timeout: float) -> ResumableError:
    return ResumableError(
        f"Waited {timeout:g} s for the workers' next batch. A read or a function is stuck, or is slow enough "
        "to need a larger timeout= on the loader."
    )


class Request(NamedTuple):
    assignment: Assignment | None
    until: int  # the number of rounds that the worker may have made in all
    room: int  # the rounds that the queue holds when it is full


@dataclass
class Reply:
    parcel: Parcel | None
    finished: bool

    def pin_memory(self) -> "Reply":
        """Called by the DataLoader's pinning thread."""
        for slots, _ in self.parcel.open() if self.parcel else ():
            for slot in slots:
                slot.batch = pinned(slot.batch)
        return self


class Requests:
    """The DataLoader's sampler: an assignment for each worker, and then the latest allowance."""

    def __init__(self) -> None:
        self.assignments: list[Assignment] = []
        self.latest = Request(None, 1, LEAST_ROUNDS)

    def __iter__(self) -> Iterator[Request]:
        self.latest = Request(None, 2, LEAST_ROUNDS)
        yield from (Request(assignment, 1, LEAST_ROUNDS) for assignment in self.assignments)
        while True:
            yield self.latest


class Receiver:
    def __init__(self, replies: Iterator[Reply], requests: Requests) -> None:
        self._requests = requests
        self._parts: list[deque[Round]] = [deque() for _ in requests.assignments]
        self._finished = [False] * len(self._parts)
        self._changed = threading.Condition()
        self._taken = self._ready = 0
        self._fitting = LEAST_ROUNDS
        self._stopped = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(replies,), name="resumable-receiver", daemon=True)
        self._thread.start()

    def next_round(self, timeout: float) -> Round:
        with self._changed:
            if not self._changed.wait_for(lambda: self._ready or self._stopped, timeout):
                raise stuck(timeout)
            if not self._ready and self._error:
                raise self._error
            self._taken, self._ready = self._taken + 1, max(0, self._ready - 1)
            if self._wants_more():
                self._changed.notify_all()
            parts = [waiting.popleft() for waiting in self._parts if waiting]
        return parts[0] if len(parts) == 1 else Round.join(parts)

    def stop(self, timeout: float) -> bool:
        """Returns whether the thread has ended. It ends once the workers have replied, or are gone."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _depth(self) -> int:
        return min(self._fitting, LEAST_ROUNDS + GROWTH * self._taken)

    def _wants_more(self) -> bool:
        return 8 * self._ready < 7 * self._depth() or self._stopped

    def _run(self, replies: Iterator[Reply]) -> None:
        worker = 0
        while not self._stopped:
            try:
                self._receive(worker, next(replies))
            except Exception as error:
                self._error = error
            worker = (worker + 1) % len(self._parts)
            with self._changed:
                self._stopped |= all(self._finished) or self._error is not None
                self._changed.notify_all()
                self._changed.wait_for(self._wants_more)
                self._requests.latest = Request(None, self._taken + self._depth(), self._fitting)

    def _receive(self, worker: int, reply: Reply) -> None:
        rounds = reply.parcel.open() if reply.parcel else []
        with self._changed:
            self._parts[worker] += rounds
            self._finished[worker] = reply.finished
            live = [len(waiting) for waiting, done in zip(self._parts, self._finished, strict=True) if not done]
            self._ready = min(live, default=max(map(len, self._parts)))
            if reply.parcel and not reply.finished:
                fitting = len(rounds) * BYTES_AHEAD_A_WORKER // reply.parcel.size
                self._fitting = max(LEAST_ROUNDS, min(ROUNDS_AHEAD, fitting))
