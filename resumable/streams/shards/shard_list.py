"""A list of shards, and which pieces of them each lane reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

from resumable.errors import require
from resumable.order import assignment, rotation, row_groups
from resumable.order.assignment import PIECES_PER_LANE, Piece
from resumable.order.dealing import Dealing
from resumable.order.rng import Key, permutation
from resumable.order.windows import Shuffle
from resumable.state.layout import FileTable
from resumable.storage.files import listed_sizes
from resumable.storage.retry import Retrier
from resumable.streams.context import Context
from resumable.streams.holding.blocks import Stage
from resumable.streams.reading_list import Files, ReadingList
from resumable.streams.shards import file_tables
from resumable.streams.shards.shard import AbsentShard, Shard

VIEWS_KEPT = 4


class Entry(NamedTuple):
    """A shard, the stages that run on its blocks, and its number in the dataset's `ShardNames`."""

    shard: Shard
    stages: tuple[Stage, ...] = ()
    number: int = 0


class _View(NamedTuple):
    files: Files
    buffer: int
    shards: "ShardList"


@dataclass
class ShardList:
    entries: Sequence[Entry]
    shuffle: Shuffle | None = None
    limit: int | None = None  # the most rows to assign, for shards whose sizes are known
    widens: bool = True  # whether short shards make it open more of them
    derives_buffer: bool = False  # whether the shuffle's buffer follows from the sizes of the shards
    number: int = 0  # of its table in its source's layout
    saved_table: FileTable | None = None  # in a view: the table whose order its entries have
    _views: list[_View] = field(default_factory=list, init=False, repr=False)
    _assigned: tuple[object, Sequence[Sequence[Piece]]] | None = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": [], "_assigned": None}

    @cached_property
    def has_endless_shard(self) -> bool:
        return any(entry.shard.maybe_endless for entry in self.entries)

    @cached_property
    def keeps_count(self) -> bool:
        skips = any(entry.shard.skipped is not None for entry in self.entries)
        return not skips and all(stage.keeps_count for entry in self.entries for stage in entry.stages)

    @cached_property
    def seekable(self) -> bool:
        return all(entry.shard.seekable for entry in self.entries)

    @cached_property
    def counted(self) -> bool:
        return self.seekable and all(entry.shard.rows is not None for entry in self.entries)

    @cached_property
    def table(self) -> FileTable:
        return self.saved_table or file_tables.table_of([entry.shard for entry in self.entries], self.counted)

    @cached_property
    def present(self) -> list[int]:
        """The entries whose files are still part of the source. Only they are assigned to lanes."""
        absent = set(self.table.removed)
        return [shard for shard in range(len(self.entries)) if shard not in absent]

    @cached_property
    def total(self) -> int:
        return sum(self.entries[shard].shard.count() for shard in self.present) if self.limit is None else self.limit

    @cached_property
    def _batched_stage(self) -> Stage | None:
        return next((stage for entry in self.entries for stage in entry.stages if stage.batch_rows > 1), None)

    @cached_property
    def _has_only_line_files(self) -> bool:
        return all(entry.shard.splits_by_bytes for entry in self.entries if entry.shard.available)

    @cached_property
    def _has_row_groups(self) -> bool:
        available = (entry.shard for entry in self.entries if entry.shard.available)
        return self.seekable and not self.counted and all(shard.has_row_groups for shard in available)

    @cached_property
    def caveats(self) -> list[str]:
        return [entry.shard.caveat for entry in self.entries if entry.shard.caveat]

    def size_classes(self, retrier: Retrier) -> tuple[int, ...]:
        """Each file's `size_class`, from its store. It is empty if the sizes are unknown or would not help."""
        locations = [entry.shard.location for entry in self.entries if entry.shard.location]
        if self.counted or not len(locations) == len(self.entries) > 1:
            return ()
        return tuple(map(assignment.size_class, listed_sizes(locations, retrier) or ()))

    def with_stages(self, stages: Sequence[Stage]) -> Self:
        return replace(self, entries=[entry._replace(stages=tuple(stages)) for entry in self.entries])

    def regrouped(self, before: FileTable, after: FileTable) -> FileTable:
        """Complete the table `after` for the files that were added or removed since `before`."""
        return after

    def reorders(self, before: FileTable, after: FileTable) -> bool:
        """Whether adding or removing these files changes the order of the rows after a cursor."""
        return False

    def view(self, reading: ReadingList) -> "ShardList":
        """Return this list with its entries in the order of the layout's table."""
        files = reading.files(self.number)
        buffer = reading.buffer()
        for known in self._views:
            if known.files.table is files.table and (known.files[1:], known.buffer) == (files[1:], buffer):
                return known.shards
        shards = self._reordered(files)
        if self.shuffle and self.derives_buffer and buffer != self.shuffle.buffer:
            shards = replace(shards, shuffle=self.shuffle._replace(buffer=buffer))
        self._views = [_View(files, buffer, shards), *self._views[: VIEWS_KEPT - 1]]
        return shards

    def _reordered(self, files: Files) -> "ShardList":
        table = files.table
        if table._replace(root=0) == self.table._replace(root=0) and files.size == table.files and not files.absent:
            return self
        places = file_tables.places_in(table, [entry.shard for entry in self.entries])[: files.size]
        stages = self.entries[0].stages if self.entries else ()
        absent = set(files.absent)
        missed = set(files.missed)
        entries = []
        for number, place in enumerate(places):
            if place is None or number in absent:
                shard = AbsentShard(table.sizes[number] if self.counted else None, self.seekable, number in missed)
                entries.append(Entry(shard, stages))
            else:
                entries.append(self.entries[place])
        return replace(self, entries=entries, saved_table=table)

    def whole(self, shard: int) -> Piece:
        return Piece(shard, 0, self.entries[shard].shard.count()) if self.counted else Piece(shard)

    def pieces_of(self, context: Context) -> tuple[Sequence[Piece], int]:
        """Return a lane's pieces in order, and how many of them are not empty."""
        if (exact := context.reading.own_pieces()) is not None:
            listed = [Piece(0, stop=0)] * exact.assigned
            for place, piece in zip(exact.places, exact.pieces, strict=True):
                listed[place] = piece
            return listed, max(exact.places, default=-1) + 1
        left = context.reading.pieces_to_assign()
        key = (
            context.epoch,
            context.lanes,
            context.path,
            context.consumer.runs,
            context.rules,
            id(left),
            _dealing(context),
            self._splits_by_groups(context),
        )
        if self._assigned is None or self._assigned[0] != (key, left):
            self._assigned = (key, left), self._assign(context) if left is None else self._assign_left(context, left)
        pieces = self._assigned[1][context.assignment]
        if self.shuffle and any(context.repetitions):
            pieces = [pieces[place] for place in permutation(len(pieces), (self.shuffle.seed, *context.key()))]
        return pieces, len(pieces)

    def rotated(self, piece: Piece, pieces: int, place: int, context: Context) -> Piece:
        """Return one of a lane's pieces with its starting point for this epoch. See `order.rotation`."""
        shuffle = self.shuffle
        reading = context.reading
        is_assigned = reading.own_pieces() is None and reading.pieces_to_assign() is None
        if not (shuffle and context.epoch and context.rules.rotates_pieces and is_assigned):
            return piece
        split = self._split(context)
        if piece.parts == 1:
            prepared = piece._replace(split=split, multiple=self.multiple(context, strides=not self.seekable))
        else:
            prepared = piece
        if split != "strides":
            may_enter_group = context.rules.rotates_inside_groups or reading.partial_passes().epochs
            if self._follows_row_groups(context) and not may_enter_group:
                prepared = prepared._replace(turns_at_group=True)
            turn = rotation.turn_in(context.epoch, (shuffle.seed, piece.shard, "turn"))
            return rotation.rotated(prepared, turn) if turn else piece
        # Such a shard has to be read up to the place. So only the first ones move, as far as partial passes have come.
        width = shuffle.width(pieces, 0, seekable=False)
        passes = reading.partial_passes()
        turn = max(passes.rows, passes.epochs * shuffle.buffer) * piece.parts // width if place < width else 0
        if self.has_endless_shard:
            turn %= rotation.MOST_GENERATED_ROWS_PASSED
        return rotation.rotated(prepared, turn) if turn else piece

    def _follows_row_groups(self, context: Context) -> bool:
        return context.reading.layout.follows_row_groups and self._has_row_groups

    def _splits_by_groups(self, context: Context) -> bool:
        """Whether files are split at row groups.

        A mixture's files are split by rows, because its shares need every lane to have as much of each source.
        """
        return self._follows_row_groups(context) and not context.consumer.in_mixture

    def _split(self, context: Context) -> assignment.Split:
        return "rows" if self.seekable else "bytes" if self.splits_by_bytes(context) else "strides"

    def multiple(self, context: Context, strides: bool = False) -> int:
        """Return how many rows must stay together when a shard is split.

        That is one batch of a stage. In a mixture it is one row, so that a small source reaches every lane.
        """
        stage = self._batched_stage
        stage_rows = stage.batch_rows if stage and (stage.drops_short_batch or not context.consumer.in_mixture) else 1
        return max(stage_rows, context.consumer.runs[0] if strides and not context.consumer.in_mixture else 1)

    def splits_by_bytes(self, context: Context) -> bool:
        """Whether files may be split by bytes. A stage that drops short batches would lose rows at each split."""
        drops = context.consumer.runs[1] or bool(self._batched_stage and self._batched_stage.drops_short_batch)
        return context.rules.splits_by_bytes and not drops and self._has_only_line_files

    def _order(self, size: int, context: Context, salt: Key = ()) -> list[int]:
        if not self.shuffle:
            return list(range(size))
        return cast(
            list[int], permutation(size, (self.shuffle.seed, context.epoch, *context.path, "deal", *salt)).tolist()
        )

    def _assign(self, context: Context) -> Sequence[Sequence[Piece]]:
        if (dealing := _dealing(context)) and dealing.lanes == context.lanes:
            bounds = pairwise(dealing.bounds(self.total).tolist())
            return [[Piece(0, start, stop)] if start < stop else [] for start, stop in bounds]
        if self.counted:
            return self._assign_ranges([self.whole(shard) for shard in self.present], self.total, context)
        lanes = context.lanes
        classes = self.table.sizes
        by_bytes = self.splits_by_bytes(context)
        order = [self.present[place] for place in self._order(len(self.present), context)]
        assigned = assignment.assign_in_order(order, lanes, self.seekable)
        by_size = classes and context.rules.assigns_by_size and assignment.is_uneven(assigned, classes)
        if by_size:
            assigned = assignment.assign_by_size(order, classes, lanes, self.seekable or by_bytes)
        if sum(map(len, assigned)) == len(order):  # no shard is split
            return assigned
        if self._splits_by_groups(context):
            assigned = row_groups.in_whole_groups(assigned) if by_size else row_groups.assign_groups(order, lanes)
        split = self._split(context)
        multiple = self.multiple(context, strides=not self.seekable)
        return [
            [piece if piece.parts == 1 else piece._replace(split=split, multiple=multiple) for piece in pieces]
            for pieces in assigned
        ]

    def _assign_left(self, context: Context, left: Sequence[Piece]) -> list[list[Piece]]:
        """Divide the pieces that the reading list names. They are already split enough for the lanes."""
        salt = context.reading.key[1:]
        present = set(self.present)
        require(all(piece.shard < len(self.entries) for piece in left), "a piece's shard")
        pieces = [piece for piece in left if piece.shard in present]
        if self.counted:
            return self._assign_ranges(pieces, sum(map(assignment.rows_in, pieces)), context, salt)
        order = self._order(len(self.entries), context, salt)
        pieces.sort(key=lambda piece: order[piece.shard])
        return [pieces[lane :: context.lanes] for lane in range(context.lanes)]

    def _assign_ranges(self, ranges: list[Piece], total: int, context: Context, salt: Key = ()) -> list[list[Piece]]:
        multiple = self.multiple(context)
        ranges = assignment.split_ranges(ranges, PIECES_PER_LANE * context.lanes if self.shuffle else 1, multiple)
        ranges = [ranges[place] for place in self._order(len(ranges), context, salt)]
        return assignment.assign_ranges(ranges, total, context.lanes, multiple)


def _dealing(context: Context) -> Dealing | None:
    return context.reading.source.dealing if context.reading.source else None
