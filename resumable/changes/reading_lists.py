"""What a source's streams have to read after a change."""

from dataclasses import dataclass, field, replace
from typing import Self

from resumable.errors import require
from resumable.order.assignment import Piece
from resumable.order.recipes import Recipe
from resumable.state.layout import ReadPieces, Remaining, Remnant
from resumable.streams.reading_list import Files, Parts, ReadingList


@dataclass(frozen=True)
class AfterChange(ReadingList):
    """The base of both reading lists. `removed` lists, for each table, the files that the current change removes."""

    removed: tuple[tuple[int, ...], ...] = ()
    misses_removed: bool = False  # whether it is an error to want a row of those

    def lenient(self) -> Self:
        return replace(self, misses_removed=False)

    def files(self, number: int) -> Files:
        files = super().files(number)
        if not self.removed:
            return files
        removed = self.removed[number]
        return files._replace(absent=(*files.absent, *removed), missed=removed if self.misses_removed else ())


@dataclass(frozen=True)
class UnreadPieces(AfterChange):
    """The pieces that no lane had read. Addresses that no lane had come to are read as usual."""

    remaining: Remaining = field(default_factory=lambda: Remaining({}, {}))

    def pieces_to_assign(self) -> tuple[Piece, ...] | None:
        return self.remaining.pieces.get(self.address)

    def parts(self, parts: int | None) -> Parts:
        # The first repetitions may have been read whole.
        return Parts(self.remaining.first_parts.get(self.address, 0), parts, len(self.remaining.pieces))

    def last_listed_part(self) -> int:
        prefix = f"{self.address}/"
        steps = (piece[len(prefix) :].partition("/")[0] for piece in self.remaining.pieces if piece.startswith(prefix))
        return max((int(step) for step in steps if step.isdigit()), default=0)


@dataclass(frozen=True)
class RemnantRows(AfterChange):
    """The rows that one old lane had read and not yielded."""

    remnant: Remnant = field(kw_only=True)

    is_share = False

    def files(self, number: int) -> Files:
        files = super().files(number)
        remnant = self.remnant
        absent = remnant.absent[number] if remnant.absent else ()
        return files._replace(
            size=remnant.counts[number],
            absent=(*files.absent, *absent),
            missed=tuple(file for file in files.missed if file not in absent),
            groups=remnant.groups[number] if remnant.groups else 0,
        )

    def own_pieces(self) -> ReadPieces:
        return self.remnant.pieces.get(self.address) or ReadPieces(0, (), ())

    def parts(self, parts: int | None) -> Parts:
        first, last = self.remnant.parts.get(self.address, (0, -1))
        return Parts(first, last + 1, None)

    def recipe(self, number: int) -> Recipe:
        require(str(number) in self.remnant.recipes, "a mixture's weights")
        return self.remnant.recipes[str(number)]

    def goes_on(self, role: str) -> bool:
        return self.name(role) in self.remnant.unfinished

    def drains(self, usual: bool) -> bool:
        return self.address not in self.remnant.ended
