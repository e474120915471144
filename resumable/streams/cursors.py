"""A cursor as text, with any saved buffers beside it."""

import base64
import json
import zlib
from typing import Any

from resumable.streams.base import Cursor

LONGEST_PLAIN_LIST = 8
LONGEST_UNPACKED_TEXT = 1 << 24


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


class CursorWriter:
    """Writes one lane's cursors as JSON. It runs for every batch, so it writes a window's start only once."""

    def __init__(self) -> None:
        self._encode = json.JSONEncoder(separators=(",", ":"), default=self._refer).encode
        self._buffers: list[bytes] = []
        self._origin: tuple[Cursor, str] = (None, "null")

    def write(self, cursor: Cursor) -> tuple[str, tuple[bytes, ...]]:
        """The text, and the buffers that it refers to by number."""
        if isinstance(cursor, dict) and "window" in cursor and "saved" not in cursor:
            if cursor["from"] is not self._origin[0]:
                self._origin = cursor["from"], self._encode(cursor["from"])
            return f'{{"window":{cursor["window"]},"given":{cursor["given"]},"from":{self._origin[1]}}}', ()
        text, buffers, self._buffers = self._encode(cursor), tuple(self._buffers), []
        return text, buffers

    def _refer(self, saved: Saved | None) -> list[int]:
        first = len(self._buffers)
        while saved and saved.rows:
            self._buffers.append(saved.rows)
            saved = saved.later
        return list(range(first, len(self._buffers)))


def load_cursor(text: str, buffers: tuple[bytes, ...]) -> Cursor:
    def resolve(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(numbers := node.get("saved"), list):
            node["saved"] = saved = Saved()
            for place, number in enumerate(numbers if buffers else ()):
                saved = saved.next() if place else saved
                saved.rows = buffers[number]
        return node

    return json.loads(text, object_hook=resolve)


def packed(entries: list[Cursor]) -> list[Cursor] | str:
    """A long list of cursors as compressed text, so that a lane with many open shards stays within a kilobyte."""
    if len(entries) <= LONGEST_PLAIN_LIST:
        return entries
    return base64.b85encode(zlib.compress(json.dumps(entries, separators=(",", ":")).encode())).decode()


def unpacked(entries: list[Cursor] | str) -> list[Cursor]:
    if isinstance(entries, list):
        return entries
    return json.loads(zlib.decompressobj().decompress(base64.b85decode(entries), LONGEST_UNPACKED_TEXT))


def refers_to_buffers(text: str) -> bool:
    return '"saved":[0' in text
