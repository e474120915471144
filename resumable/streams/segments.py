"""One source as mid-epoch changes see it. After one, a lane gives the remnants of old lanes, then its new pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, Given, SegmentsCursor, SkipCursor, expect, require
from resumable.state.given import combine, divide, flags
from resumable.state.layout import Remaining, Remnant, SourceLayout, repeats_of
from resumable.streams.base import Context, MarkingStream, Plan, Stream, Wrapping
from resumable.streams.origins import LABEL, TRIM
from resumable.streams.rows import NO_ROWS, Rows
from resumable.streams.sequence import Repeated
from resumable.streams.sharded import Sharded
from resumable.streams.stages import Opener, Stage, Staged, through

MOST_GIVEN = 1 << 26


@dataclass
class Changeable(Wrapping):
    """`inner` gives the rows up to and including the last shuffle. A change may alter the `stages` after that."""

    key: str
    stages: Sequence[Stage] = ()
    in_pieces: int = 0  # without a shuffle: so many leading stages run inside `inner`, on each piece
    repeats: bool = False  # whether this is a member's endless repeats, and not its first pass

    @property
    def ends_with_first_source(self) -> bool:
        return self.inner.ends_with_first_source and not self.repeats

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.inner.count(assignment, lanes) if all(stage.keeps_count for stage in self.stages) else None

    def body(self, layout: SourceLayout, depth: int) -> Plan:
        """The plan with its first so many stages."""
        inner = self.inner
        if depth < self.in_pieces and isinstance(inner, Sharded):
            inner = inner.with_stages(self.stages[:depth])
        plan = Staged(inner, list(self.stages[self.in_pieces : depth]), layout.staged, layout.runs)
        return Repeated(plan, None) if self.repeats else plan

    def remaining(self, layout: SourceLayout) -> Remaining | None:
        return layout.repeats if self.repeats else layout.remaining

    def context_in(self, layout: SourceLayout, context: Context, remnant: Remnant | None = None) -> Context:
        context = context._replace(source=layout, address="", labels=None)
        if not remnant:
            return context._replace(remaining=self.remaining(layout), generation=layout.generation)
        lane, lanes, generation = remnant[:3]
        return context._replace(remnant=remnant, lane=lane, lanes=lanes, generation=generation, ending="lane")

    def open_layers(self, depths: Sequence[int], depth: int, context: Context, cursor: Cursor) -> Stream:
        """The first `depth` stages, with rows that were already given left out after each of `depths`."""
        assert context.source
        opener: Opener = self.body(context.source, depths[0] if depths else depth).open
        for start, stop in zip(depths, [*depths[1:], depth], strict=False):
            opener = partial(_open_layer, self.stages[start:stop], start, opener)
        return opener(context, cursor)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        layout = (context.layout.sources or {}).get(self.key)
        require(layout, "the list of sources")
        assert layout
        stream: Stream
        if self.remaining(layout) is None:
            stream = self.open_layers((), len(self.stages), self.context_in(layout, context), cursor)
        else:
            stream = _SegmentsStream(self, layout, context, expect(cursor, SegmentsCursor) or SegmentsCursor())
        if context.labels is None:
            return stream
        key = repeats_of(self.key) if self.repeats else self.key
        if key not in context.labels:
            context.labels.append(key)
        return MarkingStream(stream, partial(Rows.with_column, column=LABEL, values=context.labels.index(key)))


def _open_layer(stages: Sequence[Stage], depth: int, opener: Opener, context: Context, cursor: Cursor) -> Stream:
    def skipping(inner: Context, at: Cursor) -> Stream:
        return SkipStream(opener, inner._replace(path=context.path), expect(at, SkipCursor) or SkipCursor(Given()))

    return through(stages, context.inside("layer", depth), skipping)(cursor)


class _SegmentsStream:
    def __init__(self, plan: Changeable, layout: SourceLayout, context: Context, at: SegmentsCursor) -> None:
        self._plan, self._layout, self._context = plan, layout, context
        self._remnants = remnants_of(plan.remaining(layout), context.lane, context.lanes)
        require(at.segment <= len(self._remnants), "a lane's segment")
        self._segment = at.segment
        self._stream = self._open(at.at)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = [self._stream.take(count, bad_rows)]
        while (count := count - len(taken[-1])) and self._segment < len(self._remnants):
            self._segment += 1
            self._stream = self._open(None)
            self._context.services.restore()
            taken.append(self._stream.take(count, bad_rows))
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return SegmentsCursor(self._segment, self._stream.cursor(by_value))

    def _open(self, cursor: Cursor) -> Stream:
        plan, remnant = self._plan, [*self._remnants, None][self._segment]
        context = plan.context_in(self._layout, self._context, remnant)
        if remnant:
            return plan.open_layers(remnant.depths, len(plan.stages), context, remnant.at if cursor is None else cursor)
        return plan.open_layers((), len(plan.stages), context, cursor)


def remnants_of(remaining: Remaining | None, lane: int, lanes: int) -> tuple[Remnant, ...]:
    return remaining.remnants[lane::lanes] if remaining else ()


class SkipStream:
    """Leaves out rows that were given before a change. It reads as far as the last of them in one go."""

    def __init__(self, opener: Opener, context: Context, at: SkipCursor) -> None:
        require(max([at.given.leading, *(row for row, _ in at.given.partly)]) < MOST_GIVEN, "the rows already given")
        self._given, self._start = at
        self._inner = opener(context, at.at)
        self._rest: Rows | None = None if at.given != Given() else NO_ROWS
        self._taken = 0
        self.beyond = Given()  # what is given of the rows that follow this stream's end
        context.services.restores.append(self._load)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        rest = self._load()
        if not len(rest):
            return self._inner.take(count, bad_rows)
        rows, self._rest = rest[:count], rest[count:]
        self._taken += len(rows)
        return rows if len(rows) == count else Rows.join([rows, self._inner.take(count - len(rows), bad_rows)])

    def cursor(self, by_value: bool = False) -> Cursor:
        if self._rest is None or len(self._rest):
            return SkipCursor(combine(self._given, Given(self._taken)), self._start)
        return SkipCursor(Given(), self._inner.cursor(by_value))

    def _load(self) -> Rows:
        if self._rest is None:
            whole = flags(self._given)
            rows = self._inner.take(len(whole), [])  # their bad rows were reported before the change
            self._given, self.beyond = divide(self._given, len(rows))
            trims = rows.origins[:, TRIM].copy()
            for row, tokens in self._given.partly:
                trims[row] = tokens
            self._rest = rows.with_column(TRIM, trims)[np.flatnonzero(~whole[: len(rows)])]
        return self._rest
