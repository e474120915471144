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
    size: int  # so many leading entries of the table count
    absent: tuple[int, ...]  # these give no rows
    missed: tuple[int, ...] = ()  # of the absent ones, these raise if a row of them is wanted
    groups: int | None = None  # so many leading groups of the table count; None is all


class Parts(NamedTuple):
    """Which parts of a sequence to read."""

    first: int
    stop: int | None
    known_empty: int | None = 0  # so many may yield nothing without that meaning anything; None is all of them


@dataclass(frozen=True)
class ReadingList:
    """A plan asks this object what to read when it opens a stream. It is all that a stream sees of the layout.

    This class answers for an undisturbed epoch. The package `changes` has the answers for what a change has left.
    """

    layout: Layout
    key: Key = ()  # it goes into every random key
    source: SourceLayout | None = None  # None above the sources
    address: str = ""  # above the sources this is a source's key; see `state.layout` for both

    source_key: str = ""
    handed: Mapping[str, Cursor] | None = None  # see `Stream.hand_over`
    verdicts: EarlierVerdicts = field(default_factory=EarlierVerdicts)

    # Whether it lists a lane's share of the source, and not only some rows that another lane had in hand.
    is_share: ClassVar[bool] = True

    @property
    def is_outermost(self) -> bool:
        """Whether no mixture and no source lies above."""
        return not self.source and not self.address

    def at(self, step: int | str) -> Self:
        """The list for one part or member."""
        return replace(self, address=step_into(self.address, step))

    def for_repeats(self) -> Self:
        return replace(self, address=repeats_of(self.address))

    def lenient(self) -> Self:
        """The same list for a stream that only looks ahead. It does not raise for a removed file."""
        return self

    def files(self, number: int) -> Files:
        """The files of the list of shards that has this number in its source."""
        assert self.source
        require(number < len(self.source.tables), "the number of file tables")
        table = self.source.tables[number]
        return Files(table, table.files, table.removed)

    def buffer(self) -> int:
        """The size of a shuffle buffer that follows from the sizes of the files."""
        assert self.source
        return self.source.buffer

    def partial_passes(self) -> PartialPasses:
        return (self.layout.partial_passes or {}).get(self.source_key, PartialPasses())

    def own_pieces(self) -> ReadPieces | None:
        """The exact pieces that this lane must read. None means that they are assigned as usual."""
        return None

    def pieces_to_assign(self) -> tuple[Piece, ...] | None:
        """The pieces to divide among the lanes. None means all the shards, whole."""
        return None

    def parts(self, parts: int | None) -> Parts:
        return Parts(0, parts)

    def last_listed_part(self) -> int:
        """The last part of a sequence for which this list has pieces of its own."""
        return 0

    def recipe(self, number: int) -> Recipe:
        """The weights of the mixture at this address. `number` tells the mixtures inside one source apart."""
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
        """A name for the stream with this role at this address, which is unique in its source."""
        return f"{self.address} {role}"

    def handed_to(self, role: str) -> Cursor | None:
        return (self.handed or {}).get(self.name(role))

    def goes_on(self, role: str) -> bool:
        """Whether another stream will continue this one's input. A stateful stage must then not flush yet."""
        return False

    def drains(self, usual: bool) -> bool:
        """Whether the mixture at this address continues until none of its members has a row left."""
        return usual
