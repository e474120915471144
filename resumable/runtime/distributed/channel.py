"""Messages between the data-parallel ranks, over a gloo group that nothing else uses."""

import os
import pickle
import struct
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from resumable.errors import ResumableError
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.distributed.meeting import meet

_LENGTH = struct.Struct("<Q")
_SMALLEST_FRAME = 256
_LARGEST_FRAME = 1 << 16
_UNION_TAG = 2  # `trade` uses 0 and 1
Message = TypeVar("Message")
_inherited: list[Any] = []


class Channel:
    """Collectives over a private gloo group. Every member must make the same calls in the same order.

    The group is not registered with torch. Creating it therefore involves no rank outside the group, and it is
    destroyed with this object.
    """

    def __init__(self, group: DataParallelGroup, timeout: float, purpose: str) -> None:
        self.group = group
        self._timeout = timeout
        self._pid = os.getpid()
        self._frame = _SMALLEST_FRAME
        self._gloo: Any = None
        self._finish_last: Callable[[], object] | None = None
        # If a gloo thread frees a tensor, it takes the GIL. A worker that is forked at that moment hangs as it starts.
        self._recent_work: deque[Any] = deque(maxlen=4)
        self.broken = False
        try:
            self._store, absent = meet(group, purpose, timeout)
        except (RuntimeError, TimeoutError) as error:
            raise ResumableError(
                f"Rank {group.members[group.rank]} cannot reach the job's store, through which the ranks find each "
                "other. Unless the launcher hosts it, it ends with rank 0. If rank 0 only finished early, end the "
                f"script with dist.barrier(). If it died, look for the first error in its log. Cause: {error}"
            ) from error
        if absent:
            raise ResumableError(
                f"Waited {timeout:g} s (sync_timeout) for rank(s) {absent} to start iterating. Every rank must "
                "iterate the loader. To read on one rank alone, give the dataset rank=0, world_size=1."
            )
        try:
            self._gloo = dist.ProcessGroupGloo(self._store, group.rank, group.world_size, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise ResumableError(
                "All ranks came, but the loader's own gloo group could not connect them. It needs a network interface "
                "that the other nodes can reach, also in an NCCL job: name one in GLOO_SOCKET_IFNAME. "
                f"Cause: {error}"
            ) from error

    def all_have_come(self, purpose: str, timeout: float) -> bool:
        """Whether every member makes its nth call with this `purpose` within the timeout.

        All callers get the same answer.
        """
        call = self._store.add(f"{purpose}/calls/{self.group.rank}", 1)
        store = dist.PrefixStore(f"{purpose}/{call}", self._store)
        if store.add("count", 1) == self.group.world_size:
            store.compare_set("verdict", "", "together")
        with suppress(dist.DistStoreError):
            store.wait(["verdict"], timedelta(seconds=timeout))
        return store.compare_set("verdict", "", "alone") == b"together"

    def __del__(self) -> None:
        if os.getpid() != self._pid:
            _inherited.append(self._gloo)  # a forked worker lacks the threads that its destructor joins

    def start_gather(self, message: Message, what: str) -> Callable[[], list[Message]]:
        """Start an all-gather in the background. Return a function that waits for every member's message."""
        if self._finish_last:  # it decides the size of this frame, so no member may leave it out
            self._finish_last()
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _LENGTH.pack(len(data)) + data
        frame = self._frame
        with self._waiting_for(what):
            work, frames = self._all_gather(data[:frame], frame)

        messages: list[Message] = []

        def finish() -> list[Message]:
            if messages:
                return messages
            self._finish_last = None
            with self._waiting_for(what):
                work.wait()
                received = frames.numpy()
                lengths = [_LENGTH.size + _LENGTH.unpack_from(row)[0] for row in received]
                if max(lengths) > frame:
                    more, tails = self._all_gather(data[frame:], max(lengths) - frame)
                    more.wait()
                    received = np.concatenate([received, tails.numpy()], axis=1)
            # All members see the same lengths, so they choose the same size for the next frame.
            self._frame = min(_LARGEST_FRAME, max(_SMALLEST_FRAME, max(lengths) * 5 // 4))
            parts = (row[_LENGTH.size : end].data for row, end in zip(received, lengths, strict=True))
            messages.extend(map(pickle.loads, parts))
            return messages

        self._finish_last = finish
        return finish

    def gather(self, message: Message, what: str) -> list[Message]:
        return self.start_gather(message, what)()

    def union(self, flags: int, what: str) -> int:
        """Return the bitwise OR of every member's flags. The number of rounds is logarithmic in the world size."""
        if self._finish_last:
            self._finish_last()
        rank, size, _ = self.group
        combined = torch.tensor([flags], device="cpu")
        theirs = torch.empty_like(combined)
        with self._waiting_for(what):
            for level in range((size - 1).bit_length()):
                sending = self._gloo.send([combined], (rank + (1 << level)) % size, _UNION_TAG)
                self._gloo.recv([theirs], (rank - (1 << level)) % size, _UNION_TAG).wait()
                sending.wait()
                combined |= theirs
        return int(combined)

    def trade(self, outgoing: dict[int, bytes], sender: int | None, what: str) -> bytes | None:
        """Send to some ranks, or receive from one."""
        with self._waiting_for(what):
            works = [
                self._gloo.send([tensor], rank, tag)
                for rank, data in outgoing.items()
                for tag, tensor in enumerate((torch.tensor([len(data)], device="cpu"), _padded(data, len(data))))
            ]
            for work in works:
                work.wait()
            if sender is None:
                return None
            length = torch.zeros(1, dtype=torch.int64, device="cpu")
            self._gloo.recv([length], sender, 0).wait()
            incoming = torch.empty(int(length), dtype=torch.uint8, device="cpu")
            self._gloo.recv([incoming], sender, 1).wait()
            return incoming.numpy().tobytes()

    def _all_gather(self, data: bytes, size: int) -> tuple[Any, torch.Tensor]:
        frames = torch.from_numpy(np.empty((self.group.world_size, size), np.uint8))
        self._recent_work.append(self._gloo.allgather([list(frames.unbind())], [_padded(data, size)]))
        return self._recent_work[-1], frames

    @contextmanager
    def _waiting_for(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.broken = True
            raise ResumableError(
                f"Rank {self.group.members[self.group.rank]} gave up waiting for {what}. Another rank has died, or "
                f"has not reached the same step within {self._timeout:g} s (sync_timeout). Cause: {error}"
            ) from error


def _padded(data: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
