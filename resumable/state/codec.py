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
from collections.abc import Callable
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union

from resumable.cursors import TAGGED, Cursor, Record, SavedRows
from resumable.errors import damaged

LARGEST_COUNT = 1 << 62
LONGEST_PLAIN_TEXT = 240
LONGEST_UNPACKED_TEXT = 1 << 28

UNWRITTEN = {"unwritten": True}  # the metadata of a last field that only `snapshot="rows"` stores

_REQUIRED = object()

Value = TypeVar("Value")
Buffers = tuple[bytes, ...]
_Reader = Callable[[Any, Buffers | None], Any]


class _Shape(NamedTuple):
    """How one kind of record is written."""

    opening: str  # the bracket, and its tag if it has one
    names: list[str]
    defaults: list[Any]
    values_of: Callable[[Any], tuple[Any, ...]]
    compresses: bool


@cache
def _shape(kind: Any) -> _Shape:
    if issubclass(kind, tuple):
        names = list(kind._fields)
        defaults = [kind._field_defaults.get(name, _REQUIRED) for name in names]
        return _Shape("[", names, defaults, tuple, False)
    written = [each for each in dataclasses.fields(kind) if each.metadata != UNWRITTEN]
    names = [each.name for each in written]
    opening = f'["{kind.tag}",' if kind.writes_tag else "["
    # With the tag, the getter gives a tuple for a record of one field too.
    return _Shape(opening, names, [each.default for each in written], attrgetter(*names, "tag"), kind.compresses)


class Writer:
    """Writes values as text. A lane keeps one, since it writes a cursor for every batch."""

    def __init__(self) -> None:
        self._buffers: list[bytes] = []
        self._references = 0
        self._by_type = _ByType(self._writer_for)
        self._by_type.update(
            {
                int: str,
                bool: {False: "false", True: "true"}.__getitem__,
                type(None): {None: "null"}.__getitem__,
                bytes: _base85,
                tuple: self._tuple,
                dict: self._dict,
                SavedRows: self._refer,
            }
        )

    def write(self, value: Any) -> tuple[str, Buffers]:
        """The text, and the saved rows that it refers to by number and checksum."""
        text = self._by_type[type(value)](value)
        buffers, self._buffers = tuple(self._buffers), []
        return text, buffers

    def _writer_for(self, kind: Any) -> Callable[[Any], str]:
        write = self._kept_record if issubclass(kind, Record) else self._record if issubclass(kind, tuple) else None
        return partial(write, _shape(kind)) if write else partial(json.dumps, default=int)

    def _kept_record(self, shape: _Shape, record: Record) -> str:
        """Most of a lane's cursor is the same from one batch to the next, and is then not written again."""
        if text := record.text:
            return text
        references = self._references
        text = self._record(shape, record)
        if references == self._references:
            record.text = text
        return text

    def _record(self, shape: _Shape, record: Any) -> str:
        opening, _, defaults, values_of, compresses = shape
        values, by_type, last = values_of(record), self._by_type, len(defaults) - 1
        while last >= 0 and values[last] == defaults[last]:
            last -= 1
        if last < 0:
            return opening.removesuffix(",") + "]"
        text = f"{opening}{','.join([by_type[type(value)](value) for value in values[: last + 1]])}]"
        return _shortened(text) if compresses else text

    def _tuple(self, values: tuple[Any, ...]) -> str:
        text = f"[{','.join([self._by_type[type(value)](value) for value in values])}]"
        return _shortened(text) if values and type(values[0]) is int else text

    def _dict(self, values: dict[str, Any]) -> str:
        pairs = [f"{_quoted(key)}:{self._by_type[type(value)](value)}" for key, value in values.items()]
        return f"{{{','.join(pairs)}}}"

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


class _ByType(dict[type, Callable[[Any], str]]):
    def __init__(self, writer_for: Callable[[type], Callable[[Any], str]]) -> None:
        self._writer_for = writer_for

    def __missing__(self, kind: type) -> Callable[[Any], str]:
        return self.setdefault(kind, self._writer_for(kind))


def _base85(value: bytes) -> str:
    return f'"{base64.b85encode(value).decode()}"' if value else '""'


_quoted = lru_cache(1 << 14)(json.dumps)


def _shortened(text: str) -> str:
    if len(text) <= LONGEST_PLAIN_TEXT:
        return text
    return min(text, f'{{"z":"{base64.b85encode(zlib.compress(text.encode())).decode()}"}}', key=len)


def unpack(text: str) -> Any:
    return json.loads(zlib.decompressobj().decompress(base64.b85decode(text), LONGEST_UNPACKED_TEXT))


def write(value: Any) -> str:
    return Writer().write(value)[0]


def write_with_buffers(value: Any) -> tuple[str, Buffers]:
    return Writer().write(value)


def read(kind: type[Value], text: str, buffers: Buffers | None = ()) -> Value:
    """Saved rows that are not in `buffers` come back empty. With None, the cursors forget that there were any."""
    try:
        return _reader(typing.cast(Any, kind))(json.loads(text), buffers)
    except (ValueError, TypeError, LookupError, RecursionError, zlib.error) as error:
        raise damaged(f"in a {kind.__name__}: {error}") from error


def checked(value: Any, kind: type) -> Any:
    """The value, if it is of this type. A compressed list is unpacked."""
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
    return value


def _read_cursor(value: Any, buffers: Buffers | None) -> Cursor:
    values = checked(value, list)
    kind = TAGGED[values[0]]
    if not kind.writes_tag:
        raise ValueError(f"{values[0]!r} is no cursor's tag")
    return _read_record(kind, values, buffers)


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
    Cursor: _read_cursor,
    SavedRows: _read_saved_rows,
}


@cache
def _reader(kind: Any) -> _Reader:
    if kind in _SIMPLE_READERS:
        return _SIMPLE_READERS[kind]
    origin, inside = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:  # an integer that is no count
        return lambda value, _: checked(value, inside[0])
    if origin is Literal:
        return lambda value, _: inside[inside.index(value)]
    if origin in (Union, types.UnionType):
        present = _reader(inside[0])
        return lambda value, buffers: None if value is None else present(value, buffers)
    if origin is dict:
        member = _reader(inside[1])
        return lambda value, buffers: {key: member(each, buffers) for key, each in checked(value, dict).items()}
    if origin is tuple and inside[-1] is ...:
        member = _reader(inside[0])
        return lambda value, buffers: tuple(member(each, buffers) for each in checked(value, list))
    if origin is tuple:
        return lambda value, buffers: tuple(
            _reader(part)(each, buffers) for part, each in zip(inside, checked(value, list), strict=True)
        )
    if issubclass(kind, tuple | Record):
        return lambda value, buffers: _read_record(kind, checked(value, list), buffers)
    return lambda value, _: checked(value, kind)


@cache
def _field_readers(kind: Any) -> list[_Reader]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return [_reader(hints[name]) for name in _shape(kind).names]


def _read_record(kind: Any, values: list[Any], buffers: Buffers | None) -> Any:
    if _shape(kind).opening != "[" and values.pop(0) != kind.tag:
        raise ValueError(f"a {kind.__name__} has another tag")
    readers = _field_readers(kind)[: len(values)]
    return kind(*(reader(value, buffers) for reader, value in zip(readers, values, strict=True)))
