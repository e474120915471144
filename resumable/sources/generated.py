"""Rows that the user's code yields one at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

from resumable.errors import UnsupportedSourceError
from resumable.order.rng import digest
from resumable.state.fingerprints import rows_digest
from resumable.state.samples import VARIES, Sample, columns_of, sample_of, stable_digest
from resumable.storage.retry import Retrier, is_transient
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.sampling import SAMPLE_KEY, Sampler
from resumable.streams.rows.views import detached
from resumable.streams.shards.shard import Chunk, Request

ROWS_AT_ONCE = 64  # part of the state format: draws are seeded once for so many
SAMPLED_ROWS = 32
SAMPLED_SHARDS = 3  # at most, since the first may be short


def chunks_of(rows: Iterator[Any], request: Request, first: int = 0) -> Iterator[Chunk]:
    """`first` is the number of the first row, and a multiple of `ROWS_AT_ONCE`."""
    for start in count(first, ROWS_AT_ONCE):
        data: list[Any] = []
        try:
            with seeded((*request.key, start // ROWS_AT_ONCE)):
                for row in islice(rows, ROWS_AT_ONCE):
                    data.append(detached(row))
        except Exception:
            yield Chunk(data, start)  # so that the error names the row that failed
            raise
        if not data:
            return
        varying = request.varying
        yield Chunk(
            data, start, stable_digest(data, varying) if varying else rows_digest(data, request.rules.sampled_text)
        )


class FirstRows(Sampler):
    """Samples a generator's first rows. `shards` are the name of each shard, and a function that starts it."""

    def __init__(self, shards: Iterable[tuple[Any, Callable[[], Iterable[Any]]]]) -> None:
        first = list(islice(shards, SAMPLED_SHARDS))
        self.name, self._starts = digest([name for name, _ in first])[:6], [start for _, start in first]

    def take(self, retrier: Retrier) -> tuple[str, Sample]:
        try:
            reads = [retrier.call(partial(_first_rows, self._starts)) for _ in range(2)]
        except Exception as error:
            if is_transient(error):
                raise
            return "", {}  # the lane that reads that row raises it, and names its place
        sample = sample_of(reads)
        if _gives_other_rows(reads[0], reads[1], sample):
            raise UnsupportedSourceError(
                "A generator gave other rows, or another order, when it was started twice. So lanes and resumes would "
                "lose some of its rows and repeat others. Fix its order, as with ORDER BY or sorted(), and shuffle "
                "afterwards. If its rows differ on purpose, pass verify=False."
            )
        return "", sample


def _first_rows(starts: Sequence[Callable[[], Iterable[Any]]]) -> dict[str, list[Any]]:
    with seeded(SAMPLE_KEY):
        return columns_of(islice((row for start in starts for row in start()), SAMPLED_ROWS))


def _gives_other_rows(one: dict[str, list[Any]], other: dict[str, list[Any]], sample: Sample) -> bool:
    """Whether two reads differ by more than an augmentation would.

    A field that tells rows apart and stays the same shows that they are the same rows. Without one, they are not if an
    id or a text has changed, or if a value has moved to another row.
    """
    distinct = {name: set(map(repr, values)) for name, values in one.items()}
    if any(digest != VARIES and len(distinct[name]) > 1 for name, digest in sample.items()):
        return False
    for name, values in one.items():
        if sample[name] != VARIES or 2 * len(distinct[name]) <= len(values):
            continue
        moved = distinct[name] & {
            repr(theirs) for own, theirs in zip(values, other.get(name, ()), strict=False) if own != theirs
        }
        is_id = len(distinct[name]) == len(values) and all(isinstance(value, int | str) for value in values)
        if is_id or any(not isinstance(value, float) and repr(value) in moved for value in values):
            return True
    return False
