"""The state: where a job stands, as plain and versioned data."""

import json
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from resumable.errors import DamagedStateError, damaged, require
from resumable.order.rules import BY_VERSION
from resumable.order.steps import BadRow, LaneBatch
from resumable.state import codec
from resumable.state.ahead import Ahead
from resumable.state.lanes import read_lane
from resumable.state.layout import Layout
from resumable.state.migrations import format1, format2, format3

FORMAT_VERSION = 4
FIRST_WITH_INNER_CHECKSUM = 3
KEY = "resumable"
TRAINER_FILE = "resumable_state.pt"  # in a checkpoint folder of transformers
MOST_LANES = 1 << 16
BAD_PLACES_KEPT = 3

_as_json = json.JSONEncoder(separators=(",", ":")).encode
MIGRATIONS = {1: format1.migrate, 2: format2.migrate, 3: format3.migrate}

Snapshot = Literal["positions", "rows"]


class WrittenLayout:
    """A layout with its text and checksum, which may be long. They are made once, for the first state."""

    def __init__(self, value: Layout) -> None:
        self.value = value

    @cached_property
    def text(self) -> str:
        return codec.write(self.value) + "\n"

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.text.encode())


class Position(NamedTuple):
    """Where a job stands. With no cursors, it stands at the start of the epoch."""

    layout: WrittenLayout
    epoch: int = 0
    step: int = 0
    rows: int = 0
    next_lane: int = 0
    to_skip: int = 0  # batches, so that it means the same on another number of ranks
    bad_rows: int = 0
    bad_places: tuple[str, ...] = ()
    cursors: tuple[str, ...] = ()  # each a `LaneCursor` as text
    buffers: tuple[tuple[bytes, ...], ...] = ()
    ahead: Ahead | None = None  # only in a position that is saved or loaded

    def with_bad_row(self, bad_row: BadRow) -> "Position":
        places = (*self.bad_places, bad_row.place[-80:])[-BAD_PLACES_KEPT:]
        return self._replace(bad_rows=self.bad_rows + 1, bad_places=places)

    def after(self, batches: Sequence[LaneBatch], lanes: int) -> "Position":
        """The position after a step made of these."""
        layout, epoch, step, rows, _, to_skip, bad_rows, bad_places, *_ = self
        cursors, buffers = list(self.cursors or ("",) * lanes), list(self.buffers or ((),) * lanes)
        for batch in batches:
            cursors[batch.lane] = batch.cursor
            if batch.buffers is not None:
                buffers[batch.lane] = batch.buffers
            rows += batch.rows
        next_lane = (batches[-1].lane + 1) % lanes
        return Position(
            layout, epoch, step + 1, rows, next_lane, to_skip, bad_rows, bad_places, tuple(cursors), tuple(buffers)
        )


class _Head(NamedTuple):
    """The state's second line."""

    epoch: int
    step: int
    rows: int
    next_lane: int
    to_skip: int
    bad_rows: int
    bad_places: tuple[str, ...]
    lanes: int
    lane: int | None
    snapshot: Snapshot
    ahead: Ahead | None = None


@lru_cache
def _end_of_head(*values: object) -> str:
    return _as_json(values).removeprefix("[")


class State(NamedTuple):
    position: Position
    lanes: int
    lane: int | None  # the one lane of a dataset's state; None for a whole job's
    snapshot: Snapshot

    def dump(self) -> dict[str, Any]:
        """The same four leaves at any position, as `torch.distributed.checkpoint` needs."""
        layout, epoch, step, rows, next_lane, to_skip, bad_rows, bad_places, cursors, buffers, ahead = self.position
        # A loop may ask at every step, and the JSON encoder is slow to start.
        rest = _end_of_head(bad_places, self.lanes, self.lane, self.snapshot)
        if ahead:
            rest = f"{rest[:-1]},{codec.write(ahead)}]"
        text = "\n".join((f"[{epoch},{step},{rows},{next_lane},{to_skip},{bad_rows},{rest}", *cursors))
        checksum = zlib.crc32(text.encode(), layout.checksum)
        # The text vouches for itself, since a distributed checkpoint may take each key from another rank.
        last_line = f"\n{checksum}"
        return {
            "format_version": FORMAT_VERSION,
            KEY: layout.text + text + last_line,
            "checksum": zlib.crc32(last_line.encode(), checksum),
            "buffers": buffers if any(buffers) else (),
        }

    @classmethod
    def parse(cls, saved: object, by_key: bool = False) -> "State":
        """Read a state of any released format, and check all that can be checked without its dataset.

        With `by_key`, its keys may come from different ranks, and saved rows that do not fit are left out.
        """
        if not isinstance(saved, Mapping) or not isinstance(saved.get(KEY), str):
            raise DamagedStateError(
                f"This is no state of resumable (it is {_sketch(saved)}). Pass what state_dict() returned, or "
                "load nothing to start the data afresh."
            )
        if saved.get("format_version") not in (*MIGRATIONS, FORMAT_VERSION):
            raise DamagedStateError(
                f"The state has format version {saved.get('format_version')!r}, and this release reads versions "
                f"1 to {FORMAT_VERSION}. If it is newer, upgrade resumable."
            )
        try:
            lines, buffers = _checked_lines(saved, by_key), [tuple(lane) for lane in saved["buffers"]]
            for version in range(saved["format_version"], FORMAT_VERSION):
                lines, buffers = MIGRATIONS[version](lines, buffers)
            layout, head, cursors = codec.read(Layout, lines[0]), codec.read(_Head, lines[1]), tuple(lines[2:])
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError, zlib.error) as error:
            raise damaged(repr(error)) from error
        hosted = head.lanes if head.lane is None else 1
        require(0 < head.lanes <= MOST_LANES and len(cursors) in (0, hosted), "the number of lanes")
        require(head.next_lane < head.lanes and (head.lane or 0) < head.lanes, "a lane's number")
        require(layout.rules in BY_VERSION, "the version of its order rules")
        if by_key and not _fit(cursors, buffers):
            buffers = []
        require(len(buffers) in (0, len(cursors)), "the number of saved buffers")
        for cursor in cursors:
            read_lane(cursor)
        own_buffers = tuple(buffers) or ((),) * len(cursors)
        position = Position(WrittenLayout(layout), *head[:7], cursors, own_buffers, head.ahead)
        return cls(position, head.lanes, head.lane, head.snapshot)


def _checked_lines(saved: Mapping[str, Any], by_key: bool) -> list[str]:
    text, checksum = saved[KEY], saved["checksum"]
    if saved["format_version"] >= FIRST_WITH_INNER_CHECKSUM and (by_key or checksum == zlib.crc32(text.encode())):
        text, _, last_line = text.rpartition("\n")
        checksum = int(last_line)
    if checksum != zlib.crc32(text.encode()):
        raise damaged("its checksum differs")
    return text.split("\n")


def _fit(cursors: Sequence[str], buffers: Sequence[tuple[bytes, ...]]) -> bool:
    try:
        for cursor, own in zip(cursors, buffers, strict=True):
            read_lane(cursor, own)
    except (DamagedStateError, ValueError):
        return False
    return True


def _sketch(value: object) -> str:
    return f"a mapping with the keys {list(value)[:5]}" if isinstance(value, Mapping) else type(value).__name__
