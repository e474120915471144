"""Rebuilds an old lane's buffers, to learn how far each of its pieces was read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from resumable.changes.changeable import Changeable, SourceCursor, not_taken, with_handed
from resumable.changes.compare import Carried
from resumable.changes.layers import Layers, StagesInUseError
from resumable.changes.reading_lists import AfterChange
from resumable.changes.refusals import cannot_continue, name_of
from resumable.changes.skipping import SkipStream
from resumable.state.cursors import Cursor
from resumable.state.given import Given
from resumable.state.layout import LaneStop, Remnant, StageLayout
from resumable.streams.base import Reach, restored
from resumable.streams.context import Context
from resumable.streams.rows.verdicts import EarlierVerdicts, Verdicts, packed, verdicts_in
from resumable.streams.shards.shard import MissedShardError

PASSED_AT_ONCE = 1024


class Replayed(NamedTuple):
    """What remains of one source in one old lane."""

    remnants: list[Remnant]
    # The segments that may have pieces left, each with how far it had read. None as a remnant is the lane's share.
    segments: list[tuple[Remnant | None, Reach | None]]
    repeated: int = 0  # rows that will come again


def replay(
    node: Changeable,
    carried: Carried,
    stages: tuple[StageLayout, ...],
    stop: LaneStop,
    context: Context,
    verdicts: Verdicts,
) -> Replayed:
    """Read an old lane's buffers of one source again, and turn them into remnants.

    `stages` are the source's new ones. `context` and `verdicts` are the old lane's.
    """
    if stop.done:
        return Replayed([], [])
    old = carried.old
    at = SourceCursor.expect(stop.at) or SourceCursor()
    verdicts = verdicts | verdicts_in(stop.at)
    is_untouched = stages == old.stages and not any(carried.removed) and not carried.reorders
    remnants: list[Remnant] = []
    segments: list[tuple[Remnant | None, Reach | None]] = []
    repeated = 0
    given = stop.given
    cursor = at.at
    handed = at.handed or {}
    for remnant in [*node.remnants(old, context), None][at.segment :]:
        layers = Layers.of(remnant, cursor, len(old.stages))
        cursor = None
        if given == Given() and remnant and is_untouched and not (verdicts and layers.at is not remnant.at):
            remnants.append(remnant._replace(at=layers.at, handed=(remnant.handed or {}) | handed or None))
            handed = {}
            continue
        if given == Given() and layers.at is None:
            segments.append((None, None))
            continue
        layers.skip(_take_off_changed_stages(node, layers, old.stages, stages, given, context))
        handed = ((remnant.handed if remnant else None) or {}) | handed
        inside = with_handed(node.segment_context(old, context, remnant), handed)
        earlier = EarlierVerdicts(inside.reading.verdicts.noted | verdicts)
        inside = inside._replace(reading=replace(inside.reading, verdicts=earlier))
        try:
            if carried.reorders:
                raise MissedShardError
            new, reach, given, handed = _survey(node, layers, inside, carried, remnant, misses_removed=True)
        except MissedShardError:
            repeated += layers.rewind()
            new, reach, given, handed = _survey(node, layers, inside, carried, remnant, misses_removed=False)
        repeated += reach.rows_to_repeat
        if reach.may_go_on.intersection(new.ended):
            remnants += _with_sequel(node, new, layers.depth, context, carried, reach)
        else:
            remnants.append(new)
        if not new.has_sequel:
            segments.append((remnant, reach))
    if node.traits.lane_state:
        remnants = [remnant._replace(host=context.lane) for remnant in remnants]
    return Replayed(remnants, segments, repeated)


def _take_off_changed_stages(
    node: Changeable,
    layers: Layers,
    old: Sequence[StageLayout],
    new: Sequence[StageLayout],
    given: Given,
    context: Context,
) -> Given:
    kept = 0
    while kept < min(len(old), len(new)) and old[kept] == new[kept]:
        kept += 1
    if context.services.bad_rows.limit:  # any stage may then have left rows out
        old = [stage._replace(keeps_rows=False) for stage in old]
    try:
        return layers.take_off(old, kept, given, node.repeats)
    except StagesInUseError:
        raise cannot_continue(
            f"a changed stage of {name_of(node.key)} had drawn rows that cannot be told from the consumed rows. "
            "Keep the old stages, and add the new ones after them"
        ) from None


def _survey(
    node: Changeable, layers: Layers, context: Context, carried: Carried, before: Remnant | None, misses_removed: bool
) -> tuple[Remnant, Reach, Given, dict[str, Cursor]]:
    """Restore one segment, and record how far that reads.

    It also returns the consumed rows and the handed-over state that belong to the next segment.
    """
    context = _for_survey(context, carried, misses_removed)
    reach = Reach()
    reading = context.reading
    with context.services.resources:
        stream = restored(node.open_segment(layers, context))
        stream.report(reach)
    assert isinstance(stream, SkipStream)
    old = carried.old
    absent = tuple(tuple(sorted(set(reading.files(number).absent))) for number in range(len(old.tables)))
    groups = before.groups if before else tuple(len(table.groups) for table in old.tables)
    remnant = Remnant(
        context.lane,
        context.lanes,
        before.generation if before else old.generation,
        stream.cursor(),
        layers.depths,
        reach.read,
        reach.parts,
        before.recipes if before else old.recipes or {},
        tuple(address for address, ended in reach.ended.items() if ended),
        before.counts if before else tuple(table.files for table in old.tables),
        absent if any(absent) else (),
        groups if any(groups) else (),
        unfinished=tuple(sorted(reach.unfinished)),
        handed=not_taken(dict(reading.handed or {}), stream) or None,
        verdicts=packed(reading.verdicts.used),
        has_sequel=bool(before and before.has_sequel),
    )
    return remnant, reach, stream.beyond, {**(reading.handed or {}), **stream.hand_over()}


def _with_sequel(
    node: Changeable, remnant: Remnant, depth: int, context: Context, carried: Carried, reach: Reach
) -> list[Remnant]:
    """Return the remnants of a lane whose mixture had ended, although the job might have extended it.

    Its members have read rows that the mixture has not taken. A second remnant yields those.
    """
    inside = with_handed(node.segment_context(carried.old, context, remnant), remnant.handed or {})
    inside = _for_survey(inside, carried, misses_removed=False)
    with inside.services.resources:
        stream = restored(node.open_segment(Layers.of(remnant, None, depth), inside))
        while len(stream.take(PASSED_AT_ONCE, [])) == PASSED_AT_ONCE:
            pass
    ended = tuple(address for address in remnant.ended if address not in reach.may_go_on)
    return [remnant._replace(has_sequel=True), remnant._replace(at=stream.cursor(), ended=ended, handed=None)]


def _for_survey(context: Context, carried: Carried, misses_removed: bool) -> Context:
    reading = replace(cast(AfterChange, context.reading), removed=carried.removed, misses_removed=misses_removed)
    return context.apart("survey")._replace(reading=reading)
