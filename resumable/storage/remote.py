"""A remote file that can seek. It is read in checked and retried ranges, all of one version."""

import io
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from resumable.errors import ResumableError, replaced
from resumable.storage.download import BodyPart, Download
from resumable.storage.retry import Retrier
from resumable.storage.seeking import Seeking
from resumable.storage.stores import stored_file

SMALLEST_BLOCK = 1 << 16  # also read past the wanted bytes, where the rest of a line usually lies
FIRST_BLOCK = (1 << 20) + SMALLEST_BLOCK  # a first chunk of lines, to its last line's end
LARGEST_BLOCK = 12 << 20
LEAST_LEAD = 3 << 20  # with no more than this asked for and unread, the next block is asked for
KEPT_BEHIND = 1 << 20  # a reader that has looked at a file's first bytes goes back to them


class UnknownSizeError(ResumableError):
    """The store does not say how long a file is, so it cannot be read in ranges."""


@dataclass
class Identity:
    """A remote file's size and version. The store's first response sets them, and every later one must agree."""

    size: int | None = None
    version: str | None = None

    def require_same(self, url: str, size: int | None, version: str | None) -> None:
        """Record a response's size and version, and raise if an earlier response differed. None means unknown."""
        self.size = size if self.size is None else self.size
        self.version = self.version or version
        if size not in (None, self.size) or version not in (None, self.version):
            raise replaced(url)


class RemoteFile(Seeking, io.BufferedIOBase):
    """Reads ahead in growing blocks up to `limit`, so short reads fetch little and long reads need few requests.

    The next block is requested before the current one runs out, which hides the store's latency.

    Invariant: the received parts, followed by the running downloads, cover one contiguous range.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any] | None,
        retrier: Retrier,
        from_start: bool = False,
        identity: Identity | None = None,
    ) -> None:
        """With `from_start`, the first block is asked for together with the size, which saves one round trip."""
        self._downloads: deque[Download] = deque()
        self._parts: deque[bytes] = deque()
        self._held_start = self._held_stop = self._asked_stop = 0
        self._last_start = 0
        self._last = b""  # the part in which the last read ended
        self._url = url
        self.retrier = retrier
        self._identity = identity or Identity()
        self._stored = retrier.call(partial(stored_file, url, options, retrier))
        self._block = FIRST_BLOCK
        self.size = FIRST_BLOCK  # until the store has answered
        if from_start:
            self._ask(0, FIRST_BLOCK)
        try:
            self.size = self.limit = self._learn_size()
        except BaseException:
            self.close()
            raise
        self._asked_stop = min(self._asked_stop, self.size)
        self._ask_again_at = 0 if from_start else self.size

    def read(self, size: int | None = -1) -> bytes:
        start = min(self._position, self.size)
        stop = self.size if size is None or size < 0 else min(start + size, self.size)
        first = self._last_start
        if first <= start and stop <= min(first + len(self._last), self._ask_again_at):
            self._position = stop
            return self._last[start - first : stop - first]
        self._hold(start, stop, self.limit, beyond=SMALLEST_BLOCK)
        self._position = stop
        return self._joined(start, stop)

    read1 = read

    def readline(self, size: int | None = -1) -> bytes:
        found: list[bytes] = []
        while self._position < self.size and not (found and found[-1].endswith(b"\n")):
            at = self._position - self._last_start
            if 0 <= at < len(self._last):
                found.append(self.read((self._last.find(b"\n", at) + 1 or len(self._last)) - at))
            else:
                found.append(self.read(1))
        return b"".join(found)

    def fetch(self, start: int, stop: int, limit: int = 0) -> None:
        """Fetch these bytes for the reads that follow, and read ahead only up to `limit`."""
        self._hold(start, min(stop, self.size), limit)

    def close(self) -> None:
        self._start_over(0)
        super().close()

    def _learn_size(self) -> int:
        size, version = self.retrier.call(self._stored.describe, self._url)
        if size is None:
            raise UnknownSizeError(f"The store does not give the size of {self._url}. Serve it with a Content-Length.")
        self._identity.require_same(self._url, int(size), version)
        return int(size)

    def _hold(self, start: int, stop: int, limit: int, beyond: int = 0) -> None:
        if start >= stop:
            return
        if not self._held_start <= start <= self._asked_stop:
            self._start_over(start)
        if self._asked_stop < stop:
            self._ask(stop + beyond, limit)
        while stop > self._ask_again_at:
            self._ask(self._asked_stop, limit)
        while self._held_stop < stop:
            while self._parts and self._held_start + len(self._parts[0]) < start - KEPT_BEHIND:
                self._held_start += len(self._parts.popleft())
            self.retrier.call(self._receive, self._url)

    def _ask(self, least_stop: int, limit: int) -> None:
        start = self._asked_stop
        stop = min(self.size, max(least_stop, min(start + self._block, limit)))
        self._ask_again_at = self.size
        if start < stop:
            self._downloads.append(self._stored.download(start, stop))
            self._asked_stop = stop
        if start < min(stop, limit):
            self._ask_again_at = stop - max(LEAST_LEAD, (stop - start) // 2)
            self._block = min(LARGEST_BLOCK, 4 * self._block)

    def _receive(self) -> None:
        """Take the next part. After a failure, the rest of its range is asked for again."""
        if self._downloads[0].cancelled:
            self._downloads[0] = self._stored.download(self._held_stop, min(self._downloads[0].stop, self.size))
        download = self._downloads[0]
        try:
            part = self._stored.next_part(download)
            self._identity.require_same(self._url, part.answer.file_size, part.answer.version)
            data = part.data if part.is_as_asked else self._useful_bytes(part, download)
        except BaseException:
            download.cancel()
            raise
        self._parts.append(data)
        self._held_stop += len(data)
        if self._downloads and self._held_stop >= min(download.stop, self.size):
            self._downloads.popleft()

    def _useful_bytes(self, part: BodyPart, download: Download) -> bytes:
        """Extract the usable bytes of a response with the wrong range. The rest of the range is requested again."""
        data = part.data
        (_, start, stop, _) = part.answer
        download.cancel()
        if len(data) == self.size and not start:  # the whole file: a short one, or the server ignores `Range`
            self._start_over(0)
            self._asked_stop = self.size
            return data
        if start is not None and stop == start + len(data) and start <= download.start < stop:
            return data[download.start - start : download.stop - start]
        self._identity.require_same(self._url, *self._stored.describe())
        sent = f"{len(data):,} bytes" + ("" if start is None else f" from byte {start:,}")
        raise ConnectionError(f"asked {self._url} for bytes {download.start:,} to {download.stop:,}, and got {sent}")

    def _start_over(self, start: int) -> None:
        while self._downloads:
            self._downloads.pop().cancel()
        self._parts.clear()
        self._held_start = self._held_stop = self._asked_stop = start
        self._last_start = start
        self._last = b""

    def _joined(self, start: int, stop: int) -> bytes:
        views = []
        first = self._held_start
        for part in self._parts:
            if first >= stop:
                break
            if first + len(part) > start:
                views.append(memoryview(part)[max(0, start - first) : stop - first])
                self._last_start = first
                self._last = part
            first += len(part)
        return b"".join(views)
