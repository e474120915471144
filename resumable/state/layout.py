"""What a job's cursors refer to: its settings, its files, and what mid-epoch changes have left to read.

The layout is the same at every step between two changes. So it is written once, and never travels between ranks.

A *source* here is what a change treats as one: a member of a mixture, or the whole dataset. Its *key* is the path of
names that leads to it, such as "/web". An *address* names one stream inside a source. For example, "/2/en" is the
member "en" of a mixture in its third repetition.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from resumable.order.assignment import Piece
from resumable.order.dealing import Dealing
from resumable.order.recipes import Recipe, Weights
from resumable.order.rng import Key, seed_from
from resumable.state.cursors import Cursor
from resumable.state.given import Given, flags, marked
from resumable.state.settings import Seed, Settings
from resumable.state.torch_layouts import ClassLanes, SamplerLayout
from resumable.support.records import Record

REPEATS = "*"  # the last step of the key or address of a member's repeats
LONE_SOURCE = "dataset"  # the name of a source that is in no mixture


class FileGroup(NamedTuple):
    """Token files that are read as one shard, through one permutation of the rows of files `start` to `stop`."""

    start: int
    stop: int
    own: tuple[int, ...] = ()  # if it was split off another group: the only files whose rows it yields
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


class ReadPieces(NamedTuple):
    """The pieces that a lane has read from at one address, each truncated at the lane's position."""

    assigned: int  # how many pieces the lane had in all
    places: tuple[int, ...]  # the index of each of `pieces` among those
    pieces: tuple[Piece, ...]


class Remnant(NamedTuple):
    """What an old lane had read from a source, and not yet yielded, when a change came. That is about one window.

    A new lane yields those rows by running the old lane's stream again, over pieces that end at its position.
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
    # These three are for a source whose streams keep something for their lane: see `Stream.hand_over`.
    host: int | None = None  # the lane that must yield it; None is any
    unfinished: tuple[str, ...] = ()  # the streams whose input continues in the next segment
    handed: dict[str, Cursor] | None = None  # what earlier segments had handed over, and no stream had yet taken
    verdicts: bytes = b""  # which of those rows its filters had dropped: see `streams.rows.verdicts`
    has_sequel: bool = False  # whether the next remnant continues in the same pieces, past the end of a mixture


@dataclass
class Remaining(Record, tag="remaining", writes_tag=False):
    """What was left of one pass over a source at the last change. Other addresses are assigned as usual."""

    pieces: dict[str, tuple[Piece, ...]]  # those that no lane had read, by address
    first_parts: dict[str, int]  # where each sequence continues, by address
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

    def repeats(self, name: str) -> bool:
        return self.until == "all" or self.recipe.cap(name) is not None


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
    only_settings: Settings | None = None  # in place of the rest, until the dataset has this source again
    rows: int = 0  # in one pass, where that is known without reading
    max_passes: int | None = None
    lone_seed: Seed | None = None  # if it was the whole dataset at the epoch's start: that dataset's seed
    excluded: str | None = None  # a digest of the rows that are excluded beneath a stream that merges rows
    dealing: Dealing | None = None  # for an indexed source that was the whole dataset at the epoch's start


class LaneStop(NamedTuple):
    """One lane's position in one pass over a source, or in a mixture."""

    at: Cursor | None = None
    given: Given = Given()  # of the rows that follow `at`
    done: bool = False
    extended: bool = False  # see `LaneCursor`
    # What the lane has yielded since the last change. Only a pass that is done has `used`: see `rows_used`.
    used: int = 0
    rows: int = 0
    cost: float = 0  # as its mixture counts it
    tokens: float = 0  # the same, but with a packer's cuts and added tokens

    @property
    def rows_used(self) -> int:
        """The source's rows that the lane has taken, including those that a later stage dropped."""
        given = int(flags(self.given).sum()) if self.given.bits else self.given.leading
        return self.used + (self.at.rows_before if self.at else 0) + given

    def given_through(self, given: Given) -> "LaneStop":
        """Return this stop with these rows consumed. They are numbered from the lane's first row of the source."""
        before = self.at.rows_before if self.at else 0
        if given.leading - before < self.given.leading:
            return self
        partly = tuple((row - before, tokens) for row, tokens in given.partly)
        return self._replace(given=marked(Given(given.leading - before, given.bits, partly), given.last))


@dataclass
class Dropped(Record, tag="dropped", writes_tag=False):
    """A source that has been removed from the mixture, with its position at that time."""

    layout: SourceLayout
    first: tuple[LaneStop, ...]
    repeats: tuple[LaneStop, ...]

    compresses = True


class Change(NamedTuple):
    epoch: int
    step: int
    text: str


class Balance(NamedTuple):
    """A mixture's position and deficits at the last change, or at the epoch's start."""

    position: float = 0  # what the job had yielded in the whole run
    owed: tuple[dict[str, float], ...] = ()  # each member's deficit, by lane; a single entry applies to every lane
    phases: int = 0  # it goes into the key of the lanes' phases


class SourceMetrics(NamedTuple):
    rows: int = 0
    tokens: float = 0
    passes: float = 0
    repeats: float = 0
    used: int = 0  # see `LaneStop.rows_used`
    size: float = 0  # the rows in one pass, or an estimate of them; 0 is unknown


