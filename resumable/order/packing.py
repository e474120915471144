"""Which documents share a packed row, and which rows share a batch. All of it is part of the state format."""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

LEAST_REAL_SHARE = 0.92  # of a batch's padded tokens
FULL_ENOUGH = 0.995  # of a pool's rows
POOL_TRIMS = 4

Span = tuple[int, int, int]  # a document, and the start and stop of some of its tokens


def best_fit(lengths: Sequence[int], length: int) -> list[list[Span]]:
    """Pack the documents, longest first, each into the fullest row that has room.

    A document longer than a row fills whole rows, which come just before the row that contains its end.
    """
    rests = [(size - 1) % length + 1 if size else 0 for size in lengths]
    rows: list[list[int]] = []
    free: list[tuple[int, int]] = []  # the tokens left in a row, and its number
    for document in sorted(range(len(rests)), key=rests.__getitem__, reverse=True):
        if not (size := rests[document]):
            break
        if (place := bisect_left(free, (size, 0))) < len(free):
            left, row = free.pop(place)
        else:
            left = length
            row = len(rows)
            rows.append([])
        rows[row].append(document)
        if left > size:
            insort(free, (left - size, row))
    packed: list[list[Span]] = []
    for documents in sorted(map(sorted, rows)):  # by their first document, which keeps the shuffle's order
        ends = [(document, lengths[document] - rests[document], lengths[document]) for document in documents]
        for document, cut, _ in ends:
            if cut:
                packed += ([(document, start, start + length)] for start in range(0, cut, length))
        packed.append(ends)
    return packed


def fit_leading(lengths: Sequence[int], length: int) -> tuple[int, list[list[Span]]]:
    """Pack the leading documents, and leave the last few for the next pool if that avoids a nearly empty row.

    Returns the number of packed documents, and the rows.
    """
    count = len(lengths)
    rows = best_fit(lengths, length)
    for _ in range(POOL_TRIMS):
        excess = min((sum(stop - start for _, start, stop in row) for row in rows), default=length)
        if sum(lengths[:count]) >= FULL_ENOUGH * len(rows) * length:
            break
        kept = count
        while excess > 0 and kept > 1:
            kept -= 1
            excess -= lengths[kept]
        count = kept
        rows = best_fit(lengths[:kept], length)
    return count, rows


def length_batches(lengths: Sequence[float], max_tokens: float) -> list[np.ndarray]:
    """Group rows of similar length, so that a group's size times its longest row is within `max_tokens`."""
    order = np.argsort(-np.asarray(lengths, np.float64), kind="stable")
    starts: list[int] = []
    longest = 0.0
    real = 0.0
    count = 0
    for place, row in enumerate(order.tolist()):
        padded = (count + 1) * longest
        if not count or padded > max_tokens or real + lengths[row] < LEAST_REAL_SHARE * padded or not lengths[row]:
            if not lengths[row]:
                order = order[:place]
                break
            starts.append(place)
            longest = lengths[row]
            real = 0.0
            count = 0
        real += lengths[row]
        count += 1
    return [np.sort(batch) for batch in np.split(order, starts[1:])] if starts else []
