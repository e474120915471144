"""The files that Megatron and datatrove write beside their tokens."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Any, NamedTuple, Self

import numpy as np

from resumable.errors import UnsupportedSourceError
from resumable.storage.files import Location
from resumable.storage.retry import Retrier, status_of

MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # the magic, version, type, sequences, and bounds of documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_METADATA = 1 << 12


class Stated(NamedTuple):
    """What a header or an index says of a file's tokens. None is what it leaves open."""

    where: str
    dtype: np.dtype[Any] | None
    tokens: int | None
    offset: int = 0  # of the first token, in bytes
    documents: int | None = None


class Sidecar:
    """A file beside the tokens."""

    def __init__(self, url: str, file: IO[bytes], size: int) -> None:
        self.url, self._file, self.size = url, file, size

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        if len(data := self._file.read(size)) < size:
            raise UnsupportedSourceError(f"{self.url} is cut short at {self.size:,} bytes. Copy it again.")
        return data

    def numbers(self, start: int, count: int, dtype: str) -> np.ndarray:
        return np.frombuffer(self.read(start, count * np.dtype(dtype).itemsize), dtype).astype(np.int64)


@contextmanager
def sidecar(url: str, ending: str, own_ending: str, retrier: Retrier) -> Iterator[Sidecar | None]:
    """The file whose name has `own_ending` in place of the token file's `ending`, if there is one."""
    path, mark, query = url.partition("?") if "://" in url else (url, "", "")
    own = f"{path.removesuffix(ending)}{own_ending}{mark}{query}"
    opened = None
    try:
        opened = Location(own).open(retrier, limit=0) if path.endswith(ending) else None
    except (FileNotFoundError, PermissionError) as error:  # a store that may not be listed answers 403
        if status_of(error) not in (None, 403, 404):
            raise
    with opened[0] if opened else nullcontext():
        yield opened and Sidecar(own, *opened)


class _MegatronIndex:
    def __init__(self, index: Sidecar) -> None:
        self._index = index
        _, _, code, self._sequences, self.bounds = _MEGATRON_HEADER.unpack(index.read(0, _MEGATRON_HEADER.size))
        self.dtype = np.dtype(_MEGATRON_TYPES.get(code, "f4"))
        self._pointers = _MEGATRON_HEADER.size + 4 * self._sequences
        self._documents = self._pointers + 8 * self._sequences
        index.read(self._documents + 8 * self.bounds - 1, 1)

    @classmethod
    def of(cls, index: Sidecar | None) -> Self | None:
        is_megatrons = index and MEGATRON_MAGIC.startswith(index.read(0, min(index.size, len(MEGATRON_MAGIC))))
        return cls(index) if index and is_megatrons else None

    def tokens(self) -> int:
        if not self._sequences:
            return 0
        (length,) = self._index.numbers(self._pointers - 4, 1, "<i4")
        (pointer,) = self._index.numbers(self._documents - 8, 1, "<i8")
        return int(pointer // self.dtype.itemsize + length)

    def document_bounds(self, start: int, stop: int) -> np.ndarray:
        """A document is one or more of its sequences."""
        sequences = self._index.numbers(self._documents + 8 * start, stop - start + 1, "<i8")
        first, last = int(sequences[0]), int(sequences[-1])
        if not 0 <= first <= last <= self._sequences or (np.diff(sequences) < 0).any():
            return np.array([-1])
        pointers = self._index.numbers(self._pointers + 8 * first, min(last + 1, self._sequences) - first, "<i8")
        starts = pointers // self.dtype.itemsize
        return (starts if last < self._sequences else np.append(starts, self.tokens()))[sequences - first]


@contextmanager
def document_bounds(url: str, retrier: Retrier) -> Iterator[Callable[[int, int], np.ndarray]]:
    """Gives a function that finds the first token of documents `start` to `stop`, and the token after their last."""
    with sidecar(url, ".bin", ".idx", retrier) as megatron, sidecar(url, ".ds", ".ds.index", retrier) as datatrove:
        if megatron:
            yield _MegatronIndex(megatron).document_bounds
        elif datatrove:
            yield partial(_datatrove_bounds, datatrove)
        else:
            raise FileNotFoundError(f"The index beside {url} is gone.")


def _datatrove_bounds(index: Sidecar, start: int, stop: int) -> np.ndarray:
    if start:
        return index.numbers(8 * (start - 1), stop - start + 1, "<u8")
    return np.append(0, index.numbers(0, stop, "<u8"))


def stated_beside(url: str, retrier: Retrier) -> Iterator[Stated]:
    """What each file beside this one says of its tokens."""
    with sidecar(url, ".bin", ".idx", retrier) as index:
        if index and (megatron := _MegatronIndex.of(index)):
            yield Stated(index.url, megatron.dtype, megatron.tokens(), documents=max(0, megatron.bounds - 1))
    with sidecar(url, ".ds", ".ds.metadata", retrier) as metadata:
        if metadata:
            yield _datatrove_metadata(metadata)
    with sidecar(url, ".ds", ".ds.index", retrier) as index:
        if index and not index.size:
            yield Stated(index.url, None, None, documents=0)
        elif index:
            # It holds the end of each document. Rounding up finds a file that was cut within a number.
            (end,) = index.numbers((index.size - 1) // 8 * 8, 1, "<u8")
            yield Stated(index.url, None, int(end), documents=index.size // 8)


def _datatrove_metadata(metadata: Sidecar) -> Stated:
    """Its first line is "tokenizer|bytes a token", or only the tokenizer, and its second is the number of tokens."""
    text = metadata.read(0, min(metadata.size, _LONGEST_METADATA)).decode(errors="replace")
    if not (found := re.match(r"[^\n]*?(?:\|([24]))?\r?\n(\d+)\s", f"{text}\n")):
        raise UnsupportedSourceError(f"{metadata.url} is cut short, or is not datatrove's metadata. Copy it again.")
    return Stated(metadata.url, np.dtype(f"<u{found[1]}") if found[1] else None, int(found[2]))
