"""From format 1, whose cursors were dicts and lists without tags, to format 2.

Two parts of this migration need more than the state's text. `saved_rows` reads the buffers, and `format1_layout`
completes the layout from the dataset.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from resumable.state.codec import unpack

_HEAD = ("epoch", "step", "rows", "turn", "to_skip", "bad_rows", "bad_places", "lanes", "lane", "snapshot")
_FLAGS = {0: False, 1: True}

Plain = Any  # what `json` reads and writes


def migrate(lines: list[str], buffers: Sequence[tuple[bytes, ...]]) -> list[str]:
    """Convert the lines of a state to format 2. The values are validated when the lines are read."""
    first, *lanes = lines
    head = json.loads(first)
    cursors = [
        _lane(json.loads(lane), lane_buffers) if lane else ""
        for lane, lane_buffers in zip(lanes, buffers or [()] * len(lanes), strict=True)
    ]
    return [json.dumps([head["settings"], head["shards"], 1]), json.dumps([head[key] for key in _HEAD]), *cursors]


def _lane(lane: Plain, buffers: tuple[bytes, ...]) -> str:
    at = CursorMigration(buffers).cursor(lane["at"])
    return json.dumps([lane["rows"], lane["of"], at, _FLAGS[lane["done"]], lane["into"]], separators=(",", ":"))


class CursorMigration:
    """Migrates the cursors of one lane, whose saved rows are `buffers`."""

    def __init__(self, buffers: tuple[bytes, ...] = ()) -> None:
        self._buffers = buffers

    def with_held(self, cursor: Plain, held: Any) -> Any:
        """Only a cursor inside saved rows contains rows of its own, so `saved_rows` overrides this."""
        return cursor

    def cursor(self, old: Plain) -> Plain:
        """Migrate one cursor. Format 1 had no tags, so the kind is inferred from the value's type and keys."""
        if old is None:
            return None
        if isinstance(old, list):
            number, taken, start, *held = old
            block = ["s", number, self.cursor(start), taken]
            return self.with_held(block, held) if held else block
        if not isinstance(old, dict):
            return ["p", old, max(0, old - 1)]
        if "window" in old:
            return self._window(old)
        if "part" in old:
            return ["q", old["part"], self.cursor(old["at"]), old["dry"]]
        if "sources" in old:
            members = {
                name: [member["picks"], member["rows"], self.cursor(member["at"]), member["seen"]]
                for name, member in old["sources"].items()
            }
            return ["m", members, old["ended"]]
        entries = unpack(old["open"]) if isinstance(old["open"], str) else old["open"]
        opened = [[place, percent, self.cursor(at), stamp] for place, stamp, percent, at in entries]
        return ["a", old["shards"], old["next"], opened, old["turn"], old["run"], _FLAGS[old["rounds"]], old["size"]]

    def _window(self, old: Plain) -> Plain:
        window = ["w", old["window"], old["given"], self.cursor(old["from"])]
        if "saved" in old:
            numbers = old["saved"]
            references = [[number, zlib.crc32(self._buffers[number])] for number in numbers] if self._buffers else []
            window += [None, references or [[0, 0]] * bool(numbers)]
        return self.with_held(window, old["held"]) if "held" in old else window
