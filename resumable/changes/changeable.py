"""The top node of one source's plan.

After a change, a lane reads a source in *segments*: first the remnants of old lanes, and then its new pieces. Before
any change there is only that last segment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np

from resumable.changes.layers import Layers
from resumable.changes.reading_lists import RemnantRows, UnreadPieces
from resumable.changes.skipping import SkipCursor, SkipStream
from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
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
from resumable.streams.base import Plan, Stream, Traits, Wrapping, restored
from resumable.streams.context import Context
from resumable.streams.holding.blocks import Opener, Stage, Staged, through
from resumable.streams.mixing.sequence import Repeated
from resumable.streams.rows.origins import COST, EXCLUDED, LABEL, SOURCE
from resumable.streams.rows.verdicts import EarlierVerdicts, unpacked
from resumable.streams.rows.views import Rows
from resumable.streams.shards.sharded import Sharded
from resumable.streams.stages.dropping import take_kept


@dataclass
class Changeable(Wrapping):
    """One source, as a change sees it.

    `inner` yields the rows up to and including the last shuffle. A change may alter the `stages` after that.
    """

    key: str
    stages: Sequence[Stage] = ()
    in_pieces: int = 0  # without a shuffle, this many leading stages run inside `inner`, on each piece
    repeats: bool = False  # whether this is a member's repeats, and not its first pass
    label: int = 0  # the number of `pass_key` in `ShardNames.passes`
    max_passes: int | None = None
    excludes_rows: bool = False
    is_outermost: bool = False  # whether no mixture or pool lies above it, which would need its rows to be numbered

    @property
    def pass_key(self) -> str:
        return repeats_of(self.key) if self.repeats else self.key

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        return inner._replace(
            ends_with_first_source=inner.ends_with_first_source and not self.repeats,
            is_bare_mixture=inner.is_bare_mixture and not self.repeats and not self.stages,
            loads_late=False,
        )

    def count(self, assignment: int, lanes: int) -> int | None:
        keeps_count = not self.excludes_rows and all(stage.keeps_count for stage in self.stages)
        return self.inner.count(assignment, lanes) if keeps_count else None

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        layout = (context.reading.layout.sources or {}).get(self.key)
        require(layout, "the list of sources")
        assert layout
        return _SourceStream(self, layout, context, SourceCursor.expect(cursor) or SourceCursor())

    def body(self, layout: SourceLayout, depth: int) -> Plan:
        """Return the source's plan with only its first `depth` stages."""
        inner = self.inner
        if depth < self.in_pieces:
            inner = cast(Sharded, inner).with_stages(self.stages[:depth])
        plan = Staged(inner, list(self.stages[self.in_pieces : depth]), layout.staged, layout.runs)
        return Repeated(plan, layout.max_passes and layout.max_passes - 1) if self.repeats else plan

    def remaining(self, layout: SourceLayout) -> Remaining | None:
        return layout.repeats if self.repeats else layout.remaining

    def remnants(self, layout: SourceLayout, context: Context) -> tuple[Remnant, ...]:
        """Return the remnants that this lane has to yield."""
        remaining = self.remaining(layout)
        if remaining and self.traits.lane_state:
            return tuple(remnant for remnant in remaining.remnants if remnant.host == context.lane)
        return remaining.remnants[context.lane :: context.lanes] if remaining else ()

    def segment_context(self, layout: SourceLayout, context: Context, remnant: Remnant | None = None) -> Context:
        """Return the context of a remnant, which is its old lane's.

        Without a remnant, return that of the new pieces.
        """
        whole = context.reading.layout
        if layout.lone_seed is not None:  # it keeps the order that it had before it became a member
            context = context._replace(seed=layout.lone_seed, path=whole.root_path).consumed(in_mixture=False)
        if remnant:
            rows = RemnantRows(whole, key_of_generation(remnant.generation), layout, "", self.key, remnant=remnant)
            rows = replace(rows, verdicts=EarlierVerdicts(unpacked(remnant.verdicts)))
            return context._replace(reading=rows, lane=remnant.lane, lanes=remnant.lanes).consumed(ending="lane")
        remaining = self.remaining(layout) or Remaining({}, {})
        pieces = UnreadPieces(whole, key_of_generation(layout.generation), layout, "", self.key, remaining=remaining)
        return context._replace(reading=pieces)

    def open_segment(self, layers: "Layers", context: Context) -> Stream:
        assert context.reading.source
        first, *_ = bounds = [*layers.depths, layers.depth]
        opener: Opener = self.body(context.reading.source, first).open
        for start, stop in pairwise(bounds):
            opener = partial(_open_layer, self.stages[start:stop], start, opener)
        return opener(context, layers.at)


