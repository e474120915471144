"""Taking rows from a stream of which some are dropped."""

from collections.abc import Callable

from resumable.streams.base import EMPTY_CYCLES, Stream
from resumable.streams.rows.views import Rows


def take_kept(take: Callable[[int], tuple[Rows, int]], count: int, stream: Stream, lanes: int) -> Rows:
    """Call `take` until `count` rows are kept. It returns those that it keeps, and how many it looked at.

    A source that repeats without end counts as ended once every lane's share of it has been dropped several times.
    """
    kept: list[Rows] = []
    idle: set[tuple[int, ...]] = set()  # the repetitions that were reached since a row was last kept
    while count and len(idle) <= EMPTY_CYCLES * lanes + 1:
        rows, seen = take(count)
        kept.append(rows)
        if seen < count:
            break
        count -= len(rows)
        if len(rows):
            idle.clear()
        else:
            cursor = stream.cursor()
            idle.add(cursor.endless_parts() if cursor else ())
    return Rows.join(kept)
