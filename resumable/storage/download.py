"""One request for a range of a file. It runs in the background, and its bytes can be read as they arrive."""

import queue
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

SMALLEST_PART = 1 << 17  # smaller arrivals are collected, since each part wakes the reader
LARGEST_PART = 1 << 20


class Answer(NamedTuple):
    """What a store's response says about its bytes. A field is None if the response omits it."""

    version: str | None = None
    start: int | None = None
    stop: int | None = None
    file_size: int | None = None

    @classmethod
    def of(cls, version: str | None, content_range: str | None) -> "Answer":
        found = re.fullmatch(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)", (content_range or "").strip())
        if not found:
            return cls(version)
        start, stop = (int(found[1]), int(found[2]) + 1) if found[1] else (None, None)
        return cls(version, start, stop, None if found[3] == "*" else int(found[3]))


class BodyPart(NamedTuple):
    """Some bytes of a response."""

    data: bytes
    answer: Answer
    is_as_asked: bool  # if not, it is all that the store has sent


class Download:
    """One request. The store's thread adds parts, and the reader's takes them."""

    def __init__(self, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self.cancelled = False
        self._arrived: queue.SimpleQueue[BodyPart | Future[Any]] = queue.SimpleQueue()
        self._request: Future[Any] = Future()

    def follow(self, request: Future[Any]) -> None:
        """Tie the download to the request that adds its parts, so that it sees its end and can cancel it."""
        self._request = request
        request.add_done_callback(self._arrived.put)

    def add_whole(self, data: bytes, answer: Answer) -> None:
        self._arrived.put(BodyPart(data, answer, self._is_as_asked(len(data), answer)))

    async def add_body(self, read: Callable[[int], Awaitable[bytes]], size: int | None, answer: Answer) -> None:
        """Queue a response's body. The requested range is streamed in parts, and any other range is queued whole."""
        arrived: list[bytes] = []
        received = given = 0
        streams = size is not None and self._is_as_asked(size, answer)
        while data := await read(LARGEST_PART):
            arrived.append(data)
            received += len(data)
            # The last part waits for the body's end, where the client checks it.
            if streams and given + SMALLEST_PART <= received < self.stop - self.start:
                self._arrived.put(BodyPart(b"".join(arrived), answer, True))
                arrived = []
                given = received
        if given and received != size:
            raise ConnectionError("the answer ended early")
        self._arrived.put(BodyPart(b"".join(arrived), answer, self._is_as_asked(received, answer)))

    def take(self, seconds: float) -> BodyPart | None:
        """Return the next part, or None if none arrives in time. Raises the request's error after its last part."""
        try:
            part = self._arrived.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(part, Future):
            raise part.exception() or ConnectionError("the answer ended early")
        return part

    def cancel(self) -> None:
        self.cancelled = True
        self._request.cancel()

    def _is_as_asked(self, size: int, answer: Answer) -> bool:
        return size == self.stop - self.start and answer[1:3] in ((None, None), (self.start, self.stop))
