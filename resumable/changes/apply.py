"""Translates a position under an old layout to the same point under a new layout."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar
from urllib.parse import unquote

from resumable.changes.balances import balances_after
from resumable.changes.changeable import Changeable
from resumable.changes.compare import Carried, Comparison
from resumable.changes.refusals import cannot_continue, source_name
from resumable.changes.replay import Replayed, replay
from resumable.changes.unread import Reader, Unread, collect_unread
from resumable.errors import StateMismatchError
from resumable.state import codec
from resumable.state.lanes import LaneCursor
from resumable.state.layout import Change, Dropped, LaneStop, Layout, Remaining, SourceLayout, SourceMetrics, repeats_of
from resumable.state.metrics import LaneView, epoch_metrics, lane_views, summed_totals
from resumable.state.samples import Samples
from resumable.state.saved import Position, WrittenLayout
from resumable.streams.base import Plan
from resumable.streams.context import Context
from resumable.streams.lane import PipelineSpec
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.reading_list import ReadingList
from resumable.streams.rows.verdicts import Verdicts, verdicts_in
from resumable.support import diagnostics

CHANGES_KEPT = 200

Result = TypeVar("Result")
Stops = dict[str, tuple[LaneStop, ...]]  # by the key of a pass over a source: each old lane's position


class Share(Protocol):
    """Runs each job on some rank, and sends all the results to every rank."""

    def __call__(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]: ...


def run_here(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    return [job() for job in jobs]


class _OldPass(NamedTuple):
    """One pass over a source that is in both layouts, with each old lane's stop and context."""

    node: Changeable
    carried: Carried
    lanes: list[tuple[LaneStop, Context]]


def apply(
    comparison: Comparison, position: Position, lanes: int, current: Layout, spec: PipelineSpec, share: Share
) -> Position:
    """Return the position from which the new lanes start. `current` is the dataset's layout at an epoch's start."""
    saved = position.layout.value
    change = _change(comparison, position, lanes)
    changes = (*saved.changes, change)[-CHANGES_KEPT:]
    layout = current._replace(changes=changes, last_epoch=saved.last_epoch, totals=saved.totals).in_run_of(saved)
    layout = layout._replace(partial_passes=saved.partial_passes, earlier_names=earlier_names(saved, comparison))
    if saved.has_mixture_of(current):  # else the script's new weights apply
        layout = layout._replace(live_weights=saved.live_weights)
    if not position.cursors:
        return position._replace(layout=WrittenLayout(layout._replace(balances=saved.balances)))

    old_lanes = lane_views(saved, position.cursors)
    stops = _stops(saved, old_lanes)
    metrics = epoch_metrics(saved, summed_totals(saved, old_lanes))
    balances = balances_after(saved, current, old_lanes, lanes)
    if (member := comparison.was_alone) is not None:
        stops = {member: stops[""], repeats_of(member): stops[repeats_of("")]}
        metrics = metrics._replace(sources={member: metrics.sources[""]})
        saved = saved._replace(sources={})
    root = spec.context(saved, position.epoch, 0, 2, "job")
    passes = [
        _OldPass(node, comparison.carried[node.key], _old_lanes(stops[node.pass_key], context))
        for node, context in _sources_in(spec.plan, root)
        if node.key in comparison.carried
    ]
    for one_pass in passes:
        lane_state = one_pass.node.traits.lane_state
        if lane_state and len(one_pass.lanes) != lanes:
            raise cannot_continue(
                f"{lane_state} keeps something for each of {len(one_pass.lanes)} lanes, which {lanes} "
                "lanes cannot share. Change lanes at the start of an epoch"
            )
    generation = saved.generation + 1
    sources = dict(current.sources or {})
    for key, carried in comparison.carried.items():
        old = carried.old
        sources[key] = sources[key]._replace(
            tables=carried.tables,
            generation=generation,
            staged=old.staged,
            runs=old.runs,
            buffer=old.buffer,
            lone_seed=old.lone_seed,
            dealing=old.dealing,
        )
        if key in metrics.sources:
            metrics.sources[key] = _resized(metrics.sources[key], carried)
    results = _replay_all(passes, sources, [verdicts_in(lane.cursor.at) for lane in old_lanes], share)
    _refuse_repeats(sum(one_pass.repeated for by_lane in results for one_pass in by_lane), spec.verifies)
    for old_pass, replayed in zip(passes, results, strict=True):
        node = old_pass.node
        left = _remaining(old_pass, replayed, sources[node.key], lanes)
        source = sources[node.key]
        sources[node.key] = source._replace(repeats=left) if node.repeats else source._replace(remaining=left)
    layout = layout._replace(
        sources=sources,
        generation=generation,
        dropped=_dropped(saved, stops, sources) or None,
        earlier=metrics,
        balances=balances or None,
        balances_at_start=saved.balances_at_start if saved.generation else saved.balances,
    )
    cursors = (_first_cursor(old_lanes, comparison.was_alone),) * lanes
    return position._replace(layout=WrittenLayout(layout), next_lane=0, cursors=cursors, buffers=((),) * lanes)


def earlier_names(saved: Layout, comparison: Comparison) -> tuple[str, ...]:
    if comparison.was_alone is None:
        return tuple(saved.source_names)
    return (unquote(comparison.was_alone.split("/")[1]),)


