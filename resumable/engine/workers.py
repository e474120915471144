"""Lanes in worker processes, which a torch DataLoader starts, feeds and stops.

It hands its sampler's requests to the workers in turn. So the sampler can address each of them, which is
how a persistent worker learns its next assignment.
"""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from resumable.engine.allowance import Room, allowance
from resumable.engine.host import Assignment, Host, Round
from resumable.engine.parcels import Packer
from resumable.engine.receiver import Receiver, Reply, Request, Requests, stuck
from resumable.streams.lane import Batching, Recipe

# The arguments of a loader that are passed on to the DataLoader here.
WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)
REPLY_SECONDS = 0.02


class _Worker(Dataset[Reply]):
    def __init__(self, recipe: Recipe, batching: Batching) -> None:
        self._recipe, self._batching = recipe, batching
        self._host: Host | None = None
        self._made, self._room, self._started = 0, Room(), 0.0
        self._packer = Packer()

    def __getitem__(self, request: Request) -> Reply:
        if request.assignment:
            if self._host:
                self._host.close()
            self._host = Host(self._recipe, self._batching, request.assignment)
            self._made, self._room, self._started = 0, Room(), time.monotonic()
            self._packer = Packer()  # the last pass may have left parcels unopened
        assert self._host
        made, room, parcel = self._made, self._room, None
        self._host.set_room(room.rounds)
        speed = request.taken and request.taken / (time.monotonic() - self._started)
        until = min(request.taken + allowance(room.deepened(speed), request.taken), made + room.rounds_a_reply)
        if made < until and not self._host.finished:
            parcel = self._packer.pack(self._rounds(self._host, until))
            room.note_reply(self._made - made, parcel.size)
        return Reply(parcel, room.deepened(speed), self._host.finished)

    def _rounds(self, host: Host, until: int) -> Iterator[Round]:
        deadline = time.monotonic() + REPLY_SECONDS
        while self._made < until and not host.finished:
            self._made += 1
            yield host.next_round()
            if time.monotonic() > deadline:
                return


def _unchanged(reply: Any) -> Any:
    return reply


def _start_worker(released: torch.Tensor, user_init: Callable[[int], None] | None, worker_id: int) -> None:
    # A scheduler signals every process of a job, and the ranks need their workers to finish the step.
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, signal.SIG_IGN)
    # With the same share of the cores, but a worker that wakes no longer takes the loop's. Only Linux has it.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A full collection would else walk all that is imported: a pause of 0.2 s, and a copy of each forked page.
    gc.freeze()
    threading.Thread(target=_exit_with_owner, args=(os.getppid(), released.numpy()), daemon=True).start()
    if user_init:
        user_init(worker_id)


def _exit_with_owner(parent: int, released: Any) -> None:
    while os.getppid() == parent and not released[0]:
        time.sleep(0.2)
    time.sleep(0.3)  # for the DataLoader's own, orderly stop
    os._exit(0)


def _stop(receivers: list[Receiver], released: torch.Tensor) -> None:
    for receiver in receivers:
        receiver.stop(timeout=2)  # a worker is usually about to reply
    released.fill_(1)
    while receivers:
        receivers.pop().stop(timeout=20)  # the DataLoader looks for dead workers every five seconds


class Workers:
    def __init__(self, recipe: Recipe, batching: Batching, options: dict[str, Any]) -> None:
        self._requests = Requests()
        self._count: int = options["num_workers"]
        self._timeout: float = options["timeout"]
        self._receivers: list[Receiver] = []  # at most one; a list, so that the finalizer sees it
        released = torch.zeros(1, dtype=torch.int8, device="cpu").share_memory_()
        # The priority puts it before multiprocessing's join of its children when the program ends.
        self._release = Finalize(self, _stop, (self._receivers, released), exitpriority=10)
        init = partial(_start_worker, released, options["worker_init_fn"])
        self._loader: Any = DataLoader(
            _Worker(recipe, batching),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            # With a timeout of its own, it would not notice a dead worker before that has passed.
            **{**options, "worker_init_fn": init, "timeout": 0},
        )
        self._replies: Any = None  # held here, so that the workers are stopped from this thread

    def start(self, assignment: Assignment) -> None:
        if self._receivers and not self._receivers[0].stop(self._timeout):
            raise stuck(self._timeout)
        self._requests.assignments = [
            assignment._replace(starts=assignment.starts[worker :: self._count]) for worker in range(self._count)
        ]
        self._requests.taken = 0
        self._replies = iter(self._loader)
        self._receivers[:] = [Receiver(self._replies, self._requests)]

    def next_round(self) -> Round:
        return self._receivers[0].next_round(self._timeout)

    def close(self) -> None:
        self._release()
        self._loader = self._replies = None
