"""Finds the objects in a JSON Lines file. Usually each is one line, but a line may contain two, or part of one."""

import codecs
import json
import re
from collections.abc import Hashable, Iterator
from typing import IO, Any

import numpy as np

LONGEST_OBJECT = 1 << 26
LOOK_BACK = 256  # bytes, for the end of the line before

_DECODER = json.JSONDecoder(strict=False)
_NOT_BLANK = re.compile(r"\S", re.ASCII)
_TWO_ON_A_LINE = re.compile(rb"\}[ \t\r]*\{")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def objects_in(data: bytes) -> Iterator[tuple[int, int, Any]]:
    """Yield each object's first byte, end and value. The values have the right shape, but their text is not decoded."""
    text = data.decode("latin-1")  # one character for each byte
    end = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    while found := _NOT_BLANK.search(text, end):
        value, end = _DECODER.raw_decode(text, found.start())
        yield found.start(), end, value


def object_starts(data: bytes, line_starts: np.ndarray, rows: int | None) -> np.ndarray:
    """Return the offset of each object, or of its line if it is the first there. `line_starts` skips blank lines."""
    characters = np.frombuffer(data, np.uint8)
    ends = np.append(line_starts[1:], len(data)) - 1
    for blank in b"\n\r":
        ends -= characters[ends] == blank
    are_whole = (characters[line_starts] == ord("{")).all() and (characters[ends] == ord("}")).all()
    if are_whole and (rows == len(line_starts) if rows is not None else not _TWO_ON_A_LINE.search(data)):
        return line_starts
    try:
        spans = np.array([(start, end) for start, end, _ in objects_in(data)], np.int64).reshape(-1, 2)
    except ValueError:
        return line_starts
    own_line = line_starts[np.searchsorted(line_starts, spans[:, 0], side="right") - 1]
    return np.where(own_line >= np.append(0, spans[:-1, 1]), own_line, spans[:, 0])


def rest_of_object(data: bytes, file: IO[bytes]) -> bytes:
    """Read the further lines that complete the last object in `data`. Usually there are none."""
    begun = data[_last_certain_start(data) :]
    lines = [begun]
    size = 0
    while size < LONGEST_OBJECT and _is_cut(lines) and (line := file.readline()):
        lines.append(line)
        size += len(line)
    return b"".join(lines[1:])


def _last_certain_start(data: bytes) -> int:
    """Return the last offset at which an object certainly starts.

    Inside an object, a closing brace is never followed by an opening one, and a string contains no line break.
    """
    start = len(data)
    while (start := data.rfind(b"\n{", 0, start)) > 0:
        if data[max(0, start - LOOK_BACK) : start].rstrip().endswith(b"}"):
            return start
    return 0


def _is_cut(lines: list[bytes]) -> bool:
    if len(lines) > 1 and not lines[-1].rstrip().endswith(b"}"):
        return True
    data = b"".join(lines).strip()
    try:
        for _ in objects_in(b"" if data.startswith(b"[") else data):
            pass
    except json.JSONDecodeError as error:
        return error.pos >= len(data)
    return False


def first_object_line(file: IO[bytes], first_byte: int) -> int:
    """Move to the first line that starts at or after this byte and outside any object, and return its place."""
    file.seek(start := max(0, first_byte - LOOK_BACK))
    before = file.read(first_byte - 1 - start) + file.readline()
    place = start + len(before)
    last = before.rstrip()[-1:]
    while line := file.readline():
        blank = 0
        while line.isspace():
            blank += len(line)
            line = file.readline()
        if last not in (b"{", b"[", b",", b":") and line.lstrip()[:1] not in (b"}", b"]", b",", b":"):
            break
        place = place + blank + len(line)
        last = line.rstrip()[-1:]
    file.seek(place)
    return place


def shape_of(value: Any) -> Hashable:
    """Return a key that is equal for values from which pyarrow infers the same types."""
    if isinstance(value, dict):
        return tuple((name, shape_of(item)) for name, item in value.items())
    if isinstance(value, list):
        return frozenset(map(shape_of, value))
    return "date" if isinstance(value, str) and _DATE.match(value) else type(value).__name__
