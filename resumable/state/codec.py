"""Cursors and layouts as text, and back. Reading checks every value against its field's type.

A named tuple is a JSON list of its fields, without the trailing ones that have their default. A cursor's list
begins with its tag. Bytes are base85. A long value may be `{"z": base85 of its zlib-compressed JSON}`.
"""

import base64
import json
import types
import typing
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar, Union

from resumable.errors import damaged
from resumable.order.assignment import PieceCursor
from resumable.state import cursors, layout
from resumable.state.cursors import LaneCursor, SavedRows

TAGS: dict[Any, str] = {
    PieceCursor: "p",
    cursors.SliceCursor: "s",
    cursors.ShardsCursor: "a",
    cursors.WindowCursor: "w",
    cursors.SequenceCursor: "q",
    cursors.MixtureCursor: "m",
    cursors.ChunksCursor: "c",
    cursors.SegmentsCursor: "g",
    cursors.SkipCursor: "k",
    cursors.PoolCursor: "o",
}
KINDS = {tag: kind for kind, tag in TAGS.items()}
LARGEST_COUNT = 1 << 62
LONGEST_PLAIN_TEXT = 240
LONGEST_UNPACKED_TEXT = 1 << 28

_COMPRESSED = {cursors.ShardsCursor, layout.Remaining, layout.Dropped}
_WRITTEN_ONCE = {cursors.ShardsCursor, cursors.Check, cursors.ChunksCursor}
_WRITTEN_EACH_TIME = {*TAGS, LaneCursor, cursors.OpenPiece} - _WRITTEN_ONCE
_REQUIRED = object()

Value = TypeVar("Value")


class Writer:
    """Writes one lane's cursors. It runs for every batch, so it keeps the text of the parts that last a window."""

    def __init__(self) -> None:
        self._buffers: list[bytes] = []
        self._known: dict[int, tuple[Any, str]] = {}
        self._earlier: dict[int, tuple[Any, str]] = {}

    def write(self, value: Any) -> tuple[str, tuple[bytes, ...]]:
        """The text, and the saved rows that it refers to by number and checksum."""
        self._earlier, self._known, self._buffers = self._known, {}, []
        return self._text(value), tuple(self._buffers)

    def _text(self, value: Any) -> str:
        kind = type(value)
        if kind in _WRITTEN_EACH_TIME:
            return self._record(value)
        if kind is int:
            return str(value)
        if value is None:
            return "null"
        if kind in _WRITTEN_ONCE:
            buffers = len(self._buffers)
            known = self._earlier.get(id(value)) or (value, self._record(value))
            if len(self._buffers) == buffers:
                self._known[id(value)] = known
            return known[1]
        if kind is tuple:
            text = f"[{','.join(map(self._text, value))}]"
            return _shortened(text) if value and type(value[0]) is int else text
        if isinstance(value, tuple):
            return self._record(value)
        if kind is bool:
            return "true" if value else "false"
        if kind is bytes:
            return f'"{base64.b85encode(value).decode()}"'
        if kind is dict:
            return f"{{{','.join(f'{json.dumps(key)}:{self._text(each)}' for key, each in value.items())}}}"
        return self._refer(value) if kind is SavedRows else json.dumps(value, default=int)

    def _record(self, value: Any) -> str:
        opening, defaults = _shape(value.__class__)
        size = len(value)
        while size and (value[size - 1] is defaults[size - 1] or value[size - 1] == defaults[size - 1]):
            size -= 1
        fields = opening.copy()
        for each in value[:size]:  # a comprehension costs more
            fields.append(f"{each}" if type(each) is int else self._text(each))
        text = f"[{','.join(fields)}]"
        return _shortened(text) if type(value) in _COMPRESSED else text

    def _refer(self, saved: SavedRows | None) -> str:
        if saved and saved.expected and not saved.rows:
            return "[[0,0]]"  # the rows are with another rank
        references = []
        while saved and saved.rows:
            references.append(f"[{len(self._buffers)},{saved.checksum}]")
            self._buffers.append(saved.rows)
            saved = saved.later
        return f"[{','.join(references)}]"


