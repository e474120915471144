"""Reading a state of any released format."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

from resumable.errors import DamagedStateError, damaged, require
from resumable.formats import format1, format2
from resumable.formats.rules import BY_VERSION
from resumable.state import codec
from resumable.state.lanes import read_lane
from resumable.state.layout import Layout
from resumable.state.saved import (
    FORMAT_VERSION,
    KEY,
    MOST_LANES,
    MOST_LANES_VALIDATED,
    Head,
    Position,
    State,
    WrittenLayout,
)
from resumable.support.garbage import without_garbage_collection

FIRST_WITH_INNER_CHECKSUM = 3


@without_garbage_collection()
def parse_state(saved: object, by_key: bool = False) -> State:
    """Read a state of any released format, and check all that can be checked without its dataset.

    With `by_key`, its keys may come from different ranks, and saved rows that do not fit are left out.
    """
    if not isinstance(saved, Mapping) or not isinstance(saved.get(KEY), str):
        raise DamagedStateError(
            f"This is no state of resumable (it is {_sketch(saved)}). Pass what state_dict() returned, or "
            "load nothing to restart the data."
        )
    if saved.get("format_version") not in tuple(BY_VERSION):
        raise DamagedStateError(
            f"The state has format version {saved.get('format_version')!r}, and this release reads versions "
            f"1 to {FORMAT_VERSION}. If it is newer, upgrade resumable."
        )
    try:
        lines = _checked_lines(saved, by_key)
        buffers = [tuple(lane) for lane in saved["buffers"]]
        if saved["format_version"] == 1:
            lines = format1.migrate(lines, buffers)
        if saved["format_version"] <= 2:
            lines = format2.migrate(lines)
        # Formats 4 to 6 only add fields that have a default.
        layout = codec.read(Layout, lines[0])
        head = codec.read(Head, lines[1])
        cursors = tuple(lines[2:])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, zlib.error) as error:
        raise damaged(repr(error)) from error
    hosted = head.lanes if head.lane is None else 1
    require(0 < head.lanes <= MOST_LANES and len(cursors) in (0, hosted), "the number of lanes")
    require(head.next_lane < head.lanes and (head.lane or 0) < head.lanes, "a lane's number")
    require(layout.rules in BY_VERSION, "the version of its order rules")
    if by_key and not _fit(cursors, buffers):
        buffers = []
    require(len(buffers) in (0, len(cursors)), "the number of saved buffers")
    for cursor in cursors[:MOST_LANES_VALIDATED]:
        read_lane(cursor)
    own_buffers = tuple(buffers) or ((),) * len(cursors)
    position = Position(
        layout=WrittenLayout(layout),
        epoch=head.epoch,
        step=head.step,
        rows=head.rows,
        next_lane=head.next_lane,
        to_skip=head.to_skip,
        bad_rows=head.bad_rows,
        bad_places=head.bad_places,
        cursors=cursors,
        buffers=own_buffers,
        ahead=head.ahead,
    )
    return State(position, head.lanes, head.lane, head.snapshot)


def _checked_lines(saved: Mapping[str, Any], by_key: bool) -> list[str]:
    text = saved[KEY]
    checksum = saved["checksum"]
    if saved["format_version"] >= FIRST_WITH_INNER_CHECKSUM and (by_key or checksum == zlib.crc32(text.encode())):
        text, _, last_line = text.rpartition("\n")
        checksum = int(last_line)
    if checksum != zlib.crc32(text.encode()):
        raise damaged("its checksum differs")
    return cast(list[str], text.split("\n"))


def _fit(cursors: Sequence[str], buffers: Sequence[tuple[bytes, ...]]) -> bool:
    try:
        for cursor, lane_buffers in zip(cursors, buffers, strict=True):
            read_lane(cursor, lane_buffers)
    except (DamagedStateError, ValueError):
        return False
    return True


def _sketch(value: object) -> str:
    return f"a mapping with the keys {list(value)[:5]}" if isinstance(value, Mapping) else type(value).__name__
