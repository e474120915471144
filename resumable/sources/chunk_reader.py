"""One lane's open chunks: fetched ahead, leased while needed, and decoded by their own library."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from resumable import notices
from resumable.errors import ResumableError
from resumable.sources.cache import Cache, Lease, worth_retrying
from resumable.streams.retry import retrying
from resumable.streams.rows import Data, Finisher, select

ROW_BITS = 32  # a reference to a row is `chunk << ROW_BITS | row`
ROW_MASK = (1 << ROW_BITS) - 1
DOWNLOAD_THREADS = 4
MOST_OPEN = 128  # for a lane; each takes up to three file descriptors

Read = Callable[[int, int], Any]  # from a chunk's number and a row's number in it


class Chunk(NamedTuple):
    name: str
    start: int  # the rows that the dataset uses
    stop: int
    size: int  # bytes, once it is ready to read
    origin: str  # a path or URL
    in_place: bool  # a local file that needs no unpacking
    version: str  # changes when the dataset is written again


class Library(Protocol):
    """What is particular to litdata or Mosaic."""

    chunks: list[Chunk]
    draws: bool

    def fetch(self, chunk: int, scratch: Path) -> bytes:
        """Download, check and unpack. It may run on any thread."""

    def open(self, chunk: int, path: str) -> Callable[[int], Any]: ...

    def items(self, read: Read) -> Read:
        """Put the user's overrides and transforms on top of `read`."""


class _Open(NamedTuple):
    decode: Callable[[int], Any]
    lease: Lease | None


class ChunkReader(Finisher):
    def __init__(self, library: Library, cache: Cache) -> None:
        self._library, self._cache = library, cache
        self.draws = library.draws
        self._item = library.items(self._read)
        self._open: dict[int, _Open] = {}
        self._coming: dict[int, Future[Lease | None]] = {}
        self._threads = ThreadPoolExecutor(DOWNLOAD_THREADS, "resumable-download")

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        item = self._item
        return [item(reference >> ROW_BITS, reference & ROW_MASK) for reference in select(data, index)]

    def expect(self, chunk: int) -> None:
        known = chunk in self._open or chunk in self._coming
        if not known and not self._library.chunks[chunk].in_place and len(self._coming) < MOST_OPEN:
            self._coming[chunk] = self._threads.submit(self._acquire, chunk, only_if_room=True)

    def let_go(self, chunk: int) -> None:
        lease = self._open.pop(chunk).lease if chunk in self._open else self._arrived(chunk)
        if lease:
            self._cache.release(lease)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for chunk in (*self._open, *self._coming):
            self.let_go(chunk)

    def _read(self, chunk: int, row: int) -> Any:
        opened = self._open.get(chunk) or self._start(chunk)
        try:
            return opened.decode(row)
        except Exception:
            if not opened.lease or opened.lease.is_intact():
                raise
        self.let_go(chunk)
        return self._start(chunk).decode(row)

    def _arrived(self, chunk: int) -> Lease | None:
        """A download ahead that failed is left to the retries of the read itself."""
        future = self._coming.pop(chunk, None)
        return None if not future or future.cancel() or future.exception() else future.result()

    def _start(self, chunk: int) -> _Open:
        if len(self._open) >= MOST_OPEN:
            self.let_go(next(iter(self._open)))
        info = self._library.chunks[chunk]
        try:
            opened = (
                self._open_in_place(chunk)
                if info.in_place
                else retrying(partial(self._open_cached, chunk), worth_retrying)
            )
        except Exception as error:
            into = "" if info.in_place else f" into the cache {self._cache.root}"
            raise ResumableError(
                f"Could not read chunk {info.name!r} from {info.origin}{into}: {type(error).__name__}: {error}. "
                "Check the source, the network and the free disk space; then resume."
            ) from error
        self._open[chunk] = opened
        if opened.lease and opened.lease.over_size:
            notices.warn(
                f"The chunks in use need more than the cache's {self._cache.size:,} bytes, so it goes over while "
                "they are read. Raise cache_size, or lower open_shards or the number of workers."
            )
        return opened

    def _open_in_place(self, chunk: int) -> _Open:
        info = self._library.chunks[chunk]
        _require_whole(os.path.getsize(info.origin), info)
        return _Open(self._library.open(chunk, info.origin), None)

    def _open_cached(self, chunk: int) -> _Open:
        early = self._arrived(chunk)
        try:
            lease = self._acquire(chunk)  # checks it again, as it may have waited long
        finally:
            if early:
                early.release()
        assert lease
        try:
            return _Open(self._library.open(chunk, str(lease.path)), lease)
        except BaseException:
            lease.release()
            raise

    def _acquire(self, chunk: int, only_if_room: bool = False) -> Lease | None:
        info = self._library.chunks[chunk]

        def fetch(scratch: Path) -> bytes:
            data = self._library.fetch(chunk, scratch)
            _require_whole(len(data), info)
            return data

        return self._cache.acquire(f"{info.origin}\n{info.version}", info.size, fetch, only_if_room)


def _require_whole(size: int, chunk: Chunk) -> None:
    if size < chunk.size:
        raise OSError(f"it has {size} bytes, and the index says {chunk.size}")
