"""Reading the rows that `snapshot="rows"` has saved, in any format."""

from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from resumable.formats.format1 import CursorMigration
from resumable.state.codec import read_cursor
from resumable.state.cursors import Cursor
from resumable.streams.context import Context
from resumable.streams.rows import snapshot
from resumable.streams.rows.origins import COLUMNS, ROW, SHARD, SPAN
from resumable.streams.rows.views import Part, Rows

# Saved rows of format 2 name their records by class.
_TAGS_BY_CLASS = {
    "PieceCursor": "p",
    "SliceCursor": "s",
    "ShardsCursor": "a",
    "WindowCursor": "w",
    "SequenceCursor": "q",
    "MixtureCursor": "m",
    "ChunksCursor": "c",
    "SegmentsCursor": "g",
    "SkipCursor": "k",
    "PoolCursor": "o",
    "OpenPiece": "open",
    "MemberCursor": "member",
    "Check": "check",
}


def decode_window(saved: bytes, context: Context) -> tuple[Any, ...]:
    """Decode the fields of a `HeldWindow`."""
    held = snapshot.decode(
        saved, {"_rows": partial(_rows, context), "_rows_with_origins": _rows_with_origins, "_record": _record}
    )
    return _Format1Cursors().held_window(held) if isinstance(held, dict) else held


def _rows_with_origins(data: list[Any], index: np.ndarray, origins: np.ndarray, groups: list[Any] | None) -> Rows:
    """Rebuild saved rows, and add the origin columns that their format lacks."""
    origins = np.pad(origins, ((0, 0), (0, COLUMNS - origins.shape[1])))
    return cast(Rows, snapshot.BUILDERS["_rows_with_origins"](data, index, origins, groups))


def _record(name: str, *values: Any) -> Any:
    return snapshot.BUILDERS["_record"](_TAGS_BY_CLASS.get(name, name), *values)


class _Format1Cursors(CursorMigration):
    def with_held(self, cursor: Any, held: Any) -> Cursor:
        fields = self.held_window(held) if isinstance(held, dict) else (held[0], self._read(held[1]))
        return cast(Cursor, read_cursor(cursor).replace(held=fields))

    def held_window(self, held: dict[str, Any]) -> tuple[Any, ...]:
        return held["window"], self._read(held["next_from"]), held["ahead"], held["bad"], self._read(held["inner"])

    def _read(self, old: Any) -> Cursor | None:
        return None if old is None else read_cursor(self.cursor(old))


def _rows(context: Context, data: list[Any], index: np.ndarray, places: list[Any]) -> Rows:
    """Rebuild rows of format 1, which stored each row's shard name and number but not its source."""
    source = "/".join(str(name) for step, name in pairwise(context.path) if step == "source") or None
    # Those of this source come last, and so take the place of others with the same name.
    known = sorted(enumerate(context.services.names), key=lambda entry: entry[1][0] == source)
    numbers = {name: number for number, (_, name) in known}
    origins = np.zeros((len(places), COLUMNS), np.int64)
    origins[:, SHARD] = [numbers.get(shard, 0) for shard, _, _ in places]
    origins[:, ROW] = [row for _, row, _ in places]
    origins[:, SPAN] = 1
    return Rows([Part(part) for part in data], index, origins)
