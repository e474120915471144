"""WebDataset tars under `datasets`.

The members are read here to find each example's offset, and the builder joins them.
"""

import io
import os
import tarfile
from collections.abc import Iterator
from typing import Any

import xxhash

from resumable.sources.huggingface.shards import SequentialShard
from resumable.state.fingerprints import short
from resumable.storage.tar import contents, regular_members
from resumable.streams.shards.shard import Chunk, Request

# Part of the state format: a chunk ends at whichever comes first.
CHUNK_ROWS = 64
CHUNK_BYTES = 1 << 20


def is_plain_tar(builder: Any, path: str) -> bool:
    return type(builder).__name__ == "WebDataset" and path.partition("?")[0].endswith(".tar")


class TarShard(SequentialShard):
    def read(self, request: Request) -> Iterator[Chunk]:
        file = self.contents_from(request.offset)
        # From the start it may turn out to be compressed, whatever its name says.
        with tarfile.open(fileobj=file, mode="r:" if request.offset else "r:*") as archive:
            members = _Members(archive, self.stored_size)
            examples = self.leaf.generate_examples_fn(**{**self.arguments(), "tar_iterators": [members]})
            rows: list[Any] = []
            row = request.row if request.offset else 0
            offset = request.offset
            before = request.offset / max(1, self.stored_size)
            for _, example in examples:
                rows.append(example)
                if len(rows) == CHUNK_ROWS or members.bytes >= CHUNK_BYTES:
                    through = self.stored.tell() / self.stored_size
                    yield Chunk(rows, row, members.take_digest(), offset, span=(before, through))
                    row += len(rows)
                    rows = []
                    offset = members.offset if archive.fileobj is file else 0
                    before = through
            yield Chunk(rows, row, members.take_digest(), offset, span=(before, 1.0))


class _Members:
    """Yields a tar's members. The builder emits an example when it reads the next one's first member, at `offset`."""

    def __init__(self, archive: tarfile.TarFile, seed: int) -> None:
        self._archive = archive
        self._hasher = xxhash.xxh3_64(seed=seed)
        self.offset = self.bytes = 0

    def __iter__(self) -> Iterator[tuple[str, io.BytesIO]]:
        for member in regular_members(self._archive):
            if not os.path.basename(member.name).startswith((".", "__")):
                data = contents(self._archive, member)
                self.offset = member.offset
                yield member.name, io.BytesIO(data)
                self._hasher.update(data)
                self.bytes += len(data)

    def take_digest(self) -> int:
        digest = short(self._hasher)
        self.bytes = 0
        self._hasher.reset()
        return digest
