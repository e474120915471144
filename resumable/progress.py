"""How far a state has come, read from its cursors alone."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from resumable.state import State
from resumable.streams.cursors import unpacked


def progress_of(state: State) -> dict[str, Any]:
    position = state.position
    hosted = state.lanes if state.lane is None else 1
    lanes = [_lane(json.loads(cursor or "{}")) for cursor in position.cursors or ("",) * hosted]
    shards = {name: sum(lane["shards"][name] for lane in lanes) for name in ("done", "open", "waiting")}
    if state.lane is None:  # a lane that has not started does not know its hand
        shards["waiting"] = max(shards["waiting"], state.shards - shards["done"] - shards["open"])
    drawn: Counter[str] = sum((lane.pop("drawn") for lane in lanes), Counter())
    return {
        "epoch": position.epoch,
        "step": position.step,
        "rows": position.rows,
        "shards": shards,
        "sources": {name: {"rows": rows, "share": rows / drawn.total()} for name, rows in drawn.items()},
        "skipped_rows": position.bad_rows,
        "last_skipped": list(position.bad_places),
        "lanes": lanes,
    }


def _lane(cursor: dict[str, Any]) -> dict[str, Any]:
    shards = {"done": 0, "open": 0, "waiting": 0}
    drawn: Counter[str] = Counter()
    begun = 0.0
    for node in _nodes(cursor.get("at")):
        if "shards" in node:
            opened = unpacked(node["open"])
            shards["done"] += node["next"] - len(opened)
            shards["open"] += len(opened)
            shards["waiting"] += node["shards"] - node["next"]
            begun += sum(percent for _, _, percent, _ in opened) / 100
        if "sources" in node and not drawn:
            drawn.update({name: member["rows"] for name, member in node["sources"].items()})
    rows, size = cursor.get("rows", 0), cursor.get("of")
    fraction = rows / size if size else (shards["done"] + begun) / max(1, sum(shards.values()))
    return {
        "rows": rows,
        "fraction": 1.0 if cursor.get("done") else fraction,
        "shards": shards,
        "drawn": drawn,
    }


def _nodes(cursor: Any) -> Iterator[dict[str, Any]]:
    """The cursors of a lane's streams, from the top down to its hands of shards."""
    if isinstance(cursor, list):
        yield from _nodes(cursor[2])
    elif isinstance(cursor, dict):
        yield cursor
        for inner in (cursor.get("from"), cursor.get("at"), *cursor.get("sources", {}).values()):
            yield from _nodes(inner)
