"""What a job has yielded so far, added up from its lanes' cursors."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from resumable.state.cursors import Cursor
from resumable.state.lanes import LaneCursor, lane_stops, read_lane
from resumable.state.layout import (
    Figures,
    LaneStop,
    Layout,
    MixtureLayout,
    SourceFigures,
    SourceLayout,
    is_within,
    repeats_of,
    step_into,
)


@dataclass
class Tally:
    """What one lane's cursors add up to. Each kind of cursor adds its own part in `Cursor.tally`."""

    shards: Counter[str] = field(default_factory=Counter)  # pieces that are "done", "open" or "waiting"
    overlong_rows: int = 0
    overlong_tokens: int = 0
    scheduled: dict[str, float] = field(default_factory=dict)  # what each mixture with a schedule in a source has given


class LaneView(NamedTuple):
    """One lane's cursor, and what follows from it."""

    cursor: LaneCursor
    stops: dict[str, LaneStop]
    tally: Tally


def tally_of(cursor: Cursor | None) -> Tally:
    tally = Tally()
    for each in cursor.walk() if cursor else ():
        each.tally(tally)
    return tally


def lane_views(layout: Layout, texts: Iterable[str]) -> list[LaneView]:
    views = []
    for text in texts:
        cursor = read_lane(text, buffers=None)
        stops = lane_stops(cursor, layout.mixtures or {}) if layout.sources else {}
        views.append(LaneView(cursor, stops, tally_of(cursor.at)))
    return views


def epoch_figures(layout: Layout, lanes: Sequence[LaneView]) -> Figures:
    earlier = layout.earlier or Figures({})
    sources = dict(earlier.sources)
    for key, source in (layout.sources or {}).items():
        sources[key] = _source_figures(key, source, sources.get(key, SourceFigures()), lanes)
    return Figures(
        sources,
        earlier.overlong_rows + sum(lane.tally.overlong_rows for lane in lanes),
        earlier.overlong_tokens + sum(lane.tally.overlong_tokens for lane in lanes),
    )


def _source_figures(key: str, source: SourceLayout, earlier: SourceFigures, lanes: Sequence[LaneView]) -> SourceFigures:
    firsts = [lane.stops.get(key, LaneStop()) for lane in lanes]
    repeats = [lane.stops.get(repeats_of(key), LaneStop()) for lane in lanes]
    stops = [*firsts, *repeats]
    used = earlier.used + sum(stop.rows_used for stop in stops)
    rows = earlier.rows + sum(stop.rows for stop in stops) if key else used
    size = source.rows or earlier.size or _estimated_size(firsts) or 0
    if not source.rows and not earlier.size and size:
        size += earlier.used
    passes = used / size if size else 0.0
    if not source.rows and not any(stop.at for stop in repeats):  # the size is only an estimate
        passes = min(passes, 1.0)
    started_again = [1 + stop.at.repetition() if stop.at else 0 for stop in repeats]
    mean_repeats = max(earlier.repeats, sum(started_again) / max(1, len(lanes)))
    return SourceFigures(rows, earlier.tokens + sum(stop.tokens for stop in stops), passes, mean_repeats, used, size)


def _estimated_size(firsts: Sequence[LaneStop]) -> float:
    """A source's rows, going by the lanes that have read enough to tell how large their share is."""
    sizes: list[float] = []
    for stop in firsts:
        if stop.done:
            sizes.append(stop.used)
        elif stop.at and (fraction := stop.at.fraction()):
            sizes.append(stop.at.rows_before / fraction)
    return sum(sizes) * len(firsts) / len(sizes) if sizes else 0.0


def amounts(stops: Mapping[str, LaneStop], key: str, mixture: MixtureLayout) -> dict[str, float]:
    """What one lane has yielded of each member of a mixture, as the mixture counts it."""
    names = {step_into("", name): name for name in mixture.recipe.names}
    given = dict.fromkeys(names.values(), 0.0)
    for own, stop in stops.items():
        if own != key and is_within(own, key):
            given[names["/" + own[len(key) :].split("/")[1]]] += stop.cost if mixture.by else stop.rows
    return given


def positions(layout: Layout, lanes: Sequence[LaneView]) -> dict[str, float]:
    """What the whole job has yielded of each mixture in the whole run."""
    reached = {key: balance.position for key, balance in (layout.balances or {}).items()}
    for lane in lanes:
        given = {
            key: sum(amounts(lane.stops, key, mixture).values()) for key, mixture in (layout.mixtures or {}).items()
        }
        for key, amount in (given | lane.tally.scheduled).items():
            reached[key] = reached.get(key, 0) + amount
    return reached


def added(one: SourceFigures, other: SourceFigures) -> SourceFigures:
    return SourceFigures(one.rows + other.rows, one.tokens + other.tokens, one.passes + other.passes)
