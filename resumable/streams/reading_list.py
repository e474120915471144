"""What the streams of one source have to read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

from resumable.errors import require
from resumable.order.assignment import Piece
from resumable.order.recipes import Recipe
from resumable.order.rng import Key
from resumable.state.cursors import Cursor
from resumable.state.layout import (
    Balance,
    FileTable,
    Layout,
    PartialPasses,
    ReadPieces,
    SourceLayout,
    inner_key,
    repeats_of,
    step_into,
)
from resumable.streams.rows.verdicts import EarlierVerdicts


class Files(NamedTuple):
    """Which files a list of shards consists of."""

    table: FileTable
    size: int  # the number of leading table entries that are used
    absent: tuple[int, ...]  # the files that yield no rows
    missed: tuple[int, ...] = ()  # the absent files that raise if one of their rows is needed
    groups: int | None = None  # the number of leading table groups that are used; None means all


class Parts(NamedTuple):
    """Which parts of a sequence to read."""

    first: int
    stop: int | None
    known_empty: int | None = 0  # how many parts may be empty without ending the sequence; None means all


@dataclass(frozen=True)
class ReadingList:
    """Tells a plan what to read when it opens a stream. Streams see the layout only through this class.

    This class describes an epoch without changes. Subclasses in `changes` describe what is left after a change.
    """

    layout: Layout
    key: Key = ()  # part of every RNG key
    source: SourceLayout | None = None  # None above the sources
    address: str = ""  # above the sources this is a source's key; see `state.layout` for both

    source_key: str = ""
    handed: Mapping[str, Cursor] | None = None  # see `Stream.hand_over`
    verdicts: EarlierVerdicts = field(default_factory=EarlierVerdicts)

    # Whether it lists a lane's share of the source, and not only some rows that another lane had buffered.
    is_share: ClassVar[bool] = True

    @property
    def is_outermost(self) -> bool:
        """Whether this list is outside every mixture and source."""
        return not self.source and not self.address

    def at(self, step: int | str) -> Self:
        """Return the list for one part of a sequence or one member of a mixture."""
        return replace(self, address=step_into(self.address, step))

    def for_repeats(self) -> Self:
        return replace(self, address=repeats_of(self.address))

    def lenient(self) -> Self:
        """Return this list for a stream that only looks ahead, which must not raise for a removed file."""
        return self

    def files(self, number: int) -> Files:
        """Return the files of the shard list that has this number in its source."""
        assert self.source
        require(number < len(self.source.tables), "the number of file tables")
        table = self.source.tables[number]
        return Files(table, table.files, table.removed)

    def buffer(self) -> int:
        """Return the size of a shuffle buffer that is derived from the file sizes."""
        assert self.source
        return self.source.buffer

    def partial_passes(self) -> PartialPasses:
        return (self.layout.partial_passes or {}).get(self.source_key, PartialPasses())

    def own_pieces(self) -> ReadPieces | None:
        """Return the exact pieces that this lane must read, or None if they are assigned as usual."""
        return None

    def pieces_to_assign(self) -> tuple[Piece, ...] | None:
        """Return the pieces to divide among the lanes, or None for all the whole shards."""
        return None

    def parts(self, parts: int | None) -> Parts:
        return Parts(0, parts)

    def last_listed_part(self) -> int:
        """Return the last part of a sequence for which this list names pieces."""
        return 0

    def recipe(self, number: int) -> Recipe:
        """Return the weights of the mixture at this address. `number` identifies a mixture within its source."""
        if self.source:
            recipe = (self.source.recipes or {}).get(str(number))
        else:
            mixture = (self.layout.mixtures or {}).get(self.address)
            recipe = mixture and mixture.recipe
        require(recipe, "a mixture's weights")
        assert recipe
        return recipe

    def mixture_key(self, number: int) -> str:
        return inner_key(self.source_key, number) if self.source else self.address

    def balance(self, number: int) -> Balance:
        return (self.layout.balances or {}).get(self.mixture_key(number), Balance())

    def name(self, role: str) -> str:
        """Return a name, unique within its source, for the stream with this role at this address."""
        return f"{self.address} {role}"

    def handed_to(self, role: str) -> Cursor | None:
        return (self.handed or {}).get(self.name(role))

    def goes_on(self, role: str) -> bool:
        """Whether another stream will continue this one's input. A stateful stage must then not flush yet."""
        return False

    def drains(self, usual: bool) -> bool:
        """Whether the mixture at this address continues until none of its members has a row left."""
        return usual
