"""How far a state has come, read from its cursors alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from resumable.state.lanes import LaneCursor, read_lane
from resumable.state.layout import Layout, MixtureLayout, Recipe, step_into
from resumable.state.saved import State


@dataclass
class Tally:
    """What one lane's cursors add up to. Each kind of cursor adds its own part in `Cursor.tally`."""

    shards: Counter[str] = field(default_factory=Counter)  # pieces that are "done", "open" or "waiting"
    begun: float = 0.0  # the sum of the open pieces' fractions
    # These are by the name of a member of the outermost mixture, once one has been met.
    rows: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    repeats: dict[str, int] | None = None
    packed: list[tuple[str, int, int]] = field(default_factory=list)  # a source's key, rows and tokens


def tally_of(cursor: LaneCursor) -> Tally:
    tally = Tally()
    for each in cursor.at.walk() if cursor.at else ():
        each.tally(tally)
    return tally


def progress_of(state: State) -> dict[str, Any]:
    position, layout = state.position, state.position.layout.value
    cursors = [read_lane(text) for text in position.cursors or ("",) * (state.lanes if state.lane is None else 1)]
    tallies = list(map(tally_of, cursors))
    lanes = list(map(_lane, cursors, tallies))
    shards = {name: sum(lane["shards"][name] for lane in lanes) for name in ("done", "open", "waiting")}
    if state.lane is None and layout.is_undisturbed:  # a lane that has not started does not know its assignment
        shards["waiting"] = max(shards["waiting"], layout.shards - shards["done"] - shards["open"])
    return {
        "epoch": position.epoch,
        "step": position.step,
        "rows": position.rows,
        "shards": shards,
        "sources": _sources(layout, tallies),
        "skipped_rows": position.bad_rows,
        "last_skipped": list(position.bad_places),
        "lanes": lanes,
        "changes": [{"epoch": epoch, "step": step, "changed": text} for epoch, step, text in layout.changes],
    }


def source_totals(layout: Layout, tallies: Sequence[Tally]) -> dict[str, tuple[int, int]]:
    """The rows and tokens that each source of the outermost mixture has given in this epoch."""
    rows = Counter({name: total[0] for name, total in (layout.totals or {}).items()})
    tokens = Counter({name: total[1] for name, total in (layout.totals or {}).items()})
    names = {step_into("", name): name for name in _outermost(layout).recipe.weights}
    for tally in tallies:
        rows.update(tally.rows)
        tokens.update(tally.tokens)
        for key, packed_rows, packed_tokens in tally.packed:
            if name := names.get("/".join(key.split("/")[:2]), ""):
                rows[name] += packed_rows
                tokens[name] += packed_tokens
    return {name: (rows[name], tokens[name]) for name in rows}


def _outermost(layout: Layout) -> MixtureLayout:
    return (layout.mixtures or {}).get("") or MixtureLayout(layout.settings.until or "", None, Recipe({}))


def _sources(layout: Layout, tallies: Sequence[Tally]) -> dict[str, dict[str, Any]]:
    totals = source_totals(layout, tallies)
    if not any(rows for rows, _ in totals.values()):
        return {}
    until, by, recipe = _outermost(layout)
    totals = {**dict.fromkeys(recipe.weights, (0, 0)), **totals}
    whole = max(1, sum(total[bool(by)] for total in totals.values()))
    sources: dict[str, dict[str, Any]] = {}
    for name, total in totals.items():
        sources[name] = {"rows": total[0], "share": total[bool(by)] / whole, **({"tokens": total[1]} if by else {})}
        if by or until == "all":
            repeats = [(tally.repeats or {}).get(name, 0) if until == "all" else 0 for tally in tallies]
            sources[name]["repeats"] = sum(repeats) / len(repeats)
    return sources


def _lane(cursor: LaneCursor, tally: Tally) -> dict[str, Any]:
    shards = {name: tally.shards[name] for name in ("done", "open", "waiting")}
    by_shards = (shards["done"] + tally.begun) / max(1, sum(shards.values()))
    fraction = cursor.rows / cursor.size if cursor.size else by_shards
    return {"rows": cursor.rows, "fraction": 1.0 if cursor.done else min(1.0, fraction), "shards": shards}
