"""A cursor as text, with any saved buffers beside it."""

import json
from typing import Any

from resumable.streams.base import Cursor


class Saved:
    """A window's rows as bytes, and a link to the next window's.

    A later stage keeps the cursor from its slice's start. The links bring along the windows that the slice
    has reached since.
    """

    def __init__(self) -> None:
        self.rows: bytes | None = None
        self.later: Saved | None = None

    def next(self) -> "Saved":
        self.later = self.later or Saved()
        return self.later


def dump_cursor(cursor: Cursor) -> tuple[str, tuple[bytes, ...]]:
    """The cursor as JSON, and the buffers that it refers to by number."""
    buffers: list[bytes] = []

    def refer(saved: Saved | None) -> list[int]:
        first = len(buffers)
        while saved and saved.rows:
            buffers.append(saved.rows)
            saved = saved.later
        return list(range(first, len(buffers)))

    return json.dumps(cursor, separators=(",", ":"), default=refer), tuple(buffers)


def load_cursor(text: str, buffers: tuple[bytes, ...]) -> Cursor:
    def resolve(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(numbers := node.get("saved"), list):
            node["saved"] = saved = Saved()
            for place, number in enumerate(numbers if buffers else ()):
                saved = saved.next() if place else saved
                saved.rows = buffers[number]
        return node

    return json.loads(text, object_hook=resolve)


def refers_to_buffers(text: str) -> bool:
    return '"saved":[0' in text