def _open_layer(stages: Sequence[Stage], depth: int, opener: Opener, context: Context, cursor: Cursor | None) -> Stream:
    """Open further stages over the rows of `opener` that have not been yielded yet."""

    def skipping(inner: Context, at: Cursor | None) -> Stream:
        return SkipStream(opener, inner._replace(path=context.path), SkipCursor.expect(at) or SkipCursor(Given()))

    return through(stages, context.inside("layer", depth), skipping)(cursor)


@dataclass
class SourceCursor(Cursor, tag="g"):
    segment: int = 0
    at: Cursor | None = None
    taken: int = 0  # rows since the last change, the excluded ones too
    handed: dict[str, Cursor] | None = None  # what earlier segments have handed over, and no stream has yet taken

    counts_source_rows = True

    @property
    def rows_before(self) -> int:
        return self.taken

    def children(self) -> list[Cursor]:
        return [*super().children(), *(self.handed or {}).values()]

    def stops(self, key: str, mixtures: Mapping[str, MixtureLayout]) -> dict[str, LaneStop]:
        return {key: LaneStop(self)}


class _SourceStream(Stream):
    """Numbers a source's rows for the streams above.

    It drops rows that are excluded, or that an edited filter rejects.
    """

    def __init__(self, plan: Changeable, layout: SourceLayout, context: Context, at: SourceCursor) -> None:
        self._plan = plan
        self._layout = layout
        self._context = context
        self._remnants = plan.remnants(layout, context)
        require(at.segment <= len(self._remnants), "a lane's segment")
        self._segment = at.segment
        self._taken = at.taken
        self._handed = at.handed or {}
        self._drops_rows = plan.excludes_rows or any(remnant.verdicts for remnant in self._remnants)
        self._open(at.at)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        if not self._drops_rows:
            return self._take(count, bad_rows)
        return take_kept(partial(self._take_included, bad_rows), count, self.inner, self._context.lanes)

    def cursor(self, by_value: bool = False) -> Cursor:
        return SourceCursor(self._segment, self.inner.cursor(by_value), self._taken, self._handed or None)

    def _take_included(self, bad_rows: list[BadRow], count: int) -> tuple[Rows, int]:
        rows = self._take(count, bad_rows)
        return rows[np.flatnonzero(rows.origins[:, EXCLUDED] == 0)], len(rows)

    def _take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        rows = self.inner.take(count, bad_rows)
        while self._segment < len(self._remnants) and len(rows) < count:
            self._segment += 1
            self._handed = self._handed | self.inner.hand_over()
            self._open(None)
            rows = Rows.join([rows, restored(self.inner).take(count - len(rows), bad_rows)])
        first = self._taken
        self._taken += len(rows)
        if self._plan.is_outermost and not self._drops_rows:
            return rows
        rows = rows.with_column(LABEL, np.arange(first, self._taken))
        rows.origins[:, SOURCE] = self._plan.label
        rows.origins[:, COST] = 0
        return rows

    def _open(self, cursor: Cursor | None) -> None:
        plan = self._plan
        remnant = self._remnants[self._segment] if self._segment < len(self._remnants) else None
        handed = (remnant.handed or {} if remnant and cursor is None else {}) | self._handed
        context = with_handed(plan.segment_context(self._layout, self._context, remnant), handed)
        self.inner = plan.open_segment(Layers.of(remnant, cursor, len(plan.stages)), context)
        self._handed = not_taken(handed, self.inner)


def with_handed(context: Context, handed: dict[str, Cursor]) -> Context:
    return context._replace(reading=replace(context.reading, handed=handed)) if handed else context


def not_taken(handed: dict[str, Cursor], stream: Stream) -> dict[str, Cursor]:
    """Return the part of the handed-over state that belongs to streams which are not open yet."""
    taken = stream.hand_over() if handed else {}
    return {name: cursor for name, cursor in handed.items() if name not in taken}