def _first_cursor(old_lanes: Sequence[LaneView], was_alone: str | None) -> str:
    """Return the cursor of each new lane. It contains only the old samples, which the sources must still match."""
    member = source_name(was_alone or "") or ""
    samples = [lane.cursor.samples.by_name for lane in old_lanes[:1] if lane.cursor.samples]
    by_name = {member + name: sample for saved in samples for name, sample in saved.items()}
    return codec.write(LaneCursor(samples=Samples(by_name))) if by_name else ""


def _change(comparison: Comparison, position: Position, lanes: int) -> Change:
    changes = list(comparison.changes)
    if len(position.cursors) not in (0, lanes):
        changes.insert(0, f"lanes {len(position.cursors)} -> {lanes}")
    return Change(position.epoch, position.step, "; ".join(changes) or "the order of the files")


def _sources_in(plan: Plan, context: Context) -> Iterator[tuple[Changeable, Context]]:
    """Yield each source's first pass and its repeats, with their contexts."""
    if isinstance(plan, Changeable):
        yield plan, context
    elif isinstance(plan, Mixed):
        for found in filter(None, (one_pass for name in plan.plans for one_pass in plan.passes(name, context))):
            yield from _sources_in(*found)
    else:
        for child in plan.children():
            yield from _sources_in(child, context)


def _resized(metrics: SourceMetrics, carried: Carried) -> SourceMetrics:
    """Scale a source's estimated size to its new number of files."""
    before, after = (
        sum(table.files - len(table.removed) for table in tables) for tables in (carried.old.tables, carried.tables)
    )
    return metrics._replace(size=metrics.size * after / max(1, before))


def _stops(saved: Layout, lanes: Sequence[LaneView]) -> Stops:
    if any(lane.cursor.into and lane.cursor.at and not lane.cursor.at.counts_source_rows for lane in lanes):
        raise cannot_continue("it is of a mixture or a packer that was not read by a ResumableDataLoader")
    stops: Stops = {}
    for key in (pass_key for source in saved.sources or {} for pass_key in (source, repeats_of(source))):
        lane_ends = [(lane.stops.get(key, LaneStop()), lane.cursor.extended) for lane in lanes]
        stops[key] = tuple(LaneStop(stop.at, stop.given, stop.done, extended) for stop, extended in lane_ends)
    for key, dropped in (saved.dropped or {}).items():
        stops[key] = dropped.first
        stops[repeats_of(key)] = dropped.repeats or (LaneStop(),) * len(dropped.first)
    return stops


def _old_lanes(stops: Sequence[LaneStop], context: Context) -> list[tuple[LaneStop, Context]]:
    lanes = []
    for lane, stop in enumerate(stops):
        ends_with_job = context.consumer.ending == "job" and len(stops) > 1
        ending = "lane" if not ends_with_job else "extended" if stop.extended else "job"
        lanes.append((stop, context._replace(lane=lane, lanes=len(stops)).consumed(ending=ending)))
    return lanes


def _replay_all(
    passes: Sequence[_OldPass], sources: dict[str, SourceLayout], verdicts: Sequence[Verdicts], share: Share
) -> list[list[Replayed]]:
    """Replay every old lane of every pass. `verdicts` are the filter results recorded in each lane's cursor."""
    by_lane = dict(enumerate(verdicts))  # a source that returns may have had more lanes
    jobs = [
        partial(replay, node, carried, sources[node.key].stages, stop, context, by_lane.get(context.lane, {}))
        for node, carried, lanes in passes
        for stop, context in lanes
    ]
    in_order = iter(share(jobs))
    return [list(islice(in_order, len(one_pass.lanes))) for one_pass in passes]


def _refuse_repeats(rows: int, verifies: bool) -> None:
    cause = f"A removed file was open, so the windows that drew on it start again: up to {rows} rows come twice."
    if rows and verifies:
        raise StateMismatchError(
            f"{cause} Keep the file until the epoch ends, and leave its rows out with exclude=[Origin(source, shard)]. "
            "If it is gone, pass verify=False for this one resume, which accepts the repeats."
        )
    if rows:
        diagnostics.warn(cause)


def _remaining(old_pass: _OldPass, replayed: Sequence[Replayed], layout: SourceLayout, lanes: int) -> Remaining:
    node = old_pass.node
    old = old_pass.carried.old
    contexts = [context for _, context in old_pass.lanes]
    readers = [
        Reader(node.segment_context(old, context, remnant), reach)
        for context, result in zip(contexts, replayed, strict=True)
        for remnant, reach in result.segments
    ]
    whole = node.segment_context(old, contexts[0])
    unread = Unread(ReadingList(whole.reading.layout, source=layout), lanes)
    collect_unread(node.body(old, len(node.stages)), unread, whole, readers)
    remnants = tuple(remnant for result in replayed for remnant in result.remnants)
    if node.repeats and layout.max_passes:  # it may be lower than it was
        remnants = tuple(remnant for remnant in remnants if remnant.parts.get("", (0, 0))[0] < layout.max_passes - 1)
    return Remaining(unread.pieces, unread.first_parts, remnants)


def _dropped(saved: Layout, stops: Stops, present: Collection[str]) -> dict[str, Dropped]:
    dropped = {key: entry for key, entry in (saved.dropped or {}).items() if key not in present}
    for key, source in (saved.sources or {}).items():
        if key not in present:
            repeats = stops[repeats_of(key)]
            dropped[key] = Dropped(source, stops[key], repeats if any(stop.at for stop in repeats) else ())
    return dropped
