"""Dealing an epoch's shards to lanes. Every row of every shard lands in exactly one piece."""

from collections.abc import Sequence
from typing import NamedTuple

PIECES_PER_LANE = 4


class Range(NamedTuple):
    """Rows `start` to `stop` of a shard whose size is known."""

    shard: int
    start: int
    stop: int


class Portion(NamedTuple):
    """One of `parts` equal parts of a shard. Its reader finds the bounds, so dealing opens nothing."""

    shard: int
    part: int
    parts: int


Piece = Range | Portion


def share(total: int, part: int, parts: int) -> int:
    """The size of one of `parts` nearly equal parts."""
    return total // parts + (part < total % parts)


def cut(total: int, part: int, parts: int, grain: int = 1) -> int:
    """Where a part begins."""
    return _snap(part * (total // parts) + min(part, total % parts), total, grain)


def _snap(row: int, size: int, grain: int) -> int:
    below = row - row % grain
    above = min(below + grain, size)
    return below if row - below < above - row else above


def split_ranges(sizes: Sequence[int], pieces: int, grain: int = 1) -> list[Range]:
    """Whole shards, or at least `pieces` ranges where the shards are fewer and the rows allow."""
    longest = max(1, sum(sizes) // pieces) if len(sizes) < pieces else max(sizes)
    longest = max(grain, longest - longest % grain) if longest < max(sizes, default=0) else max(1, longest)
    return [
        Range(shard, start, min(start + longest, size))
        for shard, size in enumerate(sizes)
        for start in range(0, size, longest)
    ]


def deal_ranges(ranges: Sequence[Range], total: int, lanes: int, grain: int = 1) -> list[list[Piece]]:
    """Cut the first `total` rows into equal hands: to the row, or to the nearest multiple of `grain`."""
    hands: list[list[Piece]] = [[] for _ in range(lanes)]
    lane = passed = 0
    for shard, start, stop in ranges:
        size = min(stop - start, total - passed)
        dealt = 0
        while dealt < size:
            end = _snap(min(cut(total, lane + 1, lanes) - passed, size), size, grain)
            if end > dealt:
                hands[lane].append(Range(shard, start + dealt, start + end))
                dealt = end
            if dealt < size or cut(total, lane + 1, lanes) <= passed + size:
                lane = min(lane + 1, lanes - 1)
        passed += size
    return hands


def deal_portions(order: Sequence[int], lanes: int, seekable: bool) -> list[list[Piece]]:
    """Deal shards of unknown size in turn.

    Shards that can seek are split until a lane has about four pieces. Each part of another shard costs a
    reading of all of it, so those are split only to leave no lane empty.
    """
    pieces: list[Piece] = []
    for place, shard in enumerate(order):
        if seekable:
            parts = min(lanes, -(-PIECES_PER_LANE * lanes // len(order)))
        else:
            parts = max(1, share(lanes, place, len(order)))
        pieces += (Portion(shard, part, parts) for part in range(parts))
    return [pieces[lane::lanes] for lane in range(lanes)]
