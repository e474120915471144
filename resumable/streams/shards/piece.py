"""The stream of raw rows from one piece of a shard."""

import errno
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from weakref import WeakSet

import numpy as np

from resumable.errors import DataChangedError, ResumableError, require
from resumable.order.assignment import Piece, is_empty
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.fields import hashes_of
from resumable.storage.read_ahead import ReadAhead
from resumable.storage.retry import Retrier
from resumable.streams.base import Stream
from resumable.streams.context import Context, LaneServices
from resumable.streams.rows import checks
from resumable.streams.rows.checks import FirstChunks
from resumable.streams.rows.generated_rows import example_in, marks_of, require_same_fields
from resumable.streams.rows.origins import COLUMNS, DIGEST, EXCLUDED, FIELDS, ROW, SHARD, SPAN
from resumable.streams.rows.views import NO_ROWS, Part, Rows, select
from resumable.streams.shards.chunks import OtherData, bytes_in, read_piece
from resumable.streams.shards.shard import UNCHECKED, Chunk, Request, Shard
from resumable.support import diagnostics
from resumable.support.failures import locate

LEAST_ROWS_AT_ONCE = 64
_NO_CHUNK = Chunk([], 0, UNCHECKED)

PieceReader = Callable[[Shard, Request, Retrier], Generator[tuple[Piece, Chunk], None, None]]


@dataclass
class PieceCursor(Cursor, tag="p"):
    """The next raw row of a piece, and how to find and check the chunk that contains the row before it."""

    row: int
    chunk_row: int = 0
    digest: int = 0  # 0 where it is unknown
    offset: int = 0  # the chunk's first byte, or 0 where the shard has to find it
    # These two describe the row before it, if the user's code made that row.
    fields: bytes = b""  # the hash of each field
    example: str = ""

    def __hash__(self) -> int:  # a `Piece` may contain one
        return self.row


