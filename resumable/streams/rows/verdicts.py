"""Which rows the filters dropped on the way into a buffer.

A state records them if they are few. The buffer can then be rebuilt as it was, even after a filter has been edited.
"""

import json
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

import numpy as np

from resumable.errors import damaged
from resumable.order.rng import Key, entropy
from resumable.state.cursors import Cursor
from resumable.streams.rows.origins import EXCLUDED, LABEL, SPAN
from resumable.streams.rows.views import Rows

MOST_NOTED_ROWS = 2000
MOST_NOTED_BYTES = 384
LONGEST_UNPACKED = 1 << 24
STREAM_IDS = 16_777_213  # a prime

Block = tuple[int, int]  # the filter's `stream_id`, and the number of one of its blocks
Verdicts = dict[Block, list[int]]  # the places of the rows that were dropped


def stream_id(key: Key) -> int:
    """Derive an id for a filter's stream from its RNG key.

    The ids of a lane's pieces are evenly spaced, so that they compress well.
    """
    numbers = [part for part in key if isinstance(part, int)]
    weights = _weights(tuple(part if isinstance(part, str) else "" for part in key))
    return sum(weight * number for weight, number in zip(weights, [1, *numbers], strict=False)) % STREAM_IDS


@lru_cache
def _weights(shape: Key) -> list[int]:
    return [entropy((*shape, place)) for place in range(len(shape) + 1)]


def packed(verdicts: Verdicts) -> bytes:
    """Encode the verdicts as compressed JSON, which lists runs of neighbouring blocks.

    A run contains its stream id's distance from the previous one, its first block, and each block's dropped indices.
    """
    runs: list[list[object]] = []
    before = 0
    for stream, number in sorted(verdicts):
        if (stream, number - 1) not in verdicts:
            runs.append([stream - before, number])
        runs[-1].append(verdicts[stream, number])
        before = stream
    return zlib.compress(json.dumps(runs, separators=(",", ":")).encode(), wbits=-zlib.MAX_WBITS) if runs else b""


def packed_if_few(verdicts: Verdicts) -> bytes:
    data = packed(verdicts) if sum(map(len, verdicts.values())) <= MOST_NOTED_ROWS else b""
    return data if len(data) <= MOST_NOTED_BYTES else b""


def unpacked(data: bytes) -> Verdicts:
    try:
        runs = json.loads(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, LONGEST_UNPACKED)) if data else []
        return {
            (stream, number): list(map(int, places))
            for stream, (_, first, *blocks) in zip(accumulate(run[0] for run in runs), runs, strict=True)
            for number, places in enumerate(blocks, first)
        }
    except (ValueError, TypeError, LookupError, zlib.error) as error:
        raise damaged(f"in the rows that a filter dropped: {error}") from error


def verdicts_in(cursor: Cursor | None) -> Verdicts:
    """Collect the verdicts that are recorded in a cursor and its inner cursors."""
    checks = (inner.check for inner in (cursor.walk() if cursor else ()) if inner.check)
    return {block: places for check in checks for block, places in unpacked(check.verdicts).items()}


@dataclass
class EarlierVerdicts:
    """The verdicts from a loaded state. They override an edited filter for the rows that were already read."""

    noted: Verdicts = field(default_factory=dict)
    used: Verdicts = field(default_factory=dict)

    def applied(self, block: Block, rows: Rows, kept: Rows) -> tuple[Rows, list[int] | None]:
        """Return the rows to pass on and the indices of the dropped ones, from the rows that the filter `kept`.

        A row that only the edited filter drops is passed on as excluded, so that the rows around it stay in order.
        """
        inputs = rows.origins[:, LABEL]
        labels = kept.origins[:, LABEL]
        if kept.groups is not None or (kept.origins[:, SPAN] > 1).any() or (labels[1:] <= labels[:-1]).any():
            return kept, None
        is_dropped = ~np.isin(inputs, labels, kind="table")
        if block not in self.noted:
            return kept, inputs[is_dropped].tolist()
        dropped = self.used[block] = self.noted[block]
        rows = Rows.join([kept, rows[is_dropped].with_column(EXCLUDED, 1)])
        rows = rows[np.argsort(rows.origins[:, LABEL], kind="stable")]
        return rows[~np.isin(rows.origins[:, LABEL], dropped)], dropped
