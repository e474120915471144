"""Rebuilding what an old lane had in hand, to learn how far each of its pieces was read."""

from typing import NamedTuple

from resumable.changes.compare import Carried
from resumable.changes.pipeline import leaves
from resumable.changes.stops import Layers
from resumable.order.assignment import Piece
from resumable.state.cursors import Cursor, Given, SegmentsCursor, expect
from resumable.state.layout import LaneStop, OldPieces, Remnant, SourceLayout, StageLayout, step_into
from resumable.streams.base import Context, LaneServices
from resumable.streams.mixture import MixtureStream
from resumable.streams.open_pieces import OpenPieces
from resumable.streams.segments import Changeable, SkipStream, remnants_of
from resumable.streams.sequence import SequenceStream
from resumable.streams.shard import RemovedShardError


class Reached(NamedTuple):
    """How far one segment had read, by address. None in its place means that it had not begun."""

    left: dict[str, list[Piece]]
    parts: dict[str, int]
    exhausted: set[str]  # members of mixtures


class Replayed(NamedTuple):
    remnants: list[Remnant]
    segments: list[tuple[Remnant | None, Reached | None]]  # those that may have pieces left; None is the assignment
    repeated: int = 0  # rows that will come again


def layout_before(carried: Carried) -> SourceLayout:
    return carried.old._replace(tables=tuple(table.before for table in carried.tables))


def replay(
    node: Changeable, carried: Carried, stages: tuple[StageLayout, ...], stop: LaneStop, context: Context
) -> Replayed:
    """`stages` are the source's new ones. `context` is the old lane's, at this source."""
    if stop.done:
        return Replayed([], [])
    old = layout_before(carried)
    remaining = node.remaining(old)
    at = SegmentsCursor(0, stop.at) if remaining is None else expect(stop.at, SegmentsCursor) or SegmentsCursor()
    kept = next(
        (depth for depth, stage in enumerate(old.stages) if stages[depth : depth + 1] != (stage,)), len(old.stages)
    )
    tables = list(zip(carried.tables, leaves(node), strict=True))
    loses_files = any(table.removed for table, _ in tables)
    reorders = any(table.before.removed != table.after.removed and leaf.interleaves_files for table, leaf in tables)
    untouched = stages == old.stages and not loses_files and not reorders
    remnants, segments, repeated, given = list[Remnant](), list[tuple[Remnant | None, Reached | None]](), 0, stop.given
    for place, remnant in enumerate([*remnants_of(remaining, context.lane, context.lanes), None][at.segment :]):
        cursor: Cursor = at.at if not place and at.at is not None else remnant and remnant.at
        if given == Given() and remnant and untouched:
            remnants.append(remnant._replace(at=cursor))
            continue
        if given == Given() and cursor is None:
            segments.append((None, None))
            continue
        layers = Layers(cursor, remnant.depths if remnant else (), len(old.stages))
        layers.skip(layers.lower(node, old.stages, kept, given, context.services.bad_rows.limit > 0))
        inside = node.context_in(old, context, remnant)
        try:
            if reorders:
                raise RemovedShardError
            new, reached, given = _replay_segment(node, layers, inside, refuses_removed=True)
        except RemovedShardError:
            repeated += layers.rewind()
            new, reached, given = _replay_segment(node, layers, inside, refuses_removed=False)
        remnants.append(new)
        segments.append((remnant, reached))
    return Replayed(remnants, segments, repeated)


def _replay_segment(
    node: Changeable, layers: Layers, context: Context, refuses_removed: bool
) -> tuple[Remnant, Reached, Given]:
    """Also returns what is given of the segments after it."""
    old, outer = context.source, context.services
    assert old
    retrier = outer.retrier.another()
    services = LaneServices(
        outer.names, retrier, outer.bad_rows.another(retrier), opened={}, refuses_removed=refuses_removed
    )
    with services.cleanup:
        stream = node.open_layers(layers.depths, layers.depth, context._replace(services=services), layers.at)
        services.restore()
    assert isinstance(stream, SkipStream)
    reached, pieces, parts, ended = Reached({}, {}, set()), {}, {}, []
    for (address, _), (first, *others) in (services.opened or {}).items():
        last = others[-1] if others else first  # a mixture reopens a member that it drew too much from
        if isinstance(last, OpenPieces):
            assigned, read, reached.left[address] = last.divide(first)
            pieces[address] = OldPieces(assigned, tuple(read), tuple(read.values()))
        elif isinstance(last, SequenceStream):
            parts[address], reached.parts[address] = (last.first, last.part), last.part
        elif isinstance(last, MixtureStream):
            reached.exhausted.update(step_into(address, name) for name in last.exhausted_members)
            ended += [address] * last.ended_by_rule
    before = context.remnant
    weights = before.weights if before else old.weights or {}
    counts = before.counts if before else tuple(table.files for table in old.tables)
    lane = context.lane, context.lanes, context.generation
    return (
        Remnant(*lane, stream.cursor(), layers.depths, pieces, parts, weights, tuple(ended), counts),
        reached,
        stream.beyond,
    )
