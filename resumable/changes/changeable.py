"""The top of one source.

After a change, a lane reads a source in *segments*: first the remnants of old lanes, and then its new pieces. Before
any change there is only that last segment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import cast

from resumable.changes.layers import Layers
from resumable.changes.reading_lists import RemnantRows, UnreadPieces
from resumable.changes.skipping import SkipCursor, SkipStream
from resumable.cursors import Cursor
from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.state.given import Given
from resumable.state.layout import (
    LaneStop,
    MixtureLayout,
    Remaining,
    Remnant,
    SourceLayout,
    key_of_generation,
    repeats_of,
)
from resumable.streams.base import Plan, Stream, Wrapping, restored
from resumable.streams.context import Context
from resumable.streams.mixing.sequence import Repeated
from resumable.streams.rows.origins import SOURCE
from resumable.streams.rows.views import Rows
from resumable.streams.shards.sharded import Sharded
from resumable.streams.stages.blocks import Opener, Stage, Staged, through


@dataclass
class Changeable(Wrapping):
    """`inner` gives the rows up to and including the last shuffle. A change may alter the `stages` after that."""

    key: str
    stages: Sequence[Stage] = ()
    in_pieces: int = 0  # without a shuffle, so many leading stages run inside `inner`, on each piece
    repeats: bool = False  # whether this is a member's endless repeats, and not its first pass
    label: int = 0  # the number of `pass_key` in `ShardNames.passes`

    @property
    def pass_key(self) -> str:
        return repeats_of(self.key) if self.repeats else self.key

    @property
    def ends_with_first_source(self) -> bool:
        return self.inner.ends_with_first_source and not self.repeats

    @property
    def is_bare_mixture(self) -> bool:
        return self.inner.is_bare_mixture and not self.repeats and not self.stages

    def count(self, assignment: int, lanes: int) -> int | None:
        return self.inner.count(assignment, lanes) if all(stage.keeps_count for stage in self.stages) else None

    def branches(self, context: Context) -> list[tuple[Plan, Context]]:
        return []

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        layout = (context.reading.layout.sources or {}).get(self.key)
        require(layout, "the list of sources")
        assert layout
        return _SourceStream(self, layout, context, SourceCursor.expect(cursor) or SourceCursor())

    def body(self, layout: SourceLayout, depth: int) -> Plan:
        """The plan with only its first `depth` stages."""
        inner = self.inner
        if depth < self.in_pieces:
            inner = cast(Sharded, inner).with_stages(self.stages[:depth])
        plan = Staged(inner, list(self.stages[self.in_pieces : depth]), layout.staged, layout.runs)
        return Repeated(plan, None) if self.repeats else plan

    def remaining(self, layout: SourceLayout) -> Remaining | None:
        return layout.repeats if self.repeats else layout.remaining

    def remnants(self, layout: SourceLayout, context: Context) -> tuple[Remnant, ...]:
        """Those that this lane is to give."""
        remaining = self.remaining(layout)
        return remaining.remnants[context.lane :: context.lanes] if remaining else ()

    def segment_context(self, layout: SourceLayout, context: Context, remnant: Remnant | None = None) -> Context:
        """The context for one remnant, which is its old lane's. Without one, the context for the new pieces."""
        whole = context.reading.layout
        if remnant:
            rows = RemnantRows(whole, key_of_generation(remnant.generation), layout, remnant=remnant)
            return context._replace(reading=rows, lane=remnant.lane, lanes=remnant.lanes).consumed(ending="lane")
        remaining = self.remaining(layout) or Remaining({}, {})
        pieces = UnreadPieces(whole, key_of_generation(layout.generation), layout, remaining=remaining)
        return context._replace(reading=pieces)

    def open_segment(self, layers: "Layers", context: Context) -> Stream:
        assert context.reading.source
        first, *_ = bounds = [*layers.depths, layers.depth]
        opener: Opener = self.body(context.reading.source, first).open
        for start, stop in pairwise(bounds):
            opener = partial(_open_layer, self.stages[start:stop], start, opener)
        return opener(context, layers.at)


def _open_layer(stages: Sequence[Stage], depth: int, opener: Opener, context: Context, cursor: Cursor | None) -> Stream:
    """Some more stages, over the rows of `opener` that have not been given."""

    def skipping(inner: Context, at: Cursor | None) -> Stream:
        return SkipStream(opener, inner._replace(path=context.path), SkipCursor.expect(at) or SkipCursor(Given()))

    return through(stages, context.inside("layer", depth), skipping)(cursor)


@dataclass
class SourceCursor(Cursor, tag="g"):
    segment: int = 0
    at: Cursor | None = None

    counts_source_rows = True

    def stops(self, key: str, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
        return {key: LaneStop(self)}


class _SourceStream(Stream):
    def __init__(self, plan: Changeable, layout: SourceLayout, context: Context, at: SourceCursor) -> None:
        self._plan, self._layout, self._context = plan, layout, context
        self._remnants = plan.remnants(layout, context)
        require(at.segment <= len(self._remnants), "a lane's segment")
        self._segment = at.segment
        self.inner = self._open(at.at)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = [self.inner.take(count, bad_rows)]
        while (count := count - len(taken[-1])) and self._segment < len(self._remnants):
            self._segment += 1
            self.inner = restored(self._open(None))
            taken.append(self.inner.take(count, bad_rows))
        return Rows.join(taken).with_column(SOURCE, self._plan.label)

    def cursor(self, by_value: bool = False) -> Cursor:
        return SourceCursor(self._segment, self.inner.cursor(by_value))

    def _open(self, cursor: Cursor | None) -> Stream:
        plan = self._plan
        remnant = self._remnants[self._segment] if self._segment < len(self._remnants) else None
        layers = Layers.of(remnant, cursor, len(plan.stages))
        return plan.open_segment(layers, plan.segment_context(self._layout, self._context, remnant))
