"""The stream of raw rows from one piece of a shard."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any
from weakref import WeakSet

import numpy as np

from resumable import diagnostics
from resumable.errors import ResumableError
from resumable.failures import locate
from resumable.order.assignment import Piece, PieceCursor
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, expect, require
from resumable.storage.read_ahead import ReadAhead
from resumable.storage.retry import Retrier, is_transient
from resumable.streams import checks
from resumable.streams.base import Context
from resumable.streams.origins import COLUMNS, DIGEST, ROW, SHARD, SPAN
from resumable.streams.rows import NO_ROWS, Rows
from resumable.streams.shard import Chunk, RemovedShard, RemovedShardError, Request, Shard

ATTEMPTS_AT_A_MISSING_FILE = 3  # `datasets` reports some failed requests as that


class _OtherData(Exception):
    pass


def is_empty(piece: Piece) -> bool:
    return piece.stop is not None and piece.start >= piece.stop


def _chunks(shard: Shard, request: Request, retrier: Retrier) -> Generator[Chunk, None, None]:
    """After a failure that passes, the shard is read again from the last chunk."""
    chunks: Iterator[Chunk] | None = None
    wanted, stop = request.row, request.piece.stop

    def next_chunk() -> Chunk | None:
        nonlocal chunks
        reading, chunks = chunks or shard.read(request), None
        found = next((chunk for chunk in reading if len(chunk.data) and chunk.row + len(chunk.data) > wanted), None)
        chunks = reading
        return found

    def attempts(error: BaseException) -> int:
        return ATTEMPTS_AT_A_MISSING_FILE if shard.url and isinstance(error, FileNotFoundError) else 1

    while (stop is None or wanted < stop) and (chunk := retrier.call(next_chunk, shard.url, attempts)):
        wanted = chunk.row + len(chunk.data)
        request = (
            request._replace(row=chunk.row, offset=chunk.offset)
            if chunk.offset
            else request._replace(row=wanted, offset=0)
        )
        yield chunk
        del chunk


def _find_again(shard: Shard, request: Request, at: PieceCursor, retrier: Retrier) -> Generator[Chunk, None, None]:
    """The chunks from the one that holds the row before the cursor, which must be as it was."""
    for offset in dict.fromkeys([at.offset, 0]):  # the offset is only a hint
        with closing(_chunks(shard, request._replace(row=at.chunk_row, offset=offset), retrier)) as chunks:
            try:
                chunk = next((each for each in chunks if each.row + len(each.data) >= at.row), None)
            except Exception as error:
                if shard.may_vary or is_transient(error) or isinstance(error, OSError | ResumableError):
                    raise
                continue  # it could be parsed when the state was saved
            same = chunk is not None and at.digest in (0, chunk.digest)
            if not same and shard.may_vary:
                checks.warn_of_other_rows()
            if same or shard.may_vary:
                yield from [chunk] if chunk else []
                del chunk
                yield from chunks
                return
    raise _OtherData


def _read(
    shard: Shard, piece: Piece, at: PieceCursor | None, key: Key, retrier: Retrier
) -> Generator[tuple[Piece, Chunk], None, None]:
    with ExitStack() as files:
        try:
            opened = files.enter_context(shard.opened(retrier))
        except ValueError as error:  # such as a Parquet file that has lost its footer
            raise _OtherData if at else error from None
        piece = opened.resolve(piece)
        request = Request(piece.start, 0, piece, key)
        if at and at.row and piece.stop is not None and at.row > piece.stop:
            raise _OtherData
        chunks = _find_again(opened, request, at, retrier) if at and at.row else _chunks(opened, request, retrier)
        with closing(chunks):
            yield from ((piece, chunk) for chunk in chunks)


def _bytes_in(item: tuple[Piece, Chunk]) -> int:
    data = item[1].data
    if isinstance(data, list):
        return 1 + sum(len(value) if isinstance(value, bytes | str) else 1024 for row in data for value in row.values())
    return 1 + (data.nbytes if isinstance(data, np.ndarray) else data.get_total_buffer_size())


class PieceStream:
    """Invariant: the cursor names the chunk of the last row taken, which a resume reads and checks first."""

    def __init__(self, shard: Shard, number: int, piece: Piece, key: Key, percent: int) -> None:
        self._shard, self._number, self._piece, self._key = shard, number, piece, key
        self.percent = percent  # of the piece, for progress bars; it stays 0 where the size is unknown
        self._at: PieceCursor | None = None
        self._chunks: Iterator[tuple[Piece, Chunk]] | None = None
        self._chunk = (0, 0, 0)  # the first row, digest and offset of the one in hand
        self._rest, self._rest_rows = NO_ROWS, np.arange(0)
        self._read_to = piece.start
        self._started = self._ended = False
        self._ahead: ReadAhead[tuple[Piece, Chunk]] | None = None

    def open(self, context: Context, cursor: Cursor) -> "PieceStream":
        self._context = context
        self._at = at = expect(cursor, PieceCursor) or self._piece.resume
        require(not at or at.chunk_row <= at.row, "a piece's row")
        self._read_to = max(self._read_to, at.row if at else 0)
        services, removed = self._context.services, isinstance(self._shard, RemovedShard)
        if is_empty(self._piece) or (removed and not services.refuses_removed):
            self._ended = True
        elif not removed and services.reads:
            self._chunks = chunks = _read(self._shard, self._piece, at, self._key, services.retrier)
            if self._shard.reads_ahead:
                self._chunks = self._ahead = ReadAhead(chunks, _bytes_in, services.retrier)
                _live_readers(self._context).add(self._ahead)
            if cursor is not None:
                services.restores.append(self._load_first)
        return self

    @property
    def fetched(self) -> bool:
        """Whether its thread has nothing left to do."""
        return self._ahead is not None and self._ahead.finished

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or self._load()):
            if len(self._rest):
                rows, self._rest = self._rest[:count], self._rest[count:]
                self._at = PieceCursor(int(self._rest_rows[len(rows) - 1]) + 1, *self._chunk)
                self._rest_rows = self._rest_rows[count:]
                taken.append(rows)
                count -= len(rows)
        if taken and self._at and self._shard.seekable:
            start, stop = self._piece.start, self._piece.stop or self._shard.count()
            self.percent = min(100, 100 * (self._at.row - start) // max(1, stop - start))
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._at

    def shard_rows(self, ended: bool) -> int | None:
        """The size of the whole shard, where reading this piece has shown it."""
        if self._shard.seekable:
            return self._shard.count()
        return self._read_to if ended else None

    def divide(self) -> tuple[Piece, Piece]:
        """The piece up to the last row taken, and from there on."""
        piece, at = self._piece, self._at
        if not at:
            return Piece(piece.shard, stop=0), piece
        return piece._replace(stop=at.row), piece._replace(start=at.row, resume=at)

    def _load_first(self) -> None:
        if not self._started:
            self._load()

    def _load(self) -> bool:
        if self._ended:
            return False
        if self._chunks is None:
            raise RemovedShardError
        found = self._next_chunk(self._chunks)
        if found is None:
            self._ended, self._chunks = True, None
            return False
        self._piece, chunk = found
        log = self._context.first_chunks
        if log is not None and not self._started and not self._at and not self._shard.may_vary:
            log[checks.short_hash(self._key, self._piece.start, self._piece.first_byte)] = chunk.digest, self._number
        self._started, self._chunk = True, (chunk.row, chunk.digest, chunk.offset)
        self._rest, self._rest_rows = self._own_rows(chunk)
        self._read_to = chunk.row + len(chunk.data)
        return True

    def _next_chunk(self, chunks: Iterator[tuple[Piece, Chunk]]) -> tuple[Piece, Chunk] | None:
        services = self._context.services
        try:
            return next(chunks, None)
        except _OtherData:
            raise checks.other_data(services.names.describe_shard(self._number)) from None
        except Exception as error:
            if not isinstance(error, ResumableError):
                row = self._shard.first_row + self._read_to
                locate(error, f"while reading {services.names.describe_shard(self._number)} from row {row}")
            raise
        finally:
            services.retrier.warn()

    def _own_rows(self, chunk: Chunk) -> tuple[Rows, np.ndarray]:
        """The rows of the chunk that this piece has yet to give, and their numbers."""
        piece, end = self._piece, chunk.row + len(chunk.data)
        numbers = np.arange(
            max(chunk.row, piece.start, self._read_to), end if piece.stop is None else min(end, piece.stop)
        )
        if piece.parts > 1:
            numbers = numbers[numbers // piece.multiple % piece.parts == piece.part]
            if self._context.lane == 0 and not self._shard.caveat:
                diagnostics.warn(
                    f"There are fewer shards than the {self._context.lanes} lanes, and they cannot seek, so the lanes "
                    "take strides and a shard is read more than once. Use more shards, or uncompressed JSON Lines, "
                    "Parquet or Arrow files."
                )
        if chunk.present is not None:
            numbers = numbers[chunk.present[numbers - chunk.row]]
        index = numbers - chunk.row
        origins = np.zeros((len(index), COLUMNS), np.int64)
        origins[:, SHARD], origins[:, SPAN] = self._number, 1
        origins[:, DIGEST] = chunk.digest << 32 if self._shard.may_vary else chunk.digest
        origins[:, ROW] = numbers + self._shard.first_row if chunk.origins is None else chunk.origins[index, ROW]
        if chunk.origins is not None and chunk.origins[0, SHARD] >= 0:
            origins[:, SHARD] = chunk.origins[index, SHARD]
        rows = Rows.of([chunk.data], origins)
        rows.index = index
        return rows, numbers


def _live_readers(context: Context) -> Any:
    """The lane's threads. Those that are still running when it closes are stopped and joined."""
    services = context.services
    if id(ReadAhead) not in services.shared:
        readers = services.shared[id(ReadAhead)] = WeakSet[ReadAhead[Any]]()

        def close() -> None:
            services.retrier.stop()
            for reader in list(readers):
                reader.close()

        services.cleanup.callback(close)
    return services.shared[id(ReadAhead)]
