"""Reading a piece from a starting point inside it, and wrapping around. See `order.rotation`."""

from dataclasses import dataclass

from resumable.order.assignment import Piece
from resumable.order.rng import Key
from resumable.order.rotation import TURN_STEPS
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import Stream
from resumable.streams.context import Context
from resumable.streams.rows.checks import FirstChunks
from resumable.streams.rows.views import Rows
from resumable.streams.shards.chunks import read_piece
from resumable.streams.shards.piece import PieceStream
from resumable.streams.shards.shard import Shard
from resumable.streams.shards.shared_group import SharedGroup


@dataclass
class RotatedCursor(Cursor, tag="t"):
    at: Cursor | None = None
    tail_rows: int | None = None  # None until the tail has ended


class RotatedStream(Stream):
    """Reads a piece's tail and then its head. It has the same interface as `PieceStream`."""

    inner: PieceStream

    def __init__(self, shard: Shard, number: int, piece: Piece, key: Key, percent: int) -> None:
        assert piece.then
        self._tail = piece._replace(then=None)
        self._head = piece.then
        # A change may have shortened one half, and the halves then no longer meet.
        halves_meet = piece.turn and self._head == self._tail._replace(is_head=True)
        group = SharedGroup() if shard.has_row_groups and halves_meet else None
        self.inner = PieceStream(shard, number, self._tail, key, 0, group.read_tail if group else read_piece)
        self._head_stream = PieceStream(shard, number, self._head, key, 0, group.read_head if group else read_piece)
        self._first_chunks: FirstChunks = {}
        self.fraction = percent / 100

    def open(self, context: Context, cursor: Cursor | None) -> "RotatedStream":
        at = RotatedCursor.find(cursor) or RotatedCursor()
        self._context = context
        self._tail_rows = at.tail_rows
        if at.tail_rows is not None:
            self.inner = self._head_stream
        self.inner.open(context, at.at)
        self.stamp = self.inner.stamp
        return self

    @property
    def fetched(self) -> bool:
        return self._tail_rows is not None and self.inner.fetched

    def pop_first_chunks(self) -> FirstChunks:
        popped = self._first_chunks
        self._first_chunks = {}
        return popped | super().pop_first_chunks()

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        rows = self.inner.take(count, bad_rows)
        if len(rows) < count and self._tail_rows is None:
            self._tail_rows = self.inner.shard_rows(ended=True)
            self._first_chunks |= self.inner.pop_first_chunks()
            self.inner = self._head_stream.open(self._context, None)
            rows = Rows.join([rows, self.inner.take(count - len(rows), bad_rows)])
        share = self._tail_share()
        done = self.inner.fraction
        self.fraction = share * done if self._tail_rows is None else share + (1 - share) * done
        return rows

    def cursor(self, by_value: bool = False) -> Cursor:
        return RotatedCursor(self.inner.cursor(), self._tail_rows)

    def shard_rows(self, ended: bool) -> int | None:
        """The shard's size, if known. In a file that is split by bytes, each half numbers its rows from 0."""
        rows = self.inner.shard_rows(ended)
        if rows is None or self._tail.split == "rows":
            return rows
        return rows + (self._tail_rows or 0) if self._tail.split == "bytes" else self._tail_rows

    def divide(self) -> tuple[Piece, list[Piece]]:
        read, left = self.inner.divide()
        if self._tail_rows is None:
            return read._replace(then=Piece(read.shard, stop=0)), [*left, self._head]
        return self._tail._replace(then=read), left

    def _tail_share(self) -> float:
        tail = self._tail
        head = self._head
        if tail.turn:
            return 0.5 if tail.split == "strides" else 1 - tail.turn / TURN_STEPS
        rows = [max(0, (half.stop or 0) - half.start) for half in (tail, head)]
        return rows[0] / max(1, sum(rows))
