"""Ids for files. They follow the names below a root folder, so they survive a move and any order of listing."""

import os
from collections import Counter
from collections.abc import Collection, Sequence

import xxhash

from resumable.errors import StateMismatchError, UnsupportedSourceError
from resumable.state.fingerprints import bytes_digest
from resumable.state.layout import FileTable
from resumable.streams.shards.shard import Shard

# With these, a new file is mistaken for a removed one less than once in a million changes that add a million files.
SHORT_ID_BYTES = 6
LONG_ID_BYTES = 8
MOST_SHORT_IDS = 256

File = tuple[str, str]


def without_query(location: str) -> str:
    """Remove a URL's query, which changes each time that the URL is signed."""
    return location.partition("?")[0] if "://" in location else location


def common_root(paths: Sequence[str]) -> str:
    prefix = os.path.commonprefix(paths)  # noqa: RUF071 (commonpath mangles URLs)
    return prefix[: prefix.rfind("/") + 1]


def root_hash(root: str) -> int:
    return bytes_digest(root.encode("utf-8", "backslashreplace"))


def files_of(shards: Sequence[Shard]) -> list[File] | None:
    files = [shard.file for shard in shards if shard.file]
    if len(files) < len(shards):
        return None
    return [(without_query(file[0]), file[1]) if "?" in file[0] else file for file in files]


def ids_below(root: str, files: Sequence[File], width: int) -> list[bytes]:
    """Derive an id for each file from its path below `root`. A file that is listed twice gets two ids."""
    listed: dict[File, int] = {}
    ids = []
    start = len(root)
    for file in files:
        before = listed[file] = listed.get(file, -1) + 1
        name = f"{file[0][start:]}\n{file[1]}\n{before}"
        ids.append(xxhash.xxh3_64_digest(name.encode("utf-8", "backslashreplace"))[:width])
    return ids


def distinct_ids(root: str, files: Sequence[File], least_width: int = SHORT_ID_BYTES) -> list[bytes]:
    """Return unique ids that are long enough for this number of files."""
    ids = ids_below(root, files, LONG_ID_BYTES)
    if len(set(ids)) < len(ids):
        raise UnsupportedSourceError(f"Two file names below {root} have the same hash. Rename any one that was added.")
    if least_width > SHORT_ID_BYTES or len(files) > MOST_SHORT_IDS:
        return ids
    short = [file_id[:SHORT_ID_BYTES] for file_id in ids]
    return short if len(set(short)) == len(short) else ids


def ids_in(table: FileTable) -> list[bytes]:
    width = id_width(table)
    return [table.ids[start : start + width] for start in range(0, len(table.ids), width)]


def id_width(table: FileTable) -> int:
    return len(table.ids) // table.files if table.ids else SHORT_ID_BYTES


def table_of(shards: Sequence[Shard], counted: bool) -> FileTable:
    files = files_of(shards)
    if not files:
        return FileTable(len(shards))
    root = common_root([path for path, _ in files])
    ids = distinct_ids(root, files)
    sizes = tuple(shard.count() for shard in shards) if counted else ()
    return FileTable(len(files), b"".join(ids), root_hash(root), sizes)


def places_in(table: FileTable, shards: Sequence[Shard]) -> list[int | None]:
    """Map each file of a table to its index among these shards."""
    if not table.ids:
        return list(range(len(shards)))
    files = files_of(shards) or []
    ids = ids_below(common_root([path for path, _ in files]), files, id_width(table))
    place_of = {file_id: place for place, file_id in enumerate(ids)}
    require_distinct(ids, ids_in(table))
    removed = set(table.removed)
    return [None if file in removed else place_of.get(file_id) for file, file_id in enumerate(ids_in(table))]


def require_distinct(ids: Sequence[bytes], known: Collection[bytes]) -> None:
    """Raise if two files share an id that a state refers to, because that reference is ambiguous."""
    shared = {file_id for file_id, files in Counter(ids).items() if files > 1}
    if shared and shared.intersection(known):
        raise StateMismatchError(
            "Two files have the same id in this state, whose ids are short. Resume once with the old files under "
            'on_change="continue" and another number of lanes, which lengthens the ids, and add the files after that.'
        )
