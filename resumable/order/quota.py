"""Which source of a mixture gives the next row."""

from collections.abc import Sequence


def next_picks(weights: Sequence[int], picked: Sequence[int], count: int) -> list[int]:
    """The next `count` sources, after each has been picked `picked[source]` times.

    This is the quota method of apportionment: after every pick, each source is less than one row from
    its exact share. Of the sources that are not ahead, it takes the one whose next row is due first.
    """
    counts, total, whole = list(picked), sum(picked), sum(weights)
    sources = list(enumerate(weights))
    picks = []
    for _ in range(count):
        total += 1
        best = -1
        for source, weight in sources:
            if counts[source] * whole < weight * total and (
                best < 0 or (counts[source] + 1) * weights[best] < (counts[best] + 1) * weight
            ):
                best = source
        counts[best] += 1
        picks.append(best)
    return picks
