"""Matching a source's files with those that a state knows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from resumable.errors import StateMismatchError
from resumable.state.layout import FileTable
from resumable.streams.shards import file_tables
from resumable.streams.shards.file_tables import File, ids_below
from resumable.streams.shards.shard_list import ShardList


class Matched(NamedTuple):
    before: FileTable  # the old table, with ids by which the present files are found
    after: FileTable

    @property
    def added(self) -> int:
        return self.after.files - self.before.files + len(set(self.before.removed) - set(self.after.removed))

    @property
    def removed(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.after.removed) - set(self.before.removed)))


def match(old: FileTable, shards: ShardList) -> Matched:
    """Match the current files with a saved table. Old files keep their numbers, and new files are appended."""
    if not old.ids and not shards.table.ids:
        return Matched(old, old)
    files = file_tables.files_of([entry.shard for entry in shards.entries]) or []
    root = file_tables.common_root([path for path, _ in files])
    ids = file_tables.distinct_ids(root, files, file_tables.id_width(old))
    numbers = _old_numbers(old, files, root)
    sizes = shards.table.sizes
    for place, number in numbers.items():
        if shards.counted and old.sizes[number] != sizes[place]:
            raise StateMismatchError(
                f"Shard {shards.entries[place].shard.name!r} has {sizes[place]} rows, and had {old.sizes[number]} when "
                'the state was saved. Give new data a new name, or pass on_change="restart".'
            )
    # The name of an absent file is not known, so its id cannot be lengthened. Zeros stand for the unknown bytes.
    width = len(ids[0]) if ids else file_tables.id_width(old)
    old_ids = [file_id.ljust(width, b"\0") for file_id in file_tables.ids_in(old)]
    for place, number in numbers.items():
        old_ids[number] = ids[place]
    before = old._replace(ids=b"".join(old_ids), root=file_tables.root_hash(root))
    added = [place for place in range(len(files)) if place not in numbers]
    if added:
        has_sizes = sizes and len(old.sizes) == old.files
        sizes = (*old.sizes, *(sizes[place] for place in added)) if has_sizes else ()
    after = before._replace(
        files=old.files + len(added),
        ids=before.ids + b"".join(ids[place] for place in added),
        sizes=sizes if added else old.sizes,
        removed=tuple(sorted(set(range(old.files)) - set(numbers.values()))),
    )
    return Matched(before, shards.regrouped(before, after))


def overlap(tables: Sequence[FileTable], lists: Sequence[ShardList]) -> bool:
    """Whether these lists of shards contain any of the tables' files. Shards that are no files always count as such."""
    for table, shards in zip(tables, lists, strict=True):
        files = file_tables.files_of([entry.shard for entry in shards.entries]) or []
        if not table.ids or _old_numbers(table, files, file_tables.common_root([path for path, _ in files])):
            return True
    return False


def _old_numbers(old: FileTable, files: list[File], root: str) -> dict[int, int]:
    """Map the index of each current file that the saved table knows to its number in that table."""
    ids = file_tables.ids_in(old)
    width = file_tables.id_width(old)
    number_of = {file_id: number for number, file_id in enumerate(ids)}
    numbers = _numbers_under_old_root(files, number_of, old.root, width)
    # A file that returns has the id that it had when it left, which may be a shorter one.
    away = {ids[number].rstrip(b"\0"): number for number in set(old.removed) - set(numbers.values())}
    lengths = sorted({len(short_id) for short_id in away}, reverse=True)
    for place, current_id in enumerate(ids_below(root, files, width) if away else ()):
        known = next((current_id[:length] for length in lengths if current_id[:length] in away), None)
        if known is not None and place not in numbers:
            numbers[place] = away[known]
    found = [ids[number] for number in numbers.values()]
    file_tables.require_distinct(found, found)
    return numbers


def _numbers_under_old_root(
    files: list[File], number_of: dict[bytes, int], old_root: int, width: int
) -> dict[int, int]:
    """Map each file's index to its old number. New files may be outside the old root, and all may have moved."""
    below: dict[str, list[int]] = defaultdict(list)
    for place, (path, _) in enumerate(files):
        for end in [0, *(at + 1 for at, character in enumerate(path) if character == "/")]:
            below[path[:end]].append(place)
    found: list[dict[int, int]] = [{}, {}]
    for root, places in below.items():
        ids = ids_below(root, [files[place] for place in places], width)
        numbers = {
            place: number_of[file_id] for place, file_id in zip(places, ids, strict=True) if file_id in number_of
        }
        if numbers and file_tables.root_hash(root) == old_root:
            return numbers
        found.append(numbers)
    best, second, *_ = sorted(found, key=len, reverse=True)
    if second and set(best.values()) & set(second.values()):
        raise StateMismatchError(
            "The files have moved, and several folders now contain files with their names. Resume once from the new "
            "place, and add the other files after that."
        )
    return best
