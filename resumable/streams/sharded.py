"""The bottom of every plan: a lane's hand of shards, of which a few are open and read in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from resumable import notices
from resumable.errors import StateMismatchError
from resumable.order import dealing
from resumable.order.chance import permutation
from resumable.order.dealing import Piece, Portion
from resumable.order.steps import BadRow
from resumable.order.windows import Shuffle
from resumable.streams.base import Context, Cursor, Stream
from resumable.streams.cursors import packed, unpacked
from resumable.streams.rows import Rows
from resumable.streams.shard import PieceStream, Shard
from resumable.streams.stages import Stage, through


class Entry(NamedTuple):
    """A shard, and the stages that run on its blocks."""

    shard: Shard
    stages: tuple[Stage, ...] = ()


@dataclass
class Sharded:
    entries: Sequence[Entry]
    shuffle: Shuffle | None = None
    limit: int | None = None  # deal only so many rows, of shards whose sizes are known
    widens: bool = True  # whether short shards make it open more of them
    _dealt: tuple[object, list[list[Piece]]] | None = field(default=None, init=False, repr=False)

    @cached_property
    def maybe_endless(self) -> bool:
        return any(shard.maybe_endless for shard, _ in self.entries)

    @cached_property
    def keeps_count(self) -> bool:
        return all(stage.keeps_count for _, stages in self.entries for stage in stages)

    @cached_property
    def seekable(self) -> bool:
        return all(shard.seekable for shard, _ in self.entries)

    @cached_property
    def total(self) -> int | None:
        if not self.seekable or any(shard.rows is None for shard, _ in self.entries):
            return None
        return sum(shard.count() for shard, _ in self.entries) if self.limit is None else self.limit

    @cached_property
    def _batched_stages(self) -> list[Stage]:
        return [stage for _, stages in self.entries for stage in stages if stage.batch_rows > 1][:1]

    def grain(self, context: Context) -> int:
        """Cut shards between a stage's batches, unless a small source must reach every lane."""
        stages = [stage for stage in self._batched_stages if stage.drops_short_batch or not context.in_mixture]
        return stages[0].batch_rows if stages else 1

    def count(self, hand: int, lanes: int) -> int | None:
        return None if self.total is None or not self.keeps_count else dealing.share(self.total, hand, lanes)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        deal = (context.epoch, context.lanes, *context.path)
        if self._dealt is None or self._dealt[0] != deal:
            self._dealt = deal, self._deal(context)
        hand = self._dealt[1][context.hand]
        if self.shuffle and any(context.laps):
            hand = [hand[place] for place in permutation(len(hand), (self.shuffle.seed, *context.key()))]
        if context.lane == 0:
            for caveat in self._caveats(context.lanes):
                notices.warn(caveat)
        return _HandStream(self, context, hand, cursor)

    def _caveats(self, lanes: int) -> list[str]:
        caveats = [shard.caveat for shard, _ in self.entries if shard.caveat]
        if not caveats and not self.seekable and 0 < len(self.entries) < lanes:
            caveats.append(
                f"{len(self.entries)} shard(s) that cannot seek feed {lanes} lanes, so the lanes take strides "
                "and a shard is read more than once. Use more shards, or Parquet or Arrow files."
            )
        return caveats

    def _deal(self, context: Context) -> list[list[Piece]]:
        def order(size: int) -> list[int]:
            if not self.shuffle:
                return list(range(size))
            return permutation(size, (self.shuffle.seed, context.epoch, *context.path, "deal")).tolist()

        if self.total is None:
            return dealing.deal_portions(order(len(self.entries)), context.lanes, self.seekable)
        pieces = dealing.PIECES_PER_LANE * context.lanes if self.shuffle else 1
        grain = self.grain(context)
        ranges = dealing.split_ranges([shard.count() for shard, _ in self.entries], pieces, grain)
        ranges = [ranges[place] for place in order(len(ranges))]
        return dealing.deal_ranges(ranges, self.total, context.lanes, grain)


