"""One lane's position, which travels between processes as text."""

from collections.abc import Mapping
from typing import NamedTuple

from resumable.cursors import Cursor
from resumable.state import codec
from resumable.state.given import Given, combine
from resumable.state.layout import LaneStop, MixtureLayout


class LaneCursor(NamedTuple):
    rows: int = 0
    size: int = 0  # the lane's rows in this epoch; 0 where that is unknown
    at: Cursor | None = None
    done: bool = False
    into: int = 0  # rows given past `at`, where the lane is read row by row
    extended: bool = False  # whether its mixture goes on past the lane's first exhausted source

    def exhausted_sources(self) -> tuple[str, ...]:
        return self.at.exhausted_sources() if self.at else ()


def read_lane(text: str, buffers: tuple[bytes, ...] | None = ()) -> LaneCursor:
    return codec.read(LaneCursor, text, buffers) if text else LaneCursor()


def stops_beneath(
    cursor: Cursor | None, key: str, mixtures: Mapping[str, MixtureLayout], given: int = 0
) -> dict[str, LaneStop]:
    """Where a lane stands in each source beneath a cursor, after `given` more of that cursor's rows."""
    stops = cursor.stops(key, mixtures) if cursor else {}
    if given and key in stops:
        stops[key] = stops[key]._replace(given=combine(stops[key].given, Given(given)))
    return stops


def lane_stops(lane: LaneCursor, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop] | None:
    """Where a lane stands in each source that it has begun. None if it stands inside rows that cannot be traced."""
    if lane.into and lane.at and not lane.at.counts_source_rows:
        return None
    return stops_beneath(lane.at, "", mixtures, lane.into)
