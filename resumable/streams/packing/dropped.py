"""A packer drops the columns that it cannot pack. That is right for metadata, and wrong for images or audio."""

from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from resumable.streams.context import Context
from resumable.streams.rows import checks
from resumable.streams.rows.views import Rows, select
from resumable.support import diagnostics

HARMLESS = ("labels", "offset_mapping")  # the first is packed, and the second only points into the text
_BYTES = (pa.binary(), pa.large_binary())
_MEDIA_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"II*\0", b"MM\0*")


class DroppedColumns:
    """Reports the dropped columns that contain lists, arrays or bytes. The packer uses those in `handled`.

    Media in a run's first block are refused. Anything later is only reported, since a refusal would then end the job.
    """

    def __init__(self, context: Context, handled: Collection[str], is_first_block: bool) -> None:
        self._context = context
        self._handled = {*handled, *HARMLESS}
        self._is_start = is_first_block and not context.epoch and context.reading.layout.is_undisturbed
        self._found: dict[str, bool] = {}  # whether each contains media

    def note(self, name: str, value: Any) -> None:
        """Inspect one value of a decoded row."""
        if name not in self._handled and not self._found.get(name) and not isinstance(value, str | int | float | None):
            self._found[name] = _is_media(value)

    def check(self, rows: Rows, packed: Collection[str]) -> None:
        """Report or refuse after a block. For rows in a table, only each column's first value is inspected."""
        self._handled.update(packed)
        for (table, decoder), _, index in rows.by_part():
            if isinstance(table, pa.Table) and decoder and decoder.keeps_values:
                for field in table.schema:
                    kind = getattr(field.type, "storage_type", field.type)
                    if field.name not in self._handled and (kind.num_fields or kind in _BYTES):
                        self.note(field.name, _first_value(select(table[field.name], index)))
                        if kind is not field.type and field.name in self._found:  # as `Array2D` is stored
                            self._found[field.name] |= "float" in str(kind) or "double" in str(kind)
        for name in sorted(self._found.keys() - self._handled):
            self._handled.add(name)
            self._report(name)
        self._is_start = False

    def _report(self, name: str) -> None:
        keep = f"Pass keep=[{name!r}] to get its values with each packed row"
        if not self._found[name]:
            diagnostics.log_once(f"pack drops the column {name!r}, which has no number for each token. {keep}.")
            return
        message = f"pack would drop the column {name!r}, which contains images, audio or arrays. {keep}, or remove it."
        if self._is_start:
            checks.refuse_doubtful(message, self._context)
        else:
            diagnostics.warn(message)


def _first_value(column: pa.ChunkedArray) -> Any:
    return next(filter(None, (value.as_py() for value in column.drop_null())), None)


def _is_media(value: Any, depth: int = 0) -> bool:
    """Whether a value looks like an image or audio. `depth` counts the lists around it.

    Two levels of floats are usually spans or boxes, and three levels are pixels.
    """
    if isinstance(value, Mapping):
        is_stored_media = value.keys() == {"bytes", "path"} or {"array", "sampling_rate"} <= value.keys()
        return is_stored_media or any(map(_is_media, value.values()))
    if isinstance(value, list | tuple):
        return any(_is_media(first, depth + 1) for first in value[:1])
    if isinstance(value, bytes | bytearray):
        return value.startswith(_MEDIA_STARTS)
    if dimensions := getattr(value, "ndim", 0):
        return dimensions > 2 or (dimensions == 2 and "float" in str(value.dtype))
    return (isinstance(value, float) and depth > 2) or hasattr(value, "getpixel") or hasattr(value, "get_all_samples")
