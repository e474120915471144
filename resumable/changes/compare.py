"""What differs between a state and a dataset, and whether a job can go on in spite of it."""

from typing import Any, NamedTuple

from resumable.changes import files
from resumable.changes.format1 import Format1Layout
from resumable.changes.pipeline import changeables, leaves
from resumable.changes.refusals import cannot_continue, name_of
from resumable.errors import StateMismatchError
from resumable.sources.base import Source
from resumable.state.layout import Layout, MixtureLayout, SourceLayout
from resumable.state.saved import differences
from resumable.streams.base import Plan
from resumable.streams.segments import Changeable

_CHANGEABLE = ("weights", "source", "packing")


def difference(saved: Layout, current: Layout) -> str:
    """In words; empty if the state fits."""
    settings = current.settings
    if saved.sources is None:  # format 1 did not record them
        settings = {name: value for name, value in settings.items() if not name.startswith("filters")}
    found = differences(saved.settings, settings, "in the state", "here")
    if found or saved.sources is None:
        return found
    shapes = [
        {key: (each.structure, each.stages) for key, each in (layout.sources or {}).items()}
        for layout in (saved, current)
    ]
    return "" if shapes[0] == shapes[1] else "the way in which its shards are read differs"


class Carried(NamedTuple):
    """One source that is in both the state and the dataset."""

    old: SourceLayout
    tables: list[files.Matched]


class Comparison(NamedTuple):
    saved: Layout  # with its sources filled in, if it is of format 1
    unknown: dict[str, dict[str, Any]]  # the settings of format 1's sources that the dataset lacks
    carried: dict[str, Carried]
    changes: list[str]


def compare(saved: Layout, current: Layout, source: Source, plan: Plan) -> Comparison:
    """Raises unless every difference is one that `on_change="continue"` carries over."""
    nodes = {node.key: node for node in changeables(plan)}
    reader = Format1Layout(current, nodes)
    if saved.sources is None:
        reader.read(saved.settings, source, "")
        saved = saved._replace(sources=reader.sources, mixtures=reader.mixtures)
    sources, mixtures, dropped = saved.sources or {}, saved.mixtures or {}, saved.dropped or {}
    packs = [str(layout.settings.get("packing")).rpartition(", ")[2].startswith("pack") for layout in (saved, current)]
    if saved.settings.get("seed") != current.settings.get("seed") or packs == [True, False]:
        raise _refusal(saved, current, "pack was removed")
    changes = []
    for key, new in (current.mixtures or {}).items():
        if key in sources or key in reader.unknown or key in dropped:
            raise cannot_continue(f"{name_of(key)} was no mixture, so it has no name to be matched by")
        if key in mixtures and mixtures[key][:2] != new[:2]:
            raise _refusal(saved, current, f"{name_of(key)} is another kind of mixture")
        if key in mixtures and mixtures[key].weights != new.weights:
            changes.append(f"weights{f' of {name_of(key)}' * bool(key)} {_shares(mixtures[key])} -> {_shares(new)}")
    carried = {}
    for key, node in nodes.items():
        old = sources.get(key)
        if key in dropped:
            old = (
                dropped[key].layout
                if dropped[key].settings is None
                else reader.returning(dropped[key].settings, source, key)
            )
        if key in mixtures:
            raise _refusal(saved, current, f"{name_of(key)} was a mixture")
        if key not in sources:
            changes.append(f"{name_of(key)} {'returned' if old else 'added'}")
        if old:
            new_layout = (current.sources or {})[key]
            if (old.structure, len(old.tables)) != (new_layout.structure, len(new_layout.tables)):
                raise _refusal(saved, current, f"{name_of(key)} differs in its rows, or before its shuffle")
            carried[key] = _carry(old, new_layout, node, changes)
    changes += (f"{name_of(key)} dropped" for key in (*sources, *reader.unknown) if key not in nodes)
    if saved.settings.get("packing") != current.settings.get("packing"):
        changes.append(f"now {current.settings.get('packing', 'no packing')}")
    return Comparison(saved, reader.unknown, carried, changes)


def _carry(old: SourceLayout, new: SourceLayout, node: Changeable, changes: list[str]) -> Carried:
    tables = [files.match(table, leaf) for table, leaf in zip(old.tables, leaves(node), strict=True)]
    added, removed = sum(each.added for each in tables), sum(each.removed for each in tables)
    name = name_of(node.key)
    changes += [f"files of {name}: {added} added, {removed} removed"] * bool(added or removed)
    changes += [f"stages of {name}"] * (old.stages != new.stages)
    changes += [f"weights inside {name}"] * (old.weights != new.weights)
    return Carried(old, tables)


def _shares(mixture: MixtureLayout) -> str:
    whole = sum(mixture.weights.values())
    return ", ".join(f"{name!r} {weight / whole:.3g}" for name, weight in mixture.weights.items())


def _refusal(saved: Layout, current: Layout, cause: str) -> StateMismatchError:
    shared = [name for name in saved.settings if name in current.settings and not name.startswith(_CHANGEABLE)]
    fixed = [{name: layout.settings[name] for name in shared} for layout in (saved, current)]
    found = differences(fixed[0], fixed[1], "in the state", "here") or differences(
        saved.settings, current.settings, "in the state", "here"
    )
    cause = "the seed differs" if fixed[0].get("seed") != fixed[1].get("seed") else cause
    return cannot_continue(f"{cause} ({found})")
