"""`skip` and `take` over shards in a fixed order, as ranges of their rows."""

from collections.abc import Sequence
from functools import partial

from resumable.streams.retry import retrying
from resumable.streams.shard import Clipped, Shard
from resumable.streams.sharded import Entry

# A larger `take` over shards that cannot seek is not counted up front, since that would read all of it.
LARGEST_COUNTED_TAKE = 100_000


def divide(entries: Sequence[Entry], rows: int) -> tuple[list[Entry], list[Entry]]:
    """The first so many rows, and the rest."""
    for place, (shard, stages) in enumerate(entries):
        size = retrying(partial(_count_up_to, shard, rows + 1))
        if size > rows:
            head = [Entry(Clipped(shard, 0, rows), stages)] if rows else []
            return [*entries[:place], *head], [Entry(Clipped(shard, rows), stages), *entries[place + 1 :]]
        rows -= size
    return list(entries), []


def _count_up_to(shard: Shard, enough: int) -> int:
    if shard.seekable:
        return shard.count()
    size = 0
    for data in shard.read(0, ("count",)):
        size += len(data)
        if size >= enough:
            break
    return size
