"""The `Shard` base class, which each kind of source implements."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from resumable.errors import ResumableError
from resumable.formats.rules import CURRENT, Rules
from resumable.order.assignment import Piece, cut
from resumable.order.dealing import Dealing
from resumable.order.rng import Key
from resumable.order.row_groups import part_bounds
from resumable.storage.files import Location
from resumable.storage.hub import HubFile
from resumable.storage.retry import Retrier
from resumable.streams.rows.sampling import Sampler
from resumable.streams.rows.views import Data

UNCHECKED = 0


class Chunk(NamedTuple):
    """Raw rows that are read together. Its bounds must not depend on where the reading began."""

    data: Data
    row: int  # the number of its first row
    digest: int  # of its raw data, so that a resume notices a rewritten file; `UNCHECKED` if something else does
    offset: int = 0  # the byte at which it starts, where a shard can go straight there
    origin_rows: np.ndarray | None = None  # each row's ROW, where they are not simply counted
    origin_shards: np.ndarray | None = None  # each row's SHARD, where that is another than the one being read
    present: np.ndarray | None = None  # False for rows that are to be left out
    span: tuple[float, float] | None = (
        None  # the shares of its piece's bytes before and through it, where it cannot seek
    )


class Request(NamedTuple):
    row: int = 0  # the first that is wanted
    offset: int = 0  # if not 0, a chunk begins at this byte and at `row`
    piece: Piece = Piece(0)
    key: Key = ()  # seeds any code of the user's
    rules: Rules = CURRENT
    varying: frozenset[str] = frozenset()  # the fields that no digest may cover, as they differ between reads
    dealing: Dealing | None = None
    compares_fields: bool = False  # whether the rows are checked field by field, so that a chunk needs no digest


class Shard:
    """A part of a source that can be read alone. A new kind of source subclasses this."""

    name: str
    file: tuple[str, str] | None = None  # its path, and what else tells it apart; None if no change can match it
    reading = ""  # a digest of the options that decide which rows it yields
    rows: int | None = None  # where it is known without I/O
    most_rows: int | None = None  # where a `take` limits a shard that is not counted; only for progress
    location: Location | None = None  # if it is one file, whose size tells how much work it is
    on_hub: HubFile | None = None
    recorded_name: str | None = None  # its name under the run's order rules, where that is another
    earlier_names: tuple[str, ...] = ()  # its names in the origins of earlier releases, which `exclude=` accepts
    skipped: np.ndarray | None = None  # the `ROW` of each row that the source leaves out
    first_row = 0  # the number of its first row in messages
    seekable = False  # whether `count` is cheap, and any range of its rows can be read alone
    splits_by_bytes = False
    has_row_groups = False  # whether it can only be decoded from the rows that `group_starts` returns
    reads_ahead = False  # whether it is slow to fetch and runs no code of the user's, so that a thread reads it
    url = ""  # if it is remote
    may_vary = False  # whether code makes its rows, so that a difference does not show that the raw data has changed
    has_files = True  # if not, `verify=False` lets its rows differ
    samplers: tuple[Sampler, ...] = ()  # of the sources without files that it reads
    is_indexed = False  # whether it is a whole dataset that can yield its rows in any order, and so can be dealt
    is_generated = False  # whether the user's code yields its rows, which a resume then compares field by field
    maybe_endless = False
    available = True  # False if its file is no longer part of the source
    stamps_cursor = False  # whether a cursor stores `size_stamp`, since the digests do not cover the raw data
    runs_stages = True  # False for a removed file whose rows in a block are dropped too
    inherits: int | None = None  # if it was split off another shard: that one, whose unread pieces it takes over
    caveat: str | None = None  # a warning to issue when it is read

    def identity(self) -> Any:
        """Return plain data that identifies the shard, for the source's fingerprint."""
        return self.name

    def register(self, number_of: Callable[["Shard"], int]) -> int:
        """Register the shard in the dataset's `ShardNames`. A shard made of other shards registers those."""
        return number_of(self)

    def opened(self, retrier: Retrier) -> AbstractContextManager["Shard"]:
        """Open the shard's file once, for any number of calls of the methods below."""
        return nullcontext(self)

    def opened_at_start(self, retrier: Retrier) -> AbstractContextManager["Shard"]:
        """Like `opened`, for reading the whole shard. It may start to fetch the first rows."""
        return self.opened(retrier)

    def count(self) -> int:
        assert self.rows is not None
        return self.rows

    def group_starts(self) -> Sequence[int]:
        """Return the first row of each row group."""
        return (0,)

    def resolve(self, piece: Piece) -> Piece:
        """Return the piece with the bounds of its part filled in."""
        if piece.parts == 1 or piece.split != "rows":
            return piece
        if piece.least_parts:
            start, stop = part_bounds(piece, self.group_starts(), self.count())
        else:
            start, stop = (cut(self.count(), piece.part + end, piece.parts, piece.multiple) for end in (0, 1))
        stop = stop if piece.stop is None else min(stop, piece.stop)
        return piece._replace(start=max(start, piece.start), stop=stop, part=0, parts=1, least_parts=0)

    def split_bytes(self, piece: Piece, parts: int) -> list[Piece] | None:
        """Split the rest of a resolved piece into byte ranges. Return None if that is not possible."""
        return None

    def read(self, request: Request) -> Iterator[Chunk]:
        """Yield the chunks, starting at or before the one that contains the wanted row."""
        raise NotImplementedError

    def other_spellings(self, rows: np.ndarray) -> np.ndarray:
        """Convert between the numbers and the `~offset` values of rows in a file of lines."""
        return rows

    def size_stamp(self) -> int:
        """Return a short hash of the file sizes, or 0. It verifies a cursor that has no digest of raw data."""
        return 0


