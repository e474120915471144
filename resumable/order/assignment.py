"""Assigning an epoch's shards to lanes. Every row of every shard lands in exactly one piece."""

import heapq
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from resumable.support.records import Record

# All are part of the state format.
PIECES_PER_LANE = 4
MOST_UNEVEN = 1.5  # a lane's bytes over the mean, from which shards are assigned by size
SIZE_CLASSES_A_DOUBLING = 6

Split = Literal["rows", "bytes", "strides"]


class Piece(NamedTuple):
    """The part of a shard that one lane reads.

    Of `parts` equal parts it is number `part`, and its reader finds the bounds, so that assigning opens nothing.
    With strides, a part is every `parts`th run of `multiple` rows. Rows are numbered from `first_byte` on.
    """

    shard: int
    start: int = 0
    stop: int | None = None
    part: int = 0
    parts: int = 1
    split: Split = "rows"
    multiple: int = 1  # rows that stay together, for a stage that batches them
    first_byte: int = 0
    stop_byte: int | None = None
    resume: Record | None = None  # the cursor at which another lane left it
    # These three are for a piece that is read from a place inside it: see `order.rotation`.
    turn: int = 0  # if not 0, it is only one half of all that, whose bounds its reader finds
    is_head: bool = False
    then: "Piece | None" = None  # it is read right after this one
    # These two are for a file with row groups: see `order.row_groups`.
    least_parts: int = 0  # if not 0, its part consists of whole groups, provided that the file has this many
    turns_at_group: bool = False  # for a run without `Rules.rotates_inside_groups`


class WholeShards(Sequence[Piece]):
    """A lazy sequence with one piece for each shard. A process needs only a few of a job's pieces."""

    def __init__(self, shards: Sequence[int]) -> None:
        self._shards = shards

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, place: Any) -> Any:
        return WholeShards(self._shards[place]) if isinstance(place, slice) else Piece(self._shards[place])


def share(total: int, part: int, parts: int) -> int:
    """Return the size of one of `parts` nearly equal parts."""
    return total // parts + (part < total % parts)


def cut(total: int, part: int, parts: int, multiple: int = 1) -> int:
    """Return the first row of one of `parts` nearly equal parts, rounded to a `multiple`."""
    return _snap(part * (total // parts) + min(part, total % parts), total, multiple)


def _snap(row: int, size: int, multiple: int) -> int:
    below = row - row % multiple
    above = min(below + multiple, size)
    return below if row - below < above - row else above


def is_empty(piece: Piece) -> bool:
    return piece.stop is not None and piece.start >= piece.stop


def rows_in(piece: Piece) -> int:
    assert piece.stop is not None
    return piece.stop - piece.start


def split_ranges(ranges: Sequence[Piece], pieces: int, multiple: int = 1) -> list[Piece]:
    """Split the ranges until there are at least `pieces` of them, as far as their rows allow."""
    sizes = list(map(rows_in, ranges))
    longest = max(1, sum(sizes) // pieces) if len(sizes) < pieces else max(sizes)
    longest = max(multiple, longest - longest % multiple) if longest < max(sizes, default=0) else max(1, longest)
    return [
        Piece(piece.shard, piece.start + start, piece.start + min(start + longest, size))
        for piece, size in zip(ranges, sizes, strict=True)
        for start in range(0, size, longest)
    ]


def assign_ranges(ranges: Sequence[Piece], total: int, lanes: int, multiple: int = 1) -> list[list[Piece]]:
    """Assign each lane an equal share of the first `total` rows, rounded to the nearest `multiple`."""
    assignments: list[list[Piece]] = [[] for _ in range(lanes)]
    lane = passed = 0
    for piece in ranges:
        size = min(rows_in(piece), total - passed)
        assigned = 0
        while assigned < size:
            end = _snap(min(cut(total, lane + 1, lanes) - passed, size), size, multiple)
            if end > assigned:
                assignments[lane].append(Piece(piece.shard, piece.start + assigned, piece.start + end))
                assigned = end
            if assigned < size or cut(total, lane + 1, lanes) <= passed + size:
                lane = min(lane + 1, lanes - 1)
        passed += size
    return assignments


def parts_for(place: int, shards: int, lanes: int, seekable: bool) -> int:
    """Return the number of parts for the shard at index `place` among `shards`.

    Seekable shards are split until a lane has about four pieces. Others are split only so that no lane is empty.
    """
    return min(lanes, -(-PIECES_PER_LANE * lanes // shards)) if seekable else max(1, share(lanes, place, shards))


def assign_in_order(order: Sequence[int], lanes: int, seekable: bool) -> Sequence[Sequence[Piece]]:
    """Assign shards of unknown size, or their parts, to the lanes in turn."""
    if len(order) >= PIECES_PER_LANE * lanes:  # none is split
        return [WholeShards(order[lane::lanes]) for lane in range(lanes)]
    pieces: list[Piece] = []
    for place, shard in enumerate(order):
        parts = parts_for(place, len(order), lanes, seekable)
        pieces += (Piece(shard, part=part, parts=parts) for part in range(parts))
    return [pieces[lane::lanes] for lane in range(lanes)]


def size_class(size: int) -> int:
    """Encode a file's size to within 12%, as a number that fits one byte of a state."""
    return round(math.log2(max(1, size)) * SIZE_CLASSES_A_DOUBLING)


def _weight(piece: Piece, classes: Sequence[int]) -> int:
    doublings, rest = divmod(classes[piece.shard], SIZE_CLASSES_A_DOUBLING)
    return ((1000, 1122, 1260, 1414, 1587, 1782)[rest] << doublings) // piece.parts


def is_uneven(assignments: Sequence[Sequence[Piece]], classes: Sequence[int]) -> bool:
    loads = [sum(_weight(piece, classes) for piece in pieces) for pieces in assignments]
    return max(loads) * len(loads) > MOST_UNEVEN * sum(loads)


def assign_by_size(order: Sequence[int], classes: Sequence[int], lanes: int, splittable: bool) -> list[list[Piece]]:
    """Assign each piece, largest first, to the lane with the fewest bytes. A lane reads its pieces in `order`."""
    weights = [_weight(Piece(shard), classes) for shard in order]
    largest = max(1, sum(weights) // (PIECES_PER_LANE * lanes))
    pieces: list[Piece] = []
    for place, (shard, weight) in enumerate(zip(order, weights, strict=True)):
        parts = min(lanes, -(-weight // largest)) if splittable else parts_for(place, len(order), lanes, False)
        pieces += (Piece(shard, part=part, parts=parts) for part in range(parts))
    loads = [(0, lane) for lane in range(lanes)]
    places: list[list[int]] = [[] for _ in range(lanes)]
    for place in sorted(range(len(pieces)), key=lambda place: -_weight(pieces[place], classes)):
        load, lane = loads[0]
        places[lane].append(place)
        heapq.heapreplace(loads, (load + _weight(pieces[place], classes), lane))
    return [[pieces[place] for place in sorted(lane_places)] for lane_places in places]
