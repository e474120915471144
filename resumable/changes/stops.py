"""Where an old lane stood in each source, read from its cursor alone.

The packer and the mixtures above the sources are dissolved: what they had given becomes a `Given` for each source.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from resumable.changes.refusals import cannot_continue, name_of
from resumable.state.cursors import (
    ChunksCursor,
    Cursor,
    Given,
    LaneCursor,
    MemberCursor,
    MixtureCursor,
    PoolCursor,
    SequenceCursor,
    ShardsCursor,
    SkipCursor,
    SliceCursor,
    WindowCursor,
    expect,
    rewritten,
)
from resumable.state.given import combine, flags
from resumable.state.layout import LaneStop, MixtureLayout, StageLayout, repeats_of, step_into
from resumable.streams.segments import Changeable


def stops_of(lane: LaneCursor, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
    """By the key of each source, and of its repeats."""
    at = rewritten(lane.at, lambda each: each._replace(saved=None) if isinstance(each, WindowCursor) else each)
    if lane.into and (mixtures or isinstance(at, PoolCursor)):
        raise cannot_continue("it is of a mixture or a packer that was not read by a ResumableDataLoader")
    packed = {use.source: use.given for use in at.use} if isinstance(at, PoolCursor) else {}
    return {
        key: stop._replace(given=combine(stop.given, packed.get(key, Given())), extended=lane.extended)
        for key, stop in _stops("", at.start if isinstance(at, PoolCursor) else at, lane.into, mixtures)
    }


def _stops(key: str, at: Cursor, skip: int, mixtures: Mapping[str, MixtureLayout]) -> Iterator[tuple[str, LaneStop]]:
    if key not in mixtures:
        yield key, LaneStop(at.at if isinstance(at, ChunksCursor) else at, Given(skip))
        return
    members = (expect(at, MixtureCursor) or MixtureCursor({})).members
    for name in mixtures[key].weights:
        inner, member = step_into(key, name), members.get(name, MemberCursor())
        if mixtures[key].until != "all":
            yield from _stops(inner, member.at, member.skip, mixtures)
        elif member.exhausted:
            yield inner, LaneStop(done=True)
            yield from _stops(repeats_of(inner), member.at, member.skip, {})
        else:
            yield from _stops(inner, member.at, member.skip, {})
            yield repeats_of(inner), LaneStop()


class Layers:
    """A segment's cursor, after `depth` stages, with a `SkipCursor` after each of `depths`."""

    def __init__(self, at: Cursor, depths: Sequence[int], depth: int) -> None:
        self.at, self.depths, self.depth = at, tuple(depths), depth

    def skip(self, given: Given) -> None:
        """Also leave out these of its next rows."""
        if self.depths[-1:] != (self.depth,):
            self.at, self.depths = SkipCursor(Given(), self.at), (*self.depths, self.depth)
        assert isinstance(self.at, SkipCursor)
        self.at = self.at._replace(given=combine(self.at.given, given))

    def lower(
        self, node: Changeable, stages: Sequence[StageLayout], kept: int, given: Given, skips_rows: bool
    ) -> Given:
        """Take off the old stages after the first `kept`. Returns which of their input rows have been given."""
        wrapper: Any = None
        while self.depth > kept:
            if self.depths[-1:] == (self.depth,):
                at = expect(self.at, SkipCursor) or SkipCursor(Given())
                self.at, self.depths, given = at.at, self.depths[:-1], combine(at.given, given)
                continue
            if node.repeats and not self.depths and not wrapper and isinstance(self.at, SequenceCursor):
                wrapper, self.at = self.at, self.at.at
            start = self.depth - 1
            while start > max(self.depths, default=0) and stages[start].row_by_row and stages[start - 1].row_by_row:
                start -= 1
            if start < kept and all(stage.keeps_rows for stage in stages[kept : self.depth]) and not skips_rows:
                self.depth = kept  # they ran row for row in the slices of stages that stay, so the cursor holds
                break
            one_for_one = all(stage.keeps_rows for stage in stages[start : self.depth]) and not skips_rows
            self.at, used = _without_slice(self.at, in_pieces=not self.depths and not start)
            if used is None or (given != Given() and not one_for_one):
                raise cannot_continue(
                    f"a changed stage of {name_of(node.key)} had drawn rows that cannot be told from those that were "
                    "given. Keep the old stages, and add the new ones after them"
                )
            self.depth, given = start, combine(Given(used), given)
        if wrapper:
            self.at = wrapper._replace(at=self.at)
        return given

    def rewind(self) -> int:
        """Go back to the start of each window. Returns how many rows were given since."""
        counts: list[int] = []

        def back(at: Any) -> Any:
            if isinstance(at, WindowCursor | SliceCursor):
                counts.append(at.given if isinstance(at, WindowCursor) else at.used or at.taken)
                return type(at)(number=at.number, start=at.start)
            if isinstance(at, SkipCursor):
                counts.append(int(flags(at.given).sum()) + len(at.given.partly))
                return at._replace(given=Given())
            if isinstance(at, PoolCursor):
                counts.append(at.finished + at.given)
                return PoolCursor(at.block, at.start, columns=at.columns)
            if isinstance(at, MemberCursor):
                counts.append(at.skip)
                return at._replace(skip=0)
            return at

        self.at = rewritten(self.at, back)
        return sum(counts)


def _without_slice(at: Cursor, in_pieces: bool) -> tuple[Cursor, int | None]:
    """The cursor below one group of stages, and how many of their input rows they have used."""
    if isinstance(at, SliceCursor):
        return at.start, at.used if at.taken else 0
    if in_pieces and isinstance(at, ShardsCursor) and at.open:  # with no shuffle, one piece is open
        inner, used = _without_slice(at.open[0].at, False)
        return at._replace(open=(at.open[0]._replace(at=inner),)), used
    return at, 0
