"""Reading a rotated piece without decoding a row group twice."""

from collections.abc import Generator
from contextlib import closing

from resumable.order.assignment import Piece, is_empty
from resumable.order.row_groups import group_start_before
from resumable.storage.retry import Retrier
from resumable.storage.spill import Spill
from resumable.streams.shards.chunks import chunks_from, read_piece, resolved
from resumable.streams.shards.shard import Chunk, Request, Shard


class SharedGroup:
    """The row group in which a piece's tail starts and its head ends. See `order.rotation`.

    A group can only be decoded from its start, so the tail decodes the head's last rows on its way. They are stored
    until the head needs them. This never changes the rows: a head that finds none stored reads the file instead.
    """

    def __init__(self) -> None:
        self._spill: Spill[Chunk] = Spill()
        self._stored: range | None = None  # the head's rows in the spill, once the whole tail has been read

    def read_tail(self, shard: Shard, request: Request, retrier: Retrier) -> Generator[tuple[Piece, Chunk], None, None]:
        with shard.opened(retrier) as opened:
            tail = resolved(opened, request, retrier)
            head = resolved(opened, request._replace(piece=request.piece._replace(is_head=True)), retrier)
            unrounded = head._replace(multiple=1)  # the stored rows must begin exactly where their group does
            passed = range(group_start_before(tail.start, unrounded, opened.group_starts()), tail.start)
            with closing(chunks_from(opened, request._replace(row=passed.start, piece=tail), retrier)) as chunks:
                for chunk in chunks:
                    if passed and chunk.row < passed.stop:
                        self._spill.add(chunk)
                    if chunk.row + len(chunk.data) > tail.start:
                        yield tail, chunk
            self._stored = passed

    def read_head(self, shard: Shard, request: Request, retrier: Retrier) -> Generator[tuple[Piece, Chunk], None, None]:
        if self._stored is None or not self._spill.is_complete:
            yield from read_piece(shard, request, retrier)
            return
        head = resolved(shard, request, retrier)  # the tail has read the footer
        earlier_groups = head._replace(stop=self._stored.start)
        if not is_empty(earlier_groups):
            with closing(read_piece(shard, request._replace(piece=earlier_groups), retrier)) as chunks:
                yield from ((head, chunk) for _, chunk in chunks)
        yield from ((head, chunk) for chunk in self._spill.drain())
