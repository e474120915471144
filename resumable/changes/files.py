"""Matching a source's files with those that a state knows."""

from collections import defaultdict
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


def match(old: FileTable, leaf: ShardList) -> Matched:
    """Old files keep their numbers, and new ones follow them."""
    if not old.ids and not leaf.table.ids:
        return Matched(old, old)
    files = file_tables.files_of([entry.shard for entry in leaf.entries]) or []
    ids, width = file_tables.ids_in(old), file_tables.id_width(old)
    root = file_tables.common_root([path for path, _ in files])
    new_ids = ids_below(root, files, width)
    number_of = {each: number for number, each in enumerate(ids)}
    numbers = _numbers_under_old_root(files, number_of, old.root, width)
    returning = {ids[number]: number for number in set(old.removed) - set(numbers.values())}
    numbers |= {
        place: returning[each] for place, each in enumerate(new_ids) if each in returning and place not in numbers
    }
    sizes = leaf.table.sizes
    for place, number in numbers.items():
        ids[number] = new_ids[place]
        if leaf.counted and old.sizes[number] != sizes[place]:
            raise StateMismatchError(
                f"Shard {leaf.entries[place].shard.name!r} has {sizes[place]} rows, and had {old.sizes[number]} when "
                'the state was saved. Give new data a new name, or pass on_change="restart".'
            )
    added = [place for place in range(len(files)) if place not in numbers]
    before = old._replace(ids=b"".join(ids), root=file_tables.root_hash(root))
    after = FileTable(
        old.files + len(added),
        before.ids + b"".join(new_ids[place] for place in added),
        before.root,
        (*old.sizes, *(sizes[place] for place in added))
        if len(old.sizes) == old.files and sizes
        else old.sizes * (not added),
        tuple(sorted(set(range(old.files)) - set(numbers.values()))),
        (*old.earlier_counts, old.files) if added and leaf.interleaves_files else old.earlier_counts,
    )
    return Matched(before, after)


def _numbers_under_old_root(
    files: list[File], number_of: dict[bytes, int], old_root: int, width: int
) -> dict[int, int]:
    """By each file's place, its old number. New files may lie outside the old root, and all may have moved."""
    below: dict[str, list[int]] = defaultdict(list)
    for place, (path, _) in enumerate(files):
        for end in [0, *(at + 1 for at, character in enumerate(path) if character == "/")]:
            below[path[:end]].append(place)
    found: list[dict[int, int]] = [{}, {}]
    for root, places in below.items():
        ids = ids_below(root, [files[place] for place in places], width)
        numbers = {place: number_of[each] for place, each in zip(places, ids, strict=True) if each in number_of}
        if numbers and file_tables.root_hash(root) == old_root:
            return numbers
        found.append(numbers)
    best, second, *_ = sorted(found, key=len, reverse=True)
    if second and set(best.values()) & set(second.values()):
        raise StateMismatchError(
            "The files have moved, and several folders now hold files with their names. Resume once from the new "
            "place, and add the other files after that."
        )
    return best
