"""One request for a range of a file. It runs in the background, and its bytes can be read as they arrive."""

import queue
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

SMALLEST_PART = 1 << 17  # smaller arrivals are collected, since each part wakes the reader
LARGEST_PART = 1 << 20


class Part(NamedTuple):
    """Some bytes of an answer."""

    data: bytes
    version: str | None  # of the file; None where the store does not say
    answer_size: int  # which is not the size that was asked for if the store misbehaves


class Download:
    """The store's thread adds parts, and the reader's takes them. `start` is the first byte not yet taken."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop, self.size = start, stop, stop - start
        self.cancelled = False
        self._arrived: queue.SimpleQueue[Part | Future[Any]] = queue.SimpleQueue()
        self._request: Future[Any] = Future()

    def follow(self, request: Future[Any]) -> None:
        """This is the work that adds the parts."""
        self._request = request
        request.add_done_callback(self._arrived.put)

    def add_whole(self, data: bytes, version: str | None) -> None:
        self._arrived.put(Part(data, version, len(data)))

    async def add_body(self, read: Callable[[int], Awaitable[bytes]], size: int | None, version: str | None) -> None:
        """Only an answer of the right size is given out before its end. Any other has to be looked at whole."""
        arrived: list[bytes] = []
        received = given = 0
        while data := await read(LARGEST_PART):
            arrived.append(data)
            received += len(data)
            # The last part waits for the body's end, where the client checks it.
            if size == self.size and given + SMALLEST_PART <= received < size:
                self._arrived.put(Part(b"".join(arrived), version, size))
                arrived, given = [], received
        self._arrived.put(Part(b"".join(arrived), version, received))

    def take(self, seconds: float) -> Part | None:
        """None if nothing arrives in that time. Raises the request's error after its last part."""
        try:
            part = self._arrived.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(part, Future):
            raise part.exception() or ConnectionError("the answer ended early")
        self.start += len(part.data)
        return part

    def cancel(self) -> None:
        self.cancelled = True
        self._request.cancel()
