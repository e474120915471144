"""Reading the chunks of one piece from a saved position, with retries after transient failures."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from typing import Protocol

import numpy as np

from resumable.errors import ResumableError
from resumable.order.assignment import Piece
from resumable.order.rotation import half_of
from resumable.storage.retry import Retrier, is_transient
from resumable.streams.shards.shard import Chunk, Request, Shard

ATTEMPTS_AT_A_MISSING_FILE = 3  # `datasets` reports some failed requests as a missing file


class OtherData(Exception):
    """The chunk at a cursor has changed since the cursor was saved."""


class LastChunk(Protocol):
    """What a piece's cursor says of the chunk in which the reading stopped."""

    row: int
    chunk_row: int
    digest: int
    offset: int


def chunks_from(shard: Shard, request: Request, retrier: Retrier) -> Generator[Chunk, None, None]:
    """Yield the piece's chunks. After a transient failure, the shard is read again from the last chunk."""
    chunks: Iterator[Chunk] | None = None
    wanted = request.row
    stop = request.piece.stop

    def next_chunk() -> Chunk | None:
        nonlocal chunks
        reading = chunks or shard.read(request)
        chunks = None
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


def _find_again(
    shard: Shard, request: Request, at: LastChunk, retrier: Retrier, found_other_rows: Callable[[], None]
) -> Generator[Chunk, None, None]:
    """Yield the chunks from the one that contains the row before the cursor. That chunk must be unchanged."""
    is_made_by_code = shard.may_vary or not shard.has_files
    for offset in dict.fromkeys([at.offset, 0]):  # the offset is only a hint
        with closing(chunks_from(shard, request._replace(row=at.chunk_row, offset=offset), retrier)) as chunks:
            try:
                chunk = next((chunk for chunk in chunks if chunk.row + len(chunk.data) >= at.row), None)
            except Exception as error:
                if shard.may_vary or is_transient(error) or isinstance(error, OSError | ResumableError):
                    raise
                continue  # it could be parsed when the state was saved
            same = chunk is not None and (at.digest in (0, chunk.digest) or not chunk.digest)
            if not same and is_made_by_code:
                found_other_rows()
            if same or is_made_by_code:
                yield from [chunk] if chunk else []
                del chunk
                yield from chunks
                return
    raise OtherData


def resolved(shard: Shard, request: Request, retrier: Retrier, least_rows: int = 0) -> Piece:
    """Return the piece with the bounds of its part of the shard, and of its half of that part.

    The shard is known to have `least_rows`. One that cannot seek is only counted if the turn might wrap at its end.
    """
    piece = request.piece
    if not piece.turn:
        return shard.resolve(piece)
    whole = shard.resolve(piece._replace(start=0, stop=None))
    if whole.split == "rows" and whole.stop is None:
        whole = whole._replace(stop=shard.count())
    rows = least_rows
    if whole.split == "strides" and rows <= piece.turn:
        counting = request._replace(row=0, piece=Piece(piece.shard, stop=piece.turn + 1))
        rows = max((chunk.row + len(chunk.data) for chunk in chunks_from(shard, counting, retrier)), default=0)
    half = half_of(whole, rows, shard.group_starts())
    stops = [stop for stop in (half.stop, piece.stop) if stop is not None]
    return half._replace(start=max(half.start, piece.start), stop=min(stops, default=None))


def _unwrapped_tail(shard: Shard, request: Request, retrier: Retrier) -> Generator[tuple[Piece, Chunk], None, bool]:
    """Yield a strided tail without counting the shard first. Returns False, with no chunk, if its turn wraps."""
    turn = request.piece.turn
    piece = resolved(shard, request, retrier, turn + 1)
    waiting = []
    with closing(chunks_from(shard, request._replace(row=piece.start, piece=piece), retrier)) as chunks:
        for chunk in chunks:
            waiting.append(chunk)
            if chunk.row + len(chunk.data) > turn:
                del chunk
                while waiting:
                    yield piece, waiting.pop(0)
                yield from ((piece, chunk) for chunk in chunks)
                return True
    return False


def read_piece(
    shard: Shard,
    request: Request,
    retrier: Retrier,
    at: LastChunk | None = None,
    found_other_rows: Callable[[], None] = lambda: None,
) -> Generator[tuple[Piece, Chunk], None, None]:
    """Yield the chunks of the requested piece, from its start or from the saved position `at`."""
    piece = request.piece
    is_whole = not at and piece == Piece(piece.shard)
    with ExitStack() as files:
        try:
            opened = files.enter_context((shard.opened_at_start if is_whole else shard.opened)(retrier))
        except ValueError as error:  # such as a Parquet file that has lost its footer
            raise OtherData if at else error from None
        starts_strided_tail = not at and piece.split == "strides" and piece.turn and not piece.is_head
        if starts_strided_tail and (yield from _unwrapped_tail(opened, request, retrier)):
            return
        piece = resolved(opened, request, retrier, at.row if at else 0)
        request = request._replace(row=piece.start, piece=piece)
        if at and at.row and piece.stop is not None and at.row > piece.stop:
            raise OtherData
        if at and at.row:
            chunks = _find_again(opened, request, at, retrier, found_other_rows)
        else:
            chunks = chunks_from(opened, request, retrier)
        with closing(chunks):
            yield from ((piece, chunk) for chunk in chunks)


def bytes_in(item: tuple[Piece, Chunk]) -> int:
    data = item[1].data
    if isinstance(data, list):
        return 1 + sum(len(value) if isinstance(value, bytes | str) else 1024 for row in data for value in row.values())
    return 1 + (data.nbytes if isinstance(data, np.ndarray) else data.get_total_buffer_size())