class EpochMetrics(NamedTuple):
    """What a job has yielded in an epoch, or in a part of one."""

    sources: dict[str, SourceMetrics]  # by key
    overlong_rows: int = 0
    overlong_tokens: int = 0


class FinishedEpoch(NamedTuple):
    epoch: int
    steps: int
    rows: int
    fraction: float
    bad_rows: int
    bad_places: tuple[str, ...]
    metrics: EpochMetrics


class PartialPasses(NamedTuple):
    """The latest consecutive epochs that each ended before a source was exhausted."""

    epochs: int = 0
    rows: int = 0  # that a lane took from the source in those, on average


class Layout(NamedTuple):
    settings: Settings
    shards: int
    rules: int  # names the `Rules` that the run follows
    sources: dict[str, SourceLayout] | None = None  # None until they have been worked out from the dataset
    mixtures: dict[str, MixtureLayout] | None = None  # by key
    changes: tuple[Change, ...] = ()
    generation: int = 0  # how many changes this epoch has had
    dropped: dict[str, Dropped] | None = None
    earlier: EpochMetrics | None = None  # of this epoch, up to the last change
    staggers: bool = False  # whether its recipes are staggered
    balances: dict[str, Balance] | None = None  # by the key of a mixture, or by `inner_key`
    balances_at_start: dict[str, Balance] | None = None  # of this epoch, if it has had a change
    last_epoch: FinishedEpoch | None = None
    totals: dict[str, SourceMetrics] | None = None  # of all earlier epochs, by key
    partial_passes: dict[str, PartialPasses] | None = None  # by key
    live_weights: Weights | None = None  # what `set_weights` has assigned to the outermost mixture
    earlier_names: tuple[str, ...] = ()  # the `source_names` before the last change
    hub_files: bytes = b""  # a short hash of each one's name, and of its contents
    seed: Seed | None = None  # the script's own, from torch's RNG or the loader's `generator`; None until it is needed
    rank_seeds: tuple[Seed, ...] = ()  # that of each rank, or one for all; empty until the first pass
    sets_epochs: bool = False  # whether each pass calls `set_epoch` on the user's dataset and sampler
    sampler: SamplerLayout | None = None
    class_lanes: ClassLanes | None = None
    follows_row_groups: bool = False  # only `ResumableDataLoader` sets it: see `order.row_groups`

    @property
    def source_names(self) -> list[str]:
        """The members of the outermost mixture. One that leaves keeps its place, and a new one comes last."""
        return list(dict.fromkeys([*self.earlier_names, *(self.settings.members or [LONE_SOURCE])]))

    @property
    def is_undisturbed(self) -> bool:
        """Whether the lanes still have the shares that they got at the epoch's start."""
        return not self.generation

    @property
    def recipes(self) -> dict[str, Recipe]:
        """The recipes of all mixtures, by their key or their `inner_key`."""
        recipes = {key: mixture.recipe for key, mixture in (self.mixtures or {}).items()}
        for key, source in (self.sources or {}).items():
            recipes |= {inner_key(key, number): recipe for number, recipe in (source.recipes or {}).items()}
        return recipes

    def in_run_of(self, other: "Layout") -> "Layout":
        """Return this layout with the choices that the run of `other` keeps through all epochs and changes."""
        return self._replace(
            seed=other.seed,
            rank_seeds=other.rank_seeds,
            sets_epochs=other.sets_epochs,
            follows_row_groups=other.follows_row_groups,
        )

    def seed_of_rank(self, rank: int) -> int:
        """Return a rank's seed. A newly added rank gets its own seed, unless all other ranks share one."""
        seeds = self.rank_seeds or (self.seed or 0,)
        return seeds[rank % len(seeds)] if len(seeds) == 1 or rank < len(seeds) else seed_from((seeds[0], rank))

    @property
    def root_path(self) -> Key:
        """The first part of every random key. It is empty unless the order follows the script's seed."""
        return ("seed", self.seed) if self.seed else ()

    def has_mixture_of(self, other: "Layout") -> bool:
        """Whether both layouts have the same outermost mixture, so that the same `live_weights` fit both."""
        mixtures = [(layout.mixtures or {}).get("") for layout in (self, other)]
        mine, theirs = (
            mixture and mixture._replace(recipe=mixture.recipe._replace(staggered=True)) for mixture in mixtures
        )
        return mine == theirs

    @property
    def key(self) -> Key:
        return key_of_generation(self.generation)


def key_of_generation(generation: int) -> Key:
    """Return the part of every random key that makes each change use new random values."""
    return ("change", generation) if generation else ()


def step_into(path: str, name: str | int) -> str:
    """Append one step to a key or an address."""
    return f"{path}/{str(name).replace('%', '%25').replace('/', '%2F').replace(REPEATS, '%2A')}"


def repeats_of(path: str) -> str:
    return f"{path}/{REPEATS}"


def inner_key(source: str, number: int | str) -> str:
    """Return the key of a mixture that lies inside a source. It differs from every member's key."""
    return f"{source}/%{number}%"


def is_within(key: str, outer: str) -> bool:
    return f"{key}/".startswith(f"{outer}/")


def grouped_by_outer_keys(keys: Iterable[str]) -> dict[str, list[str]]:
    """List each key under every key that it `is_within`, which includes the key itself."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        for outer in accumulate(key.split("/"), lambda path, step: f"{path}/{step}"):
            groups.setdefault(outer, []).append(key)
    return groups
