"""Splitting Parquet files between their row groups. All of this is part of the state format.

A row group can only be decoded from its start, so two pieces that share a group both read it. Whole groups make the
lanes less even. `ResumableDataLoader` can allow that, since it moves batches between ranks. A plain DataLoader cannot.
"""

from bisect import bisect_right
from collections.abc import Sequence

from resumable.order.assignment import Piece, cut, parts_for


def assign_groups(order: Sequence[int], lanes: int) -> list[list[Piece]]:
    """Assign the parts of files whose numbers of row groups are not known yet.

    A file with few groups fills only its first parts. So the first parts of all files are assigned first, then the
    second parts, and so on. The files shift by one for each turn over the lanes, so that a lane reads several files.
    """
    files = len(order)
    parts = parts_for(0, files, lanes, seekable=True)
    pieces = []
    for part in range(parts):
        shift = part * files // lanes
        for place in ((place + shift) % files for place in range(files)):
            least_parts = parts_for(place, files, lanes, seekable=False)
            pieces.append(Piece(order[place], part=part, parts=parts, least_parts=least_parts))
    return [pieces[lane::lanes] for lane in range(lanes)]


def in_whole_groups(assigned: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
    """Keep an assignment by file size. The parts of a file with fewer groups than parts stay split by rows."""
    return [[piece._replace(least_parts=piece.parts) for piece in pieces] for pieces in assigned]


def part_bounds(piece: Piece, group_starts: Sequence[int], rows: int) -> tuple[int, int]:
    """Return the first row of a piece's part and the row after its last. The part may be empty."""
    starts = _usable_starts(group_starts, rows, piece.multiple)
    parts = max(piece.least_parts, min(len(starts), piece.parts))
    if piece.part >= parts:
        return rows, rows
    if len(starts) < parts:  # whole groups would leave a lane without rows
        return cut(rows, piece.part, parts, piece.multiple), cut(rows, piece.part + 1, parts, piece.multiple)
    bounds = [*starts, rows]
    return bounds[cut(len(starts), piece.part, parts)], bounds[cut(len(starts), piece.part + 1, parts)]


def group_start_before(row: int, piece: Piece, group_starts: Sequence[int]) -> int:
    """Return the start of the group that contains `row`, or the piece's start if that is later."""
    starts = _usable_starts(group_starts, row + 1, piece.multiple)
    return max(piece.start, starts[bisect_right(starts, row) - 1])


def _usable_starts(group_starts: Sequence[int], rows: int, multiple: int) -> list[int]:
    """Round each start up to a whole batch of a stage. Reading a few rows into the next group costs little."""
    rounded = {start + -start % multiple for start in group_starts}
    return sorted({0} | {start for start in rounded if start < rows})
