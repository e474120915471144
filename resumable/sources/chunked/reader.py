"""One lane's open chunks: fetched ahead, leased while needed, and decoded by their own library."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from resumable.errors import ResumableError
from resumable.order.windows import USUAL_OPEN_SHARDS
from resumable.state.fingerprints import bytes_digest
from resumable.storage.cache import Cache, Lease, is_disk_error
from resumable.storage.retry import Retrier, status_of
from resumable.streams.rows.views import Data, RowDecoder, select
from resumable.support import diagnostics

ROW_BITS = 32  # a reference to a row is `chunk << ROW_BITS | row`
ROW_MASK = (1 << ROW_BITS) - 1
MOST_OPEN = 128  # for a lane; each takes up to three file descriptors
# Part of the state format: a chunk's digest covers `SAMPLES` evenly spread runs of `SAMPLE_BYTES` bytes.
SAMPLES = 32
SAMPLE_BYTES = 1 << 13

Read = Callable[[int, int], Any]  # from a chunk's number and a row's number in it


class ChunkFile(NamedTuple):
    name: str
    start: int  # the rows that the dataset uses
    stop: int
    size: int  # bytes, once it is ready to read
    origin: str  # a path or URL
    in_place: bool  # a local file that needs no unpacking
    attempts: int = 3  # at a download that comes out damaged


class ChunkFormat(Protocol):
    """The methods that differ between litdata and Mosaic. `version` and `fetch` may run on any thread."""

    chunks: list[ChunkFile]
    uses_rng: bool

    def version(self, chunk: int) -> str:
        """Return a string that changes when the chunk is rewritten."""

    def fetch(self, chunk: int, scratch: Path) -> bytes:
        """Download, check and unpack."""

    def open(self, chunk: int, path: str) -> Callable[[int], Any]: ...

    def items(self, read: Read) -> Read:
        """Put the user's overrides and transforms on top of `read`."""


def local_version(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns}"


def s3_object(url: str) -> dict[str, str]:
    """Return the boto3 arguments that identify the object at this URL."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return {"Bucket": bucket, "Key": key}


def s3_version(client: Any, url: str, **arguments: str) -> str:
    head = client.head_object(**s3_object(url), **arguments)
    return f"{head.get('ETag')} {head.get('VersionId')}"


class _Open(NamedTuple):
    decode: Callable[[int], Any]
    lease: Lease | None


class ChunkReader(RowDecoder):
    def __init__(self, chunk_format: ChunkFormat, cache: Cache, retrier: Retrier) -> None:
        self._format = chunk_format
        self._cache = cache
        self._retrier = retrier
        self.uses_rng = chunk_format.uses_rng
        self._item = chunk_format.items(self._read)
        self._open: dict[int, _Open] = {}
        self._coming: dict[int, Future[Lease | None]] = {}
        self._threads = ThreadPoolExecutor(USUAL_OPEN_SHARDS, "resumable-download")
        self.digests: dict[int, int] = {}  # of the open chunks
        self.openings = 0

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        item = self._item
        return [item(reference >> ROW_BITS, reference & ROW_MASK) for reference in select(data, index)]

    def expect(self, chunk: int) -> None:
        known = chunk in self._open or chunk in self._coming
        if not known and not self._format.chunks[chunk].in_place and len(self._coming) < MOST_OPEN:
            self._coming[chunk] = self._threads.submit(self._acquire, chunk, only_if_room=True)

    def digest(self, chunk: int) -> int:
        if chunk not in self._open:
            self._start(chunk)
        return self.digests[chunk]

    def let_go(self, chunk: int) -> None:
        self.digests.pop(chunk, None)
        lease = self._open.pop(chunk).lease if chunk in self._open else self._arrived(chunk)
        if lease:
            self._cache.release(lease)

    def close(self) -> None:
        self._retrier.stop()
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
        """Return a prefetched chunk's lease. After a failed prefetch it returns None, and the read itself retries."""
        future = self._coming.pop(chunk, None)
        return None if not future or future.cancel() or future.exception() else future.result()

    def _start(self, chunk: int) -> _Open:
        if len(self._open) >= MOST_OPEN:
            self.let_go(next(iter(self._open)))
        info = self._format.chunks[chunk]

        def attempts(error: BaseException) -> int:
            return 1 if is_disk_error(error) or status_of(error) else info.attempts

        try:
            if info.in_place:
                _require_whole(os.path.getsize(info.origin), info)
                opened = _Open(self._format.open(chunk, info.origin), None)
            else:
                opened = self._retrier.call(partial(self._open_cached, chunk), info.origin, attempts)
        except Exception as error:
            into = "" if info.in_place else f" into the cache {self._cache.root}"
            raise ResumableError(
                f"Could not read chunk {info.name!r} from {info.origin}{into}: {type(error).__name__}: {error}. "
                "Check the source, the network and the free disk space; then resume."
            ) from error
        self._open[chunk] = opened
        self.openings = self.openings + 1
        self.digests[chunk] = _sampled_digest(opened.lease.path if opened.lease else Path(info.origin))
        if opened.lease and opened.lease.over_size:
            diagnostics.warn(
                f"The chunks in use need more than the cache's {self._cache.size:,} bytes, so it goes over while "
                "they are read. Raise cache_size, or lower open_shards or the number of workers."
            )
        return opened

    def _open_cached(self, chunk: int) -> _Open:
        lease = self._arrived(chunk)
        if lease and not lease.is_intact():  # it may have waited long
            lease.release()
            lease = None
        lease = lease or self._acquire(chunk)
        assert lease
        try:
            return _Open(self._format.open(chunk, str(lease.path)), lease)
        except BaseException:
            lease.release()
            raise

    def _acquire(self, chunk: int, only_if_room: bool = False) -> Lease | None:
        info = self._format.chunks[chunk]

        def fetch(scratch: Path) -> bytes:
            data = self._format.fetch(chunk, scratch)
            _require_whole(len(data), info)
            return data

        return self._cache.acquire(f"{info.origin}\n{self._format.version(chunk)}", info.size, fetch, only_if_room)


def _sampled_digest(path: Path) -> int:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, max(SAMPLE_BYTES, size // SAMPLES))
        return bytes_digest(b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts), size)


def _require_whole(size: int, chunk: ChunkFile) -> None:
    if size < chunk.size:
        raise OSError(f"it has {size} bytes, and the index says {chunk.size}")