class _Open(NamedTuple):
    place: int
    stamp: int
    stream: Stream
    raw: PieceStream


class _HandStream:
    """Takes a run of rows from each open piece in turn. A window holds one run from each."""

    def __init__(self, plan: Sharded, context: Context, hand: list[Piece], cursor: Cursor) -> None:
        self._plan, self._context, self._hand = plan, context, hand
        cursor = cursor or {"next": 0, "turn": 0, "run": 0, "rounds": 0, "size": 0, "open": []}
        self._next, self._turn, self._in_run = cursor["next"], cursor["turn"], cursor["run"]
        self._rounds: int = cursor["rounds"]
        self._open = [self._start(*entry) for entry in unpacked(cursor["open"])]
        self._widen(cursor.get("size", 0))

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and self._open:
            if self._turn >= len(self._open):
                self._turn, self._rounds = 0, 1
            # Shorter first runs stagger shards of one size, so that old and new ones share a window.
            run = self._run if self._rounds else max(1, self._run * (self._turn + 1) // len(self._open))
            wanted = min(count, run - self._in_run)
            current = self._open[self._turn]
            taken.append(rows := current.stream.take(wanted, bad_rows))
            count -= len(rows)
            self._in_run += len(rows)
            ended = len(rows) < wanted
            if ended and self._next < len(self._hand):
                self._open[self._turn] = self._start_next()
            elif ended:
                del self._open[self._turn]
                self._in_run = 0
            elif self._in_run == run:
                self._turn, self._in_run = self._turn + 1, 0
            # Only at the end of a piece or of a run, which no cut and no size of a `take` can move.
            if self._may_widen() and (ended or not self._in_run) and (size := current.raw.shard_rows(ended)):
                self._turn, self._in_run = self._turn + bool(self._in_run), 0
                self._widen(size)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        opened = [[place, stamp, raw.percent, stream.cursor(by_value)] for place, stamp, stream, raw in self._open]
        return {
            "shards": len(self._hand),
            "next": self._next,
            "turn": self._turn,
            "run": self._in_run,
            "rounds": self._rounds,
            "size": self._shard_rows,
            "open": opened if by_value else packed(opened),
        }

    def _may_widen(self) -> bool:
        shuffle = self._plan.shuffle
        flexible = shuffle is not None and not shuffle.strict and self._plan.widens
        return flexible and not self._shard_rows and self._next < len(self._hand)

    def _widen(self, shard_rows: int) -> None:
        """Open the pieces that suit shards of this size. It is 0 until one shard's size is known."""
        shuffle, self._shard_rows = self._plan.shuffle, shard_rows
        width = shuffle.width(len(self._hand), shard_rows, self._plan.seekable) if shuffle else 1
        self._run = max(1, shuffle.buffer // max(1, width)) if shuffle else 1 << 62
        while len(self._open) < width and self._next < len(self._hand):
            self._open.append(self._start_next())

    def _start_next(self) -> _Open:
        self._next += 1
        return self._start(self._next - 1)

    def _start(self, place: int, saved_stamp: int = 0, percent: int = 0, cursor: Cursor = None) -> _Open:
        plan, context, piece = self._plan, self._context, self._hand[place]
        shard, stages = plan.entries[piece.shard]
        stamp = shard.stamp()
        if stamp and saved_stamp and stamp != saved_stamp:
            raise StateMismatchError(
                f"The source differs: shard {shard.name!r} has another size than when the state was saved. "
                "Restore the file, or start the data afresh."
            )
        by_strides = isinstance(piece, Portion) and piece.parts > 1 and not plan.seekable
        # Lanes that stride over one shard must all see the same rows, so this key leaves the lane out.
        key = (context.seed, context.epoch, *context.path, *context.laps, "shard", piece.shard)
        grain = max(plan.grain(context), context.run_rows if by_strides and not context.in_mixture else 1)
        raw = PieceStream(shard, piece, by_strides, grain, key, percent)
        return _Open(place, stamp, through(stages, context.inside(place), raw.at)(cursor), raw)
