"""The shards of a WebDataset. webdataset's own code groups their members into samples."""

import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlparse

import xxhash

from resumable.errors import ResumableError
from resumable.sources.names import ShardName
from resumable.state.fingerprints import short
from resumable.storage.files import Location
from resumable.storage.retry import Retrier, is_transient
from resumable.storage.tar import contents, regular_members
from resumable.streams.shards.shard import Chunk, Request, Shard

# Part of the state format: a chunk ends at whichever comes first.
CHUNK_ROWS = 64
CHUNK_BYTES = 1 << 20

_METADATA = re.compile(r"__[^/]*__($|/)")

Stage = Callable[[Any], Iterator[Any]]


class TarOptions(NamedTuple):
    """How the pipeline turns a URL into samples."""

    open_files: Stage | None  # its own opener and tar reader, if it has a download cache
    stream_files: Stage  # the same, for what `Location` cannot open, such as "pipe:" URLs
    group: Stage
    handler: Callable[[Exception], bool]
    select_files: Callable[[str], bool] | None
    rename_files: Callable[[str], str] | None


class WebShard(Shard):
    def __init__(self, url: str, name: ShardName, options: TarOptions, retry_timeout: float) -> None:
        self.name, self.recorded_name, _ = name
        self.file = url, ""
        self._url = url
        self._options = options
        self._retry_timeout = retry_timeout
        parts = urlparse(url)
        self._local_path = parts.path if parts.scheme in ("", "file") else None
        self._location = None
        if not options.open_files and (self._local_path or parts.scheme in ("http", "https")):
            self._location = Location(self._local_path or url)
            self.url = "" if self._local_path else url
            self.reads_ahead = bool(self.url) and not (options.select_files or options.rename_files)

    def identity(self) -> Any:
        return self.recorded_name

    def read(self, request: Request) -> Iterator[Chunk]:
        files = _Files(self, request.offset)
        rows: list[Any] = []
        row = request.row if request.offset else 0
        offset = request.offset
        for sample in self._options.group(files):
            rows.append(sample)
            if len(rows) == CHUNK_ROWS or files.bytes >= CHUNK_BYTES:
                yield Chunk(rows, row, files.take_digest(), offset)
                row += len(rows)
                rows = []
                offset = files.offset
        yield Chunk(rows, row, files.take_digest(), offset)

    def files_from(self, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each member as webdataset describes it, and its byte offset. That is 0 where a resume cannot seek."""
        options = self._options
        if not self._location:
            files = (options.open_files or options.stream_files)(iter([{"url": self._url}]))
            yield from ((file, 0) for file in files if file)
            return
        try:
            yield from self._members(self._location, offset)
        except Exception as error:
            if is_transient(error) or isinstance(error, ResumableError) or not options.handler(error):
                raise

    def _members(self, location: Location, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
        options = self._options
        source = {"__url__": self._url, "__local_path__": self._local_path}
        with location.open(Retrier(self._retry_timeout), from_start=not offset)[0] as file:
            file.seek(offset)
            with tarfile.open(fileobj=file, mode="r:" if offset else "r:*") as archive:
                can_seek = archive.fileobj is file
                for member in regular_members(archive):
                    if _METADATA.match(member.name):
                        continue
                    name = options.rename_files(member.name) if options.rename_files else member.name
                    if not options.select_files or options.select_files(name):
                        described = {"fname": name, "data": contents(archive, member), **source}
                        yield described, member.offset if can_seek else 0


class _Files:
    """Yields a tar's members. webdataset emits a sample when it reads the next one's first member, at `offset`."""

    def __init__(self, shard: WebShard, offset: int) -> None:
        self._files = shard.files_from(offset)
        self._hasher = xxhash.xxh3_64()
        self.offset = 0
        self.bytes = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for file, offset in self._files:
            self.offset = offset
            yield file
            self._hasher.update(file["data"])
            self.bytes += len(file["data"])

    def take_digest(self) -> int:
        digest = short(self._hasher)
        self._hasher.reset()
        self.bytes = 0
        return digest
