"""A remote file that can seek. It is read in checked and retried ranges, all of one version."""

import io
from collections.abc import Mapping
from functools import partial
from typing import Any

from resumable.errors import ResumableError, replaced
from resumable.storage.retry import Retrier
from resumable.storage.seeking import Seeking
from resumable.storage.stores import stored_file

SMALLEST_BLOCK = 1 << 16  # also read past the wanted bytes, where the rest of a line usually lies
FIRST_BLOCK = (1 << 20) + SMALLEST_BLOCK  # a first chunk of lines, to its last line's end
LARGEST_BLOCK = 16 << 20


class UnknownSizeError(ResumableError):
    """The store does not say how long a file is, so it cannot be read in ranges."""


def next_block(size: int) -> int:
    """A short look fetches little, and a long read soon needs few requests."""
    return min(LARGEST_BLOCK, 4 * size)


class RemoteFile(Seeking, io.BufferedIOBase):
    """Reads ahead in growing blocks, up to `limit`."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, retrier: Retrier) -> None:
        self._url, self._retrier = url, retrier
        self._stored = retrier.call(partial(stored_file, url, options, retrier), url)
        size, self._version = retrier.call(self._stored.describe, url)
        if size is None:
            raise UnknownSizeError(f"The store does not give the size of {self._url}. Serve it with a Content-Length.")
        self.size = self.limit = int(size)
        self._block_start = 0
        self._block, self._next_block = b"", FIRST_BLOCK

    def read(self, size: int | None = -1) -> bytes:
        start = min(self._position, self.size)
        stop = self._position = self.size if size is None or size < 0 else min(start + size, self.size)
        first = self._block_start
        kept = self._block[start - first : stop - first] if start >= first else b""
        if len(kept) == stop - start:
            return kept
        start += len(kept)
        self.fetch(start, max(stop + SMALLEST_BLOCK, min(start + self._next_block, self.limit)))
        self._next_block = next_block(self._next_block)
        return kept + self._block[start - self._block_start : stop - self._block_start]

    read1 = read

    def readline(self, size: int | None = -1) -> bytes:
        parts: list[bytes] = []
        while self._position < self.size and not (parts and parts[-1].endswith(b"\n")):
            at = self._position - self._block_start
            if 0 <= at < len(self._block):
                parts.append(self.read((self._block.find(b"\n", at) + 1 or len(self._block)) - at))
            else:
                parts.append(self.read(1))
        return b"".join(parts)

    def fetch(self, start: int, stop: int) -> None:
        """Hold these bytes for the reads that follow."""
        stop = min(stop, self.size)
        if not self._block_start <= start <= stop <= self._block_start + len(self._block):
            self._block = b""
            self._block_start, self._block = self._retrier.call(partial(self._ask_range, start, stop), self._url)

    def require_unchanged(self) -> None:
        """For a file that another library reads by its URL."""
        size, version = self._retrier.call(self._stored.describe, self._url)
        self._hold_version(version)
        if size != self.size:
            raise replaced(self._url)

    def _hold_version(self, version: str | None) -> None:
        self._version = self._version or version
        if version not in (None, self._version):
            raise replaced(self._url)

    def _ask_range(self, start: int, stop: int) -> tuple[int, bytes]:
        data, version = self._stored.read(start, stop)
        self._hold_version(version)
        if len(data) == self.size:  # the server ignores `Range`, so keep it all
            return 0, data
        if len(data) != stop - start:
            if self._stored.describe()[0] != self.size:
                raise ResumableError(f"{self._url} changed its size while it was being read. Restore it, and resume.")
            raise ConnectionError(f"asked for {stop - start:,} bytes and got {len(data):,}")
        return start, data
