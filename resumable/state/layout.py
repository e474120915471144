"""What a job's cursors refer to: its settings, its files, and what mid-epoch changes have left to read.

It is the same at every step between two changes, so it is written once and never travels between ranks.

A *source* here is one that a change treats alone: a member of a mixture, or the whole dataset. Its key is the
path of names that leads to it. An *address* names a stream inside it by its repetitions, parts and members.
"""

from typing import Any, NamedTuple

from resumable.order.assignment import Piece
from resumable.state.cursors import Cursor, Given

REPEATS = "*"  # the last step of the key or address of a member's repeats


class FileTable(NamedTuple):
    """The files of one list of shards. A change only appends to it, so a piece's shard number stays valid."""

    files: int
    ids: bytes = b""  # a hash of each name; empty where the shards are no files
    root: int = 0  # a hash of the folder that the names are relative to
    sizes: tuple[int, ...] = ()  # rows where all are known, else classes of bytes where those are
    removed: tuple[int, ...] = ()
    earlier_counts: tuple[int, ...] = ()  # before each change that added files


class OldPieces(NamedTuple):
    """The pieces that a remnant reads at one address, by their place in the old lane's assignment."""

    assigned: int
    places: tuple[int, ...]
    pieces: tuple[Piece, ...]


class Remnant(NamedTuple):
    """What an old lane had read and not yet given when a change came: about one window.

    It is that lane's own stream, with each piece cut off where the reading stood.
    """

    lane: int
    lanes: int
    generation: int
    at: Cursor
    depths: tuple[int, ...]  # after how many stages each `SkipCursor` in `at` lies
    pieces: dict[str, OldPieces]
    parts: dict[str, tuple[int, int]]  # each sequence's first and last
    weights: dict[str, dict[str, int]]  # as in `SourceLayout`
    ended: tuple[str, ...]  # the mixtures that had come to their end
    counts: tuple[int, ...]  # of each table's files


class Remaining(NamedTuple):
    """What was left of one pass over a source at the last change. Other addresses are assigned as usual."""

    pieces: dict[str, tuple[Piece, ...]]
    first_parts: dict[str, int]
    remnants: tuple[Remnant, ...] = ()


class StageLayout(NamedTuple):
    digest: str
    row_by_row: bool
    keeps_rows: bool


class MixtureLayout(NamedTuple):
    until: str
    by: str | None
    weights: dict[str, int]


class SourceLayout(NamedTuple):
    structure: str  # a digest of all that no change may touch
    tables: tuple[FileTable, ...]
    stages: tuple[StageLayout, ...] = ()  # those after the shuffle
    weights: dict[str, dict[str, int]] | None = None  # of the mixtures inside it, by their number
    # These three shape the order, so they stay as they were at the epoch's start.
    staged: bool = False
    runs: tuple[int, bool] = (1, False)  # see `Context.runs`
    buffer: int = 0  # where it follows from the sizes of the files
    generation: int = 0  # the number of the change that last assigned its pieces
    remaining: Remaining | None = None
    repeats: Remaining | None = None


class LaneStop(NamedTuple):
    """Where one lane stood in one pass over a source."""

    at: Cursor = None
    given: Given = Given()
    done: bool = False
    extended: bool = False


class Dropped(NamedTuple):
    """A source that has left the mixture, as it stood then."""

    layout: SourceLayout
    first: tuple[LaneStop, ...]
    repeats: tuple[LaneStop, ...]
    settings: dict[str, Any] | None = None  # in place of `layout`, if it left a state of format 1


class Change(NamedTuple):
    epoch: int
    step: int
    text: str


class Layout(NamedTuple):
    settings: dict[str, Any]  # in the user's words, so that a refusal can name what differs
    shards: int
    rules: int
    sources: dict[str, SourceLayout] | None = None  # None in a state of format 1
    mixtures: dict[str, MixtureLayout] | None = None  # those whose members are sources, by key
    changes: tuple[Change, ...] = ()
    generation: int = 0  # the changes in this epoch
    dropped: dict[str, Dropped] | None = None
    totals: dict[str, tuple[int, int]] | None = None  # each source's rows and tokens before the last change


def step_into(path: str, name: str | int) -> str:
    """A key or an address, one step further in."""
    return f"{path}/{str(name).replace('%', '%25').replace('/', '%2F').replace(REPEATS, '%2A')}"


def repeats_of(path: str) -> str:
    return f"{path}/{REPEATS}"
