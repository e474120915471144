"""Where the tokens of a file lie, and what type they have."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from resumable.errors import OptionError, UnsupportedSourceError
from resumable.state.fingerprints import bytes_digest
from resumable.storage.files import Location
from resumable.storage.retry import Retrier, status_of

HEAD_BYTES = 1 << 14
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by their magic number: GPT-2's shards, and Llama 3's
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenFile(NamedTuple):
    location: Location
    dtype: np.dtype[Any]
    offset: int  # of the first token, in bytes
    tokens: int
    digest: int  # of its size and first bytes


def _head(location: Location, retrier: Retrier) -> tuple[bytes, int]:
    file, size = location.open(retrier, limit=HEAD_BYTES)
    with file:
        return file.read(HEAD_BYTES), size


def inspect_file(url: str, dtype: np.dtype[Any] | None, retrier: Retrier) -> TokenFile:
    location = Location(url)
    head, size = _head(location, retrier)
    if head.startswith(_MEGATRON_MAGIC):
        raise UnsupportedSourceError(f"{url} is Megatron's index, and holds no tokens. Pass the .bin file beside it.")
    stated = _npy(url, head) or _llmc(head) or _megatron(url, retrier)
    own, offset, tokens = stated or (dtype, 0, None)
    if own is None:
        raise OptionError(f'{url} has no header that gives the type of its tokens. Pass it, as in dtype="uint16".')
    if own.kind not in "iu":
        raise UnsupportedSourceError(f"{url} holds values of type {own}, which are no tokens. Save them as integers.")
    if (size - offset) % own.itemsize or tokens not in (None, (size - offset) // own.itemsize):
        claim = f"tokens of type {own}" if tokens is None else f"the {tokens:,} tokens of type {own} that it states"
        raise OptionError(f"{url} has {size:,} bytes, which does not fit {claim}. Check dtype=, or copy it again.")
    if stated and dtype is not None and own.newbyteorder("=") != dtype.newbyteorder("="):
        raise OptionError(f"{url} states that its tokens are {own}, and dtype= says {dtype}. Leave dtype= out.")
    return TokenFile(location, own, offset, (size - offset) // own.itemsize, bytes_digest(head, size))


Stated = tuple[np.dtype[Any], int, int | None] | None


def _npy(url: str, head: bytes) -> Stated:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    file = io.BytesIO(head)
    first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = read(file)
    if by_column and sum(size > 1 for size in shape) > 1:
        raise UnsupportedSourceError(f"{url} is stored by column. Save np.ascontiguousarray of it.")
    return dtype, file.tell(), int(np.prod(shape))


def _llmc(head: bytes) -> Stated:
    magic, _, tokens = struct.unpack_from("<3i", head.ljust(12))
    return (np.dtype(_LLMC_TYPES[magic]), _LLMC_HEADER_BYTES, tokens) if magic in _LLMC_TYPES else None


def _megatron(url: str, retrier: Retrier) -> Stated:
    path, mark, query = url.partition("?") if "://" in url else (url, "", "")
    if not path.endswith(".bin"):
        return None
    try:
        head, _ = _head(Location(f"{path.removesuffix('.bin')}.idx{mark}{query}"), retrier)
    except (FileNotFoundError, PermissionError) as error:  # a store that may not be listed answers 403
        if status_of(error) not in (None, 403, 404):
            raise
        return None
    if not head.startswith(_MEGATRON_MAGIC):
        return None
    code = head[len(_MEGATRON_MAGIC) + 8]  # after the version
    return np.dtype(_MEGATRON_TYPES.get(code, "f4")), 0, None
