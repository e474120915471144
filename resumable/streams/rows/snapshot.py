"""Plain values as bytes: buffered rows for `snapshot="rows"`, and the states of stateful stages.

The bytes are a pickle that may name only the builders in `BUILDERS`, so decoding runs no code from it.
"""

import base64
import datetime
import decimal
import io
import pickle
import zoneinfo
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from resumable.errors import DamagedStateError, ResumableError
from resumable.streams.rows.origins import object_array
from resumable.streams.rows.views import Part, Rows
from resumable.support.failures import Failure
from resumable.support.records import TAGGED, Record


def encode(held: object) -> bytes:
    buffer = io.BytesIO()
    encoder = _Encoder(buffer)
    try:
        encoder.dump(held)
    except NotPlainError as refused:
        rows = (row for data in encoder.latest if isinstance(data, list) for row in data)
        column = next(name for row in rows for name, value in row.items() if not _can_store(value))
        raise ResumableError(
            f'snapshot="rows" cannot store column {column!r}: it contains a {refused}, which is not plain data, '
            'an array or a tensor. Make that value after the shuffle, or use snapshot="positions".'
        ) from None
    return buffer.getvalue()


def encode_value(value: object) -> bytes:
    buffer = io.BytesIO()
    _Encoder(buffer).dump(value)
    return buffer.getvalue()


def as_text(value: object) -> str:
    """Encode a value as text for a cursor or a layout. Raises `NotPlainError` unless it is plain data."""
    return base64.b64encode(encode_value(value)).decode()


def from_text(text: str) -> Any:
    return decode(base64.b64decode(text), {})


def has_state(value: object) -> bool:
    """Whether an object has both `state_dict` and `load_state_dict`."""
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def _can_store(value: object) -> bool:
    try:
        encode_value(value)
    except NotPlainError:
        return False
    return True


def decode(saved: bytes, more_builders: Mapping[str, Callable[..., Any]]) -> Any:
    try:
        return _Decoder(io.BytesIO(saved), {**BUILDERS, **more_builders}).load()
    except Exception as error:
        raise DamagedStateError(
            f'The rows in this state cannot be read ({error}). Load it with snapshot="positions".'
        ) from error


def _rows_with_origins(data: list[Any], index: np.ndarray, origins: np.ndarray, groups: list[Any] | None) -> Rows:
    return Rows([Part(part) for part in data], index, origins, None if groups is None else object_array(groups))


def _record(tag: str, *values: Any) -> Any:
    kind = TAGGED[tag]
    if fields(cast(Any, kind))[-1].name == "held":  # it stays last, whichever fields have been added before it
        return kind(*values[:-1], held=values[-1])  # type: ignore[call-arg]
    return kind(*values)


def _table(stream: bytes) -> pa.Table:
    table = pa.ipc.open_stream(stream).read_all()
    table.validate(full=True)
    return table


def _array(data: bytes, dtype: str, shape: tuple[int, ...], scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy() if data else np.zeros(shape, dtype)
    return array[()] if scalar else array


def _tensor(data: np.ndarray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    kind = getattr(torch, dtype)
    return torch.from_numpy(data).view(kind).reshape(shape) if len(data) else torch.empty(shape, dtype=kind)


def _zone(key: str) -> zoneinfo.ZoneInfo:
    return zoneinfo.ZoneInfo(key)


def _failure(text: str) -> Failure:
    return Failure(ResumableError(text))


_VALUES = (
    datetime.date,
    datetime.datetime,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
    decimal.Decimal,
    complex,
)
_CONTAINERS = (Counter, OrderedDict, deque)
_OWN = (_rows_with_origins, _record, _table, _array, _tensor, _zone, _failure)
# The names are part of the state format.
BUILDERS: dict[str, Callable[..., Any]] = {builder.__name__: builder for builder in (*_OWN, *_VALUES, *_CONTAINERS)}


class NotPlainError(Exception):
    """A value cannot be stored in a state. The message is the name of its type."""


class _Encoder(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.latest: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if any(value is builder for builder in BUILDERS.values()) or kind in _VALUES:
            return NotImplemented
        if kind is Rows:
            rows = value.compact() if len(value) else value
            self.latest = [part.data for part in rows.parts if len(rows)]
            groups = None if rows.groups is None else rows.groups.tolist()
            return _rows_with_origins, (self.latest, rows.index, rows.origins, groups)
        if isinstance(value, Record):
            return _record, (value.tag, *(getattr(value, field.name) for field in fields(cast(Any, value))))
        if kind is pa.Table:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, value.schema) as writer:
                writer.write_table(value)
            return _table, (sink.getvalue().to_pybytes(),)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
            return _array, (value.tobytes(), value.dtype.str, value.shape, kind is not np.ndarray)
        if kind is torch.Tensor and value.layout == torch.strided and value.is_cpu:
            flat = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
            name = str(value.dtype).removeprefix("torch.")
            return _tensor, (flat.view(torch.uint8).numpy(), name, tuple(value.shape))
        if kind in (Counter, OrderedDict):
            return kind, (dict(value),)
        if kind is deque:
            return deque, (list(value), value.maxlen)
        if kind is zoneinfo.ZoneInfo:
            return _zone, (value.key,)
        if kind is Failure:
            return _failure, (f"{type(value.error).__name__}: {value.error}",)
        raise NotPlainError(kind.__name__)


class _Decoder(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, builders: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(file)
        self._builders = builders

    def find_class(self, module: str, name: str) -> Any:
        if name not in self._builders:
            raise pickle.UnpicklingError(f"they name {module}.{name}, which is not plain data")
        return self._builders[name]
