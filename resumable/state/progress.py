"""A state's progress, as plain data for the user."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict
from urllib.parse import unquote

import numpy as np

from resumable.state.layout import Balance, EpochMetrics, FinishedEpoch, Layout, PartialPasses, SourceMetrics, step_into
from resumable.state.metrics import (
    LaneView,
    added,
    epoch_metrics,
    lane_sums,
    lane_views,
    positions,
    summed_totals,
    tally_of,
)
from resumable.state.saved import Position, State


class SourceProgress(TypedDict):
    """One member of the outermost mixture.

    Attributes:
        rows: Its rows that were yielded.
        passes: How often it has been fully read.
        tokens: With `by=`, what it has yielded, including any `eos`.
        share: Its part of what the mixture has yielded. The totals of a run lack it.
        repeats: How often it has started again, as a mean over the lanes.
    """

    rows: int
    passes: float
    tokens: NotRequired[float]
    share: NotRequired[float]
    repeats: NotRequired[float]


class LaneProgress(TypedDict):
    """One lane's `rows`, `fraction` and `shards`."""

    rows: int
    fraction: float
    shards: dict[str, int]


class ChangeReport(TypedDict):
    """The `epoch` and `step` of a change, and what `changed`."""

    epoch: int
    step: int
    changed: str


class EpochProgress(TypedDict):
    """The metrics of one epoch.

    Attributes:
        epoch: Its number, from 0.
        step: Its steps so far.
        rows: The rows that it has yielded.
        fraction: The part of it that is done. Where rows are not counted, this takes a source's files to be alike.
        sources: The members of the outermost mixture, by name.
        skipped_rows: The number of bad rows.
        last_skipped: The places of the last three bad rows.
        overlong: The `rows` that `pack` truncated or dropped, and the `tokens` that it left out.
    """

    epoch: int
    step: int
    rows: int
    fraction: float
    sources: dict[str, SourceProgress]
    skipped_rows: int
    last_skipped: list[str]
    overlong: dict[str, int]


class Progress(EpochProgress):
    """What `loader.progress()` returns: the keys of `EpochProgress`, and these.

    Attributes:
        shards: How many are `done`, `open` and `waiting`. Each piece of a shard counts.
        lanes: The metrics of each lane.
        changes: The last 200 changes.
        last_epoch: The metrics of the epoch before, or None.
        totals: What each member has yielded in the whole run.
    """

    shards: dict[str, int]
    lanes: list[LaneProgress]
    changes: list[ChangeReport]
    last_epoch: EpochProgress | None
    totals: dict[str, SourceProgress]


def progress_of(state: State) -> Progress:
    position = state.position
    layout = state.position.layout.value
    lanes = lane_views(layout, position.cursors or ("",) * (state.lanes if state.lane is None else 1))
    now = _so_far(position, summed_totals(layout, lanes))
    last = layout.last_epoch
    shards = {name: sum(lane.tally.shards[name] for lane in lanes) for name in _SHARD_STATES}
    if state.lane is None and layout.is_undisturbed:  # a lane that has not started does not know its assignment
        shards["waiting"] = max(shards["waiting"], layout.shards - shards["done"] - shards["open"])
    totals = _by_member(layout, _run_totals(layout, now.metrics))
    return {
        **_latest_report(position, now),
        "epoch": position.epoch,
        "step": position.step,
        "shards": shards,
        "lanes": [_lane_report(lane) for lane in lanes],
        "changes": [{"epoch": epoch, "step": step, "changed": text} for epoch, step, text in layout.changes],
        "last_epoch": _epoch_report(layout, last) if last else None,
        "totals": {name: _source_report(layout, total) for name, total in totals.items()},
    }


def _latest_report(position: Position, now: FinishedEpoch) -> EpochProgress:
    """Return the current epoch's metrics. Between two epochs, return those of the epoch that has just ended."""
    layout = position.layout.value
    last = layout.last_epoch
    is_between = not position.cursors and last and last.epoch + 1 == position.epoch
    return _epoch_report(layout, last if last and is_between else now)


def carried_over(position: Position, layout: Layout) -> Layout:
    """Add the run's totals up to this position to the layout of a later epoch."""
    old = position.layout.value
    lanes = lane_views(old, position.cursors)
    balances = {key: Balance(reached) for key, reached in positions(old, lanes).items()} or None
    layout = layout._replace(balances=balances)
    if not position.cursors:
        return layout._replace(last_epoch=old.last_epoch, totals=old.totals, partial_passes=old.partial_passes)
    finished = _so_far(position, summed_totals(old, lanes))
    totals = _run_totals(old, finished.metrics)
    partial_passes = _partial_passes(old, finished.metrics, lanes)
    return layout._replace(last_epoch=finished, totals=totals, partial_passes=partial_passes or None)


