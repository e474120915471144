"""Lanes in worker processes, which a torch DataLoader starts, feeds and stops.

It hands its sampler's requests to the workers in turn. So the sampler can address each of them, which is
how a persistent worker learns its next assignment.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from resumable.engine.host import Assignment, Host, Round
from resumable.engine.parcels import Parcel, pinned
from resumable.streams.lane import Batching, Recipe

# A request asks for more rounds until it takes this long or this much memory. The order is not affected.
REQUEST_SECONDS = 0.05
REQUEST_BYTES = 8 << 20
MOST_ROUNDS = 256


class _Request(NamedTuple):
    assignment: Assignment | None
    rounds: int


class _Reply:
    def __init__(self, rounds: list[Round], started: float) -> None:
        self.parcel = Parcel(rounds)
        self.seconds = time.perf_counter() - started

    def pin_memory(self) -> "_Reply":
        """Called by the DataLoader's pinning thread."""
        for slots, _ in self.parcel.open():
            for slot in slots:
                slot.batch = pinned(slot.batch)
        return self


class _Requests:
    def __init__(self) -> None:
        self.assignments: list[Assignment] = []
        self.rounds = 1

    def __iter__(self) -> Iterator[_Request]:
        assignments, self.rounds = self.assignments, 1
        yield from (_Request(assignment, 1) for assignment in assignments)
        while True:
            yield from [_Request(None, self.rounds)] * len(assignments)


class _Worker(Dataset[_Reply]):
    def __init__(self, recipe: Recipe, batching: Batching) -> None:
        self._recipe, self._batching = recipe, batching
        self._host: Host | None = None

    def __getitem__(self, request: _Request) -> _Reply:
        started = time.perf_counter()
        if request.assignment:
            if self._host:
                self._host.close()
            self._host = Host(self._recipe, self._batching, request.assignment)
        assert self._host
        rounds: list[Round] = []
        while len(rounds) < request.rounds and not self._host.finished:
            rounds.append(self._host.next_round())
        return _Reply(rounds, started)


def _unchanged(reply: Any) -> Any:
    return reply


def _start_worker(released: torch.Tensor, user_init: Callable[[int], None] | None, worker_id: int) -> None:
    # A scheduler signals every process of a job, and the ranks need their workers to finish the step.
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, signal.SIG_IGN)
    threading.Thread(target=_exit_with_owner, args=(os.getppid(), released.numpy()), daemon=True).start()
    if user_init:
        user_init(worker_id)


def _exit_with_owner(parent: int, released: Any) -> None:
    while os.getppid() == parent and not released[0]:
        time.sleep(0.2)
    time.sleep(0.3)  # for the DataLoader's own, orderly stop
    os._exit(0)


class Workers:
    def __init__(self, recipe: Recipe, batching: Batching, options: dict[str, Any]) -> None:
        self._requests = _Requests()
        self._count: int = options["num_workers"]
        released = torch.zeros(1, dtype=torch.int8, device="cpu").share_memory_()
        # The priority puts it before multiprocessing's join of its children when the program ends.
        self._release = Finalize(self, released.fill_, (1,), exitpriority=10)
        init = partial(_start_worker, released, options["worker_init_fn"])
        self._loader: Any = DataLoader(
            _Worker(recipe, batching),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            **{**options, "worker_init_fn": init},
        )
        self._replies: Any = None
        self._rounds: deque[Round] = deque()

    def start(self, assignment: Assignment) -> None:
        self._requests.assignments = [
            assignment._replace(starts=assignment.starts[worker :: self._count]) for worker in range(self._count)
        ]
        self._rounds.clear()
        self._replies = iter(self._loader)

    def next_round(self) -> Round:
        if not self._rounds:
            self._receive()
        return self._rounds.popleft() if self._rounds else Round([], [])

    def close(self) -> None:
        self._release()
        self._loader = self._replies = None

    def _receive(self) -> None:
        replies = [next(self._replies) for _ in range(self._count)]
        for parts in zip_longest(*(reply.parcel.open() for reply in replies), fillvalue=Round([], [])):
            slots = [slot for part in parts for slot in part.slots]
            self._rounds.append(Round(slots, [notice for part in parts for notice in part.notices]))
        load = max(max(reply.seconds / REQUEST_SECONDS, reply.parcel.size / REQUEST_BYTES) for reply in replies)
        fitting = int(len(self._rounds) / load)
        self._requests.rounds = max(1, min(fitting, 4 * self._requests.rounds, MOST_ROUNDS))
