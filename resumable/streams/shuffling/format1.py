"""The part of format 1's migration that reads its saved rows."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from resumable.state.migrations import format1
from resumable.streams.context import Context
from resumable.streams.rows import snapshot
from resumable.streams.rows.origins import COLUMNS, ROW, SHARD, SPAN
from resumable.streams.rows.views import Part, Rows


def decode_window(saved: bytes, context: Context) -> tuple[Any, ...]:
    """The fields of a `HeldWindow`, from the saved rows of any format."""
    held = snapshot.decode(saved, {"_rows": partial(_rows, context)})
    return format1.held_window(held) if isinstance(held, dict) else held


def _rows(context: Context, data: list[Any], index: np.ndarray, places: list[Any]) -> Rows:
    """Each row came with its shard's name and its number, and not with its source."""
    source = "/".join(str(name) for step, name in pairwise(context.path) if step == "source") or None
    # Those of this source come last, and so take the place of others with the same name.
    known = sorted(enumerate(context.services.names), key=lambda each: each[1][0] == source)
    numbers = {name: number for number, (_, name) in known}
    origins = np.zeros((len(places), COLUMNS), np.int64)
    origins[:, SHARD] = [numbers.get(shard, 0) for shard, _, _ in places]
    origins[:, ROW] = [row for _, row, _ in places]
    origins[:, SPAN] = 1
    return Rows([Part(each) for each in data], index, origins)
