"""From format 1, whose cursors were plain dicts and lists, to format 2.

Two parts of this migration need more than the state's text, and so lie in later packages:
`streams/shuffling/format1.py` reads saved rows, and `changes/format1.py` completes the layout from the dataset.
"""

import json
from typing import Any

from resumable.state import codec
from resumable.state.codec import Buffers
from resumable.state.cursors import Cursor, SavedRows
from resumable.state.lanes import LaneCursor
from resumable.support.records import TAGGED

_HEAD = ("epoch", "step", "rows", "turn", "to_skip", "bad_rows", "bad_places", "lanes", "lane", "snapshot")


def migrate(lines: list[str], buffers: list[Buffers]) -> tuple[list[str], list[Buffers]]:
    """The lines and saved rows of the same state in format 2. The values are checked when those are read."""
    first, *lanes = lines
    head = json.loads(first)
    written = [
        codec.Writer().write(_lane(json.loads(lane), own)) if lane else ("", ())
        for lane, own in zip(lanes, buffers or [()] * len(lanes), strict=True)
    ]
    layout = json.dumps([head["settings"], head["shards"], 1])
    lines = [layout, json.dumps([head[key] for key in _HEAD]), *(line for line, _ in written)]
    return lines, [own for _, own in written]


def _lane(lane: dict[str, Any], buffers: Buffers) -> LaneCursor:
    return LaneCursor(lane["rows"], lane["of"], cursor(lane["at"], buffers), _flag(lane["done"]), lane["into"])


def _flag(value: Any) -> bool:
    return {0: False, 1: True}[value]


def _tagged(tag: str, *values: Any, **named: Any) -> Any:
    return TAGGED[tag](*values, **named)


def cursor(old: Any, buffers: Buffers = ()) -> Cursor | None:
    """Format 1 had no tags, so a cursor's kind shows in its type and its keys."""
    if old is None:
        return None
    if isinstance(old, list):
        number, taken, start, *rest = old
        held = (rest[0], cursor(rest[1])) if rest else None
        return _tagged("s", number, cursor(start, buffers), taken, held=held)
    if not isinstance(old, dict):
        return _tagged("p", old, max(0, old - 1))
    if "window" in old:
        saved = _saved_rows(old["saved"], buffers) if "saved" in old else None
        window = held_window(old["held"]) if "held" in old else None
        return _tagged("w", old["window"], old["given"], cursor(old["from"], buffers), saved=saved, held=window)
    if "part" in old:
        return _tagged("q", old["part"], cursor(old["at"], buffers), old["dry"])
    if "sources" in old:
        members = {
            name: _tagged("member", each["picks"], each["rows"], cursor(each["at"], buffers), each["seen"])
            for name, each in old["sources"].items()
        }
        return _tagged("m", members, old["ended"])
    entries = codec.unpack(old["open"]) if isinstance(old["open"], str) else old["open"]
    opened = tuple(_tagged("open", place, percent, cursor(at, buffers), stamp) for place, stamp, percent, at in entries)
    return _tagged("a", old["shards"], old["next"], opened, old["turn"], old["run"], _flag(old["rounds"]), old["size"])


def held_window(held: dict[str, Any]) -> tuple[Any, ...]:
    """The fields of a `HeldWindow`."""
    return held["window"], cursor(held["next_from"]), held["ahead"], held["bad"], cursor(held["inner"])


def _saved_rows(numbers: list[int], buffers: tuple[bytes, ...]) -> SavedRows:
    first = saved = SavedRows()
    for place, number in enumerate(numbers if buffers else ()):
        saved = saved.next() if place else saved
        saved.keep(buffers[number])
    first.expected = bool(numbers)
    return first