def _partial_passes(layout: Layout, metrics: EpochMetrics, lanes: Sequence[LaneView]) -> dict[str, PartialPasses]:
    """Count this epoch as a partial pass over each source in which some lane still has an open piece."""
    found = {}
    for key, source in metrics.sources.items():
        stops = (lane.stops[key] for lane in lanes if key in lane.stops)
        if any(tally_of(stop.at).shards["open"] for stop in stops):
            before = (layout.partial_passes or {}).get(key, PartialPasses())
            found[key] = PartialPasses(before.epochs + 1, before.rows + source.used // len(lanes))
    return found


_SHARD_STATES = ("done", "open", "waiting")


def _so_far(position: Position, totals: np.ndarray) -> FinishedEpoch:
    layout = position.layout.value
    metrics = epoch_metrics(layout, totals)
    job = lane_sums(totals)
    is_over = 0 < job.lanes == job.done
    fraction = 1.0 if is_over else _fraction(layout, "", metrics.sources)
    if 0 < job.lanes == job.sized:
        fraction = job.rows / job.size
    counters = position.step, position.rows, min(1.0, fraction), position.bad_rows, position.bad_places
    return FinishedEpoch(position.epoch, *counters, metrics)


def _fraction(layout: Layout, key: str, sources: Mapping[str, SourceMetrics]) -> float:
    """Return the consumed fraction of a source or a mixture."""
    if not (mixture := (layout.mixtures or {}).get(key)):
        return sources.get(key, SourceMetrics()).passes
    passes = {name: _fraction(layout, step_into(key, name), sources) for name in mixture.recipe.names}
    endings = [fraction for name, fraction in passes.items() if mixture.recipe.cap(name) is None]
    if mixture.until == "first" and endings:
        return max(endings)
    if mixture.until == "all" and endings:
        return min(passes.values())
    # It ends when every member has left, so each counts by its size.
    wanted = {name: mixture.recipe.cap(name) or 1 if mixture.until == "first" else 1 for name in passes}
    sizes = {name: sources.get(step_into(key, name), SourceMetrics()).size or 1 for name in passes}
    done = sum(min(passes[name], wanted[name]) * sizes[name] for name in passes)
    return done / sum(wanted[name] * sizes[name] for name in passes)


def _run_totals(layout: Layout, metrics: EpochMetrics) -> dict[str, SourceMetrics]:
    totals = dict(layout.totals or {})
    for key, source in metrics.sources.items():
        totals[key] = added(totals.get(key, SourceMetrics()), source)
    return totals


def _by_member(layout: Layout, sources: Mapping[str, SourceMetrics]) -> dict[str, SourceMetrics]:
    """Sum the metrics for each member of the outermost mixture. The result is empty until one has yielded a row."""
    mixture = (layout.mixtures or {}).get("")
    if not mixture or not any(source.rows or source.tokens for source in sources.values()):
        return {}
    members = dict.fromkeys(mixture.recipe.weights, SourceMetrics())
    for key, part in sources.items():
        if key:
            name = unquote(key.split("/")[1])
            total = added(members.get(name, SourceMetrics()), part)
            members[name] = total._replace(passes=_fraction(layout, step_into("", name), sources), repeats=part.repeats)
    return members


def _source_report(layout: Layout, source: SourceMetrics) -> SourceProgress:
    report: SourceProgress = {"rows": source.rows, "passes": source.passes}
    if layout.settings.by:
        report["tokens"] = int(source.tokens) if source.tokens % 1 == 0 else source.tokens
    return report


def _epoch_report(layout: Layout, epoch: FinishedEpoch) -> EpochProgress:
    members = _by_member(layout, epoch.metrics.sources)
    mixture = (layout.mixtures or {}).get("")
    counted = {name: member.tokens if mixture and mixture.by else member.rows for name, member in members.items()}
    whole = sum(counted.values()) or 1
    sources: dict[str, SourceProgress] = {}
    for name, member in members.items():
        sources[name] = {**_source_report(layout, member), "share": counted[name] / whole}
        if mixture and (mixture.by or mixture.repeats(name)):
            sources[name]["repeats"] = member.repeats
    return {
        "epoch": epoch.epoch,
        "step": epoch.steps,
        "rows": epoch.rows,
        "fraction": epoch.fraction,
        "sources": sources,
        "skipped_rows": epoch.bad_rows,
        "last_skipped": list(epoch.bad_places),
        "overlong": {"rows": epoch.metrics.overlong_rows, "tokens": epoch.metrics.overlong_tokens},
    }


def _lane_report(lane: LaneView) -> LaneProgress:
    cursor = lane.cursor
    fraction = cursor.rows / cursor.size if cursor.size else cursor.at.fraction() if cursor.at else 0.0
    return {
        "rows": cursor.listed or cursor.rows,
        "fraction": 1.0 if cursor.done else min(1.0, fraction),
        "shards": {name: lane.tally.shards[name] for name in _SHARD_STATES},
    }


MOST_SOURCES_LOGGED = 32

_LOGGED_METRICS = ("share", "passes", "tokens")


def metrics_of(position: Position, totals: np.ndarray, names: Sequence[str], waiting: float) -> dict[str, float]:
    """Return a job's progress as the flat numbers that a logger takes. `totals` is the sum over all lanes."""
    progress = _latest_report(position, _so_far(position, totals))
    metrics = {
        "data/fraction": float(progress["fraction"]),
        "data/skipped_rows": float(progress["skipped_rows"]),
        "data/waiting": waiting,
    }
    for name in names:
        source: Mapping[str, Any] = progress["sources"].get(name) or {}
        metrics |= {f"data/{name}/{metric}": float(source[metric]) for metric in _LOGGED_METRICS if metric in source}
    return metrics


def bounded(metrics: Mapping[str, float]) -> dict[str, float]:
    """Limit the metrics that the trainers log to the sources with the largest shares."""
    shares = {key.removesuffix("/share"): share for key, share in metrics.items() if key.endswith("/share")}
    left_out = set(sorted(shares, key=lambda source: -shares[source])[MOST_SOURCES_LOGGED:])
    return {key: value for key, value in metrics.items() if key.rpartition("/")[0] not in left_out}
