"""Which contents each file on the Hub had, so that a resume notices a commit that has changed one."""

from collections.abc import Mapping

import xxhash

NAME_BYTES = 5
BLOB_BYTES = 3


def packed(blobs: Mapping[str, str]) -> bytes:
    return b"".join(sorted(_hash(name, NAME_BYTES) + _hash(blob, BLOB_BYTES) for name, blob in blobs.items()))


def changed_file(saved: bytes, blobs: Mapping[str, str]) -> str | None:
    """Return the name of a file whose contents differ from those in the state, if there is one."""
    starts = range(0, len(saved), NAME_BYTES + BLOB_BYTES)
    known = {saved[at : at + NAME_BYTES]: saved[at + NAME_BYTES : at + NAME_BYTES + BLOB_BYTES] for at in starts}
    for name, blob in blobs.items():
        if known.get(_hash(name, NAME_BYTES)) not in (None, _hash(blob, BLOB_BYTES)):
            return name
    return None


def _hash(text: str, size: int) -> bytes:
    return xxhash.xxh3_64_digest(text.encode())[:size]
