"""Cursors and layouts as text, and back. Reading checks every value against its field's type.

A `Record` or a named tuple is a JSON list of its fields, without the trailing ones that have their default. A cursor's
list begins with its tag. Bytes are base85. A long value may be `{"z": base85 of its zlib-compressed JSON}`.
"""

import base64
import dataclasses
import json
import math
import types
import typing
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import repeat
from operator import call
from typing import Annotated, Any, Literal, TypeVar, Union, cast

from resumable.errors import damaged
from resumable.state.cursors import Cursor, SavedRows
from resumable.support.records import TAGGED, Record

LARGEST_COUNT = 1 << 62
LONGEST_PLAIN_TEXT = 240
LONGEST_UNPACKED_TEXT = 1 << 28

UNWRITTEN = {"unwritten": True}  # the metadata of a last field that only `snapshot="rows"` stores

Value = TypeVar("Value")
Buffers = tuple[bytes, ...]
_Reader = Callable[[Any, Buffers | None], Any]


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    """Return the default of each field that is written, by name."""
    if issubclass(kind, tuple):
        return {name: kind._field_defaults.get(name, dataclasses.MISSING) for name in kind._fields}
    return {field.name: field.default for field in dataclasses.fields(kind) if field.metadata != UNWRITTEN}


def _has_tag(kind: Any) -> bool:
    return issubclass(kind, Record) and kind.writes_tag


@cache
def _fields(kind: Any) -> tuple[list[str], list[Any], str]:
    """Return the names and the defaults of the fields that are written, and the text of the tag if one is."""
    defaults = _defaults(kind)
    return list(defaults), list(defaults.values()), f'"{kind.tag}"' if _has_tag(kind) else ""


class Writer:
    """Writes values as text. A lane keeps one, since it writes a cursor for every batch."""

    def __init__(self) -> None:
        self._buffers: list[bytes] = []
        self._references = 0

    def write(self, value: Any) -> tuple[str, Buffers]:
        """Return the value's text, and the saved rows that the text refers to by number and checksum."""
        text = self._text_of(value)
        buffers = tuple(self._buffers)
        self._buffers = []
        return text, buffers

    def _text_of(self, value: Any) -> str:
        if value is None:
            return "null"
        if isinstance(value, Record):
            return value.text or self._record(value)
        kind: type = type(value)
        if kind is tuple:
            text = f"[{','.join(map(self._text_of, value))}]"
            return _shortened(text) if value and type(value[0]) is int else text
        if isinstance(value, tuple):
            return self._list_of_fields(value)
        if kind is int:
            return str(value)
        if kind is bool:
            return "true" if value else "false"
        if kind is str:
            return _quoted(value)
        if kind is bytes:
            return f'"{base64.b85encode(value).decode()}"' if value else '""'
        if kind is dict:
            pairs = [f"{_quoted(key)}:{self._text_of(item)}" for key, item in value.items()]
            return f"{{{','.join(pairs)}}}"
        return self._refer(value) if kind is SavedRows else json.dumps(value, default=int)

    def _list_of_fields(self, record: object) -> str:
        kind: type = type(record)
        names, defaults, tag = _fields(kind)
        values = [getattr(record, name) for name in names]
        while values and values[-1] == defaults[len(values) - 1]:
            values.pop()
        parts = [str(value) if type(value) is int else self._text_of(value) for value in values]
        return f"[{','.join([tag, *parts] if tag else parts)}]"

    def _record(self, record: Record) -> str:
        """Return a record's text. The text is cached, since most of a lane's cursor stays the same between batches."""
        references = self._references
        text = self._list_of_fields(record)
        if record.compresses:
            text = _shortened(text)
        if references == self._references:
            record.text = text
        return text

    def _refer(self, saved: SavedRows | None) -> str:
        self._references += 1
        if saved and saved.expected and not saved.rows:
            return "[[0,0]]"  # the rows are with another rank
        references = []
        while saved and saved.rows:
            references.append(f"[{len(self._buffers)},{saved.checksum}]")
            self._buffers.append(saved.rows)
            saved = saved.later
        return f"[{','.join(references)}]"


_quoted = lru_cache(1 << 14)(json.dumps)


def _shortened(text: str) -> str:
    if len(text) <= LONGEST_PLAIN_TEXT:
        return text
    return min(text, f'{{"z":"{base64.b85encode(zlib.compress(text.encode())).decode()}"}}', key=len)


def unpack(text: str) -> Any:
    return json.loads(zlib.decompressobj().decompress(base64.b85decode(text), LONGEST_UNPACKED_TEXT))


