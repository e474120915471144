"""From a position under an old layout to the same point under a new one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from resumable import diagnostics
from resumable.changes.compare import Carried, Comparison
from resumable.changes.remaining import Collector, Reader
from resumable.changes.replay import Replayed, layout_before, replay
from resumable.changes.stops import stops_of
from resumable.state.codec import read_lane
from resumable.state.layout import Change, Dropped, LaneStop, Layout, Remaining, SourceLayout, repeats_of
from resumable.state.progress import source_totals
from resumable.state.saved import Position, WrittenLayout
from resumable.streams.base import Context, Plan
from resumable.streams.lane import PipelineSpec
from resumable.streams.mixture import Mixed
from resumable.streams.segments import Changeable

CHANGES_KEPT = 200

Share = Callable[[Sequence[Callable[[], Any]]], list[Any]]  # runs each job on some rank, and gives all results to all


def run_here(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    return [job() for job in jobs]


def apply(
    comparison: Comparison, position: Position, lanes: int, current: Layout, spec: PipelineSpec, share: Share
) -> Position:
    saved, carried = comparison.saved, comparison.carried
    changes = [f"lanes {len(position.cursors)} -> {lanes}"] * (
        len(position.cursors) not in (0, lanes)
    ) + comparison.changes
    change = Change(position.epoch, position.step, "; ".join(changes) or "the order of the files")
    diagnostics.log(f"Continuing at epoch {change.epoch}, step {change.step} with a change: {change.text}.")
    layout = current._replace(changes=(*saved.changes, change)[-CHANGES_KEPT:])
    if not position.cursors:
        return position._replace(layout=WrittenLayout(layout))

    cursors = [read_lane(text) for text in position.cursors]
    stops = _stops_by_source(saved, [stops_of(cursor, saved.mixtures or {}) for cursor in cursors])
    root = spec.context(saved, position.epoch, 0, 2, "job")._replace(keep_rows=False)
    passes = [(node, context) for node, context in _sources_in(spec.plan, root) if node.key in carried]
    sources = dict(current.sources or {})
    jobs = [
        partial(replay, node, carried[node.key], sources[node.key].stages, stop, own)
        for node, context in passes
        for stop, own in _old_lanes(stops[_pass_key(node)], context)
    ]
    results: list[Replayed] = share(jobs)
    if repeated := sum(result.repeated for result in results):
        diagnostics.warn(
            f"A removed file was open, so the windows that drew on it start again: up to {repeated} rows come twice."
        )
    generation = saved.generation + 1
    for key, each in carried.items():
        tables = tuple(table.after for table in each.tables)
        kept = {name: getattr(each.old, name) for name in ("staged", "runs", "buffer")}
        sources[key] = sources[key]._replace(tables=tables, generation=generation, **kept)
    for node, context in passes:
        contexts = [own for _, own in _old_lanes(stops[_pass_key(node)], context)]
        own, results = results[: len(contexts)], results[len(contexts) :]
        left = _remaining(node, carried[node.key], sources[node.key], lanes, contexts, own)
        source = sources[node.key]
        sources[node.key] = source._replace(repeats=left) if node.repeats else source._replace(remaining=left)
    dropped = _dropped(comparison, stops, sources)
    layout = layout._replace(
        sources=sources, generation=generation, dropped=dropped or None, totals=source_totals(saved, cursors) or None
    )
    return position._replace(layout=WrittenLayout(layout), next_lane=0, cursors=("",) * lanes, buffers=((),) * lanes)


def _pass_key(node: Changeable) -> str:
    return repeats_of(node.key) if node.repeats else node.key


def _sources_in(plan: Plan, context: Context) -> Iterator[tuple[Changeable, Context]]:
    if isinstance(plan, Changeable):
        yield plan, context
    elif isinstance(plan, Mixed):
        for own in (each for name in plan.plans for each in plan.passes(name, context) if each):
            yield from _sources_in(*own)
    else:
        yield from _sources_in(plan.children()[0], context)


def _stops_by_source(saved: Layout, by_lane: list[dict[str, LaneStop]]) -> dict[str, tuple[LaneStop, ...]]:
    stops = {key: tuple(lane[key] for lane in by_lane) for key in by_lane[0]}
    for key, dropped in (saved.dropped or {}).items():
        stops[key], stops[repeats_of(key)] = dropped.first, dropped.repeats
    return stops


def _old_lanes(stops: Sequence[LaneStop], context: Context) -> Iterator[tuple[LaneStop, Context]]:
    for lane, stop in enumerate(stops):
        extended = stop.extended and context.ending == "job"
        yield stop, context._replace(lane=lane, lanes=len(stops), ending="extended" if extended else "lane")


def _remaining(
    node: Changeable,
    carried: Carried,
    layout: SourceLayout,
    lanes: int,
    contexts: list[Context],
    results: list[Replayed],
) -> Remaining:
    old = layout_before(carried)
    readers = [
        Reader(node.context_in(old, context, remnant), reached)
        for context, result in zip(contexts, results, strict=True)
        for remnant, reached in result.segments
    ]
    collector = Collector(layout, lanes)
    collector.visit(node.body(old, len(node.stages)), node.context_in(old, contexts[0]), readers)
    remnants = tuple(remnant for result in results for remnant in result.remnants)
    return Remaining(collector.pieces, collector.first_parts, remnants)


def _dropped(
    comparison: Comparison, stops: dict[str, tuple[LaneStop, ...]], present: dict[str, SourceLayout]
) -> dict[str, Dropped]:
    saved = comparison.saved
    layouts = {**dict.fromkeys(comparison.unknown, SourceLayout("", ())), **(saved.sources or {})}
    newly = {
        key: Dropped(layout, stops[key], stops.get(repeats_of(key), ()), comparison.unknown.get(key))
        for key, layout in layouts.items()
    }
    return {key: each for key, each in {**(saved.dropped or {}), **newly}.items() if key not in present}
