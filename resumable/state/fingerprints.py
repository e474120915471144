"""Digests of raw data. They follow values and not memory layout, and are part of the state format."""

import os
import re
import struct
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

DIGEST_BITS = 30
SAMPLED_VALUES = 16
# An absolute path, or an object in a bucket, whose name has an extension. A web page's address is data like any other.
_PATH = re.compile(r"(?:/|(?!http)[a-z0-9]+://)[^\n<>]{0,4096}/[^\n<>/]+\.\w{1,8}")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_OFFSETS = {pa.string(): np.int32, pa.binary(): np.int32, pa.large_string(): np.int64, pa.large_binary(): np.int64}


def short(hasher: Any) -> int:
    """Shorten a hash to `DIGEST_BITS`. The result is never 0, which means "no digest"."""
    return cast(int, hasher.intdigest() % ((1 << DIGEST_BITS) - 1) + 1)


def bytes_digest(data: Any, seed: int = 0) -> int:
    return short(xxhash.xxh3_64(data, seed))


def table_digest(table: pa.Table, seed: int = 0) -> int:
    hasher = xxhash.xxh3_64(struct.pack("<q", len(table)), seed)
    for column in table.columns:
        for array in column.chunks:
            _add_array(hasher, array)
    return short(hasher)


def _add_array(hasher: Any, array: pa.Array) -> None:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if array.null_count and not pa.types.is_null(array.type):
        array = pc.drop_null(array)  # the bytes under a null are arbitrary
    kind = array.type
    if not len(array):
        return
    if isinstance(kind, _LISTS):
        _add_array(hasher, array.flatten())
    elif kind in _OFFSETS:
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, _OFFSETS[kind])
        hasher.update(memoryview(data or b"")[bounds[array.offset] : bounds[array.offset + len(array)]])
    elif isinstance(kind, pa.StructType):
        for field in array.flatten():
            _add_array(hasher, field)
    elif isinstance(kind, pa.DictionaryType):
        _add_array(hasher, array.dictionary_decode())
    elif pa.types.is_boolean(kind):
        hasher.update(array.to_numpy(zero_copy_only=False).view(np.uint8))
    elif pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        width = kind.byte_width
        hasher.update(memoryview(array.buffers()[1])[array.offset * width : (array.offset + len(array)) * width])


def rows_digest(rows: list[Any], sampled_text: Callable[[str | bytes], object]) -> int:
    """Return a digest of some plain values in the first, middle and last row."""
    chosen = [rows[row] for row in sorted({0, len(rows) // 2, len(rows) - 1})] if rows else []
    text = repr([_sample(row, sampled_text) for row in chosen])
    return bytes_digest(text.encode("utf-8", "backslashreplace"))


def whole_text(value: str | bytes) -> Any:
    if isinstance(value, str) and _PATH.fullmatch(value):
        return os.path.basename(value)  # a path must survive a moved folder
    return bytes_digest(value if isinstance(value, bytes) else value.encode("utf-8", "backslashreplace"))


def _sample(value: Any, text: Callable[[str | bytes], Any], depth: int = 3) -> Any:
    if isinstance(value, str | bytes):
        return text(value)
    if isinstance(value, int | float):
        return value
    if isinstance(value, dict) and depth:
        return [_sample(item, text, depth - 1) for item in list(value.values())[:SAMPLED_VALUES]]
    if isinstance(value, list | tuple) and depth:
        return len(value), [_sample(item, text, depth - 1) for item in value[:SAMPLED_VALUES]]
    if hasattr(value, "reshape") and hasattr(value, "tolist"):  # an array or a tensor
        return _sample(value.reshape(-1)[:SAMPLED_VALUES].tolist(), text, 1)
    return None
