"""A lane's pieces of one list of shards, of which a few are open and give a run of rows each, one after another."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from resumable import diagnostics
from resumable.order.assignment import Piece
from resumable.order.steps import BadRow
from resumable.order.windows import Shuffle
from resumable.state.cursors import Cursor, OpenPiece, PieceCursor, ShardsCursor, expect, find, require
from resumable.streams import checks
from resumable.streams.base import Context, Stream
from resumable.streams.pieces import PieceStream
from resumable.streams.rows import Rows
from resumable.streams.shard import RemovedShard, Shard
from resumable.streams.stages import Stage, through


class Entry(NamedTuple):
    """A shard, the stages that run on its blocks, and its number in the dataset's `ShardNames`."""

    shard: Shard
    stages: tuple[Stage, ...] = ()
    number: int = 0


class Shards(Protocol):
    entries: Sequence[Entry]
    shuffle: Shuffle | None
    widens: bool

    @property
    def seekable(self) -> bool: ...

    @property
    def caveats(self) -> list[str]: ...


class _Open(NamedTuple):
    place: int
    stream: Stream
    raw: PieceStream


class OpenPieces:
    """A window holds about one run from each open piece."""

    def __init__(self, plan: Shards, context: Context, pieces: list[Piece], startable: int, cursor: Cursor) -> None:
        self._plan, self._context, self._pieces, self._startable = plan, context, pieces, startable
        at = expect(cursor, ShardsCursor) or ShardsCursor(len(pieces))
        require(at.started <= len(pieces) == at.pieces, "the number of a lane's pieces")
        require(len({each.place for each in at.open if each.place < at.started}) == len(at.open), "an open piece")
        self._first_started = self._started = at.started
        self._first_open = [each.place for each in at.open]
        self._current, self._in_run, self._full_runs = at.current, at.in_run, at.full_runs
        self._open = [self._start(each) for each in at.open]
        self._upcoming: deque[_Open] = deque()  # started early, so that their threads fetch ahead
        self._widen(at.shard_rows)
        require(self._current <= len(self._open) and self._in_run < self._run_length(), "the current run")
        context.services.note_opened(context.address, self)
        for caveat in plan.caveats if context.lane == 0 and context.services.reads else ():
            diagnostics.warn(caveat)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and self._open:
            if self._current >= len(self._open):
                self._current, self._full_runs = 0, True
            run = self._run_length()
            wanted = min(count, run - self._in_run)
            current = self._open[self._current]
            taken.append(rows := current.stream.take(wanted, bad_rows))
            count -= len(rows)
            self._in_run += len(rows)
            ended = len(rows) < wanted
            if ended and self._started < self._startable:
                self._open[self._current] = self._start_next()
            elif ended:
                del self._open[self._current]
                self._in_run = 0
            elif self._in_run == run:
                self._current, self._in_run = self._current + 1, 0
            # Only at the end of a piece or of a run, which no cut and no size of a `take` can move.
            if self._may_widen() and (ended or not self._in_run) and (size := current.raw.shard_rows(ended)):
                self._current, self._in_run = self._current + bool(self._in_run), 0
                self._widen(size)
            if current.raw.fetched:
                self._start_upcoming()
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        opened = tuple(OpenPiece(place, raw.percent, stream.cursor(by_value)) for place, stream, raw in self._open)
        return ShardsCursor(
            len(self._pieces), self._started, opened, self._current, self._in_run, self._full_runs, self._shard_rows
        )

    def divide(self, first: "OpenPieces") -> tuple[int, dict[int, Piece], list[Piece]]:
        """The number of pieces, what has been read of them since `first` was opened, and what is left."""
        places = [*first._first_open, *range(first._first_started, self._started)]
        read, left = {place: self._pieces[place] for place in places}, self._pieces[self._started :]
        for place, _, raw in self._open:
            read[place], rest = raw.divide()
            left.append(rest)
        return len(self._pieces), read, left

    def _run_length(self) -> int:
        # Shorter first runs stagger shards of one size, so that old and new ones share a window.
        return self._run if self._full_runs else max(1, self._run * (self._current + 1) // max(1, len(self._open)))

    def _may_widen(self) -> bool:
        shuffle = self._plan.shuffle
        flexible = shuffle is not None and not shuffle.strict and self._plan.widens
        return flexible and not self._shard_rows and self._started < len(self._pieces)

    def _widen(self, shard_rows: int) -> None:
        """Open the pieces that suit shards of this size. It is 0 until one shard's size is known."""
        shuffle, self._shard_rows = self._plan.shuffle, shard_rows
        width = shuffle.width(len(self._pieces), shard_rows, self._plan.seekable) if shuffle else 1
        self._run = max(1, shuffle.buffer // max(1, width)) if shuffle else 1 << 62
        while len(self._open) < width and self._started < self._startable:
            self._open.append(self._start_next())

    def _start_upcoming(self) -> None:
        """One more piece for each open one that has been fetched to its end."""
        wanted = min(sum(each.raw.fetched for each in self._open), self._startable - self._started)
        while len(self._upcoming) < wanted:
            self._upcoming.append(self._start(OpenPiece(self._started + len(self._upcoming))))

    def _start_next(self) -> _Open:
        self._started += 1
        return self._upcoming.popleft() if self._upcoming else self._start(OpenPiece(self._started - 1))

    def _start(self, at: OpenPiece) -> _Open:
        context, piece = self._context, self._pieces[at.place]
        shard, stages, number = self._plan.entries[piece.shard]
        if at.size_stamp and context.services.reads and shard.size_stamp() not in (0, at.size_stamp):
            raise checks.other_data(context.services.names.describe_shard(number))
        # Lanes that stride over one shard must all see the same rows, so this key leaves the lane out.
        key = (context.seed, context.epoch, *context.path, *context.repetitions, "shard", piece.shard)
        raw = PieceStream(shard, number, piece, key, at.percent)
        if isinstance(shard, RemovedShard) and not context.services.refuses_removed:
            return _Open(at.place, raw.open(context, find(at.at, PieceCursor)), raw)
        return _Open(at.place, through(stages, context.inside(at.place), raw.open)(at.at), raw)
