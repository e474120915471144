"""The bottom of every plan. A few of a lane's pieces are open at once, and each yields a run of rows in turn."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from resumable.errors import DataChangedError, require
from resumable.order.assignment import Piece, share
from resumable.order.rng import digest
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.state.layout import ReadPieces
from resumable.state.metrics import Tally
from resumable.streams.base import Plan, Reach, Stream, Traits
from resumable.streams.context import Context
from resumable.streams.holding.stepwise import ROWS_IN_A_BLOCK, through_in_steps
from resumable.streams.rows.checks import FirstChunks
from resumable.streams.rows.views import Rows
from resumable.streams.shards.piece import PieceStream
from resumable.streams.shards.rotated import RotatedStream
from resumable.streams.shards.shard_list import ShardList
from resumable.support import diagnostics


@dataclass
class Sharded(ShardList, Plan):
    """The plan that reads a list of shards."""

    @property
    def traits(self) -> Traits:
        return Traits(maybe_endless=self.has_endless_shard)

    def count(self, assignment: int, lanes: int) -> int | None:
        return share(self.total, assignment, lanes) if self.counted and self.keeps_count else None

    def outline(self) -> list[Any]:
        shuffle = self.shuffle
        if shuffle and self.derives_buffer:
            shuffle = shuffle._replace(buffer=0)
        stages = sorted(
            {digest([stage.settings() for stage in chain]) for chain in {entry.stages for entry in self.entries}}
        )
        unnamed = [] if self.table.ids else [entry.shard.identity() for entry in self.entries]
        reading = sorted({entry.shard.reading for entry in self.entries})
        return ["shards", shuffle, self.limit, self.seekable, self.counted, stages, reading, unnamed]

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _OpenPieces(self.view(context.reading), context, ShardsCursor.expect(cursor))


@dataclass
class OpenPiece(Cursor, tag="open", writes_tag=False):
    place: int  # in the lane's assignment
    percent: int = 0
    at: Cursor | None = None
    size_stamp: int = 0  # see `Shard.size_stamp`


@dataclass
class ShardsCursor(Cursor, tag="a"):
    pieces: int  # in the lane's assignment
    started: int = 0
    open: tuple[OpenPiece, ...] = ()
    current: int = 0  # the open piece that yields the next row
    in_run: int = 0  # rows of its run so far
    full_runs: bool = False  # the first run of each piece is shorter
    shard_rows: int = 0  # the first size of a shard that became known

    compresses = True

    def children(self) -> list[Cursor]:
        return list(self.open)

    def without_stages(self, in_pieces: bool) -> tuple[Cursor | None, int | None]:
        if not in_pieces or not self.open or not self.open[0].at:
            return self, 0
        inner, used = self.open[0].at.without_stages(False)  # with no shuffle, only one piece is open
        return self.replace(open=(self.open[0].replace(at=inner),)), used

    def tally(self, tally: Tally) -> None:
        tally.shards.update(done=self.started - len(self.open), open=len(self.open), waiting=self.pieces - self.started)

    def fraction(self) -> float:
        begun = sum(piece.percent for piece in self.open) / 100
        return (self.started - len(self.open) + begun) / self.pieces if self.pieces else 1.0


class _Open(NamedTuple):
    place: int
    stream: Stream
    raw: PieceStream | RotatedStream


class _OpenPieces(Stream):
    """Takes a run of rows from each open piece in turn. A window contains about one run of each."""

    def __init__(self, shards: ShardList, context: Context, at: ShardsCursor | None) -> None:
        self._shards = shards
        self._context = context
        self._pieces, self._startable = shards.pieces_of(context)
        at = at or ShardsCursor(len(self._pieces))
        require(at.started <= len(self._pieces) == at.pieces, "the number of a lane's pieces")
        require(len({piece.place for piece in at.open if piece.place < at.started}) == len(at.open), "an open piece")
        self._opened_at = at
        self._started = at.started
        self._current = at.current
        self._in_run = at.in_run
        self._full_runs = at.full_runs
        self._open = [self._start(piece) for piece in at.open]
        self._upcoming: deque[_Open] = deque()  # started early, so that their threads fetch ahead
        self._first_chunks: FirstChunks = {}  # of pieces that have ended
        self._widen(at.shard_rows)
        require(self._current <= len(self._open) and self._in_run < self._run_length(), "the current run")
        for caveat in shards.caveats if context.lane == 0 and context.services.reads else ():
            diagnostics.warn(caveat)

    def children(self) -> list[Stream]:
        return [piece.stream for piece in self._open]

    def pop_first_chunks(self) -> FirstChunks:
        popped = self._first_chunks
        self._first_chunks = {}
        return popped | super().pop_first_chunks()

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and self._open:
            if self._current >= len(self._open):
                self._current = 0
                self._full_runs = True
            run = self._run_length()
            wanted = min(count, run - self._in_run)
            current = self._open[self._current]
            taken.append(rows := current.stream.take(wanted, bad_rows))
            count -= len(rows)
            self._in_run += len(rows)
            ended = len(rows) < wanted
            if ended:
                self._first_chunks |= current.stream.pop_first_chunks()
            if ended and self._started < self._startable:
                self._open[self._current] = self._start_next()
            elif ended:
                del self._open[self._current]
                self._in_run = 0
            elif self._in_run == run:
                self._current += 1
                self._in_run = 0
            # It widens only at the end of a piece or a run, so that the order does not depend on the size of a `take`.
            if self._may_widen() and (ended or not self._in_run) and (size := current.raw.shard_rows(ended)):
                self._current += bool(self._in_run)
                self._in_run = 0
                self._widen(size)
            if current.raw.fetched:
                self._start_upcoming()
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        opened = tuple(
            OpenPiece(place, int(100 * raw.fraction), stream.cursor(by_value), raw.stamp)
            for place, stream, raw in self._open
        )
        return ShardsCursor(
            len(self._pieces), self._started, opened, self._current, self._in_run, self._full_runs, self._shard_rows
        )

    def report(self, reach: Reach) -> None:
        address = self._context.reading.address
        first = self._opened_at
        # A mixture may have opened this address before, at an earlier cursor.
        earlier = reach.read[address].places if address in reach.read else ()
        places = [*earlier, *(piece.place for piece in first.open), *range(first.started, self._started)]
        read = {place: self._piece_at(place) for place in places if place < self._started}
        left = list(self._pieces[self._started :])
        for place, _, raw in self._open:
            read[place], rest = raw.divide()
            left += rest
        for piece in first.open:
            if piece.at and not self._shards.entries[self._pieces[piece.place].shard].shard.runs_stages:
                reach.rows_to_repeat += piece.at.rewound()[1]  # if its file returns, its block starts again
        reach.read[address] = ReadPieces(len(self._pieces), tuple(read), tuple(read.values()))
        reach.left[address] = left

    def _run_length(self) -> int:
        # Shorter first runs stagger shards of one size, so that old and new ones share a window.
        return self._run if self._full_runs else max(1, self._run * (self._current + 1) // max(1, len(self._open)))

    def _may_widen(self) -> bool:
        shuffle = self._shards.shuffle
        flexible = shuffle is not None and not shuffle.strict and self._shards.widens
        return flexible and not self._shard_rows and self._started < len(self._pieces)

    def _widen(self, shard_rows: int) -> None:
        """Open as many pieces as suit shards of this size. The size is 0 until one shard's size is known."""
        shuffle = self._shards.shuffle
        self._shard_rows = shard_rows
        width = shuffle.width(len(self._pieces), shard_rows, self._shards.seekable) if shuffle else 1
        self._run = max(1, shuffle.buffer // max(1, width)) if shuffle else 1 << 62
        while len(self._open) < width and self._started < self._startable:
            self._open.append(self._start_next())

    def _start_upcoming(self) -> None:
        """Start to fetch one upcoming piece for each open piece that is fully fetched."""
        wanted = min(sum(piece.raw.fetched for piece in self._open), self._startable - self._started)
        while len(self._upcoming) < wanted:
            self._upcoming.append(self._start(OpenPiece(self._started + len(self._upcoming))))

    def _start_next(self) -> _Open:
        self._started += 1
        return self._upcoming.popleft() if self._upcoming else self._start(OpenPiece(self._started - 1))

    def _piece_at(self, place: int) -> Piece:
        return self._shards.rotated(self._pieces[place], len(self._pieces), place, self._context)

    def _start(self, at: OpenPiece) -> _Open:
        context = self._context
        piece = self._piece_at(at.place)
        shard, stages, number = self._shards.entries[piece.shard]
        if at.size_stamp and context.services.reads and shard.size_stamp() not in (0, at.size_stamp):
            raise DataChangedError(context.services.names.describe_shard(number))
        # Lanes that stride over one shard must all see the same rows, so this key leaves the lane out.
        key = (context.seed, context.epoch, *context.path, *context.repetitions, "shard", piece.shard)
        raw = (RotatedStream if piece.then else PieceStream)(shard, number, piece, key, at.percent)
        if not shard.runs_stages:
            stages = ()
        shuffle = self._shards.shuffle
        step_rows = max(1, shuffle.buffer // shuffle.open_shards) if shuffle else ROWS_IN_A_BLOCK
        return _Open(at.place, through_in_steps(stages, context.inside(at.place), raw.open, step_rows)(at.at), raw)
