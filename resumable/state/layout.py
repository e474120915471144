"""What a job's cursors refer to: its settings, its files, and what mid-epoch changes have left to read.

The layout is the same at every step between two changes. So it is written once, and never travels between ranks.

A *source* here is what a change treats as one: a member of a mixture, or the whole dataset. Its *key* is the path of
names that leads to it, such as "/web". An *address* names one stream inside a source. For example, "/2/en" is the
member "en" of a mixture in its third repetition.
"""

from dataclasses import dataclass
from typing import NamedTuple

from resumable.cursors import Cursor, Record
from resumable.order.assignment import Piece
from resumable.order.rng import Key
from resumable.state.given import Given
from resumable.state.settings import Settings

REPEATS = "*"  # the last step of the key or address of a member's repeats


class FileGroup(NamedTuple):
    """Token files that are read as one shard, through one permutation of the rows of files `start` to `stop`."""

    start: int
    stop: int
    own: tuple[int, ...] = ()  # if it was split off another group: the only files whose rows it gives
    parent: int | None = None


class FileTable(NamedTuple):
    """The files of one list of shards. A change only appends to it, so a piece's shard number stays valid."""

    files: int
    ids: bytes = b""  # a hash of each name; empty where the shards are no files
    root: int = 0  # a hash of the folder that the names are relative to
    sizes: tuple[int, ...] = ()  # rows where all are known, else classes of bytes where those are
    removed: tuple[int, ...] = ()
    earlier_counts: tuple[int, ...] = ()  # the bounds of the groups, in a state that does not list those
    groups: tuple[FileGroup, ...] = ()  # empty while all files are in one


class Recipe(NamedTuple):
    """How a mixture chooses among its members."""

    weights: dict[str, int]  # they add up to about `WEIGHT_STEPS`


class ReadPieces(NamedTuple):
    """The pieces that a lane has read from at one address, each cut off where the reading stood."""

    assigned: int  # how many pieces the lane had in all
    places: tuple[int, ...]  # where each of `pieces` stood among those
    pieces: tuple[Piece, ...]


class Remnant(NamedTuple):
    """What an old lane had read from a source, and not yet given, when a change came. That is about one window.

    A new lane gives those rows by running the old lane's stream again, over pieces that end where the reading stood.
    """

    lane: int
    lanes: int
    generation: int
    at: Cursor | None
    depths: tuple[int, ...]  # see `changes.layers.Layers`
    pieces: dict[str, ReadPieces]  # by address
    parts: dict[str, tuple[int, int]]  # the first and last part of each sequence, by address
    recipes: dict[str, Recipe]  # those of the `SourceLayout` at the time
    ended: tuple[str, ...]  # the addresses of the mixtures that had come to their end
    counts: tuple[int, ...]  # the files in each table at the time
    absent: tuple[tuple[int, ...], ...] = ()  # those of each table that it does without, even if they return
    groups: tuple[int, ...] = ()  # how many each table listed at the time


@dataclass
class Remaining(Record, tag="remaining", writes_tag=False):
    """What was left of one pass over a source at the last change. Other addresses are assigned as usual."""

    pieces: dict[str, tuple[Piece, ...]]  # those that no lane had read, by address
    first_parts: dict[str, int]  # where each sequence goes on, by address
    remnants: tuple[Remnant, ...] = ()

    compresses = True


class StageLayout(NamedTuple):
    digest: str
    row_by_row: bool
    keeps_rows: bool


class MixtureLayout(NamedTuple):
    """A mixture whose members are sources."""

    until: str
    by: str | None
    recipe: Recipe


class SourceLayout(NamedTuple):
    structure: str  # a digest of all that no change may touch
    tables: tuple[FileTable, ...]
    stages: tuple[StageLayout, ...] = ()  # those after the shuffle
    recipes: dict[str, Recipe] | None = None  # of the mixtures inside it, by their number
    # These three shape the order, so they stay as they were at the epoch's start.
    staged: bool = False
    runs: tuple[int, bool] = (1, False)  # see `Consumer.runs`
    buffer: int = 0  # where it follows from the sizes of the files
    generation: int = 0  # the number of the change that last assigned its pieces
    remaining: Remaining | None = None  # of the first pass
    repeats: Remaining | None = None
    only_settings: Settings | None = None  # all that a migration could learn of a source that the dataset lacked


class LaneStop(NamedTuple):
    """Where one lane stood in one pass over a source."""

    at: Cursor | None = None
    given: Given = Given()  # of the rows that follow `at`
    done: bool = False
    extended: bool = False  # see `LaneCursor`


@dataclass
class Dropped(Record, tag="dropped", writes_tag=False):
    """A source that has left the mixture, as it stood then."""

    layout: SourceLayout
    first: tuple[LaneStop, ...]
    repeats: tuple[LaneStop, ...]

    compresses = True


class Change(NamedTuple):
    epoch: int
    step: int
    text: str


class Layout(NamedTuple):
    settings: Settings
    shards: int
    rules: int  # the version of `order.rules` that the run follows
    sources: dict[str, SourceLayout] | None = None  # None until a migration has seen the dataset
    mixtures: dict[str, MixtureLayout] | None = None  # by key
    changes: tuple[Change, ...] = ()
    generation: int = 0  # how many changes this epoch has had
    dropped: dict[str, Dropped] | None = None
    totals: dict[str, tuple[int, int]] | None = None  # each source's rows and tokens before the last change

    @property
    def is_undisturbed(self) -> bool:
        """Whether the lanes still have the shares that they got at the epoch's start."""
        return not self.generation

    @property
    def key(self) -> Key:
        return key_of_generation(self.generation)


def key_of_generation(generation: int) -> Key:
    """What goes into every random key, so that each change brings new draws."""
    return ("change", generation) if generation else ()


def step_into(path: str, name: str | int) -> str:
    """A key or an address, one step further in."""
    return f"{path}/{str(name).replace('%', '%25').replace('/', '%2F').replace(REPEATS, '%2A')}"


def repeats_of(path: str) -> str:
    return f"{path}/{REPEATS}"
