"""The files that Megatron and datatrove write beside their tokens."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import IO, Any, NamedTuple, Self, cast

import numpy as np

from resumable.errors import UnsupportedSourceError
from resumable.storage.files import Location
from resumable.storage.retry import Retrier, status_of

MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # the magic, version, type, sequences, and bounds of documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2", 9: "<u4", 10: "<u8"}
_MODES_AT_ONCE = 1 << 22
_LONGEST_METADATA = 1 << 12


class Stated(NamedTuple):
    """What a header or an index states about a file's tokens. A field is None if it is not stated."""

    where: str
    dtype: np.dtype[Any] | None
    tokens: int | None
    offset: int = 0  # of the first token, in bytes
    documents: int | None = None
    loose_sequences: int = 0  # those after the last document, each of which counts as one more
    doubt: str | None = None  # why its tokens cannot be trained on as they are


class Sidecar:
    """A file beside the tokens."""

    def __init__(self, url: str, file: IO[bytes], size: int) -> None:
        self.url = url
        self._file = file
        self.size = size

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        if len(data := self._file.read(size)) < size:
            raise UnsupportedSourceError(f"{self.url} is cut short at {self.size:,} bytes. Copy it again.")
        return data

    def numbers(self, start: int, count: int, dtype: str) -> np.ndarray:
        return np.frombuffer(self.read(start, count * np.dtype(dtype).itemsize), dtype).astype(np.int64)


@contextmanager
def sidecar(url: str, ending: str, own_ending: str, retrier: Retrier) -> Iterator[Sidecar | None]:
    """Yield the file whose name has `own_ending` in place of the token file's `ending`, if there is one."""
    sidecar_url = beside(url, ending, own_ending)
    opened = _opened_if_there(sidecar_url, url, retrier) if sidecar_url else None
    with opened[0] if opened else nullcontext():
        yield Sidecar(sidecar_url, *opened) if sidecar_url and opened else None


def beside(url: str, ending: str, own_ending: str) -> str | None:
    path, mark, query = url.partition("?") if "://" in url else (url, "", "")
    return f"{path.removesuffix(ending)}{own_ending}{mark}{query}" if path.endswith(ending) else None


def _opened_if_there(sidecar_url: str, url: str, retrier: Retrier) -> tuple[IO[bytes], int] | None:
    """Open a file that may be missing.

    A store that forbids listing answers 403 for it. If the token file can still be read, that 403 is not transient.
    """
    impatient = retrier.another()
    impatient.refusal_timeout = 0
    impatient.stopped = retrier.stopped
    for is_last in (False, True):
        try:
            return Location(sidecar_url).open(impatient, limit=0)
        except FileNotFoundError as error:
            if status_of(error) not in (None, 404):
                raise
            return None
        except PermissionError:
            if "://" not in sidecar_url:
                raise
            if not is_last:
                Location(url).version(retrier)
    return None


class _MegatronIndex:
    def __init__(self, index: Sidecar) -> None:
        self._index = index
        _, _, code, self._sequences, self.bounds = _MEGATRON_HEADER.unpack(index.read(0, _MEGATRON_HEADER.size))
        if code not in _MEGATRON_TYPES:
            raise UnsupportedSourceError(f"{index.url} gives its tokens the unknown type {code}. Write it again.")
        self.dtype = np.dtype(_MEGATRON_TYPES[code])
        self._pointers = _MEGATRON_HEADER.size + 4 * self._sequences
        self._documents = self._pointers + 8 * self._sequences
        self._modes = self._documents + 8 * self.bounds
        index.read(self._modes - 1, 1)
        self.documents = max(0, self.bounds - 1)
        self._covered = int(index.numbers(self._modes - 8, 1, "<i8")[0]) if self.bounds else 0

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

    def stated(self) -> Stated:
        loose = max(0, self._sequences - self._covered)
        return Stated(self._index.url, self.dtype, self.tokens(), 0, self.documents, loose, self._doubt())

    def _doubt(self) -> str | None:
        url = self._index.url
        if self.bounds and self._index.numbers(self._documents, 1, "<i8")[0]:
            return f"The first sequences of {url} belong to no document. Write it again."
        stop = min(self._index.size, self._modes + self._sequences)
        parts = (
            self._index.read(start, min(_MODES_AT_ONCE, stop - start))
            for start in range(self._modes, stop, _MODES_AT_ONCE)
        )
        if any(part.strip(b"\0") for part in parts):
            return (
                f"{url} marks some sequences as another mode than text, and those would be trained on as text. Read it "
                "with Megatron's IndexedDataset(multimodal=True), and wrap that."
            )
        return None

    def document_bounds(self, start: int, stop: int) -> np.ndarray:
        """Return the token bounds of these documents. Each consists of one or more sequences.

        Megatron also trains on the sequences after the last document, so each of those counts as a document.
        """
        listed = max(0, min(stop + 1, self.bounds) - start)
        loose = self._covered + np.arange(start + listed, stop + 1) - self.documents
        sequences = np.append(self._index.numbers(self._documents + 8 * start, listed, "<i8"), loose)
        first = int(sequences[0])
        last = int(sequences[-1])
        if not 0 <= first <= last <= self._sequences or (np.diff(sequences) < 0).any():
            return np.array([-1])
        pointers = self._index.numbers(self._pointers + 8 * first, min(last + 1, self._sequences) - first, "<i8")
        starts = pointers // self.dtype.itemsize
        return cast(
            np.ndarray, (starts if last < self._sequences else np.append(starts, self.tokens()))[sequences - first]
        )


@contextmanager
def document_bounds(url: str, retrier: Retrier) -> Iterator[Callable[[int, int], np.ndarray]]:
    """Provide a function that finds the first token of documents `start` to `stop`, and the token after their last."""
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
    """Yield what each file beside this one says of its tokens."""
    with sidecar(url, ".bin", ".idx", retrier) as index:
        if index and (megatron := _MegatronIndex.of(index)):
            yield megatron.stated()
    with sidecar(url, ".ds", ".ds.metadata", retrier) as metadata:
        if metadata:
            yield _datatrove_metadata(metadata)
    with sidecar(url, ".ds", ".ds.index", retrier) as index:
        if index and not index.size:
            yield Stated(index.url, None, None, documents=0)
        elif index:
            # It contains the end of each document. Rounding up finds a file that was truncated within a number.
            (end,) = index.numbers((index.size - 1) // 8 * 8, 1, "<u8")
            yield Stated(index.url, None, int(end), documents=index.size // 8)


def _datatrove_metadata(metadata: Sidecar) -> Stated:
    """Parse the metadata. Line 1 is "tokenizer|bytes a token" or only the tokenizer, and line 2 is the token count."""
    text = metadata.read(0, min(metadata.size, _LONGEST_METADATA)).decode(errors="replace")
    if not (found := re.match(r"[^\n]*?(?:\|([24]))?\r?\n(\d+)\s", f"{text}\n")):
        raise UnsupportedSourceError(f"{metadata.url} is cut short, or is not datatrove's metadata. Copy it again.")
    return Stated(metadata.url, np.dtype(f"<u{found[1]}") if found[1] else None, int(found[2]))


def loss_mask_beside(url: str, tokens: int, retrier: Retrier) -> Location | None:
    """Locate datatrove's loss mask, which has a byte for each token. The file is empty if no mask was written."""
    with sidecar(url, ".ds", ".ds.loss", retrier) as mask:
        if mask and mask.size not in (0, tokens):
            raise UnsupportedSourceError(f"{mask.url} has {mask.size:,} values for {tokens:,} tokens. Copy it again.")
        return Location(mask.url) if mask and mask.size else None
