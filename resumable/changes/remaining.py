"""The pieces of a source that no old lane has read, split so that each new lane gets some."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from resumable.changes.replay import Reached
from resumable.order.assignment import Piece, Split, cut, parts_for
from resumable.state.layout import SourceLayout
from resumable.streams.base import Context, Plan, Wrapping
from resumable.streams.mixture import Mixed
from resumable.streams.pieces import is_empty
from resumable.streams.sequence import Chained, Sequential
from resumable.streams.sharded import Sharded


class Reader(NamedTuple):
    """An old segment, at one node of the plan that it has not finished."""

    context: Context
    reached: Reached | None  # None if it has not come to this node


class Collector:
    """Walks the plan for all old segments at once. `base` is a context of the old layout, in no remnant."""

    def __init__(self, layout: SourceLayout, lanes: int) -> None:
        self._layout, self._lanes = layout, lanes
        self.pieces: dict[str, tuple[Piece, ...]] = {}
        self.first_parts: dict[str, int] = {}

    def visit(self, plan: Plan, base: Context, readers: Sequence[Reader]) -> None:
        if isinstance(plan, Sharded):
            self._leaf(plan, base, readers)
        elif isinstance(plan, Sequential):
            self._sequence(plan, base, readers)
        elif isinstance(plan, Mixed):
            self._mixture(plan, base, readers)
        else:
            assert isinstance(plan, Wrapping)
            inside = [Reader(plan.inner_context(context), reached) for context, reached in readers]
            self.visit(plan.inner, plan.inner_context(base), inside)

    def _mixture(self, plan: Mixed, base: Context, readers: Sequence[Reader]) -> None:
        for name in plan.plans:
            first, repeats = plan.passes(name, base)
            firsts, repeaters = [], []
            for context, reached in readers:
                own, again = plan.passes(name, context)
                repeating = bool(again and reached and first.context.address in reached.exhausted)
                firsts += [Reader(own.context, reached)] * (not repeating)
                repeaters += [Reader(again.context, reached if repeating else None)] if again else []
            self.visit(first.plan, first.context, firsts)
            if repeats:
                self.visit(repeats.plan, repeats.context, repeaters)

    def _sequence(self, plan: Sequential, base: Context, readers: Sequence[Reader]) -> None:
        """Parts that some lane has reached get explicit pieces. Later ones are assigned as usual."""
        if plan.parts == 0:
            return
        address = base.address
        readers = [reader for reader in readers if plan.bounds(reader.context)[1] != 0]
        current = [reached.parts[address] if reached else plan.bounds(context)[0] for context, reached in readers]
        stops = [plan.bounds(context)[1] or 0 for context, _ in readers if context.remnant]
        explicit = [
            each[len(address) + 1 :].partition("/")[0]
            for each in (base.remaining.pieces if base.remaining else ())
            if each.startswith(f"{address}/")
        ]
        last = max(
            [plan.bounds(base)[0], *current, *(stop - 1 for stop in stops), *map(int, filter(str.isdigit, explicit))]
        )
        if plan.parts and sum(not context.remnant for context, _ in readers) < base.lanes:  # some lane is past all
            last = plan.parts - 1
        first = self.first_parts[address] = 0 if isinstance(plan, Chained) else min(current, default=last)
        for part in range(first, last + 1):
            inside = [
                Reader(plan.part(part, context)[1], reached if part == own else None)
                for (context, reached), own in zip(readers, current, strict=True)
                if part >= own
            ]
            self.visit(*plan.part(part, base), inside)

    def _leaf(self, plan: Sharded, base: Context, readers: Sequence[Reader]) -> None:
        old, new = plan.view(base), plan.view(base._replace(source=self._layout))
        pieces: list[Piece] = []
        for context, reached in readers:
            pieces += reached.left[base.address] if reached else plan.view(context).pieces_of(context)[0]
        # Those of files that were removed earlier wait for their return.
        removed, explicit = set(old.table.removed), base.remaining.pieces.get(base.address) if base.remaining else None
        pieces += map(old.whole, removed) if explicit is None else (each for each in explicit if each.shard in removed)
        pieces += map(new.whole, range(len(old.entries), len(new.entries)))
        pieces = sorted(
            (each for each in pieces if not is_empty(each)),
            key=lambda each: (each.shard, each.first_byte, each.start, each.part),
        )
        self.pieces[base.address] = tuple(
            _joined_ranges(pieces) if new.counted else self._split(new, base, _joined_parts(pieces))
        )

    def _split(self, plan: Sharded, context: Context, pieces: list[Piece]) -> list[Piece]:
        removed = set(plan.table.removed)
        live = [piece for piece in pieces if piece.shard not in removed]
        split: list[Piece] = []
        for place, piece in enumerate(live):
            wanted, needed = (parts_for(place, len(live), self._lanes, cheap) for cheap in (True, False))
            split += _split_piece(plan, context, piece, wanted, needed)
        return [*split, *(piece for piece in pieces if piece.shard in removed)]


def _joined_ranges(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for shard, start, stop, *_ in pieces:
        if joined and joined[-1].shard == shard and joined[-1].stop == start:
            start = joined.pop().start
        joined.append(Piece(shard, start, stop))
    return joined


def _joined_parts(pieces: list[Piece]) -> list[Piece]:
    """A shard of which no part was begun is whole again."""
    unread = [each for each in pieces if each == Piece(each.shard, 0, None, *each[3:7])]
    whole = {
        shard
        for (shard, parts), count in Counter((each.shard, each.parts) for each in unread).items()
        if count == parts
    }
    return list(dict.fromkeys(Piece(piece.shard) if piece.shard in whole else piece for piece in pieces))


def _split_piece(plan: Sharded, context: Context, piece: Piece, wanted: int, needed: int) -> list[Piece]:
    """Into `wanted` parts if that costs nothing. Strides read a shard once each, so they are only the `needed`."""
    by_bytes = plan.splits_by_bytes(context)
    parts, multiple = wanted if plan.seekable or by_bytes else needed, plan.multiple(context, not plan.seekable)
    if parts == 1:
        return [piece]
    if piece == Piece(piece.shard):
        split: Split = "rows" if plan.seekable else "bytes" if by_bytes else "strides"
        parts = needed if by_bytes and multiple > 1 else parts  # a small file would fall back to strides
        return [Piece(piece.shard, 0, None, part, parts, split, multiple) for part in range(parts)]
    retrier = context.services.retrier
    with plan.entries[piece.shard].shard.opened(retrier) as shard:
        piece = shard.resolve(piece)
        if plan.seekable:
            rows = (shard.count() if piece.stop is None else piece.stop) - piece.start
            bounds = pairwise(piece.start + cut(max(0, rows), part, parts, multiple) for part in range(parts + 1))
            return [Piece(piece.shard, start, stop) for start, stop in bounds if start < stop]
        if by_bytes and (ranges := shard.split_bytes(piece, parts)):
            return ranges
    multiple = piece.multiple if piece.parts > 1 else multiple
    return [
        piece._replace(
            part=piece.part + part * piece.parts, parts=piece.parts * needed, split="strides", multiple=multiple
        )
        for part in range(needed)
    ]
