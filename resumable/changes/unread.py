"""Collecting the pieces that no lane has read, from a source's plan and from how far each old lane had come."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import NamedTuple

from resumable.changes import splitting
from resumable.order.assignment import Piece
from resumable.streams.base import Plan, Reach, Wrapping
from resumable.streams.context import Context
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.mixing.sequence import Sequential
from resumable.streams.reading_list import ReadingList
from resumable.streams.shards.sharded import Sharded


class Reader(NamedTuple):
    """One lane, at a node of the plan that it has not finished."""

    context: Context
    reach: Reach | None  # None if it has not come to this node


@dataclass
class Unread:
    """What no lane has read of one source, prepared for the lanes that are to read it."""

    reading: ReadingList  # the files that there are now
    lanes: int
    pieces: dict[str, tuple[Piece, ...]] = field(default_factory=dict)  # by address
    first_parts: dict[str, int] = field(default_factory=dict)


@singledispatch
def collect_unread(plan: Plan, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
    """Add the unread pieces beneath this plan to `unread`. `whole` is the context that all old lanes had in common."""
    raise NotImplementedError


@collect_unread.register
def _beneath_one(plan: Wrapping, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
    inside = [Reader(plan.inner_context(context), reach) for context, reach in readers]
    collect_unread(plan.inner, unread, plan.inner_context(whole), inside)


@collect_unread.register
def _in_members(plan: Mixed, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
    for name in plan.plans:
        first, repeats = plan.passes(name, whole)
        in_first = []
        in_repeats = []
        for context, reach in readers:
            first_pass, again = plan.passes(name, context)
            if again and reach and first.context.reading.address in reach.exhausted:
                in_repeats.append(Reader(again.context, reach))
                continue
            in_first.append(Reader(first_pass.context, reach))
            if again:
                in_repeats.append(Reader(again.context, None))
        collect_unread(first.plan, unread, first.context, in_first)
        if repeats:
            collect_unread(repeats.plan, unread, repeats.context, in_repeats)


@collect_unread.register
def _in_parts(plan: Sequential, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
    """Collect explicit pieces for the parts that some lane has reached. Later parts are assigned as usual."""
    if plan.parts == 0:
        return
    address = whole.reading.address
    last = max(whole.reading.parts(plan.parts).first, whole.reading.last_listed_part())
    standing: list[tuple[Reader, int]] = []
    for reader in readers:
        first, stop, _ = reader.context.reading.parts(plan.parts)
        if stop is None or first < stop:
            part = reader.reach.parts[address][1] if reader.reach else first
            standing.append((reader, part))
            last = max(last, part if reader.context.reading.is_share else (stop or 0) - 1)
    some_lane_is_past_all = sum(reader.context.reading.is_share for reader, _ in standing) < whole.lanes
    if plan.parts and some_lane_is_past_all:
        last = max(last, plan.parts - 1)
    first = unread.first_parts[address] = plan.first_unread([part for _, part in standing], last)
    for part in range(first, last + 1):
        inside = [
            Reader(plan.part(part, context)[1], reach if part == lane_part else None)
            for (context, reach), lane_part in standing
            if part >= lane_part
        ]
        inner, context = plan.part(part, whole)
        collect_unread(inner, unread, context, inside)


@collect_unread.register
def _in_shards(plan: Sharded, unread: Unread, whole: Context, readers: Sequence[Reader]) -> None:
    address = whole.reading.address
    old = plan.view(whole.reading)
    new = plan.view(unread.reading)
    pieces: list[Piece] = []
    for context, reach in readers:
        pieces += reach.left[address] if reach else plan.view(context.reading).pieces_of(context)[0]
    # No lane had the pieces of absent files, which wait for those to return.
    absent = set(old.table.removed)
    listed = whole.reading.pieces_to_assign()
    if listed is None:
        pieces += map(old.whole, absent)
    else:
        pieces += (piece for piece in listed if piece.shard in absent)
    for added in range(len(old.entries), len(new.entries)):
        parent = new.entries[added].shard.inherits
        if parent is None:
            pieces.append(new.whole(added))
        else:
            pieces += [piece._replace(shard=added) for piece in pieces if piece.shard == parent]
    unread.pieces[address] = tuple(splitting.prepared(new, whole, pieces, unread.lanes))
