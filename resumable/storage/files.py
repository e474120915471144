"""Where a file is, local or remote, and how large."""

import concurrent.futures
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, cast

from fsspec.compression import compr

from resumable.storage.hub import Commits, HubFile
from resumable.storage.local import LocalFile
from resumable.storage.remote import Identity, RemoteFile, UnknownSizeError
from resumable.storage.retry import Retrier, is_transient
from resumable.storage.stores import file_system

MOST_SIZES_ASKED = 256
SIZES_AT_ONCE = 32
LOCAL_BUFFER = 1 << 16


@dataclass(frozen=True)
class Location:
    """A path or URL, and the options of its file system."""

    url: str
    options: Mapping[str, Any] | None = None
    compression: str | None = None  # its name in fsspec
    on_hub: HubFile | None = None
    identity: Identity = field(default_factory=Identity, compare=False)  # of a remote one, as this process first met it

    @property
    def remote(self) -> bool:
        return "://" in self.url and not self.url.startswith("file://")

    def open(self, retrier: Retrier, limit: int | None = None, from_start: bool = False) -> tuple[IO[bytes], int]:
        """Open the stored file without decompressing it. Return the file and its size.

        Args:
            retrier: For the requests to a remote store.
            limit: It does not read ahead past this byte.
            from_start: Whether it is about to be read from its first byte on.
        """
        if self.remote:
            url = self.on_hub.url if self.on_hub else self.url
            remote = RemoteFile(url, self.options, retrier, from_start, self.identity)
            remote.limit = remote.size if limit is None else limit
            return cast(IO[bytes], remote), remote.size
        local = LocalFile(self.url.removeprefix("file://"))
        return io.BufferedReader(local, LOCAL_BUFFER), local.size

    def pinned(self, commits: Commits) -> "Location":
        """For a file on the Hub, return its location at the branch's current commit."""
        on_hub = commits.file(self.url, self.options)
        return replace(self, on_hub=on_hub) if on_hub else self

    def version(self, retrier: Retrier) -> str | None:
        """Return the file's version. Raises if the file has been replaced since this process first opened it."""
        RemoteFile(self.url, self.options, retrier, identity=self.identity).close()
        return self.identity.version and f"{self.identity.size} {self.identity.version}"

    def decompressed(self, file: IO[bytes]) -> IO[bytes]:
        """Return a reader of the decompressed contents. Closing it leaves `file` open."""
        if not self.compression:
            return file
        # Not every codec's reader can read lines.
        return io.BufferedReader(compr[self.compression](_Lent(file), mode="rb"), LOCAL_BUFFER)


class _Lent(io.RawIOBase):
    """Protects a file from a decompressor, which closes its input when it is garbage collected."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read = file.read  # type: ignore[method-assign]
        self.seek = file.seek  # type: ignore[method-assign]
        self.tell = file.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def listed_sizes(locations: Sequence[Location], retrier: Retrier) -> list[int] | None:
    """Return the files' sizes, or None if that would need reading them. Over HTTP, only a few files are queried."""
    asked = [location for location in locations if location.url.startswith(("http://", "https://"))]
    if len(asked) > MOST_SIZES_ASKED:
        return None
    sizes: dict[str, int] = {}

    def size(location: Location) -> int:
        folder = location.url.rpartition("/")[0]
        if not location.remote:
            return os.path.getsize(location.url.removeprefix("file://"))
        if location.url not in sizes:
            system, path = file_system(folder, location.options)
            entries = retrier.call(partial(system.ls, path, detail=True), folder)
            sizes.update({f"{folder}/{entry['name'].rpartition('/')[2]}": entry["size"] for entry in entries})
        return sizes[location.url]

    try:
        with concurrent.futures.ThreadPoolExecutor(SIZES_AT_ONCE) as threads:
            sizes.update(threads.map(lambda location: (location.url, location.open(retrier)[1]), asked))
        return [int(size(location)) for location in locations]
    except (OSError, NotImplementedError, UnknownSizeError, KeyError, TypeError) as error:
        if is_transient(error):
            raise
        return None  # a store may allow reading and not listing, and a missing file is reported when it is reached
    finally:
        retrier.warn()
