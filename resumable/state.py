"""The state: a position and the settings that it belongs to, as plain, versioned data."""

import json
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from resumable.errors import StateMismatchError
from resumable.order.steps import Position
from resumable.streams.cursors import refers_to_buffers

FORMAT_VERSION = 1
KEY = "resumable"
MOST_LANES = 1 << 16

_COUNTERS = Position._fields[: Position._fields.index("bad_places")]
_COUNTERS_TEXT = ",".join(f'"{name}":%d' for name in _COUNTERS)


class State(NamedTuple):
    settings: str  # JSON
    shards: int
    lanes: int
    lane: int | None  # the one lane of a dataset's state; None for a whole job's
    snapshot: str
    position: Position

    def dump(self) -> dict[str, Any]:
        """The same four leaves at any position, as `torch.distributed.checkpoint` needs."""
        position = self.position
        counters = _COUNTERS_TEXT % position[: len(_COUNTERS)]
        places = json.dumps(position.bad_places) if position.bad_places else "[]"
        # JSON Lines, written by hand where that is faster: some loops ask for the state at every step.
        head = f'{{{counters},"bad_places":{places},{_description(*self[:-1])}}}'
        text = "\n".join((head, *position.cursors))
        return {
            "format_version": FORMAT_VERSION,
            KEY: text,
            "checksum": zlib.crc32(text.encode()),
            "buffers": position.buffers if any(position.buffers) else (),
        }

    @classmethod
    def parse(cls, saved: object) -> "State":
        if not isinstance(saved, Mapping) or not isinstance(saved.get(KEY), str):
            raise StateMismatchError(
                f"This is no state of resumable (it is {_sketch(saved)}). Pass what state_dict() returned, or "
                "load nothing to start the data afresh."
            )
        if saved.get("format_version") != FORMAT_VERSION:
            raise StateMismatchError(
                f"The state has format version {saved.get('format_version')!r}, and this release reads version "
                f"{FORMAT_VERSION}. If it is newer, upgrade resumable."
            )
        try:
            if saved["checksum"] != zlib.crc32(saved[KEY].encode()):
                raise ValueError("its checksum differs")
            first, *cursors = saved[KEY].split("\n")
            head = json.loads(first)
            buffers = tuple(tuple(lane) for lane in saved["buffers"]) or ((),) * len(cursors)
            counters = {name: head[name] for name in _COUNTERS}
            if not all(type(value) is int and value >= 0 for value in counters.values()):
                raise ValueError("a counter is no count")
            if not 0 < head["lanes"] <= MOST_LANES or len(cursors) not in (
                0,
                head["lanes"] if head["lane"] is None else 1,
            ):
                raise ValueError("its lanes do not add up")
            position = Position(
                **counters, bad_places=tuple(head["bad_places"]), cursors=tuple(cursors), buffers=buffers
            )
            head["settings"] = settings_text(head["settings"])
            return cls(**{name: head[name] for name in cls._fields[:-1]}, position=position)
        except (KeyError, TypeError, ValueError) as error:
            raise StateMismatchError(f"The state is damaged ({error!r}). Use an earlier checkpoint.") from error

    def position_for(self, settings: Mapping[str, Any], snapshot: str) -> Position:
        """The position, if it fits a dataset with these settings."""
        if found := differences(json.loads(self.settings), settings, "in the state", "here"):
            raise StateMismatchError(
                f"The state does not fit this dataset: {found}. Build the dataset as it was, or load nothing "
                "to start the data afresh."
            )
        position = self.position
        if snapshot != "rows":
            return position._replace(buffers=((),) * len(position.cursors))
        lacking = [
            lane
            for lane, (cursor, buffers) in enumerate(zip(position.cursors, position.buffers, strict=True))
            if (refers_to_buffers(cursor) and not buffers) or (self.snapshot != "rows" and '"window":' in cursor)
        ]
        if lacking:
            raise StateMismatchError(
                f'The state lacks the buffered rows of lane(s) {lacking[:8]}. Load it with snapshot="positions", '
                "which rebuilds the buffer from the cursors. To keep every rank's rows, save gather_state_dict()."
            )
        return position


@lru_cache(maxsize=8)
def _description(settings: str, shards: int, lanes: int, lane: int | None, snapshot: str) -> str:
    return f'"shards":{shards},"lanes":{lanes},"lane":{json.dumps(lane)},"snapshot":"{snapshot}","settings":{settings}'


def settings_text(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, separators=(",", ":"), default=int)


def differences(one: Mapping[str, Any], other: Mapping[str, Any], here: str, there: str) -> str:
    """In words; empty if there are none."""
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    return "; ".join(f"{name} is {one.get(name)!r} {here} and {other.get(name)!r} {there}" for name in names[:6])


def _sketch(value: object) -> str:
    return f"a mapping with the keys {list(value)[:5]}" if isinstance(value, Mapping) else type(value).__name__
