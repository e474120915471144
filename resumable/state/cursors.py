"""Each stream's position. `None` is always its start. Only `codec` knows how these are written.

New fields go last and have a default, so that older states stay readable.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, Union

from resumable.errors import damaged
from resumable.order.assignment import PieceCursor

Cursor = Union[
    "PieceCursor",
    "SliceCursor",
    "ShardsCursor",
    "WindowCursor",
    "SequenceCursor",
    "MixtureCursor",
    "ChunksCursor",
    "SegmentsCursor",
    "SkipCursor",
    "PoolCursor",
    None,
]
Kind = TypeVar("Kind")


class SavedRows:
    """A window's rows as bytes, for `snapshot="rows"`, and a link to the next window's.

    A later stage keeps the cursor from its slice's start. The links bring along the windows that the slice
    has reached since.
    """

    def __init__(self) -> None:
        self.rows: bytes | None = None
        self.checksum = 0
        self.expected = False  # whether the state that it was read from refers to any rows
        self.later: SavedRows | None = None

    def keep(self, rows: bytes) -> None:
        self.rows, self.checksum = rows, zlib.crc32(rows)

    def next(self) -> "SavedRows":
        self.later = self.later or SavedRows()
        return self.later


class Check(NamedTuple):
    """Digests of the rows in a window, slice or pool, which the rebuilt one must match."""

    raw: int  # of the chunks that they were read from
    kept: int  # of which rows they are
    shards: bytes = b""  # of the first chunk of some shards, to name one that differs


class SliceCursor(NamedTuple):
    number: int = 0
    start: Cursor = None  # the inner stream's, at the slice's start
    taken: int = 0  # rows of the result
    used: int | None = None  # the input rows that they came from; None where that cannot be told
    check: Check | None = None
    held: Any = None  # in a snapshot only: the rest of the result, and the inner cursor after the slice


class OpenPiece(NamedTuple):
    place: int  # in the lane's assignment
    percent: int = 0
    at: Cursor = None
    size_stamp: int = 0  # format 1 checked a local file by its size alone


class ShardsCursor(NamedTuple):
    pieces: int  # in the lane's assignment
    started: int = 0
    open: tuple[OpenPiece, ...] = ()
    current: int = 0  # the open piece that gives the next row
    in_run: int = 0  # rows of its run so far
    full_runs: bool = False  # the first run of each piece is shorter
    shard_rows: int = 0  # the first size of a shard that became known


class WindowCursor(NamedTuple):
    number: int = 0
    given: int = 0
    start: Cursor = None  # the inner stream's, at the window's start
    check: Check | None = None
    saved: SavedRows | None = None
    held: Any = None  # in a snapshot only: the window itself, and what is read ahead


class SequenceCursor(NamedTuple):
    part: int = 0
    at: Cursor = None
    empty_parts: int = 0  # in a row, just before this one


class MemberCursor(NamedTuple):
    picks: int = 0
    rows: int = 0
    at: Cursor = None
    exhausted: bool = False  # with until="all", `at` is then the cursor of its repeats
    tokens: int | None = None  # None unless the mixture counts them
    skip: int = 0  # rows given past `at`
    kept: int = 0  # a digest of which rows follow `at`, where the mixture counts tokens


class MixtureCursor(NamedTuple):
    members: dict[str, MemberCursor]
    ended: bool = False
    exhausted: tuple[str, ...] = ()  # the sources, nested ones too, that may end the job's epoch


class ChunksCursor(NamedTuple):
    at: Cursor = None
    digests: bytes = b""  # of the litdata or MDS chunks that are being read


class SegmentsCursor(NamedTuple):
    segment: int = 0  # a lane gives its remnants, and then its new assignment
    at: Cursor = None


class Given(NamedTuple):
    """Which of a stream's next rows have been trained on already."""

    leading: int = 0  # the first so many
    bits: bytes = b""  # and those of the following whose bit is set
    partly: tuple[tuple[int, int], ...] = ()  # a row's number, and how many of its tokens


class SkipCursor(NamedTuple):
    given: Given
    at: Cursor = None


class SourceUse(NamedTuple):
    """What a packer has given of one source since its cursor's `start`."""

    source: str
    rows: int
    tokens: int
    given: Given


class PoolCursor(NamedTuple):
    block: int = 0  # the number of the first block of documents that is still needed
    start: Cursor = None  # the inner stream's, at that block's start
    loaded: int = 0  # blocks from there on
    finished: int = 0  # documents from there on that lie before the pool
    given: int = 0  # rows of the pool, or tokens of the document that is being cut
    check: Check | None = None
    use: tuple[SourceUse, ...] = ()
    columns: tuple[str, ...] | None = None  # the others that are packed; None until the first block shows them


class LaneCursor(NamedTuple):
    rows: int = 0
    size: int = 0  # 0 where it is unknown
    at: Cursor = None
    done: bool = False
    into: int = 0  # rows given past `at`, when read row by row
    extended: bool = False  # whether its mixture goes on past the lane's first exhausted source


def expect(cursor: Cursor, kind: type[Kind]) -> Kind | None:
    if cursor is None or isinstance(cursor, kind):
        return cursor
    raise damaged(f"a {type(cursor).__name__} stands where a {kind.__name__} belongs")


def require(condition: object, field: str) -> None:
    if not condition:
        raise damaged(f"{field} is out of range")


def inner_cursor(cursor: Cursor) -> Cursor:
    """The next cursor down, of a stream that reads from just one other."""
    if isinstance(cursor, SliceCursor | WindowCursor | PoolCursor):
        return cursor.start
    return cursor.at if isinstance(cursor, SequenceCursor | ChunksCursor | SegmentsCursor | SkipCursor) else None


def find(cursor: Cursor, kind: type[Kind]) -> Kind | None:
    """The first cursor of this kind, from this one down to the next mixture or assignment."""
    while cursor is not None and not isinstance(cursor, kind):
        cursor = inner_cursor(cursor)
    return cursor


def rewritten(cursor: Cursor, rewrite: Callable[[Any], Any]) -> Cursor:
    """With `rewrite` applied to each cursor and member above the lanes' pieces, from the innermost out."""
    if isinstance(cursor, MixtureCursor):
        members = {
            name: rewrite(each._replace(at=rewritten(each.at, rewrite))) for name, each in cursor.members.items()
        }
        return rewrite(cursor._replace(members=members))
    if isinstance(cursor, SliceCursor | WindowCursor | PoolCursor):
        return rewrite(cursor._replace(start=rewritten(cursor.start, rewrite)))
    if isinstance(cursor, SequenceCursor | ChunksCursor | SegmentsCursor | SkipCursor):
        return rewrite(cursor._replace(at=rewritten(cursor.at, rewrite)))
    return cursor


def below(cursor: Cursor) -> list[Cursor]:
    """This cursor and every one inside it."""
    if isinstance(cursor, MixtureCursor):
        inside = [member.at for member in cursor.members.values()]
    else:
        inside = [piece.at for piece in cursor.open] if isinstance(cursor, ShardsCursor) else [inner_cursor(cursor)]
    return [] if cursor is None else [cursor, *(each for inner in inside for each in below(inner))]
