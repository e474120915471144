"""Local files, of which any number can be open at once."""

import io
import os
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

from resumable.errors import replaced
from resumable.storage.seeking import Seeking

MOST_DESCRIPTORS = 128  # that a process keeps; the other files are reopened for each read

_holding: "WeakSet[LocalFile]" = WeakSet()


class LocalFile(Seeking, io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path = path
        self._kept: io.FileIO | None = None
        file = io.FileIO(path)
        self._status = os.fstat(file.fileno())
        self.size = self._status.st_size
        if len(_holding) < MOST_DESCRIPTORS:
            self._kept = file
            _holding.add(self)
        else:
            file.close()

    def readinto(self, buffer: Any) -> int:
        with nullcontext(self._kept) if self._kept else self._reopened() as file:
            count = os.preadv(file.fileno(), [buffer], self._position)
        self._position += count
        return count

    def close(self) -> None:
        _holding.discard(self)
        if self._kept:
            self._kept.close()
        super().close()

    def _reopened(self) -> io.FileIO:
        file = io.FileIO(self._path)
        if not os.path.samestat(os.fstat(file.fileno()), self._status):
            file.close()
            raise replaced(self._path)
        return file