class PieceStream(Stream):
    """The raw rows of one piece. Its cursor names the chunk of the last row taken, which a resume checks first."""

    def __init__(
        self, shard: Shard, number: int, piece: Piece, key: Key, percent: int, read_from_start: PieceReader = read_piece
    ) -> None:
        self._shard = shard
        self._number = number
        self._piece = piece
        self._key = key
        self._read_from_start = read_from_start
        self.fraction = percent / 100  # of the piece, for progress bars; it stays 0 where the size is unknown
        self._at: PieceCursor | None = None
        self._chunks: Iterator[tuple[Piece, Chunk]] | None = None
        self._chunk = _NO_CHUNK  # the chunk being read
        self._part = Part(_NO_CHUNK.data)  # one for all its rows, so that no refill can divide a batch
        self._rest = NO_ROWS
        self._rest_rows = np.arange(0)  # its next rows, with their origins, and their numbers
        self._later_rows = range(0)  # the numbers of those after that
        self._rows_at_once = LEAST_ROWS_AT_ONCE
        self._read_to = piece.start
        self._ended = False
        self._first_chunk: FirstChunks = {}
        self._ahead: ReadAhead[tuple[Piece, Chunk]] | None = None

    def open(self, context: Context, cursor: Cursor | None) -> "PieceStream":
        shard = self._shard
        services = context.services
        self._context = context
        self._resumes = cursor is not None
        # The stages of an absent file do not run, so their cursors are passed over.
        saved = PieceCursor.expect(cursor) if shard.available else PieceCursor.find(cursor)
        self._at = at = saved or PieceCursor.expect(self._piece.resume)
        require(not at or (at.chunk_row <= at.row and len(at.fields) % 2 == 0), "a piece's row")
        self._read_to = max(self._read_to, at.row if at else 0)
        self._ended = is_empty(self._piece)
        self._by_field = shard.is_generated and context.rules.checks_on_proof
        self.stamp = shard.size_stamp() if shard.stamps_cursor and services.reads else 0
        if not self._ended and shard.available and services.reads:
            request = Request(piece=self._piece, key=self._key, rules=context.rules, compares_fields=self._by_field)
            if shard.is_indexed and context.reading.source:
                request = request._replace(dealing=context.reading.source.dealing)
            if context.rules.digests_stable_fields and not context.rules.checks_on_proof:
                request = request._replace(varying=services.sampling.varying(shard.samplers))
            for sampler in shard.samplers if self._piece.parts > 1 else ():  # several lanes must see the same rows
                services.sampling.report(sampler)
            differs = partial(checks.found_other_data, [self._number], context)
            if shard.may_vary:
                differs = partial(checks.found_other_rows, context)
            read = partial(read_piece, at=at, found_other_rows=differs) if at else self._read_from_start
            self._chunks = chunks = read(shard, request, services.retrier)
            if shard.reads_ahead:
                self._chunks = self._ahead = ReadAhead(chunks, bytes_in, services.retrier)
                _live_readers(services).add(self._ahead)
        return self

    def children(self) -> list[Stream]:
        return []

    def pop_first_chunks(self) -> FirstChunks:
        popped = self._first_chunk
        self._first_chunk = {}
        return popped

    def restore(self) -> None:
        if self._resumes and self._shard.available:
            self._load()

    @property
    def fetched(self) -> bool:
        """Whether the piece's read-ahead thread has finished."""
        return self._ahead is not None and self._ahead.finished

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or self._later_rows or self._load()):
            if not len(self._rest):
                self._refill(count)
            if len(self._rest):
                rows = self._rest[:count]
                self._rest = self._rest[count:]
                self._at = self._cursor_at(int(self._rest_rows[len(rows) - 1]) + 1)
                self._rest_rows = self._rest_rows[count:]
                taken.append(rows)
                count -= len(rows)
        if taken and self._at:
            self.fraction = min(1.0, self._fraction_at(self._at.row))
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor | None:
        return self._at

    def shard_rows(self, ended: bool) -> int | None:
        """The number of rows in the whole shard, if reading this piece has revealed it."""
        if self._shard.seekable:
            return self._shard.count()
        return self._read_to if ended else None

    def divide(self) -> tuple[Piece, list[Piece]]:
        """Split the piece into the part up to the last row taken, and the rest."""
        piece = self._piece
        at = self._at
        if not at:
            return Piece(piece.shard, stop=0), [piece]
        return piece._replace(stop=at.row), [piece._replace(start=at.row, resume=at)]

    def _cursor_at(self, row: int) -> PieceCursor:
        chunk = self._chunk
        if not self._by_field:
            return PieceCursor(row, chunk.row, chunk.digest, chunk.offset)
        last = chunk.data[row - 1 - chunk.row]
        return PieceCursor(row, row - 1, fields=np.array(hashes_of(last), "<u2").tobytes(), example=example_in(last))

    def _require_saved_row(self, saved: PieceCursor) -> None:
        found = self._cursor_at(saved.row)
        shard = self._context.services.names.describe_shard(self._number)
        evidence = f"row {saved.row - 1} of {shard} has {saved.example} in the state and {found.example} here"
        hashes = (np.frombuffer(cursor.fields, "<u2").tolist() for cursor in (saved, found))
        require_same_fields(next(hashes), next(hashes), self._context, self._shard.samplers, evidence)
        self._at = found

    def _fraction_at(self, row: int) -> float:
        if self._shard.seekable:
            start = self._piece.start
            stop = self._piece.stop or self._shard.count()
            return (row - start) / max(1, stop - start)
        if self._shard.most_rows:
            return row / self._shard.most_rows
        if not self._chunk.span:
            return self.fraction
        before, through = self._chunk.span
        return before + (through - before) * (row - self._chunk.row) / (self._read_to - self._chunk.row)

    def _other_spellings(self, rows: np.ndarray) -> np.ndarray:
        with self._shard.opened(self._context.services.retrier) as shard:
            return shard.other_spellings(rows)

    def _load(self) -> bool:
        if self._ended:
            return False
        if self._chunks is None:  # its file is absent, which raises here if the rows are missed
            self._shard.read(Request())
        found = self._chunks and self._next_chunk(self._chunks)
        if not found:
            self._ended = True
            self._chunks = None
            return False
        self._piece, chunk = found
        if not self._at and self._chunk is _NO_CHUNK and not self._shard.may_vary:
            name = checks.short_hash(self._key, self._piece.start, self._piece.first_byte)
            self._first_chunk = {name: (chunk.digest, self._number)}
        is_first = self._chunk is _NO_CHUNK
        self._chunk = chunk
        self._part = Part(chunk.data)
        if is_first and self._at and self._at.fields and chunk.row < self._at.row <= chunk.row + len(chunk.data):
            self._require_saved_row(self._at)
        piece = self._piece
        end = chunk.row + len(chunk.data)
        stop = end if piece.stop is None else min(end, piece.stop)
        self._later_rows = range(max(chunk.row, piece.start, self._read_to), stop)
        self._read_to = end
        return True

    def _refill(self, count: int) -> None:
        """Build the origins of the chunk's next rows. It starts with few, since they can be larger than the rows."""
        chunk = self._chunk
        size = max(count, self._rows_at_once)
        self._rows_at_once = 2 * min(size, len(chunk.data))
        numbers = self._later_rows[:size]
        self._later_rows = self._later_rows[size:]
        self._rest_rows = self._own_rows(chunk, np.arange(numbers.start, numbers.stop))
        self._rest = Rows([self._part], self._rest_rows - chunk.row, self._origins(chunk, self._rest_rows))

    def _next_chunk(self, chunks: Iterator[tuple[Piece, Chunk]]) -> tuple[Piece, Chunk] | None:
        services = self._context.services
        try:
            source = services.names.source_of(self._number)
            with services.profile.of("reading" if source is None else f"reading {source}"):
                return next(chunks, None)
        except OtherData:
            raise DataChangedError(services.names.describe_shard(self._number)) from None
        except Exception as error:
            if not isinstance(error, ResumableError):
                row = self._shard.first_row + self._read_to
                locate(error, f"while reading {services.names.describe_shard(self._number)} from row {row}")
            if getattr(error, "errno", None) == errno.EMFILE:
                error.add_note("Too many files are open. Raise the limit with `ulimit -n`, or lower open_shards.")
            raise
        finally:
            services.retrier.warn()

    def _own_rows(self, chunk: Chunk, numbers: np.ndarray) -> np.ndarray:
        """Select the rows of the chunk that belong to this piece."""
        piece = self._piece
        if piece.parts > 1:
            numbers = numbers[numbers // piece.multiple % piece.parts == piece.part]
            if self._context.lane == 0 and not self._shard.caveat:
                diagnostics.warn(
                    f"There are fewer shards than the {self._context.lanes} lanes, and they cannot seek, so the lanes "
                    "take strides and a shard is read more than once. Use more shards, or uncompressed JSON Lines, "
                    "Parquet or Arrow files."
                )
        if self._shard.skipped is not None:
            numbers = numbers[~np.isin(self._origin_rows(chunk, numbers), self._shard.skipped)]
        return numbers if chunk.present is None else numbers[chunk.present[numbers - chunk.row]]

    def _origin_rows(self, chunk: Chunk, numbers: np.ndarray) -> np.ndarray:
        return cast(
            np.ndarray,
            numbers + self._shard.first_row if chunk.origin_rows is None else chunk.origin_rows[numbers - chunk.row],
        )

    def _origins(self, chunk: Chunk, numbers: np.ndarray) -> np.ndarray:
        index = numbers - chunk.row
        origins = np.zeros((len(index), COLUMNS), np.int64)
        origins[:, SHARD] = self._number if chunk.origin_shards is None else chunk.origin_shards[index]
        origins[:, ROW] = self._origin_rows(chunk, numbers)
        origins[:, SPAN] = 1
        origins[:, DIGEST] = chunk.digest << 32 if self._shard.may_vary else chunk.digest
        if self._by_field and len(index):
            origins[:, FIELDS] = marks_of(select(chunk.data, index))
        if exclusions := self._context.services.exclusions:
            origins[:, EXCLUDED] = exclusions.flags(origins, self._other_spellings)
        return origins


def _live_readers(services: LaneServices) -> WeakSet[ReadAhead[Any]]:
    """Return the lane's reader threads. Those still running when the lane closes are stopped and joined."""

    def close(readers: WeakSet[ReadAhead[Any]]) -> None:
        services.retrier.stop()
        for reader in list(readers):
            reader.close()

    return services.resources.shared(ReadAhead, WeakSet, close)
