"""`skip` and `take` over shards in a fixed order, as ranges of their rows."""

from collections.abc import Sequence
from functools import partial

from resumable.storage.retry import Retrier
from resumable.streams.shards.shard import Clipped, Request, Shard
from resumable.streams.shards.shard_list import Entry

# A larger `take` over shards that cannot seek is not counted up front, since that would read all of it.
LARGEST_COUNTED_TAKE = 100_000


def divide(entries: Sequence[Entry], rows: int, retrier: Retrier) -> tuple[list[Entry], list[Entry]]:
    """Split the shards into their first `rows` rows and the rest."""
    for place, (shard, stages, _) in enumerate(entries):
        size = retrier.call(partial(_count_up_to, shard, rows + 1, retrier), shard.url)
        if size > rows:
            head = [Entry(Clipped(shard, 0, rows), stages)] if rows else []
            return [*entries[:place], *head], [Entry(Clipped(shard, rows), stages), *entries[place + 1 :]]
        rows -= size
    return list(entries), []


def _count_up_to(shard: Shard, enough: int, retrier: Retrier) -> int:
    with shard.opened(retrier) as opened:
        if shard.seekable:
            return opened.count()
        size = 0
        for chunk in opened.read(Request(key=("count",))):
            if (size := size + len(chunk.data)) >= enough:
                break
        return size
