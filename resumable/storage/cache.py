"""The chunk cache that all ranks, workers and jobs on a node share.

It keeps no counters. A chunk is in use while some process holds a shared `flock` on its lease file, and
the kernel drops the locks of a process that dies. An entry is a folder named `<hash>-<bytes>`:

    lease      locked shared by users, and exclusively by whoever evicts the entry
    fetching   locked by the one process that downloads
    scratch/   partial files
    sum, data  the checksum, and the chunk, which is renamed into place whole
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tenacity
import xxhash
from filelock import FileLock

FOLDER = "resumable-chunks"
FETCH_WAIT = 600  # seconds to wait for another process's download
EVICTION_WAIT = 60
LARGEST_DEFAULT_SIZE = 100 * 10**9

_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)")

Fetch = Callable[[Path], bytes]  # takes a folder for partial files, and returns the checked chunk


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def default_size(folder: Path) -> int:
    """Return a fifth of the disk that contains the folder, up to a fixed limit."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return min(LARGEST_DEFAULT_SIZE, shutil.disk_usage(existing).total // 5)


def is_disk_error(error: BaseException) -> bool:
    """Whether the local disk is at fault, so that another attempt would not help."""
    hopeless = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG, errno.ENOTDIR)
    return getattr(error, "errno", None) in hopeless


class Lease:
    """Keeps an entry from being evicted."""

    def __init__(self, entry: Path, operation: int) -> None:
        self.entry = entry
        self.path = entry / "data"
        self.over_size = False
        self._descriptor = os.open(entry / "lease", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, operation | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._descriptor), os.stat(entry / "lease")):
                raise FileNotFoundError(f"{entry} was evicted meanwhile")
        except OSError:
            self.release()
            raise

    def is_intact(self) -> bool:
        try:
            with self.path.open("rb") as file:
                found = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
            return found.encode() == (self.entry / "sum").read_bytes()
        except FileNotFoundError:
            return False

    def release(self) -> None:
        os.utime(self._descriptor)  # the entry's last use
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked child shares the lock
        os.close(self._descriptor)


@dataclass(frozen=True)
class Cache:
    root: Path
    size: int | None
    is_private: bool = False  # a chunk may be one that only its owner can read

    def acquire(self, key: str, size: int, fetch: Fetch, only_if_room: bool = False) -> Lease | None:
        """Lease a chunk, and fetch it if it is missing or damaged."""
        entry = self.root / f"{xxhash.xxh3_128_hexdigest(key.encode())}-{size}"
        if self.is_private:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            self.root.chmod(0o700)
        lease = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((BlockingIOError, FileNotFoundError, FileExistsError)),
            wait=tenacity.wait_fixed(0.01),
            stop=tenacity.stop_after_delay(EVICTION_WAIT),
            reraise=True,
        )(partial(_lease, entry))
        try:
            if not lease.is_intact():
                lease.over_size = not self.trim()
                if lease.over_size and only_if_room:
                    self.release(lease)
                    return None
                with FileLock(entry / "fetching", timeout=FETCH_WAIT):
                    if not lease.is_intact():
                        _fill(entry, fetch)
        except BaseException:
            self.release(lease)
            raise
        return lease

    def release(self, lease: Lease) -> None:
        lease.release()
        self.trim()

    def trim(self) -> bool:
        """Evict the least recently used chunks that are not in use. Returns whether the rest fit."""
        if self.size is None:
            return True
        matches = (_ENTRY.fullmatch(path.name) for path in self.root.glob("*"))
        sizes = {self.root / match[0]: int(match[1]) for match in matches if match}
        excess = sum(sizes.values()) - self.size
        for entry in sorted(sizes, key=_last_use) if excess > 0 else ():
            if excess > 0 and _evict(entry):
                excess -= sizes[entry]
        return excess <= 0


def _lease(entry: Path) -> Lease:
    entry.mkdir(parents=True, exist_ok=True)
    return Lease(entry, fcntl.LOCK_SH)


def _fill(entry: Path, fetch: Fetch) -> None:
    scratch = entry / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        data = fetch(scratch)
        (scratch / "whole").write_bytes(data)
        (entry / "sum").write_text(xxhash.xxh3_64_hexdigest(data))
        (scratch / "whole").replace(entry / "data")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _last_use(entry: Path) -> float:
    try:
        return (entry / "lease").stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _evict(entry: Path) -> bool:
    try:
        lease = Lease(entry, fcntl.LOCK_EX)
    except (BlockingIOError, PermissionError):
        return False
    except FileNotFoundError:
        return True
    shutil.rmtree(entry / "scratch", ignore_errors=True)
    # The lease file goes last: from then on another process may take the folder for a new entry.
    for name in ("data", "sum", "fetching", "lease"):
        (entry / name).unlink(missing_ok=True)
    with suppress(OSError):
        entry.rmdir()
    lease.release()
    return True
