"""Workers that load the batches of a sampler in turn, under a torch DataLoader.

Sending a batch between processes costs more than loading a cheap one. So a request may contain several batches.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from resumable.runtime.sampled.fetching import BatchLoader, Fetched
from resumable.runtime.sampled.indices import IndexBatch
from resumable.runtime.workers.messages import BatchMessage, Label, MessageWriter
from resumable.runtime.workers.portable import portable
from resumable.runtime.workers.process import WorkerInit, init_user_code, release_flag, start_worker, unchanged
from resumable.sources.base import announce_epoch
from resumable.streams.rows.randomness import seed_all
from resumable.support.diagnostics import Collector
from resumable.support.torch_internals import pinned, unwatch_workers, watching_workers

# A request grows until it takes this long, or its reply has this size.
SECONDS_A_REQUEST = 0.01
BYTES_A_REQUEST = 1 << 19
MOST_BATCHES_A_REQUEST = 64


class _Request(NamedTuple):
    batches: list[IndexBatch]
    starts_pass: bool
    announced_epoch: int | None


@dataclass
class _Reply:
    messages: list[BatchMessage]
    _opened: list[Fetched] | None = None

    def opened(self) -> list[Fetched]:
        if self._opened is None:
            self._opened = [fetched for message in self.messages for fetched in message.open()]
        return self._opened

    def pin_memory(self) -> "_Reply":
        """Called by the DataLoader's pinning thread."""
        self._opened = [fetched._replace(batch=pinned(fetched.batch)) for fetched in self.opened()]
        return self


class _Worker(Dataset[_Reply]):
    def __init__(self, fetcher: BatchLoader, init: WorkerInit | None) -> None:
        self._fetcher = fetcher
        self._user_init = init
        self.released = release_flag()

    def __getstate__(self) -> Any:
        return portable(vars(self))

    def start(self, worker_id: int) -> None:
        start_worker(self.released)
        init_user_code([self._fetcher.dataset], self._user_init)
        self._collector = Collector()

    def __getitem__(self, request: _Request) -> _Reply:
        if request.starts_pass:
            self._writer = MessageWriter()  # the last pass may have left messages unopened
            if request.announced_epoch is not None:
                announce_epoch([self._fetcher.dataset], request.announced_epoch)
        waiting = deque(request.batches)
        messages = []
        while waiting:
            messages.append(self._writer.write(self._fetched(waiting)))
        return _Reply(messages)

    def _fetched(self, waiting: deque[IndexBatch]) -> Iterator[Fetched]:
        while waiting:
            batch = waiting.popleft()
            seed_all(batch.key)
            yield self._fetcher.fetch(batch, self._collector)


class _Requests:
    """The sampler of the inner DataLoader, which sends its requests to the workers in turn."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.batches: Iterator[IndexBatch] = iter(())
        self.announced_epoch: int | None = None
        self.batches_a_request = 1

    def __iter__(self) -> Iterator[_Request]:
        for _ in range(self._workers):
            if first := list(islice(self.batches, 1)):
                yield _Request(first, True, self.announced_epoch)
        while True:
            size = self.batches_a_request
            batches = list(islice(self.batches, size * self._workers)) if size > 1 else []
            for worker in range(self._workers):
                if not (assigned := batches[worker :: self._workers] if size > 1 else list(islice(self.batches, 1))):
                    return
                yield _Request(assigned, False, None)


class FetchingPool:
    def __init__(self, fetcher: BatchLoader, options: Mapping[str, Any]) -> None:
        self._workers: int = options["num_workers"]
        self._requests = _Requests(self._workers)
        worker = _Worker(fetcher, options["worker_init_fn"])
        # The priority puts it before multiprocessing's join of its children when the program ends.
        self._release = Finalize(self, worker.released.fill_, (1,), exitpriority=10)
        self._loader: Any = DataLoader(
            worker,
            batch_size=None,
            sampler=self._requests,
            collate_fn=unchanged,
            **{**options, "worker_init_fn": worker.start},
        )
        self._replies: Any = None

    def start(
        self, batches: Iterator[IndexBatch], announced_epoch: int | None, may_read_far: bool
    ) -> Iterator[Fetched]:
        """Yield the loaded batches in order.

        Without `may_read_far`, it prefetches only as far as torch's DataLoader.
        """
        self._requests.batches = batches
        self._requests.announced_epoch = announced_epoch
        self._requests.batches_a_request = 1
        self._replies = iter(self._loader)
        unwatch_workers(self._replies)
        return self._in_order(may_read_far)

    def _in_order(self, may_read_far: bool) -> Iterator[Fetched]:
        by_worker: list[deque[Fetched]] = [deque() for _ in range(self._workers)]
        buffers: dict[Label, Any] = {}  # the workers use them again
        while True:
            for waiting in by_worker:
                if not waiting:
                    with watching_workers(self._replies):
                        reply = next(self._replies, None)
                    if reply is None:
                        return
                    waiting += reply.opened()
                    buffers |= {message.label: message.shared for message in reply.messages}
                    if may_read_far:
                        self._requests.batches_a_request = _next_size(reply)
                yield waiting.popleft()

    def close(self) -> None:
        self._release()
        self._loader = self._replies = None


def _next_size(reply: _Reply) -> int:
    count = len(reply.opened())
    by_time = SECONDS_A_REQUEST / max(1e-9, sum(fetched.seconds for fetched in reply.opened()))
    by_size = BYTES_A_REQUEST / sum(message.size for message in reply.messages)
    return max(1, min(MOST_BATCHES_A_REQUEST, int(count * min(by_time, by_size, 4))))