def write(value: Any) -> str:
    return Writer().write(value)[0]


def read(kind: type[Value], text: str, buffers: Buffers | None = ()) -> Value:
    """Parse and check a value of this type.

    Saved rows that are not in `buffers` come back empty. With None, the cursors forget that there were any.
    """
    with _reporting_damage(kind):
        return cast(Value, _reader(cast(Any, kind))(json.loads(text), buffers))


def read_field(kind: Any, text: str, name: str) -> Any:
    """Parse and check one field of a named tuple."""
    place = kind._fields.index(name)
    with _reporting_damage(kind):
        values = checked(json.loads(text), list)
        return _field_readers(kind)[place](values[place], None) if place < len(values) else _defaults(kind)[name]


@contextmanager
def _reporting_damage(kind: type) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, RecursionError, zlib.error) as error:
        raise damaged(f"in a {kind.__name__}: {error}") from error


def checked(value: Any, kind: type) -> Any:
    """Return the value if it has this type, and raise otherwise. A compressed list is unpacked."""
    if kind is list and type(value) is dict and list(value) == ["z"]:
        value = unpack(value["z"])
    if type(value) is not kind:
        raise ValueError(f"{value!r:.40} is no {kind.__name__}")
    return value


def _read_count(value: Any, _: Buffers | None) -> int:
    if type(value) is not int or not 0 <= value < LARGEST_COUNT:
        raise ValueError(f"{value!r:.40} is no count")
    return value


def _read_number(value: Any, _: Buffers | None) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{value!r:.40} is no number")
    return cast(float, value)


def read_cursor(value: Any, buffers: Buffers | None = ()) -> Cursor:
    """Build a cursor of any kind from its parsed JSON."""
    if isinstance(value, Cursor):
        return value
    values = checked(value, list)
    kind = TAGGED[values[0]]
    if not kind.writes_tag:
        raise ValueError(f"{values[0]!r} is no cursor's tag")
    return cast(Cursor, _read_record(kind, values, buffers))


def _read_saved_rows(value: Any, buffers: Buffers | None) -> SavedRows | None:
    if buffers is None:
        return None
    first = saved = SavedRows()
    first.expected = bool(checked(value, list))
    references = _reader(tuple[tuple[int, int], ...])(value, None)
    for place, (number, checksum) in enumerate(references if buffers else ()):
        saved = saved.next() if place else saved
        saved.keep(buffers[number])
        if saved.checksum != checksum:
            raise ValueError('the checksum of its saved rows differs; snapshot="positions" does without them')
    return first


_SIMPLE_READERS: dict[Any, _Reader] = {
    Any: lambda value, _: value,
    int: _read_count,
    float: _read_number,
    bytes: lambda value, _: base64.b85decode(checked(value, str)),
    Cursor: read_cursor,
    Record: read_cursor,
    SavedRows: _read_saved_rows,
}


@cache
def _reader(kind: Any) -> _Reader:
    if kind in _SIMPLE_READERS:
        return _SIMPLE_READERS[kind]
    origin = typing.get_origin(kind)
    inside = typing.get_args(kind)
    if origin is Annotated:  # an integer that is no count
        return lambda value, _: checked(value, inside[0])
    if origin is Literal:
        return lambda value, _: inside[inside.index(value)]
    if origin in (Union, types.UnionType):
        present = _reader(inside[0])
        return lambda value, buffers: None if value is None else present(value, buffers)
    if origin is dict:
        member = _reader(inside[1])
        return lambda value, buffers: {key: member(item, buffers) for key, item in checked(value, dict).items()}
    if origin is tuple and inside[-1] is ...:
        member = _reader(inside[0])
        return lambda value, buffers: tuple(map(member, checked(value, list), repeat(buffers)))
    if origin is tuple:
        return lambda value, buffers: tuple(
            _reader(part)(element, buffers) for part, element in zip(inside, checked(value, list), strict=True)
        )
    if issubclass(kind, tuple | Record):
        return lambda value, buffers: _read_record(kind, checked(value, list), buffers)
    return lambda value, _: checked(value, kind)


@cache
def _field_readers(kind: Any) -> list[_Reader]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return [_reader(hints[name]) for name in _defaults(kind)]


def _read_record(kind: Any, values: list[Any], buffers: Buffers | None) -> Any:
    if _has_tag(kind) and values.pop(0) != kind.tag:
        raise ValueError(f"a {kind.__name__} has another tag")
    readers = _field_readers(kind)
    if len(values) > len(readers):
        raise ValueError(f"a {kind.__name__} has too many fields")
    return kind(*map(call, readers, values, repeat(buffers)))
