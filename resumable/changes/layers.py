"""Tracks which rows were yielded while stages after a shuffle are added and removed."""

from collections.abc import Sequence
from dataclasses import dataclass

from resumable.changes.skipping import SkipCursor
from resumable.state.cursors import Cursor, rewind
from resumable.state.given import Given, combine
from resumable.state.layout import Remnant, StageLayout
from resumable.streams.mixing.sequence import SequenceCursor


class StagesInUseError(Exception):
    """A stage cannot be removed, since it is unknown which of its input rows have been trained on."""


@dataclass
class Layers:
    """The cursor of one segment, with the number of stages that it runs through.

    Rows that were yielded before a change are left out at the depth where they were counted. Say that a source had one
    stage, and then a change added two. Its remnant runs the old stage, leaves out what that had yielded, and runs the
    two new ones. Then `depths` is (1,), `depth` is 3, and `at` contains a `SkipCursor` between the stages' cursors.
    """

    at: Cursor | None
    depths: tuple[int, ...]
    depth: int

    @classmethod
    def of(cls, remnant: Remnant | None, cursor: Cursor | None, depth: int) -> "Layers":
        """Build the layers of a remnant or of the new pieces, at a cursor or else at their start."""
        if remnant:
            return cls(cursor or remnant.at, remnant.depths, depth)
        return cls(cursor, (), depth)

    @property
    def _ends_in_skip(self) -> bool:
        return self.depths[-1:] == (self.depth,)

    def skip(self, given: Given) -> None:
        """Also leave out these rows, which are numbered from the segment's next row."""
        if not self._ends_in_skip:
            self.at = SkipCursor(Given(), self.at)
            self.depths = (*self.depths, self.depth)
        at = SkipCursor.expect(self.at) or SkipCursor(Given())
        self.at = SkipCursor(combine(at.given, given), at.at)

    def take_off(self, stages: Sequence[StageLayout], kept: int, given: Given, repeats: bool) -> Given:
        """Remove the stages after the first `kept`. Return which of their input rows have been yielded.

        With `repeats`, the stages run inside the repetitions of a source.
        """
        repetition: SequenceCursor | None = None
        while self.depth > kept:
            if self._ends_in_skip:
                at = SkipCursor.expect(self.at) or SkipCursor(Given())
                self.at = at.at
                self.depths = self.depths[:-1]
                given = combine(at.given, given)
                continue
            if repeats and not self.depths and not repetition and (repetition := SequenceCursor.expect(self.at)):
                self.at = repetition.at
            start = self._start_of_last_group(stages)
            if start < kept and all(stage.keeps_rows for stage in stages[kept : self.depth]):
                self.depth = kept  # they ran row for row in the blocks of stages that stay, so the cursor stays valid
                break
            one_for_one = all(stage.keeps_rows for stage in stages[start : self.depth])
            self.at, used = self.at.without_stages(not self.depths and not start) if self.at else (None, 0)
            if used is None or (given != Given() and not one_for_one):
                raise StagesInUseError
            self.depth = start
            given = combine(Given(used), given)
        if repetition:
            self.at = repetition.replace(at=self.at)
        return given

    def rewind(self) -> int:
        """Go back to the start of each window. Returns how many rows were yielded since then."""
        self.at, rows = rewind(self.at)
        return rows

    def _start_of_last_group(self, stages: Sequence[StageLayout]) -> int:
        """Return where the last group of stages starts.

        Adjacent row-wise stages share their blocks and their cursor.
        """
        start = self.depth - 1
        while start > max(self.depths, default=0) and stages[start].row_by_row and stages[start - 1].row_by_row:
            start -= 1
        return start
