"""One file of tokens, once it has been inspected."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from resumable.errors import ResumableError, replaced
from resumable.storage.files import Location
from resumable.storage.retry import Retrier


class TokenFile(NamedTuple):
    location: Location
    dtype: np.dtype[Any]
    offset: int  # of the first token, in bytes
    tokens: int
    digest: int  # of its size and first bytes
    doubt: str | None = None  # why its first tokens do not look like a vocabulary's
    documents: int | None = None  # None unless an index lies beside it
    loose_sequences: int = 0  # see `Stated`
    index_doubt: str | None = None
    loss_mask: Location | None = None

    @property
    def stored_url(self) -> str:
        """The URL beside which its index and its mask lie."""
        return self.location.on_hub.url if self.location.on_hub else self.location.url

    @contextmanager
    def opened(self, retrier: Retrier) -> Iterator["OpenTokens"]:
        with ExitStack() as files:
            tokens, size = self.location.open(retrier, limit=0)
            files.enter_context(tokens)
            if size != self.offset + self.tokens * self.dtype.itemsize:
                raise replaced(self.location.url)
            mask = files.enter_context(self.loss_mask.open(retrier, limit=0)[0]) if self.loss_mask else None
            yield OpenTokens(self, tokens, mask)

    def without_extras(self) -> "TokenFile":
        """Return the same file without its loose sequences and its loss mask: see `reads_whole_indexes`."""
        return self._replace(loose_sequences=0, loss_mask=None)


class OpenTokens(NamedTuple):
    file: TokenFile
    tokens: IO[bytes]
    mask: IO[bytes] | None

    def read(self, start: int, count: int) -> bytes:
        width = self.file.dtype.itemsize
        return self._exactly(self.tokens, self.file.offset + start * width, count * width)

    def read_mask(self, start: int, count: int) -> np.ndarray:
        """Whether each of these tokens is trained on."""
        if not self.mask:
            return np.ones(count, bool)
        return np.frombuffer(self._exactly(self.mask, start, count), np.uint8).astype(bool)

    def _exactly(self, opened: IO[bytes], start: int, size: int) -> bytes:
        opened.seek(start)
        if len(data := opened.read(size)) < size:
            raise shortened(self.file)
        return data


def shortened(file: TokenFile) -> ResumableError:
    return ResumableError(f"{file.location.url} has become shorter since it was opened. Restore it, and resume.")
