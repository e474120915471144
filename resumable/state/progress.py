"""How far a state has come, read from its cursors alone."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from resumable.state.codec import read_lane
from resumable.state.cursors import LaneCursor, MixtureCursor, PoolCursor, SequenceCursor, ShardsCursor, below, find
from resumable.state.layout import Layout, MixtureLayout, step_into
from resumable.state.saved import State


def progress_of(state: State) -> dict[str, Any]:
    position, layout = state.position, state.position.layout.value
    cursors = [read_lane(text) for text in position.cursors or ("",) * (state.lanes if state.lane is None else 1)]
    lanes = list(map(_lane, cursors))
    shards = {name: sum(lane["shards"][name] for lane in lanes) for name in ("done", "open", "waiting")}
    if state.lane is None and not layout.generation:  # a lane that has not started does not know its assignment
        shards["waiting"] = max(shards["waiting"], layout.shards - shards["done"] - shards["open"])
    return {
        "epoch": position.epoch,
        "step": position.step,
        "rows": position.rows,
        "shards": shards,
        "sources": _sources(layout, cursors),
        "skipped_rows": position.bad_rows,
        "last_skipped": list(position.bad_places),
        "lanes": lanes,
        "changes": [{"epoch": epoch, "step": step, "changed": text} for epoch, step, text in layout.changes],
    }


def source_totals(layout: Layout, cursors: Sequence[LaneCursor]) -> dict[str, tuple[int, int]]:
    """The rows and tokens that each source of the outermost mixture has given in this epoch."""
    rows = Counter({name: total[0] for name, total in (layout.totals or {}).items()})
    tokens = Counter({name: total[1] for name, total in (layout.totals or {}).items()})
    names = {step_into("", name): name for name in _outermost(layout).weights}
    for cursor in cursors:
        mixture, pool = find(cursor.at, MixtureCursor), find(cursor.at, PoolCursor)
        for name, member in mixture.members.items() if mixture else ():
            rows[name] += member.rows
            tokens[name] += member.tokens or 0
        for use in pool.use if pool else ():
            if name := names.get("/".join(use.source.split("/")[:2]), ""):
                rows[name] += use.rows
                tokens[name] += use.tokens
    return {name: (rows[name], tokens[name]) for name in rows}


def _outermost(layout: Layout) -> MixtureLayout:
    return (layout.mixtures or {}).get("") or MixtureLayout(layout.settings.get("until", ""), None, {})


def _sources(layout: Layout, cursors: Sequence[LaneCursor]) -> dict[str, dict[str, Any]]:
    totals = source_totals(layout, cursors)
    if not any(rows for rows, _ in totals.values()):
        return {}
    totals = {**dict.fromkeys(layout.settings.get("weights", ()), (0, 0)), **totals}
    until, by, _ = _outermost(layout)
    whole = max(1, sum(total[bool(by)] for total in totals.values()))
    sources: dict[str, dict[str, Any]] = {}
    for name, total in totals.items():
        sources[name] = {"rows": total[0], "share": total[bool(by)] / whole, **({"tokens": total[1]} if by else {})}
        if by or until == "all":
            repeats = [_repeats(cursor, name) if until == "all" else 0 for cursor in cursors]
            sources[name]["repeats"] = sum(repeats) / len(repeats)
    return sources


def _repeats(cursor: LaneCursor, name: str) -> int:
    """How often a lane has started a source again."""
    mixture = find(cursor.at, MixtureCursor)
    member = mixture.members.get(name) if mixture else None
    if not member or not member.exhausted:
        return 0
    return 1 + (find(member.at, SequenceCursor) or SequenceCursor()).part


def _lane(cursor: LaneCursor) -> dict[str, Any]:
    shards = {"done": 0, "open": 0, "waiting": 0}
    begun = 0.0
    for inner in below(cursor.at):
        if isinstance(inner, ShardsCursor):
            shards["done"] += inner.started - len(inner.open)
            shards["open"] += len(inner.open)
            shards["waiting"] += inner.pieces - inner.started
            begun += sum(piece.percent for piece in inner.open) / 100
    fraction = cursor.rows / cursor.size if cursor.size else (shards["done"] + begun) / max(1, sum(shards.values()))
    return {"rows": cursor.rows, "fraction": 1.0 if cursor.done else min(1.0, fraction), "shards": shards}