@cache
def _shape(kind: Any) -> tuple[list[str], list[Any]]:
    opening = [f'"{TAGS[kind]}"'] if kind in TAGS else []
    return opening, [kind._field_defaults.get(name, _REQUIRED) for name in kind._fields]


def _shortened(text: str) -> str:
    if len(text) <= LONGEST_PLAIN_TEXT:
        return text
    return min(text, f'{{"z":"{base64.b85encode(zlib.compress(text.encode())).decode()}"}}', key=len)


def unpack(text: str) -> Any:
    return json.loads(zlib.decompressobj().decompress(base64.b85decode(text), LONGEST_UNPACKED_TEXT))


def write(value: Any) -> str:
    return Writer().write(value)[0]


def read(kind: type[Value], text: str, buffers: tuple[bytes, ...] = ()) -> Value:
    """Without `buffers`, saved rows that the text refers to come back empty, and are rebuilt from the cursors."""
    try:
        return _reader(typing.cast(Any, kind))(json.loads(text), buffers)
    except (ValueError, TypeError, LookupError, RecursionError, zlib.error) as error:
        raise damaged(f"in a {kind.__name__}: {error}") from error


def read_lane(text: str, buffers: tuple[bytes, ...] = ()) -> LaneCursor:
    return read(LaneCursor, text, buffers) if text else LaneCursor()


Reader = Callable[[Any, tuple[bytes, ...]], Any]


def _checked(value: Any, kind: type) -> Any:
    if kind is list and type(value) is dict and list(value) == ["z"]:
        value = unpack(value["z"])
    if type(value) is not kind or (kind is int and not 0 <= value < LARGEST_COUNT):  # type: ignore[operator]
        raise ValueError(f"{value!r:.40} is no {'count' if kind is int else kind.__name__}")
    return value


@cache
def _reader(kind: Any) -> Reader:
    origin, inside = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda value, _: value
    if kind is bytes:
        return lambda value, _: base64.b85decode(_checked(value, str))
    if kind is SavedRows:
        return _read_saved_rows
    if origin is Literal:
        return lambda value, _: inside[inside.index(value)]
    if origin in (Union, types.UnionType):
        one = _read_cursor if len(inside) > 2 else _reader(inside[0])
        return lambda value, buffers: None if value is None else one(value, buffers)
    if origin is dict:
        member = _reader(inside[1])
        return lambda value, buffers: {key: member(each, buffers) for key, each in _checked(value, dict).items()}
    if origin is tuple and inside[-1] is ...:
        member = _reader(inside[0])
        return lambda value, buffers: tuple(member(each, buffers) for each in _checked(value, list))
    if origin is tuple:
        return lambda value, buffers: tuple(
            _reader(part)(each, buffers) for part, each in zip(inside, _checked(value, list), strict=True)
        )
    if issubclass(kind, tuple):
        return lambda value, buffers: _read_record(kind, _checked(value, list), buffers)
    return lambda value, _: _checked(value, kind)


@cache
def _field_readers(kind: Any) -> list[Reader]:
    hints = typing.get_type_hints(kind, localns=vars(cursors))
    return [_reader(hint) for name, hint in hints.items() if name != "held"]


def _read_record(kind: Any, fields: list[Any], buffers: tuple[bytes, ...]) -> Any:
    if kind in TAGS and fields.pop(0) != TAGS[kind]:
        raise ValueError(f"a {kind.__name__} has another tag")
    readers = _field_readers(kind)[: len(fields)]
    return kind(*(reader(field, buffers) for reader, field in zip(readers, fields, strict=True)))


def _read_cursor(value: Any, buffers: tuple[bytes, ...]) -> Any:
    fields = _checked(value, list)
    return _read_record(KINDS[fields[0]], fields, buffers)


def _read_saved_rows(value: Any, buffers: tuple[bytes, ...]) -> SavedRows:
    first = saved = SavedRows()
    first.expected = bool(_checked(value, list))
    for place, (number, checksum) in enumerate(value if buffers else ()):
        saved = saved.next() if place else saved
        saved.keep(buffers[_checked(number, int)])
        if saved.checksum != checksum:
            raise ValueError('the checksum of its saved rows differs; snapshot="positions" does without them')
    return first
