"""A packer drops the columns that it cannot pack. That is right for ids and texts, and wrong for images or sound."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import pyarrow as pa

from resumable.streams.context import Context
from resumable.streams.rows import checks
from resumable.streams.rows.views import Rows, select

LONGEST_HARMLESS_LIST = 16  # a list of no more numbers, such as tags or scores, is dropped without a word
HARMLESS = ("labels", "offset_mapping")  # the first is packed, and the second only points into the text


class DroppedColumns:
    """Refuses to drop arrays, bytes or images. `handled` are the columns that the packer has a use for."""

    def __init__(self, context: Context, handled: Collection[str]) -> None:
        self._context, self._handled = context, {*handled, *HARMLESS}
        self._found: set[str] = set()

    def note(self, name: str, value: Any) -> None:
        """For a value of a row that had to be decoded."""
        if name not in self._found and name not in self._handled and _is_array_or_media(value):
            self._found.add(name)

    def check(self, rows: Rows, packed: Collection[str]) -> None:
        """After a block. Of the rows that lie in a table, it looks at the first value of each column."""
        self._handled.update(packed)
        for (table, decoder), _, index in rows.by_part():
            if isinstance(table, pa.Table) and decoder and decoder.keeps_values:
                for field in table.schema:
                    if field.name not in self._handled and (field.type.num_fields or field.type in _BYTES):
                        self.note(field.name, _first_value(select(table[field.name], index)))
        for name in sorted(self._found - self._handled):
            self._handled.add(name)
            checks.refuse_doubtful(
                f"pack would drop the column {name!r}, which holds arrays, bytes or images. Pass keep=[{name!r}] to "
                "get its values with each packed row, or remove the column.",
                self._context,
            )


_BYTES = (pa.binary(), pa.large_binary())


def _first_value(column: pa.ChunkedArray) -> Any:
    return next(filter(None, (value.as_py() for value in column.drop_null())), None)


def _is_array_or_media(value: Any) -> bool:
    if isinstance(value, Mapping):
        is_stored_media = value.keys() == {"bytes", "path"}  # as `datasets` keeps images and sound
        return is_stored_media or any(map(_is_array_or_media, value.values()))
    if isinstance(value, list | tuple):
        is_array = len(value) > LONGEST_HARMLESS_LIST and isinstance(value[0], Real)
        return is_array or any(isinstance(each, list) or _is_array_or_media(each) for each in value[:1])
    if getattr(value, "ndim", 0) == 1:
        return _is_array_or_media(value[: LONGEST_HARMLESS_LIST + 1].tolist())
    return isinstance(value, bytes | bytearray) or getattr(value, "ndim", 0) > 1 or hasattr(value, "getpixel")