def numbered(chunks: Iterable[tuple[Data, int]], row: int = 0) -> Iterator[Chunk]:
    """Build chunks from consecutive runs of rows and their digests."""
    for data, digest in chunks:
        yield Chunk(data, row, digest)
        row += len(data)


class Clipped(Shard):
    """Rows `start` to `stop` of another shard."""

    def __init__(self, shard: Shard, start: int, stop: int | None = None) -> None:
        self.shard = shard
        self._start = start
        self._stop = stop
        self.name = shard.name
        self.seekable = shard.seekable
        self.has_row_groups = shard.has_row_groups
        self.may_vary = shard.may_vary
        self.url = shard.url
        self.reads_ahead = shard.reads_ahead
        self.reading = shard.reading
        self.samplers = shard.samplers
        self.has_files = shard.has_files
        self.is_generated = shard.is_generated
        self.first_row = shard.first_row + start
        self.maybe_endless = shard.maybe_endless and stop is None
        self.most_rows = None if stop is None else stop - start
        self.rows = None if shard.rows is None else self.count()

    def identity(self) -> Any:
        return [self.shard.identity(), self._start, self._stop]

    def register(self, number_of: Callable[[Shard], int]) -> int:
        return self.shard.register(number_of)

    @contextmanager
    def opened(self, retrier: Retrier) -> Iterator[Shard]:
        clipped = copy.copy(self)
        with self.shard.opened(retrier) as clipped.shard:
            yield clipped

    def count(self) -> int:
        return (self.shard.count() if self._stop is None else self._stop) - self._start

    def group_starts(self) -> Sequence[int]:
        return [max(0, start - self._start) for start in self.shard.group_starts()]

    def size_stamp(self) -> int:
        return self.shard.size_stamp()

    def read(self, request: Request) -> Iterator[Chunk]:
        row = self._start + request.row
        for chunk in self.shard.read(request._replace(row=row, piece=Piece(0, stop=self._stop))):
            first = max(chunk.row, self._start)
            end = chunk.row + len(chunk.data)
            last = end if self._stop is None else min(end, self._stop)
            if first < last:
                offset = chunk.offset if first == chunk.row else 0
                yield Chunk(chunk.data[first - chunk.row : last - chunk.row], first - self._start, chunk.digest, offset)
            if last == self._stop:
                return


class MissedShardError(ResumableError):
    """Rows were wanted from a file that is no longer part of the source."""


class AbsentShard(Shard):
    """Keeps the place of a file that is no longer part of the source. It yields no rows."""

    name = "an absent file"
    available = False

    def __init__(self, rows: int | None, seekable: bool, missed: bool) -> None:
        self.rows = rows
        self.seekable = seekable
        self._missed = self.runs_stages = missed

    def count(self) -> int:
        return self.rows or 0

    def read(self, request: Request) -> Iterator[Chunk]:
        if self._missed:
            raise MissedShardError
        return iter(())
