"""JSON Lines whose values already have the stated types. Their builder would do no more than call pyarrow."""

import codecs
from typing import Any, Self, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from datasets.features.features import require_decoding

PROBED_BYTES = 1 << 16  # part of the state format: this many bytes of a file decide whether it is plain


class PlainJson:
    def __init__(self, builder: Any, schema: pa.Schema) -> None:
        self._builder = builder
        self._options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        self._casts = not schema.equals(builder.info.features.arrow_schema)

    @classmethod
    def fitting(cls, builder: Any, first_lines: bytes) -> Self | None:
        """Return a parser for a file that begins with these lines, or None if the file is not plain."""
        features = builder.info.features
        if features is None or len(first_lines) < PROBED_BYTES or any(map(require_decoding, features.values())):
            return None
        parsed = _as_parsed(pa.struct(features.arrow_schema))
        inferred = _read(first_lines, None)
        if parsed is None or inferred is None or not _fits(pa.struct(inferred.schema), parsed):
            return None
        one_a_line = len(inferred) == sum(1 for line in first_lines.split(b"\n") if line.strip())
        return cls(builder, pa.schema(parsed)) if one_a_line else None

    def parse(self, lines: bytes) -> pa.Table | None:
        """Parse the lines. Return None if one of them is not plain after all."""
        table = _read(lines, self._options)
        return self._builder._cast_table(table) if table is not None and self._casts else table


def parsed_if_exact(lines: bytes, schema: pa.Schema | None) -> pa.Table | None:
    """Return pyarrow's table if the types that it infers are exactly the stated ones, so that no cast is needed."""
    table = None if schema is None else _read(lines, None)
    return table.replace_schema_metadata(schema.metadata) if schema and table and table.schema == schema else None


def is_json_encoded(column: Any) -> bool:
    """Whether it contains strings that all look like JSON, some of them in quotes."""
    kind = column.type
    if pa.types.is_struct(kind):
        return any(map(is_json_encoded, column.flatten()))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return is_json_encoded(pc.list_flatten(column))
    if kind not in (pa.string(), pa.large_string()) or not pc.any(pc.starts_with(column, '"')).as_py():
        return False
    return cast(bool, pc.all(pc.match_substring_regex(column, r'^(["\[{0-9-]|true$|false$|null$)')).as_py())


def _read(lines: bytes, options: Any) -> pa.Table | None:
    # One block, on this thread: the shards are already read side by side.
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    data = pa.py_buffer(lines).slice(len(codecs.BOM_UTF8) if lines.startswith(codecs.BOM_UTF8) else 0)
    try:
        # `read_json` starts a thread for each call, which takes longer than parsing a small file.
        return pyarrow.json.open_json(pa.BufferReader(data), reading, options).read_all()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _as_parsed(kind: pa.DataType) -> pa.DataType | None:
    """Return the type that pyarrow infers for JSON values of this type, or None if it infers no such type."""
    if pa.types.is_struct(kind):
        fields = {field.name: _as_parsed(field.type) for field in kind}
        return None if None in fields.values() else pa.struct(fields)
    if pa.types.is_list(kind):
        inner = _as_parsed(kind.value_type)
        return None if inner is None else pa.list_(inner)
    if pa.types.is_integer(kind):
        return pa.int64()
    if pa.types.is_floating(kind):
        return pa.float64()
    return kind if kind in (pa.string(), pa.bool_(), pa.null(), pa.timestamp("s")) else None


def _fits(inferred: pa.DataType, stated: pa.DataType) -> bool:
    if pa.types.is_struct(inferred) and pa.types.is_struct(stated):
        known = {field.name: field.type for field in stated}
        return all(field.name in known and _fits(field.type, known[field.name]) for field in inferred)
    if pa.types.is_list(inferred) and pa.types.is_list(stated):
        return _fits(inferred.value_type, stated.value_type)
    return inferred in (stated, pa.null()) or (inferred, stated) == (pa.int64(), pa.float64())
