"""The metrics of a job so far, summed from its lanes' cursors."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from resumable.state.cursors import Cursor
from resumable.state.lanes import LaneCursor, lane_stops, read_lane
from resumable.state.layout import (
    EpochMetrics,
    LaneStop,
    Layout,
    MixtureLayout,
    SourceLayout,
    SourceMetrics,
    is_within,
    repeats_of,
    step_into,
)

_NOT_BEGUN = LaneStop()


@dataclass
class Tally:
    """What one lane's cursors add up to. Each kind of cursor adds its own part in `Cursor.tally`."""

    shards: Counter[str] = field(default_factory=Counter)  # pieces that are "done", "open" or "waiting"
    overlong_rows: int = 0
    overlong_tokens: int = 0
    # The amount yielded by each scheduled mixture inside a source.
    scheduled: dict[str, float] = field(default_factory=dict)


class LaneView(NamedTuple):
    """One lane's cursor, and what follows from it."""

    cursor: LaneCursor
    stops: dict[str, LaneStop]
    tally: Tally


def tally_of(cursor: Cursor | None) -> Tally:
    tally = Tally()
    for inner in cursor.walk() if cursor else ():
        inner.tally(tally)
    return tally


def view_of(layout: Layout, cursor: LaneCursor) -> LaneView:
    stops = lane_stops(cursor, layout.mixtures or {}) if layout.sources else {}
    return LaneView(cursor, stops, tally_of(cursor.at))


def lane_views(layout: Layout, texts: Iterable[str]) -> list[LaneView]:
    return [view_of(layout, read_lane(text, buffers=None)) for text in texts]


class LaneSums(NamedTuple):
    """The first values in `totals_of`. Each is a sum over lanes."""

    lanes: float
    done: float
    sized: float  # the lanes that know their size
    rows: float
    size: float
    overlong_rows: float
    overlong_tokens: float


class _SourceSums(NamedTuple):
    """The values that follow for each source of the layout."""

    used: float
    rows: float
    tokens: float
    repeats: float  # how often the lanes have started it again
    sized: float  # the lanes that have read enough to estimate the size of their share
    size: float


def totals_of(layout: Layout, lane: LaneView) -> np.ndarray:
    """Return one lane's part of the job's metrics, as an array that can be added to those of the other lanes."""
    cursor = lane.cursor
    overlong = lane.tally.overlong_rows, lane.tally.overlong_tokens
    values = [*LaneSums(1, cursor.done, cursor.size > 0, cursor.rows, cursor.size, *overlong)]
    for key in layout.sources or ():
        values += _source_sums(lane.stops.get(key, _NOT_BEGUN), lane.stops.get(repeats_of(key), _NOT_BEGUN))
    return np.array(values, np.float64)


def summed_totals(layout: Layout, lanes: Iterable[LaneView]) -> np.ndarray:
    size = len(LaneSums._fields) + len(_SourceSums._fields) * len(layout.sources or ())
    return sum((totals_of(layout, lane) for lane in lanes), np.zeros(size))


def _source_sums(first: LaneStop, repeats: LaneStop) -> _SourceSums:
    size: float | None = None
    if first.done:
        size = first.used
    elif first.at and (fraction := first.at.fraction()):
        size = first.at.rows_before / fraction
    return _SourceSums(
        used=first.rows_used + repeats.rows_used,
        rows=first.rows + repeats.rows,
        tokens=first.tokens + repeats.tokens,
        repeats=1 + repeats.at.repetition() if repeats.at else 0,
        sized=size is not None,
        size=size or 0,
    )


def lane_sums(totals: np.ndarray) -> LaneSums:
    return LaneSums(*totals[: len(LaneSums._fields)].tolist())


def epoch_metrics(layout: Layout, totals: np.ndarray) -> EpochMetrics:
    """Return what the job has yielded in this epoch, from the sum of its lanes' totals."""
    earlier = layout.earlier or EpochMetrics({})
    job = lane_sums(totals)
    by_source = totals[len(job) :].reshape(-1, len(_SourceSums._fields)).tolist()
    sources = dict(earlier.sources)
    for (key, source), sums in zip((layout.sources or {}).items(), by_source, strict=True):
        sources[key] = _source_metrics(key, source, sources.get(key, SourceMetrics()), _SourceSums(*sums), job.lanes)
    return EpochMetrics(
        sources, earlier.overlong_rows + int(job.overlong_rows), earlier.overlong_tokens + int(job.overlong_tokens)
    )


def _source_metrics(
    key: str, source: SourceLayout, earlier: SourceMetrics, sums: _SourceSums, lanes: float
) -> SourceMetrics:
    used = earlier.used + int(sums.used)
    rows = earlier.rows + int(sums.rows) if key else used
    estimated_size = sums.size * lanes / sums.sized if sums.sized else 0
    size = source.rows or earlier.size or estimated_size or 0
    if not source.rows and not earlier.size and size:
        size += earlier.used
    passes = used / size if size else 0.0
    if not source.rows and not sums.repeats:  # the size is only an estimate
        passes = min(passes, 1.0)
    mean_repeats = max(earlier.repeats, sums.repeats / max(1, lanes))
    tokens = int(sums.tokens) if sums.tokens.is_integer() else sums.tokens
    return SourceMetrics(rows, earlier.tokens + tokens, passes, mean_repeats, used, size)


def amounts(stops: Mapping[str, LaneStop], key: str, mixture: MixtureLayout) -> dict[str, float]:
    """Return what one lane has yielded of each member of a mixture, in rows or in the mixture's cost."""
    names = {step_into("", name): name for name in mixture.recipe.names}
    given = dict.fromkeys(names.values(), 0.0)
    for stop_key, stop in stops.items():
        if stop_key != key and is_within(stop_key, key):
            given[names["/" + stop_key[len(key) :].split("/")[1]]] += stop.cost if mixture.by else stop.rows
    return given


def positions(layout: Layout, lanes: Sequence[LaneView]) -> dict[str, float]:
    """Return what the whole job has yielded of each mixture, over all epochs."""
    reached = {key: balance.position for key, balance in (layout.balances or {}).items()}
    for lane in lanes:
        given = {
            key: sum(amounts(lane.stops, key, mixture).values()) for key, mixture in (layout.mixtures or {}).items()
        }
        for key, amount in (given | lane.tally.scheduled).items():
            reached[key] = reached.get(key, 0) + amount
    return reached


def added(one: SourceMetrics, other: SourceMetrics) -> SourceMetrics:
    return SourceMetrics(one.rows + other.rows, one.tokens + other.tokens, one.passes + other.passes)
