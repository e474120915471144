"""Finds the offset and the dtype of the tokens in a file."""

import io
import struct
from typing import Any

import numpy as np

from resumable.errors import OptionError, UnsupportedSourceError
from resumable.sources.tokens.indexes import MEGATRON_MAGIC, Stated, loss_mask_beside, stated_beside
from resumable.sources.tokens.token_file import TokenFile
from resumable.state.fingerprints import bytes_digest
from resumable.storage.files import Location
from resumable.storage.retry import Retrier

HEAD_BYTES = 1 << 14
LARGEST_LIKELY_TOKEN = 1 << 22  # the largest vocabularies have about a million
LEAST_TOKENS_TO_JUDGE = 32
ZEROS_BETWEEN = "a 0, or nearly that, at every other place"

_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by their magic number: GPT-2's shards, and Llama 3's
_UNPACK = "is compressed with {}. Unpack it first."
# The error message for a file that begins with these bytes.
_OTHER_FORMATS = {
    MEGATRON_MAGIC: "is Megatron's index, and contains no tokens. Pass the .bin file beside it.",
    b"\x1f\x8b\x08": _UNPACK.format("gzip"),
    b"\x28\xb5\x2f\xfd": _UNPACK.format("zstd"),
    b"\xfd7zXZ\0": _UNPACK.format("xz"),
    b"\x04\x22\x4d\x18": _UNPACK.format("lz4"),
    **{b"BZh%d1AY" % level: _UNPACK.format("bzip2") for level in range(1, 10)},
    b"PK\x03\x04": "is a zip archive, as np.savez and torch.save write. Save its tokens with np.save.",
    b"version https://git-lfs": "is a git-lfs pointer. Fetch the file with `git lfs pull`.",
    b"PAR1": "is a Parquet file. Read it with datasets.load_dataset.",
    b"ARROW1": "is an Arrow file. Read it with datasets.load_dataset.",
    b"\x89HDF": "is an HDF5 file. Save its tokens with np.save.",
    **dict.fromkeys([b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"], "is a web page. Download the file again."),
}


def inspect_file(location: Location, dtype: np.dtype[Any] | None, retrier: Retrier) -> TokenFile:
    """Describe a token file. Raises if its first bytes, the files beside it and `dtype` do not agree."""
    url = location.url
    stored_url = location.on_hub.url if location.on_hub else location.url
    file, size = location.open(retrier, limit=HEAD_BYTES)
    with file:
        head = file.read(HEAD_BYTES)
    for magic, remedy in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UnsupportedSourceError(f"{url} {remedy}")
    header = _npy(url, head) or _llmc(url, head)
    statements = [header] if header else list(stated_beside(stored_url, retrier))
    token_type = _type_of_tokens(url, size, statements, dtype)
    offset = header.offset if header else 0
    tokens, rest = divmod(size - offset, token_type.itemsize)
    for stated in statements:
        if stated.tokens is not None and (rest or tokens != stated.tokens):
            raise OptionError(
                f"{url} has {size:,} bytes, which does not fit the {stated.tokens:,} tokens of type {token_type} that "
                f"{'it' if stated.where == url else stated.where} states. Check dtype=, or copy it again."
            )
    if rest:
        raise OptionError(
            f"{url} has {size:,} bytes, which does not fit tokens of type {token_type}. Check dtype=, or copy it again."
        )
    sample = np.frombuffer(head[offset:], token_type, max(0, len(head) - offset) // token_type.itemsize)
    index = next((statement for statement in statements if statement.documents is not None), Stated(url, None, None))
    extras = index.loose_sequences, index.doubt, None if header else loss_mask_beside(stored_url, tokens, retrier)
    doubt = None if statements else _doubt(sample)
    return TokenFile(location, token_type, offset, tokens, bytes_digest(head, size), doubt, index.documents, *extras)


def _type_of_tokens(url: str, size: int, statements: list[Stated], dtype: np.dtype[Any] | None) -> np.dtype[Any]:
    stated = next((statement for statement in statements if statement.dtype is not None), None)
    token_type = stated.dtype if stated else dtype
    if token_type is None:
        widths = [
            size / statement.tokens if statement.tokens else 2
            for statement in statements
            if statement.tokens or not size
        ]
        token_type = np.dtype(f"<u{widths[0]:.0f}") if widths and widths[0] in (2, 4) else None
    if token_type is None:
        raise OptionError(f'{url} has no header that gives the type of its tokens. Pass it, as in dtype="uint16".')
    if token_type.kind not in "iu":
        raise UnsupportedSourceError(
            f"{url} contains values of type {token_type}, which are no tokens. Save them as integers."
        )
    if stated and dtype is not None and token_type.newbyteorder("=") != dtype.newbyteorder("="):
        raise OptionError(
            f"{stated.where} states that its tokens are {token_type}, and dtype= says {dtype}. Leave dtype= out."
        )
    return token_type


def _doubt(sample: np.ndarray) -> str | None:
    if len(sample) and not 0 <= sample.min() <= sample.max() < LARGEST_LIKELY_TOKEN:
        return f"ids from {sample.min():,} to {sample.max():,}"
    if len(sample) >= LEAST_TOKENS_TO_JUDGE and sample[::2].any():
        # The high half of a wider id is 0, or just above it in a vocabulary of over 65,536.
        highs_are_small = sample[1::2].max() < 16 and np.median(sample[::2]) >= 16 and not sample[1::2].all()
        if highs_are_small or not sample[1::2].any():
            return ZEROS_BETWEEN
    return None


def _npy(url: str, head: bytes) -> Stated | None:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    file = io.BytesIO(head)
    try:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(file)
    except ValueError as error:
        raise UnsupportedSourceError(
            f"The header of {url} is cut short or damaged ({error}). Copy it again."
        ) from error
    if by_column and sum(size > 1 for size in shape) > 1:
        raise UnsupportedSourceError(f"{url} is stored by column. Save np.ascontiguousarray of it.")
    return Stated(url, dtype, int(np.prod(shape)), file.tell())


def _llmc(url: str, head: bytes) -> Stated | None:
    magic, _, tokens = struct.unpack_from("<3i", head.ljust(12))
    if magic not in _LLMC_TYPES:
        return None
    if len(head) < _LLMC_HEADER_BYTES:
        raise UnsupportedSourceError(f"The header of {url} is cut short. Copy it again.")
    return Stated(url, np.dtype(_LLMC_TYPES[magic]), tokens, _LLMC_HEADER_BYTES)
