"""A job's progress as the flat numbers that a logger takes."""

from collections.abc import Mapping, Sequence
from typing import Any

MOST_SOURCES_LOGGED = 32

_FIGURES = ("share", "passes", "tokens")


def metrics_of(progress: Mapping[str, Any], names: Sequence[str], waiting: float) -> dict[str, float]:
    metrics = {
        "data/fraction": float(progress["fraction"]),
        "data/skipped_rows": float(progress["skipped_rows"]),
        "data/waiting": waiting,
    }
    for name in names:
        source = progress["sources"].get(name, {})
        metrics |= {f"data/{name}/{figure}": float(source[figure]) for figure in _FIGURES if figure in source}
    return metrics


def bounded(metrics: Mapping[str, float]) -> dict[str, float]:
    """What our trainers log: of many sources, only those with the largest shares."""
    shares = {key.removesuffix("/share"): share for key, share in metrics.items() if key.endswith("/share")}
    left_out = set(sorted(shares, key=lambda source: -shares[source])[MOST_SOURCES_LOGGED:])
    return {key: value for key, value in metrics.items() if key.rpartition("/")[0] not in left_out}
