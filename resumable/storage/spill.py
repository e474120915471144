"""Temporary storage for data that was read before it is needed."""

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Generic, TypeVar

Item = TypeVar("Item")

BYTES_IN_MEMORY = 1 << 20  # a larger spill moves to a file
# These three limit all the spills of a process together.
MOST_BYTES = 1 << 30
MOST_SHARE_OF_FREE_SPACE = 1 / 64  # a node runs dozens of workers, and checkpoints may need the same disk
MOST_FILES = 128

_sizes: dict[IO[bytes], int] = {}


class Spill(Generic[Item]):
    """Stores items in an unnamed temporary file, which the operating system removes even after a kill.

    If an item does not fit, all items are dropped and `is_complete` becomes False. The caller then has to read them
    from their source again.
    """

    def __init__(self) -> None:
        # Closing a buffered file seeks, so a forked child would move the offset that it shares with its parent.
        self._file = tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY, buffering=0)  # noqa: SIM115
        self._count = 0
        self._release = weakref.finalize(self, _release, self._file)

    @property
    def is_complete(self) -> bool:
        return self._release.alive

    def add(self, item: Item) -> None:
        if not self.is_complete:
            return
        try:
            self._write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        except OSError:  # the disk is full or read-only
            self._release()

    def drain(self) -> Iterator[Item]:
        """Yield the items in order, and then free their space."""
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)
        self._release()

    def _write(self, data: bytes) -> None:
        _sizes[self._file] = self._file.tell() + len(data)
        sizes = list(_sizes.values())  # other threads change the dict
        files = sum(size > BYTES_IN_MEMORY for size in sizes)
        free = shutil.disk_usage(tempfile.gettempdir()).free
        if files > MOST_FILES or sum(sizes) > min(MOST_BYTES, MOST_SHARE_OF_FREE_SPACE * free):
            self._release()
            return
        self._file.write(data)
        if self._file.seek(0, os.SEEK_END) < _sizes[self._file]:  # an unbuffered write can be partial
            self._release()
            return
        self._count += 1


def _release(file: IO[bytes]) -> None:
    _sizes.pop(file, None)
    with suppress(OSError):  # a network file system can report a failed write here
        file.close()
