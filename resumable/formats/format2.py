"""From format 2 to format 3.

Format 2 kept a dataset's settings in one flat dict, under keys such as "seed of web", with some values in words. This
is the only code that reads those.
"""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from resumable.state import codec
from resumable.state.layout import step_into

# The fields of format 3's settings, in their order.
_SETTINGS = (
    *("seed", "source", "shuffle_buffer", "open_shards", "widens", "strata", "stages", "transforms", "shuffle"),
    *("members", "until", "by", "filters", "length", "sampling", "passes"),
)
_PACKER = re.compile(r"(?:pack (.*?) (\d+) (split|fit) (True|False)|batch by length (.*?) (\d+))(?:, |$)", re.DOTALL)
_LAYOUT_DEFAULTS: list[Any] = [None, None, None, None, None, [], 0, None, None]
_SOURCE_DEFAULTS: list[Any] = [None, None, [], None, False, [1, False], 0, 0, None, None]


def migrate(lines: list[str]) -> list[str]:
    """Convert the lines of a state to format 3. The values are validated when the lines are read."""
    flat, shards, rules, sources, mixtures, changes, generation, dropped, totals = _filled(
        json.loads(lines[0]), _LAYOUT_DEFAULTS
    )
    stated = dict(_stated_mixtures(flat, "", ""))
    if sources is None:
        mixtures = stated
    else:
        sources = {key: _source(source) for key, source in sources.items()}
        # Only the settings named the members whose weight is 0.
        mixtures = {
            key: stated.get(key, [until, by, [weights]]) for key, (until, by, weights) in (mixtures or {}).items()
        }
    dropped = dropped and {key: _dropped(entry) for key, entry in dropped.items()}
    layout = [_settings(flat), shards, rules, sources, mixtures or None, changes, generation, dropped]
    if totals:
        figures = {step_into("", name): total for name, total in totals.items()}
        position = sum(total[bool(flat.get("by"))] for total in totals.values())
        layout += [[figures], False, {"": [position]}]
    cursors = lines[2:] if sources is None else [with_source_cursors(line, mixtures) for line in lines[2:]]
    return [json.dumps(layout), lines[1], *cursors]


def with_source_cursors(lane: str, mixtures: Collection[str]) -> str:
    """Add a cursor for each source, which format 2 only had after a change.

    `mixtures` are the keys of the mixtures above the sources.
    """
    if not lane:
        return lane
    rows, size, at, *others = _filled(json.loads(lane), [0, 0, None])
    if _tag(at) == "o" and len(at) > 2:  # the outermost packer
        at[2] = _marked(at[2], "", mixtures)
    elif _tag(at) != "o":
        at = _marked(at, "", mixtures)
    return json.dumps([rows, size, at, *others], separators=(",", ":"))


def _tag(cursor: Any) -> str | None:
    return cursor[0] if isinstance(cursor, list) else None


def _marked(cursor: Any, key: str, mixtures: Collection[str]) -> Any:
    if cursor is None or _tag(cursor) == "g":
        return cursor
    if _tag(cursor) == "c":
        return ["c", *(_marked(inner, key, mixtures) for inner in cursor[1:2]), *cursor[2:]]
    if _tag(cursor) != "m" or key not in mixtures:
        return ["g", 0, cursor]
    for name, member in codec.checked(cursor[1], dict).items():
        member[2:3] = [_marked(inner, step_into(key, name), mixtures) for inner in member[2:3]]
    return cursor


def _filled(record: Any, defaults: list[Any]) -> list[Any]:
    values = codec.checked(record, list)
    return [*values, *defaults[len(values) :]]


def _settings(flat: dict[str, Any], suffix: str = "") -> list[Any]:
    """Return the settings whose keys end in `suffix`."""
    settings = {name: flat.get(name + suffix) for name in _SETTINGS}
    if (source := settings["source"]) is not None:
        size, *others = source.replace(",", "").split(" ")
        settings["source"] = [int(size), *others]
    if (open_shards := settings["open_shards"]) is not None:
        settings["open_shards"] = int(str(open_shards).removeprefix("about "))
        settings["widens"] = isinstance(open_shards, str)
    if f"passes{suffix}" in flat:
        settings["passes"] = settings["passes"] or 0
    if weights := flat.get(f"weights{suffix}"):
        settings["members"] = {name: _settings(flat, f" of {name}{suffix}") for name, share in weights.items() if share}
    settings["transforms"] = list(_packers(flat.get(f"packing{suffix}", "")))
    return list(settings.values())


def _packers(text: str) -> Iterator[list[Any]]:
    for column, length, method, has_eos, measured, max_tokens in _PACKER.findall(text):
        if method:
            yield ["pack", [column, int(length), method, has_eos == "True"]]
        else:
            yield ["batch by length", [measured, int(max_tokens)]]


def _stated_mixtures(flat: dict[str, Any], suffix: str, key: str) -> Iterator[tuple[str, Any]]:
    if shares := flat.get(f"weights{suffix}"):
        weights = {name: round(share * 10**9) for name, share in shares.items()}
        yield key, [flat[f"until{suffix}"], flat.get(f"by{suffix}"), [weights]]
        for name in shares:
            yield from _stated_mixtures(flat, f" of {name}{suffix}", step_into(key, name))


def _recipes(weights: dict[str, Any]) -> dict[str, Any]:
    return {number: [weight] for number, weight in weights.items()}


def _source(record: Any) -> list[Any]:
    structure, tables, stages, weights, *order, remaining, repeats = _filled(record, _SOURCE_DEFAULTS)
    return [
        structure,
        tables,
        stages,
        weights and _recipes(weights),
        *order,
        _remaining(remaining),
        _remaining(repeats),
    ]


def _remaining(record: Any) -> list[Any] | None:
    if record is None:
        return None
    pieces, first_parts, remnants = _filled(record, [None, None, []])
    return [pieces, first_parts, [[*remnant[:7], _recipes(remnant[7]), *remnant[8:]] for remnant in remnants]]


def _dropped(record: Any) -> list[Any]:
    source, first, repeats, flat = _filled(record, [None] * 4)
    for stop in (*first, *repeats):
        stop[:1] = [_marked(at, "", ()) for at in stop[:1]]
    return [[*_source(source), flat and _settings(flat)], first, repeats]
