"""Local and remote files that can seek. A remote one is read in checked and retried ranges."""

import asyncio
import concurrent.futures
import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import IO, Any, NamedTuple

import fsspec
import fsspec.asyn
from fsspec.compression import compr

from resumable.errors import ResumableError
from resumable.storage.retry import Retrier, Stopped, is_transient

SMALLEST_BLOCK = 1 << 16  # also read past the wanted bytes, where the rest of a line usually lies
FIRST_BLOCK = 1 << 20
LARGEST_BLOCK = 16 << 20
MOST_SIZES_ASKED, SIZES_AT_ONCE = 256, 32
LONGEST_FIRST_WAIT = 15.0  # seconds for one request; it doubles with each stall


class UnknownSizeError(ResumableError):
    """The store does not say how long a file is, so it cannot be read in ranges."""


class Location(NamedTuple):
    """A path or URL, and the options of its file system."""

    url: str
    options: Mapping[str, Any] | None = None
    compression: str | None = None  # its name in fsspec

    @property
    def remote(self) -> bool:
        return "://" in self.url and not self.url.startswith("file://")

    def file_system(self) -> tuple[Any, str]:
        restart_fsspec(os.getpid())
        system, path = fsspec.core.url_to_fs(self.url, **self.options or {})
        if system.async_impl:
            _file_systems.add(system)
        return system, path

    def open(self, retrier: Retrier, limit: int | None = None) -> tuple[IO[bytes], int]:
        """The file as it is stored, and its size. It does not read ahead past `limit`."""
        if self.remote:
            remote = RemoteFile(self, retrier)
            remote.limit = remote.size if limit is None else limit
            return remote, remote.size  # type: ignore[return-value]
        file = open(self.url.removeprefix("file://"), "rb")  # noqa: SIM115
        return file, os.fstat(file.fileno()).st_size

    def decompressed(self, file: IO[bytes]) -> IO[bytes]:
        return compr[self.compression](file, mode="rb") if self.compression else file


_FIRST_PROCESS = os.getpid()
# fsspec drops its instances in a forked child. Collecting one there takes its sockets off the epoll set that the
# child shares with its parent, whose next request on them then stalls.
_file_systems: set[Any] = set()


@cache
def restart_fsspec(pid: int) -> None:
    """A forked worker lacks the thread of fsspec's event loop, and older versions would wait for it forever."""
    if pid != _FIRST_PROCESS and not (fsspec.asyn.iothread[0] and fsspec.asyn.iothread[0].is_alive()):
        fsspec.asyn.reset_lock()


def next_block(size: int) -> int:
    """A short look fetches little, and a long read soon needs few requests."""
    return min(LARGEST_BLOCK, 4 * size)


def listed_sizes(locations: Sequence[Location], retrier: Retrier) -> list[int] | None:
    """The files' sizes, if they can all be had without reading any. HTTP has no listing, so few are asked for."""
    asked = [location for location in locations if location.url.startswith(("http://", "https://"))]
    if len(asked) > MOST_SIZES_ASKED:
        return None
    sizes: dict[str, int] = {}

    def size(location: Location) -> int:
        folder = location.url.rpartition("/")[0]
        if not location.remote:
            return os.path.getsize(location.url.removeprefix("file://"))
        if location.url not in sizes:
            system, path = location._replace(url=folder).file_system()
            entries = retrier.call(partial(system.ls, path, detail=True), folder)
            sizes.update({f"{folder}/{entry['name'].rpartition('/')[2]}": entry["size"] for entry in entries})
        return sizes[location.url]

    try:
        with concurrent.futures.ThreadPoolExecutor(SIZES_AT_ONCE) as threads:
            sizes.update(threads.map(lambda location: (location.url, RemoteFile(location, retrier).size), asked))
        return [int(size(location)) for location in locations]
    except (OSError, NotImplementedError, UnknownSizeError, KeyError, TypeError) as error:
        if is_transient(error):
            raise
        return None  # a store may let us read and not list, and a missing file is reported when it is reached
    finally:
        retrier.warn()


class RemoteFile(io.BufferedIOBase):
    """Reads ahead in growing blocks, up to `limit`."""

    def __init__(self, location: Location, retrier: Retrier) -> None:
        self._url, self._retrier = location.url, retrier
        self._system, self._path = retrier.call(location.file_system, location.url)
        self._wait = min(LONGEST_FIRST_WAIT, max(1.0, retrier.timeout / 8))
        size = retrier.call(self._ask_size, self._url)
        if size is None:
            raise UnknownSizeError(f"The store does not give the size of {self._url}. Serve it with a Content-Length.")
        self.size = self.limit = int(size)
        self._position = self._block_start = 0
        self._block, self._next_block = b"", FIRST_BLOCK

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, (0, self._position, self.size)[whence] + offset)
        return self._position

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

    def _ask_size(self) -> int | None:
        return self._request(self._system.info, "_info").get("size")

    def _ask_range(self, start: int, stop: int) -> tuple[int, bytes]:
        data = self._request(self._system.cat_file, "_cat_file", start=start, end=stop)
        if len(data) == self.size:  # the server ignores `Range`, so keep it all
            return 0, data
        if len(data) != stop - start:
            if self._ask_size() != self.size:
                raise ResumableError(f"{self._url} changed its size while it was being read. Restore it, and resume.")
            raise ConnectionError(f"asked for {stop - start:,} bytes and got {len(data):,}")
        return start, data

    def _request(self, blocking: Callable[..., Any], coroutine: str, **arguments: int) -> Any:
        """Through fsspec's asynchronous interface where there is one, so that a stall or a closed lane ends it."""
        if not self._system.async_impl:
            return blocking(self._path, **arguments)
        work = asyncio.wait_for(getattr(self._system, coroutine)(self._path, **arguments), self._wait)
        future = asyncio.run_coroutine_threadsafe(work, self._system.loop)
        while not concurrent.futures.wait([future], 0.05).done:
            if self._retrier.stopped.is_set():
                future.cancel()
                raise Stopped
        if isinstance(future.exception(), TimeoutError):
            self._wait = min(2 * self._wait, max(self._wait, self._retrier.timeout))
        return future.result()
