"""The state: a job's position, as plain and versioned data."""

import json
import zlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from resumable.order.steps import BadRow, LaneBatch
from resumable.state import codec
from resumable.state.ahead import Ahead
from resumable.state.layout import Layout

FORMAT_VERSION = 7
KEY = "resumable"
TRAINER_FILE = "resumable_state.pt"  # in a checkpoint folder of transformers
SAVED_ALONE = "saved_alone"  # a training stack adds this key to a state that lacks the other ranks' buffered rows
MOST_LANES = 1 << 16
BAD_PLACES_KEPT = 3
MOST_LANES_VALIDATED = 64  # as a state is loaded; the checksum covers the others, and their hosts parse them

_as_json = json.JSONEncoder(separators=(",", ":")).encode

Snapshot = Literal["positions", "rows"]


class WrittenLayout:
    """A layout with its text and checksum. The text may be long, so it is computed once, for the first state."""

    def __init__(self, value: Layout) -> None:
        self.value = value

    @cached_property
    def text(self) -> str:
        return codec.write(self.value) + "\n"

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.text.encode())


class Position(NamedTuple):
    """A job's position. Without cursors, it is the start of the epoch."""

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

    def with_layout(self, **changes: Any) -> "Position":
        """Return this position with other values in some fields of its layout."""
        layout = self.layout.value._replace(**changes)
        return self if layout == self.layout.value else self._replace(layout=WrittenLayout(layout))

    def with_bad_row(self, bad_row: BadRow) -> "Position":
        places = (*self.bad_places, bad_row.place[-80:])[-BAD_PLACES_KEPT:]
        return self._replace(bad_rows=self.bad_rows + 1, bad_places=places)

    def after(self, batches: Sequence[LaneBatch], lanes: int) -> "Position":
        """Return the position after a step that consists of these batches."""
        layout, epoch, step, rows, _, to_skip, bad_rows, bad_places, *_ = self
        cursors = list(self.cursors or ("",) * lanes)
        buffers = list(self.buffers or ((),) * lanes)
        for batch in batches:
            cursors[batch.lane] = batch.cursor
            if batch.buffers is not None:
                buffers[batch.lane] = batch.buffers
            rows += batch.rows
        next_lane = (batches[-1].lane + 1) % lanes
        return Position(
            layout, epoch, step + 1, rows, next_lane, to_skip, bad_rows, bad_places, tuple(cursors), tuple(buffers)
        )


class Head(NamedTuple):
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
        """Return the state as a dict.

        It has the same four keys at any position, as `torch.distributed.checkpoint` needs.
        """
        layout, epoch, step, rows, next_lane, to_skip, bad_rows, bad_places, cursors, buffers, ahead = self.position
        # A loop may ask at every step, and the JSON encoder is slow to start.
        rest = _end_of_head(bad_places, self.lanes, self.lane, self.snapshot)
        if ahead:
            rest = f"{rest[:-1]},{codec.write(ahead)}]"
        text = "\n".join((f"[{epoch},{step},{rows},{next_lane},{to_skip},{bad_rows},{rest}", *cursors))
        checksum = zlib.crc32(text.encode(), layout.checksum)
        # The text contains its own checksum, since a distributed checkpoint may take each key from another rank.
        last_line = f"\n{checksum}"
        return {
            "format_version": FORMAT_VERSION,
            KEY: layout.text + text + last_line,
            "checksum": zlib.crc32(last_line.encode(), checksum),
            "buffers": buffers if any(buffers) else (),
        }
