"""Local token files, which are mapped into memory and shuffled as a whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa

from resumable.order.rng import permute
from resumable.order.windows import Shuffle
from resumable.sources.tokens.shards import TokenRows, TokenShard
from resumable.sources.tokens.token_file import TokenFile, shortened
from resumable.state.fingerprints import bytes_digest
from resumable.state.layout import FileGroup, FileTable
from resumable.streams.reading_list import Files
from resumable.streams.rows.views import Data
from resumable.streams.shards.shard import Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry, ShardList
from resumable.streams.shards.sharded import Sharded

# All are part of the state format.
GROUP_SHUFFLE = Shuffle(buffer=64, seed=0, open_shards=16, strict=True)
PLACES_AT_ONCE = 4096
PLACES_A_SAMPLE = 16  # a chunk's digest covers the tokens of one row in this many

MOST_MAPPED = 2048  # for one source; a process may have about 65,000 mappings


class MappedRows(TokenRows):
    """Reads rows from pairs of a file's number and a row's number in it."""

    def __init__(self, files: Sequence[TokenFile], length: int) -> None:
        self._files = files
        self._length = length
        self._one_dtype = len({file.dtype for file in files}) == 1
        self._mapped = lru_cache(MOST_MAPPED)(lambda number: mapped_tokens(files[number]).data)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedRows, (self._files, self._length)

    def __copy__(self) -> Self:
        return self  # all lanes share its mappings

    def views(self, pairs: np.ndarray) -> list[memoryview]:
        mapped = self._mapped
        length = self._length
        files, numbers = pairs.T.tolist()
        return [mapped(file)[row * length : (row + 1) * length] for file, row in zip(files, numbers, strict=True)]

    def matrix(self, data: Data, index: np.ndarray) -> np.ndarray:
        rows = self.views(data.take(index, axis=0))
        if not self._one_dtype:
            return np.array(rows, np.int64)
        # Joining views of memory is the quickest copy.
        return np.frombuffer(b"".join(rows), self._files[0].dtype).astype(np.int64).reshape(-1, self._length)


def mapped_tokens(file: TokenFile) -> np.ndarray:
    """Map a file's tokens into memory. Arrow's mapping needs no open descriptor, so any number can be mapped."""
    with pa.memory_map(file.location.url.removeprefix("file://")) as opened:
        memory = opened.read_buffer()
    if len(memory) < file.offset + file.tokens * file.dtype.itemsize:
        raise shortened(file)
    return np.frombuffer(memory, file.dtype, file.tokens, file.offset)


class _Places(Shard):
    """The places in the epoch's order of some files' rows. Only the rows of the `wanted` files are yielded."""

    name = "token files"
    seekable = True
    order = 0  # it takes the place of the shard's number in the key, so a group that is split keeps its order

    def __init__(self, entries: Sequence[Entry], wanted: Sequence[bool], seed: int | None, rows: MappedRows) -> None:
        self._starts = np.cumsum([0, *(entry.shard.count() for entry in entries)])
        self.rows = int(self._starts[-1])
        self._seed = seed
        self._mapped = rows
        self._wanted = np.array(wanted, bool)
        self._files = np.array([getattr(entry.shard, "number", 0) for entry in entries])
        self._numbers = np.array([entry.number for entry in entries])

    def read(self, request: Request) -> Iterator[Chunk]:
        for start in range(request.row - request.row % PLACES_AT_ONCE, self.count(), PLACES_AT_ONCE):
            places = np.arange(start, min(start + PLACES_AT_ONCE, self.count()))
            if self._seed is not None:
                places = permute(places, self.count(), (self._seed, *request.key[:-1], self.order))
            files = np.searchsorted(self._starts, places, side="right") - 1
            rows = places - self._starts[files]
            pairs = np.column_stack([self._files[files], rows])
            shards = self._numbers[files]
            digest = self._digest(pairs) if request.rules.digests_cover_more and self._wanted.all() else 0
            yield Chunk(pairs, start, digest, origin_rows=rows, origin_shards=shards, present=self._wanted[files])

    def _digest(self, pairs: np.ndarray) -> int:
        step = max(1, len(pairs) * PLACES_A_SAMPLE // PLACES_AT_ONCE)
        return bytes_digest(b"".join(self._mapped.views(pairs[::step])))


@dataclass
class MappedFiles(Sharded):
    """The plan over memory-mapped files. A lane reads ranges of one permutation for each *group* of files.

    At an epoch's start all files are in one group. Files that are added together form another. Files that are removed
    together are split off their group with its unread ranges, so that they can continue there if they return.
    """

    seed: int | None = None  # None leaves the rows in their order
    rows: MappedRows = field(kw_only=True)

    def outline(self) -> list[Any]:
        return ["token files", self.seed, cast(TokenShard, self.entries[0].shard).length]

    def regrouped(self, before: FileTable, after: FileTable) -> FileTable:
        groups = _groups(before, before.files)
        absent = set(after.removed)
        was_absent = set(before.removed)
        for number, files in enumerate(_members(groups)):
            moved = tuple(file for file in files if (file in absent) != (file in was_absent))
            if 0 < len(moved) < len(files) and (moved[0] in absent or groups[number].own):
                staying = tuple(file for file in groups[number].own if file not in moved)
                groups.append(groups[number]._replace(own=moved, parent=number))
                groups[number] = groups[number]._replace(own=staying)
        if after.files > before.files:
            groups.append(FileGroup(before.files, after.files))
        return after if after == before else after._replace(groups=tuple(groups))

    def reorders(self, before: FileTable, after: FileTable) -> bool:
        absent = set(after.removed)
        was_absent = set(before.removed)
        if absent - was_absent:
            return True
        # Absent files that have no group of their own change the rows of another when they return.
        groups = _members(_groups(after, after.files))
        return any(0 < len(was_absent.intersection(files)) < len(files) for files in groups if was_absent != absent)

    def _reordered(self, files: Files) -> ShardList:
        entries = super()._reordered(files).entries
        absent = set(files.absent)
        table = files.table if files.groups is None else files.table._replace(groups=files.table.groups[: files.groups])
        groups = _groups(table, files.size)
        idle = []
        shards: list[_Places] = []
        for number, (group, members) in enumerate(zip(groups, _members(groups), strict=True)):
            wanted = set(members) - absent
            span = range(group.start, group.stop)
            shards.append(
                _Places(entries[group.start : group.stop], [file in wanted for file in span], self.seed, self.rows)
            )
            shards[-1].inherits = group.parent
            shards[-1].order = number if group.parent is None else shards[group.parent].order
            if table.groups and set(members) <= set(table.removed):
                idle.append(number)
        shuffle = GROUP_SHUFFLE if len(groups) > 1 and self.seed is not None else None
        return ShardList(list(map(Entry, shards)), shuffle, saved_table=FileTable(len(groups), removed=tuple(idle)))


def _groups(table: FileTable, files: int) -> list[FileGroup]:
    bounds = [0, *(count for count in table.earlier_counts if count < files), files]
    return list(table.groups) or [FileGroup(start, stop) for start, stop in pairwise(bounds)]


def _members(groups: Sequence[FileGroup]) -> list[Sequence[int]]:
    """Return the files of each group."""
    split_off = {file for group in groups for file in group.own}
    return [group.own or [file for file in range(group.start, group.stop) if file not in split_off] for group in groups]
