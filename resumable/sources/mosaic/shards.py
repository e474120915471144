"""Fetching and reading MDS shards with Mosaic's decoders."""

import copy
import json
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from resumable.errors import OptionError, ResumableError, UnsupportedSourceError
from resumable.order.rng import digest
from resumable.sources.chunked.reader import ChunkFile, Read, local_version, s3_version
from resumable.sources.chunked.source import origin_of
from resumable.storage.files import Location
from resumable.storage.retry import SingleAttempt

# Attributes that live in shared memory or own threads. `__del__` would write to the first.
_SHARED = (
    "_locals_shm",
    "_shared_barrier",
    "_next_epoch",
    "_cache_usage",
    "_shard_states",
    "_cache_filelock",
    "_resume_shm",
    "_iterator",
    "_executor",
    "_event",
)


FASTEST_HASHES = ("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", "blake2b", "md5")


def _is_mosaics(url: str) -> bool:
    """Whether Mosaic has a downloader for it. Any other URL is read through fsspec."""
    from streaming.base.storage.download import DOWNLOADER_MAPPINGS

    return urlsplit(url).scheme in DOWNLOADER_MAPPINGS


class Folder(NamedTuple):
    path: str
    copied: bool  # whether it is the remote of a stream, and so read through the cache even if it is local
    validate_hash: str | None
    timeout: float = 60
    attempts: int = 3


