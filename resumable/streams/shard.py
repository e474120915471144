"""A shard, and the stream of raw rows from one piece of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from resumable.errors import ResumableError
from resumable.failures import locate
from resumable.order.chance import Key
from resumable.order.dealing import Piece, Range, cut
from resumable.order.steps import BadRow
from resumable.streams.base import Cursor
from resumable.streams.retry import is_transient, retrying
from resumable.streams.rows import NO_ROWS, Data, Rows


class Shard:
    """A part of a source that can be read alone. A new kind of source subclasses this."""

    name: str
    rows: int | None = None  # where it is known without I/O
    first_row = 0  # the number that messages give to its first row
    seekable = False  # whether `count` is cheap and `read` reaches its start without reading up to it
    remote = False
    maybe_endless = False
    caveat: str | None = None  # a warning to give when it is read

    def identity(self) -> Any:
        """Plain data for the source's fingerprint."""
        return self.name

    def count(self) -> int:
        assert self.rows is not None
        return self.rows

    def stamp(self) -> int:
        """A small number that changes with the content, or 0 where there is none to be had cheaply."""
        return 0

    def read(self, start: int, key: Key) -> Iterator[Data]:
        """The rows from `start` on, in tables or lists of any size. `key` seeds any code of the user's."""
        raise NotImplementedError


def after(start: int, chunks: Iterator[Data]) -> Iterator[Data]:
    """Seek by reading."""
    for data in chunks:
        if start < len(data):
            yield data[start:] if start else data
        start = max(0, start - len(data))


class Clipped(Shard):
    """Rows `start` to `stop` of another shard."""

    def __init__(self, shard: Shard, start: int, stop: int | None = None) -> None:
        self._shard, self._start, self._stop = shard, start, stop
        self.name, self.seekable, self.remote = shard.name, shard.seekable, shard.remote
        self.first_row = shard.first_row + start
        self.maybe_endless = shard.maybe_endless and stop is None
        self.rows = None if shard.rows is None else self.count()

    def count(self) -> int:
        return (self._shard.count() if self._stop is None else self._stop) - self._start

    def stamp(self) -> int:
        return self._shard.stamp()

    def read(self, start: int, key: Key) -> Iterator[Data]:
        offset = self._start + start
        for data in self._shard.read(offset, key):
            if self._stop is not None and offset + len(data) >= self._stop:
                yield data[: self._stop - offset]
                return
            offset += len(data)
            yield data


class PieceStream:
    """Its cursor is the number of the shard's next raw row. It opens the shard at the first `take`."""

    def __init__(self, shard: Shard, piece: Piece, by_strides: bool, grain: int, key: Key, percent: int) -> None:
        self._shard, self._piece, self._grain, self._key = shard, piece, grain, key
        self._by_strides = by_strides
        self.percent = percent  # of the piece, for progress bars; it stays 0 where the size is unknown
        self._offset: int | None = None
        self._chunks: Iterator[Data] | None = None
        self._read_to = 0
        self._start = 0
        self._stop: int | None = None
        self._rest = NO_ROWS

    def at(self, cursor: Cursor) -> "PieceStream":
        self._offset = cursor
        return self

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or self._load()):
            rows, self._rest = self._rest[:count], self._rest[count:]
            if len(rows):
                taken.append(rows)
                count -= len(rows)
                self._offset = int(rows.places[-1, 1]) + 1 - self._shard.first_row
                if self._shard.seekable:
                    size = (self._stop or self._shard.count()) - self._start
                    self.percent = min(100, 100 * (self._offset - self._start) // size)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._offset

    def shard_rows(self, ended: bool) -> int | None:
        """The size of the whole shard, where reading this piece has shown it."""
        if self._shard.seekable:
            return self._shard.count()
        return self._read_to if ended else None

    def _load(self) -> bool:
        try:
            data = retrying(self._read, self._may_pass)
        except ResumableError:
            raise
        except Exception as error:
            row = self._shard.first_row + self._read_to
            locate(error, f"while reading shard {self._shard.name!r} from row {row}")
            raise
        if data is None:
            self._chunks = iter(())  # closes the file
            return False
        start = self._read_to
        self._read_to += len(data)
        self._rest = Rows.read_from(self._shard.name, data, self._shard.first_row + start)
        if self._by_strides:
            _, part, parts = self._piece
            self._rest = self._rest[np.arange(start, self._read_to) // self._grain % parts == part]
        return True

    def _may_pass(self, error: BaseException) -> bool:
        # fsspec reports a request that failed for any reason as a missing file.
        return is_transient(error) or (self._shard.remote and isinstance(error, FileNotFoundError))

    def _read(self) -> Data | None:
        chunks, self._chunks = self._chunks, None  # after a failure, the next try opens the shard again
        if chunks is None:
            self._start, self._stop = self._bounds()
            self._read_to = max(self._start, self._offset or 0, self._read_to)
            chunks = self._shard.read(self._read_to, self._key)
        if self._stop is not None and self._read_to >= self._stop:
            return None
        data = next(chunks, None)
        self._chunks = chunks
        return data if data is None or self._stop is None else data[: self._stop - self._read_to]

    def _bounds(self) -> tuple[int, int | None]:
        if isinstance(self._piece, Range):
            return self._piece.start, self._piece.stop
        _, part, parts = self._piece
        if parts == 1 or self._by_strides:
            return 0, None
        total = self._shard.count()
        return cut(total, part, parts, self._grain), cut(total, part + 1, parts, self._grain)
