"""litdata's item loaders, made fit for reading a chunk in random order."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import litdata
from litdata.streaming import item_loader

from resumable.streams.rows.views import detached

Load = Callable[[int], Any]

TESTED_RELEASES = ("0.2.76", "0.2.78")  # only these get the fast path, which goes through private names
# Their values never share memory with the file.
_COPYING = {f"{kind}Serializer" for kind in ("Integer", "Float", "Boolean", "String", "Numpy", "NoHeaderNumpy")}


def owning(serializer: Any, name: str) -> Any:
    if type(serializer).__name__ in _COPYING:
        return serializer
    return _Owning(serializer, bytearray if "tensor" in name else bytes)


class _Owning:
    """Passes a copy to a serializer. A view of the mapped file would crash an in-place change, and break collation."""

    def __init__(self, serializer: Any, copy_as: type) -> None:
        self._serializer = serializer
        self._copy_as = copy_as

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_serializer":
            raise AttributeError(name)
        return getattr(self._serializer, name)

    def __copy__(self) -> "_Owning":
        return _Owning(copy.copy(self._serializer), self._copy_as)  # each column sets up a copy of its own

    def deserialize(self, data: Any) -> Any:
        return self._serializer.deserialize(self._copy_as(data))


def random_access(loader: Any, load: Load, path: str) -> Load:
    """Return a function that reads any row of a chunk.

    Some chunks unpack in pages, and the loader keeps only one. A shuffle needs all that are begun.
    """
    if type(loader) is not item_loader.PyTreeLoader:
        return load
    if litdata.__version__ not in TESTED_RELEASES:
        return lambda row: detached(load(row))  # it may yield the same object again
    loader._ensure_chunk_mmap(path, 0, make_current=True)
    # Each kind of chunk leaves some of these None, and its function below uses only the others.
    view: Any = loader._mmap_view
    offsets: Any = loader._offsets
    header: Any = loader._framed_meta.get(0)
    is_mds = loader._config.get("format") == "mds"
    decode = partial(loader.mds_deserialize, chunk_index=0) if is_mds else loader.deserialize
    waiting: dict[int, Any] = {}

    def from_bytes(row: int) -> Any:
        return decode(view[offsets[row] : offsets[row + 1]])

    def from_frame(row: int) -> Any:
        if row not in waiting:
            number = item_loader.frame_index_for_item(header, row)
            page = memoryview(item_loader.inflate_frame(view, header, number, loader._framed_compressor()))
            first = header.frames[number].first_item
            bounds = offsets[first : first + header.frames[number].n_items + 1]
            items = (page[start - bounds[0] : stop - bounds[0]] for start, stop in pairwise(bounds))
            waiting.update(enumerate(items, first))
        return decode(waiting.pop(row))

    def from_arrow_page(row: int) -> Any:
        if row not in waiting:
            load(row)
            assert loader._chunk_rows is not None
            waiting.update(enumerate(loader._chunk_rows, loader._win_start))
            loader._chunk_rows = None
        return waiting.pop(row)

    if not header and offsets is not None and len(offsets) - 1 != (stated := loader._chunks[0]["chunk_size"]):
        raise ValueError(f"it contains {len(offsets) - 1} items, and the index says {stated}")
    if header:
        return from_frame
    if item_loader.open_arrow_footer_reader(view):
        return from_arrow_page if litdata.__version__ == "0.2.76" else load  # later ones pick single rows
    return load if loader._sample_compression else from_bytes
