"""Collects the workers' replies ahead of the training loop, on a thread. No function of the user's runs here."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch

from resumable.errors import ResumableError
from resumable.runtime.lane_group import Round, Task
from resumable.runtime.workers.budget import LEAST_ROUNDS, allowed
from resumable.runtime.workers.messages import BatchMessage, Label
from resumable.support.torch_internals import pinned


def stuck(timeout: float) -> ResumableError:
    return ResumableError(
        f"Waited {timeout:g} s for the workers' next batch. A read or a function is stuck, or is slow enough "
        "to need a larger timeout= on the loader."
    )


class PrefetchRequest(NamedTuple):
    task: Task | None
    taken: int  # the rounds that the loop has had


@dataclass
class Reply:
    message: BatchMessage | None
    budget: int  # the capacity of this worker's queue, in rounds
    finished: bool

    def pin_memory(self) -> "Reply":
        """Called by the DataLoader's pinning thread."""
        for one_round in self.message.open() if self.message else ():
            for made in one_round.batches:
                made.batch = pinned(made.batch)
        return self


class Requests:
    """The DataLoader's sampler: a task for each worker, and then the loop's latest position."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.taken = 0

    def __iter__(self) -> Iterator[PrefetchRequest]:
        yield from (PrefetchRequest(task, 0) for task in self.tasks)
        while True:
            yield PrefetchRequest(None, self.taken)


class Receiver:
    """Joins the workers' replies into rounds, on a thread.

    The training loop shares no lock with the thread, since the thread could be descheduled while it has the lock.
    """

    def __init__(self, replies: Iterator[Reply], requests: Requests) -> None:
        self._requests = requests
        self._parts: list[deque[Round]] = [deque() for _ in requests.tasks]
        self._budgets = dict.fromkeys(range(len(self._parts)), LEAST_ROUNDS)  # of the workers that have more to make
        self._budget = LEAST_ROUNDS
        self._buffers: dict[Label, torch.Tensor | None] = {}
        self._rounds: SimpleQueue[Round | None] = SimpleQueue()  # None follows the last
        self._error: Exception | None = None
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._resting = self._stopped = False
        self._thread = threading.Thread(target=self._run, args=(replies,), name="resumable-receiver", daemon=True)
        self._thread.start()

    @property
    def has_round(self) -> bool:
        return not self._rounds.empty()

    def next_round(self, timeout: float) -> Round:
        try:
            found = self._rounds.get(timeout=timeout)
        except Empty:
            raise stuck(timeout) from None
        if found is None:
            self._rounds.put(None)  # a rank whose lanes have ended asks for as long as the others continue
            if self._error:
                raise self._error
            return Round([], [])
        self._requests.taken += 1
        if self._resting and self._wants_more():
            self._resting = False
            self._wakes.put(None)
        return found

    def stop(self, timeout: float) -> bool:
        """Stop the thread, and return whether it has ended. It ends once the workers have replied or exited."""
        self._stopped = True
        self._wakes.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _wants_more(self) -> bool:
        return 8 * self._rounds.qsize() < 7 * allowed(self._budget, self._requests.taken)

    def _run(self, replies: Iterator[Reply]) -> None:
        worker = 0
        try:
            while self._budgets and not self._stopped:
                self._receive(worker, next(replies))
                worker = (worker + 1) % len(self._parts)
                self._rest()
        except Exception as error:
            self._error = error
        self._rounds.put(None)

    def _rest(self) -> None:
        while self._budgets and not self._stopped:
            self._resting = True  # before the check, so that no wake is missed
            if self._wants_more():
                break
            self._wakes.get()
        self._resting = False

    def _receive(self, worker: int, reply: Reply) -> None:
        if reply.message:
            self._parts[worker] += reply.message.open()
            self._buffers[reply.message.label] = reply.message.shared
        self._budgets[worker] = reply.budget
        if reply.finished:
            del self._budgets[worker]
        self._budget = min(self._budgets.values(), default=LEAST_ROUNDS)
        whole = min((len(self._parts[live]) for live in self._budgets), default=max(map(len, self._parts)))
        for _ in range(whole):
            parts = [waiting.popleft() for waiting in self._parts if waiting]
            self._rounds.put(parts[0] if len(parts) == 1 else Round.join(parts))
