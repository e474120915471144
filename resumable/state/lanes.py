"""One lane's position, which travels between processes as text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from resumable.order.recipes import Weights
from resumable.state import codec
from resumable.state.cursors import Cursor
from resumable.state.given import Given
from resumable.state.layout import LaneStop, MixtureLayout
from resumable.state.samples import Samples


class Switch(NamedTuple):
    """Where `set_weights` took effect in one lane."""

    rows: int  # that the outermost mixture had yielded
    weights: Weights


class LaneCursor(NamedTuple):
    rows: int = 0
    size: int = 0  # the lane's rows in this epoch; 0 where that is unknown
    at: Cursor | None = None
    done: bool = False
    into: int = 0  # rows yielded past `at`, where the lane is read row by row
    extended: bool = False  # whether its mixture continues past the lane's first exhausted source
    through: int = 0  # with `into`, the source's rows that are behind it, counting those that were excluded
    listed: int = 0  # the rows inside its rows, where those are lists
    old_samples: Any = None  # those of format 4, which are not compared
    last: int = 0  # with `into`, the `row_mark` of the last row yielded
    switches: tuple[Switch, ...] = ()  # the one that applies at `at`, and those among the rows that a packer has read
    samples: Samples | None = None  # of the sources that run the user's code, if this lane's process has read any
    last_fields: int = 0  # with `into`, the `FIELDS` of the last row yielded

    def exhausted_sources(self) -> tuple[str, ...]:
        return self.at.exhausted_sources() if self.at else ()


def read_lane(text: str, buffers: tuple[bytes, ...] | None = ()) -> LaneCursor:
    return codec.read(LaneCursor, text, buffers) if text else LaneCursor()


def is_extended(text: str) -> bool:
    """Read only `LaneCursor.extended`, since parsing the whole cursors of a large job takes seconds."""
    return bool(text and codec.read_field(LaneCursor, text, "extended"))


def samples_in(text: str) -> Samples | None:
    """Read only `LaneCursor.samples`."""
    samples: Samples | None = codec.read_field(LaneCursor, text, "samples") if text else None
    return samples


def stops_beneath(
    cursor: Cursor | None,
    key: str,
    mixtures: Mapping[str, MixtureLayout],
    given: int = 0,
    through: int = 0,
    last: int = 0,
) -> dict[str, LaneStop]:
    """Return a lane's position in each source and mixture beneath a cursor, after `given` more rows.

    If some of those rows may have been dropped, `through` is the number of the source's next row. `last` is as in
    `Given`.
    """
    stops = cursor.stops(key, mixtures) if cursor else {}
    if given and key in stops:
        stop = stops[key]
        rows = Given(through or given, last=last)
        stops[key] = stop.given_through(rows) if through else stop._replace(given=rows)
    return stops


def lane_stops(lane: LaneCursor, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
    return stops_beneath(lane.at, "", mixtures, lane.into, lane.through, lane.last)
