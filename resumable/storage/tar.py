"""Walking the members of a tar archive."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, cast


def regular_members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        if member.isreg():
            yield member


def contents(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    """Read a member's bytes.

    `extractfile` is slow for small members, so it is only used for sparse or truncated ones.
    """
    file: Any = archive.fileobj
    file.seek(member.offset_data)
    if not member.issparse() and len(data := file.read(member.size)) == member.size:
        return cast(bytes, data)
    return cast(IO[bytes], archive.extractfile(member)).read()
