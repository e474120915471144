"""Rows that the user's code yields one at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from resumable.errors import UnsupportedSourceError
from resumable.order.rng import digest
from resumable.state.fingerprints import rows_digest
from resumable.state.samples import Reading, Sample, sample_of
from resumable.state.stable_digests import stable_digest
from resumable.storage.retry import Retrier, is_transient
from resumable.streams.rows.randomness import RngStates, seeded
from resumable.streams.rows.sampling import SAMPLE_KEY, WAY_THROUGH, Sampler
from resumable.streams.rows.views import detached
from resumable.streams.shards.shard import UNCHECKED, Chunk, Request

ROWS_AT_ONCE = 64  # part of the state format: the RNGs are seeded once for this many rows
SECONDS_A_CHUNK = 0.002  # rows that take longer to make are large, or costly, and are not read ahead
SAMPLED_ROWS = 16
SAMPLED_SHARDS = 4


def chunks_of(rows: Iterator[Any], request: Request, first: int = 0) -> Iterator[Chunk]:
    """Group rows into chunks. `first` is the number of the first row, and a multiple of `ROWS_AT_ONCE`.

    A chunk that needs no digest may end early, so that few large rows are in memory. The RNG states are then kept for
    the next chunk. No row depends on where a chunk ends.
    """
    start = first
    paused: RngStates | None = None
    while True:
        block, in_block = divmod(start, ROWS_AT_ONCE)
        size = ROWS_AT_ONCE - in_block
        deadline = float("inf")
        if request.compares_fields:
            size = min(size, max(1, 3 * (start - first)))
            deadline = perf_counter() + SECONDS_A_CHUNK
        data: list[Any] = []
        try:
            with seeded(paused if in_block and paused else (*request.key, block)):
                for row in islice(rows, size):
                    data.append(detached(row))
                    if perf_counter() > deadline:
                        break
                paused = RngStates.current() if (start + len(data)) % ROWS_AT_ONCE else None
        except Exception:
            yield Chunk(data, start, UNCHECKED)  # so that the error names the row that failed
            raise
        if not data:
            return
        yield Chunk(data, start, 0 if request.compares_fields else _digest(data, request))
        start += len(data)


def _digest(rows: list[Any], request: Request) -> int:
    return stable_digest(rows, request.varying) if request.varying else rows_digest(rows, request.rules.sampled_text)


class FirstRows(Sampler):
    """Samples the first rows of a generator's first shards. Each shard is a name and a function that starts it."""

    may_consume = True

    def __init__(self, shards: Iterable[tuple[Any, Callable[[], Iterable[Any]]]]) -> None:
        first = list(islice(shards, SAMPLED_SHARDS))
        self.name = digest([name for name, _ in first])[:6]
        self._starts = [start for _, start in first]

    def take(self, retrier: Retrier) -> Sample:
        try:
            (first, counts), (second, _) = (retrier.call(partial(_first_rows, self._starts)) for _ in range(2))
        except Exception as error:
            if is_transient(error):
                raise
            return Sample()  # the lane that reads that row raises it, and names its place
        sample = sample_of(first, second)
        # An augmentation changes floats and arrays. If only ids and texts could tell rows apart, these are other rows.
        changed = [place for place, field in enumerate(sample.fields) if field.varies and place in first.scalars]
        if changed and not sample.shown_field:
            values = [[row[changed[0]] for row in read.values if row[changed[0] :]] for read in (first, second)]
            raise UnsupportedSourceError(
                "A generator yielded other rows, or another order, when it was started twice: the field "
                f"{first.names[changed[0]]!r} had {values[0]} and then {values[1]}. So lanes and resumes would lose "
                "some of its rows and repeat others. Fix its order, as with ORDER BY or sorted(), and shuffle "
                f"afterwards. {WAY_THROUGH}"
            )
        return sample._replace(counts=counts)


def _first_rows(starts: Sequence[Callable[[], Iterable[Any]]]) -> tuple[Reading, tuple[int, ...]]:
    """Read the first rows of each shard. Return their hashes, and the number of rows from each shard."""
    reading = Reading()
    counts: list[int] = []
    with seeded(SAMPLE_KEY):
        for start in starts:
            for row in islice(start(), SAMPLED_ROWS // len(starts)):
                reading.add(row)
            counts.append(len(reading.hashes) - sum(counts))
    return reading, tuple(counts)
