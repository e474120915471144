"""Which source of a mixture yields the next row, in a run whose lanes are not staggered."""

from collections.abc import Mapping, Sequence

WEIGHT_STEPS = 10**9


def next_picks(weights: Sequence[int], picked: Sequence[int], count: int) -> list[int]:
    """Return the next `count` sources, after each has been picked `picked[source]` times.

    This is the quota method of apportionment: after every pick, each source is less than one row from its exact share.
    Of the sources that are not ahead, it takes the one whose next row is due first.
    """
    counts = list(picked)
    total = sum(picked)
    whole = sum(weights)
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


def furthest_behind(weights: Sequence[int], tokens: Sequence[float], sources: Sequence[int]) -> int:
    """Return the source with the fewest tokens relative to its weight. A tie goes to the first."""
    best = sources[0]
    for source in sources:
        if tokens[source] * weights[best] < tokens[best] * weights[source]:
            best = source
    return best


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Convert weights to integers, so that the order is the same on every machine and at any scale."""
    whole = sum(weights.values())
    return {name: max(1, round(weights[name] / whole * WEIGHT_STEPS)) for name in sorted(weights) if weights[name]}
