"""Rows that the user's code yields one at a time."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from resumable.state.fingerprints import rows_digest
from resumable.streams.rows.views import detached
from resumable.streams.shards.shard import Chunk, Request
from resumable.streams.stages.randomness import seeded

ROWS_AT_ONCE = 64  # part of the state format: draws are seeded once for so many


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
        yield Chunk(data, start, rows_digest(data, request.rules))