class Downloaders:
    """Caches Mosaic's downloader for each process and folder. Creating its client takes longer than most downloads."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, str], Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Downloaders, ()

    def of(self, folder: Folder) -> Any:
        from streaming.base.storage.download import CloudDownloader

        key = os.getpid(), folder.path
        if key not in self._made:
            with self._lock:
                downloader: Any = self._made.get(key) or CloudDownloader.get(folder.path)
                if folder.path.startswith("s3://") and key not in self._made:
                    downloader._create_s3_client(timeout=folder.timeout)
                self._made[key] = downloader
        return self._made[key]

    def download(self, origin: str, folder: Folder, scratch: Path) -> bytes:
        if not _is_mosaics(origin):
            file, _ = Location(origin).open(SingleAttempt(), from_start=True)
            with file:
                return file.read()
        self.of(folder).download(origin, str(scratch / "download"), folder.timeout)
        return (scratch / "download").read_bytes()

    def s3_version(self, origin: str, folder: Folder) -> str:
        downloader = self.of(folder)
        pays = origin.split("/")[2] in downloader._requester_pays_buckets
        return s3_version(downloader._s3_client, origin, **{"RequestPayer": "requester"} if pays else {})


class MosaicShards:
    def __init__(self, shards: Sequence[Any], folders: Sequence[Folder], subclassed: Any) -> None:
        self._shards = shards
        self._folders = folders
        self._downloaders = Downloaders()
        self._files = []
        self._checked: set[tuple[int, str]] = set()  # local shards, with their versions
        self._run = uuid.uuid4().hex
        self.chunks = []
        self.uses_rng = subclassed is not None
        self._dataset = copy.copy(subclassed)
        if self.uses_rng:
            for name in _SHARED:
                vars(self._dataset).pop(name, None)
            self._dataset._shard_access_times = {}
            self._offsets = subclassed.sample_offset_per_shard.tolist()
        for shard, folder in zip(shards, folders, strict=True):
            if type(shard).__name__ != "MDSReader":
                raise UnsupportedSourceError(f"Only MDS shards are supported, not those of a {type(shard).__name__}.")
            if folder.validate_hash and folder.validate_hash not in shard.hashes:
                raise OptionError(f"The shards have no {folder.validate_hash} hash. Choose from {shard.hashes}.")
            raw = shard.raw_data
            if not shard.samples and raw.bytes > 8 + len(json.dumps(vars(shard), default=str)):  # it is never opened
                raise UnsupportedSourceError(
                    f"The index gives {raw.basename} no samples, but {raw.bytes:,} bytes. Write the index again."
                )
            in_place = not folder.copied and (
                not shard.zip_data or os.path.exists(origin_of(folder.path, raw.basename))
            )
            file = raw if in_place else shard.zip_data or raw
            origin = origin_of(folder.path, file.basename)
            self._files.append(file)
            self.chunks.append(ChunkFile(raw.basename, 0, shard.samples, raw.bytes, origin, in_place, folder.attempts))

    def version(self, chunk: int) -> str:
        origin = self.chunks[chunk].origin
        folder = self._folders[chunk]
        file = self._files[chunk]
        if os.path.exists(origin):
            stored = local_version(origin)
        elif origin.startswith("s3://"):
            stored = self._downloaders.s3_version(origin, folder)
        elif file.hashes:
            stored = ""
        else:  # where nothing tells one version from another, no other run's copy can be trusted
            stored = (not _is_mosaics(origin) and Location(origin).version(SingleAttempt())) or self._run
        return digest([stored, file.bytes, file.hashes, self._algorithm(chunk)])

    def fetch(self, chunk: int, scratch: Path) -> bytes:
        from streaming.base.compression import decompress

        data = self._downloaders.download(self.chunks[chunk].origin, self._folders[chunk], scratch)
        self._check(chunk, data)
        return decompress(self._shards[chunk].compression, data)

    def open(self, chunk: int, path: str) -> Callable[[int], Any]:
        if self.chunks[chunk].in_place and self._algorithm(chunk) and (chunk, local_version(path)) not in self._checked:
            self._check(chunk, Path(path).read_bytes())
            self._checked.add((chunk, local_version(path)))
        return _OpenShard(path, self._shards[chunk]).sample

    def items(self, read: Read) -> Read:
        if not self.uses_rng:
            return read
        dataset = copy.copy(self._dataset)
        dataset.shards = _Indexed(lambda shard: _Indexed(partial(read, int(shard))))
        return lambda chunk, row: dataset[self._offsets[chunk] + row]

    def _algorithm(self, chunk: int) -> str | None:
        from streaming.base.hashing import is_hash

        hashes = self._files[chunk].hashes
        known = (name for name in (*FASTEST_HASHES, *hashes) if name in hashes and is_hash(name))
        return self._folders[chunk].validate_hash or next(known, None)

    def _check(self, chunk: int, data: bytes) -> None:
        from streaming.base.hashing import get_hash

        file = self._files[chunk]
        algorithm = self._algorithm(chunk)
        if len(data) != file.bytes:
            raise OSError(f"it has {len(data)} bytes, and the index says {file.bytes}")
        if algorithm and get_hash(algorithm, data) != file.hashes[algorithm]:
            raise OSError(f"its {algorithm} hash differs from the index's")


class _OpenShard:
    """Keeps a shard's file open, and decodes with Mosaic's reader.

    That reader would reopen the file for each sample.
    """

    def __init__(self, path: str, reader: Any) -> None:
        self._descriptor = -1
        self._descriptor = os.open(path, os.O_RDONLY)
        self._decode = reader.decode_sample
        if (samples := int.from_bytes(self._bytes(0, 4), "little")) != reader.samples:
            raise ValueError(f"it contains {samples} samples, and the index says {reader.samples}")
        self._offsets = np.frombuffer(self._bytes(4, 4 * (reader.samples + 2)), np.uint32).tolist()

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def sample(self, row: int) -> Any:
        return self._decode(self._bytes(self._offsets[row], self._offsets[row + 1]))

    def _bytes(self, start: int, stop: int) -> bytes:
        data = os.pread(self._descriptor, stop - start, start)
        if len(data) < stop - start:
            raise ResumableError("An MDS shard has become shorter while it was open. Restore it, and resume.")
        return data


class _Indexed:
    def __init__(self, get: Callable[[int], Any]) -> None:
        self._get = get

    def __getitem__(self, index: int) -> Any:
        return self._get(index)
