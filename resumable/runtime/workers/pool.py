"""Lanes in worker processes, which a torch DataLoader starts, feeds and stops.

The DataLoader sends its sampler's requests to the workers one after another. So the sampler can address each of them,
which is how a persistent worker learns its next task.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import filterfalse
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from resumable.runtime.lane_group import LaneGroup, Round, Task
from resumable.runtime.workers.budget import PrefetchBudget, allowed
from resumable.runtime.workers.messages import MessageWriter
from resumable.runtime.workers.portable import portable
from resumable.runtime.workers.process import init_user_code, release_flag, start_worker, unchanged
from resumable.runtime.workers.receiver import PrefetchRequest, Receiver, Reply, Requests, stuck
from resumable.sources import is_stream
from resumable.sources.base import announce_epoch
from resumable.streams.lane import Batching, PipelineSpec
from resumable.support.torch_internals import unwatch_workers, watching_workers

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
    def __init__(self, spec: PipelineSpec, batching: Batching, options: Mapping[str, Any]) -> None:
        self._spec = spec
        self._batching = batching
        self._prefetch_factor = options["prefetch_factor"] or 2
        self._user_init: Callable[[int], None] | None = options["worker_init_fn"]
        if spec.datasets and all(map(is_stream, spec.datasets)):  # each lane calls it, for its own copy
            self._user_init = None
        self._is_persistent = options["persistent_workers"]
        self._lanes: LaneGroup | None = None

    def __getstate__(self) -> Any:
        return portable(vars(self))

    def start(self, released: torch.Tensor, worker_id: int) -> None:
        start_worker(released)
        init_user_code(self._spec.datasets, self._user_init)

    def __getitem__(self, request: PrefetchRequest) -> Reply:
        if request.task:
            if self._lanes:
                self._lanes.close()
            if self._is_persistent:  # its copies miss the script's calls, and a resumed job's would not
                announce_epoch(filterfalse(is_stream, self._spec.datasets), request.task.epoch)
            self._lanes = LaneGroup(self._spec, self._batching, request.task)
            self._made = 0
            self._budget = PrefetchBudget(self._prefetch_factor)
            self._writer = MessageWriter()  # the last pass may have left messages unopened
        assert self._lanes
        made = self._made
        budget = self._budget
        message = None
        self._lanes.set_queue_rounds(budget.rounds)
        until = min(request.taken + allowed(budget.rounds, request.taken), made + budget.rounds_a_reply)
        if made < until and not self._lanes.finished:
            message = self._writer.write(self._rounds(self._lanes, until))
            budget.note_reply(self._made - made, message.size)
        return Reply(message, budget.rounds, self._lanes.finished)

    def _rounds(self, lanes: LaneGroup, until: int) -> Iterator[Round]:
        deadline = time.monotonic() + REPLY_SECONDS
        while self._made < until and not lanes.finished:
            self._made += 1
            yield lanes.next_round()
            if time.monotonic() > deadline:
                return


def _stop(receivers: list[Receiver], released: torch.Tensor) -> None:
    for receiver in receivers:
        receiver.stop(timeout=2)  # a worker is usually about to reply
    released.fill_(1)
    while receivers:
        receivers.pop().stop(timeout=20)  # the DataLoader looks for dead workers every five seconds


class WorkerPool:
    def __init__(self, spec: PipelineSpec, batching: Batching, options: dict[str, Any]) -> None:
        self.spec = spec
        self._requests = Requests()
        self._count: int = options["num_workers"]
        self._timeout: float = options["timeout"]
        self._receivers: list[Receiver] = []  # at most one; a list, so that the finalizer sees it
        released = release_flag()
        # The priority puts it before multiprocessing's join of its children when the program ends.
        self._release = Finalize(self, _stop, (self._receivers, released), exitpriority=10)
        worker = _Worker(spec, batching, options)
        self._loader: Any = DataLoader(
            worker,
            batch_size=None,
            sampler=self._requests,
            collate_fn=unchanged,
            # With a timeout of its own, it would not notice a dead worker before that has passed.
            **{**options, "worker_init_fn": partial(worker.start, released), "timeout": 0},
        )
        self._replies: Any = None  # kept here, so that the workers are stopped from this thread

    def start(self, task: Task) -> None:
        if self._receivers and not self._receivers[0].stop(self._timeout):
            raise stuck(self._timeout)
        self._requests.tasks = [
            task._replace(starts=task.starts[worker :: self._count]) for worker in range(self._count)
        ]
        self._requests.taken = 0
        self._replies = iter(self._loader)
        unwatch_workers(self._replies)
        self._receivers[:] = [Receiver(self._replies, self._requests)]

    def next_round(self) -> Round:
        receiver = self._receivers[0]
        with nullcontext() if receiver.has_round else watching_workers(self._replies):
            return receiver.next_round(self._timeout)

    def close(self) -> None:
        self._release()
        self._loader = self._replies = None
