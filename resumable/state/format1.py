"""Reading format 1, whose cursors were plain dicts and lists. Its order rules are in `order/rules.py`."""

import json
from typing import Any

from resumable.order.assignment import PieceCursor
from resumable.state import codec
from resumable.state.cursors import (
    Cursor,
    LaneCursor,
    MemberCursor,
    MixtureCursor,
    OpenPiece,
    SavedRows,
    SequenceCursor,
    ShardsCursor,
    SliceCursor,
    WindowCursor,
)
from resumable.state.layout import Layout

_HEAD = ("epoch", "step", "rows", "turn", "to_skip", "bad_rows", "bad_places", "lanes", "lane", "snapshot")


def migrate(text: str, buffers: list[tuple[bytes, ...]]) -> tuple[list[str], list[tuple[bytes, ...]]]:
    """The lines and saved rows of the same state in the current format, whose reader then checks the values."""
    first, *lanes = text.split("\n")
    head = json.loads(first)
    written = [
        codec.Writer().write(_lane(json.loads(lane), own)) if lane else ("", ())
        for lane, own in zip(lanes, buffers or [()] * len(lanes), strict=True)
    ]
    lines = [codec.write(Layout(head["settings"], head["shards"], rules=1)), json.dumps([head[key] for key in _HEAD])]
    return [*lines, *(line for line, _ in written)], [own for _, own in written]


def _lane(lane: dict[str, Any], buffers: tuple[bytes, ...]) -> LaneCursor:
    return LaneCursor(lane["rows"], lane["of"], cursor(lane["at"], buffers), _flag(lane["done"]), lane["into"])


def _flag(value: Any) -> bool:
    return {0: False, 1: True}[value]


def cursor(old: Any, buffers: tuple[bytes, ...] = ()) -> Cursor:
    if old is None:
        return None
    if isinstance(old, list):
        number, taken, start, *rest = old
        return SliceCursor(number, cursor(start, buffers), taken, held=(rest[0], cursor(rest[1])) if rest else None)
    if not isinstance(old, dict):
        return PieceCursor(old, chunk_row=max(0, old - 1))
    if "window" in old:
        saved = _saved_rows(old["saved"], buffers) if "saved" in old else None
        held = held_window(old["held"]) if "held" in old else None
        return WindowCursor(old["window"], old["given"], cursor(old["from"], buffers), None, saved, held)
    if "part" in old:
        return SequenceCursor(old["part"], cursor(old["at"], buffers), old["dry"])
    if "sources" in old:
        members = {
            name: MemberCursor(each["picks"], each["rows"], cursor(each["at"], buffers), each["seen"])
            for name, each in old["sources"].items()
        }
        return MixtureCursor(members, old["ended"])
    entries = codec.unpack(old["open"]) if isinstance(old["open"], str) else old["open"]
    opened = tuple(OpenPiece(place, percent, cursor(at, buffers), stamp) for place, stamp, percent, at in entries)
    return ShardsCursor(old["shards"], old["next"], opened, old["turn"], old["run"], _flag(old["rounds"]), old["size"])


def held_window(held: dict[str, Any]) -> tuple[Any, ...]:
    """The fields of `streams.window.HeldWindow`."""
    return held["window"], cursor(held["next_from"]), held["ahead"], held["bad"], cursor(held["inner"])


def _saved_rows(numbers: list[int], buffers: tuple[bytes, ...]) -> SavedRows:
    first = saved = SavedRows()
    for place, number in enumerate(numbers if buffers else ()):
        saved = saved.next() if place else saved
        saved.keep(buffers[number])
    first.expected = bool(numbers)
    return first
