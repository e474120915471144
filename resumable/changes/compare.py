"""What differs between a state and a dataset, and whether a job can go on in spite of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from resumable.changes import files
from resumable.changes.changeable import Changeable
from resumable.changes.pipeline import changeables, shard_lists
from resumable.changes.refusals import cannot_continue, name_of
from resumable.errors import StateMismatchError
from resumable.order.quota import WEIGHT_STEPS
from resumable.state.layout import FileTable, Layout, Recipe, SourceLayout
from resumable.state.settings import differences
from resumable.streams.base import Plan

_CHANGEABLE = ("source", "transforms")


def difference(saved: Layout, current: Layout) -> str:
    """What differs, in words. It is empty if the state fits."""
    if found := differences(described(saved), described(current), "in the state", "here"):
        return found
    shapes = [
        {key: (each.structure, each.stages) for key, each in (layout.sources or {}).items()}
        for layout in (saved, current)
    ]
    return "" if shapes[0] == shapes[1] else "the way in which its shards are read differs"


def described(layout: Layout) -> dict[str, Any]:
    """All that a state must match, under the names that a message gives it."""
    recipes = {key: mixture.recipe for key, mixture in (layout.mixtures or {}).items()}
    weights = {_weights_name(key): _recipe_text(recipe) for key, recipe in recipes.items()}
    for key, source in (layout.sources or {}).items():
        if source.recipes:
            weights[f"weights inside {name_of(key)}"] = "; ".join(map(_recipe_text, source.recipes.values()))
    return {**weights, **layout.settings.described()}


class Carried(NamedTuple):
    """One source that is in both the state and the dataset."""

    old: SourceLayout  # its tables have the ids by which the present files are found
    tables: tuple[FileTable, ...]  # after the change
    removed: tuple[tuple[int, ...], ...]  # for each table, the files that this change takes out
    reorders: bool  # whether the order of its rows depends on files that come or go


class Comparison(NamedTuple):
    carried: dict[str, Carried]
    changes: list[str]  # in words


def compare(saved: Layout, current: Layout, plan: Plan) -> Comparison:
    """Raises unless every difference is one that `on_change="continue"` carries over."""
    if saved.settings.seed != current.settings.seed:
        raise _refusal(saved, current, "the seed differs")
    if _packs(saved) and not _packs(current):
        raise _refusal(saved, current, "pack was removed")
    changes = list(_mixture_changes(saved, current))
    sources, dropped = saved.sources or {}, saved.dropped or {}
    nodes = {node.key: node for node in changeables(plan)}
    carried = {}
    for key, node in nodes.items():
        if key in (saved.mixtures or {}):
            raise _refusal(saved, current, f"{name_of(key)} was a mixture")
        old = dropped[key].layout if key in dropped else sources.get(key)
        if key not in sources:
            changes.append(f"{name_of(key)} {'returned' if old else 'added'}")
        if old:
            new = (current.sources or {})[key]
            if (old.structure, len(old.tables)) != (new.structure, len(new.tables)):
                raise _refusal(saved, current, f"{name_of(key)} differs in its rows, or before its shuffle")
            carried[key] = _carry(old, new, node, changes)
    changes += (f"{name_of(key)} dropped" for key in sources if key not in nodes)
    if saved.settings.transforms != current.settings.transforms:
        changes.append(f"now {', '.join(map(str, current.settings.transforms)) or 'no packing'}")
    return Comparison(carried, changes)


def _packs(layout: Layout) -> bool:
    """Only a packer can give the rest of a document that was cut."""
    return any(transform.kind == "pack" for transform in layout.settings.transforms[-1:])


def _mixture_changes(saved: Layout, current: Layout) -> Iterator[str]:
    for key, new in (current.mixtures or {}).items():
        if key in (saved.sources or {}) or key in (saved.dropped or {}):
            raise cannot_continue(f"{name_of(key)} was no mixture, so it has no name to be matched by")
        old = (saved.mixtures or {}).get(key)
        if old and (old.until, old.by) != (new.until, new.by):
            raise _refusal(saved, current, f"{name_of(key)} is another kind of mixture")
        if old and _recipe_text(old.recipe) != _recipe_text(new.recipe):
            yield f"{_weights_name(key)} {_recipe_text(old.recipe, 3)} -> {_recipe_text(new.recipe, 3)}"


def _carry(old: SourceLayout, new: SourceLayout, node: Changeable, changes: list[str]) -> Carried:
    lists = shard_lists(node)
    matches = [files.match(table, shards) for table, shards in zip(old.tables, lists, strict=True)]
    added, removed = sum(each.added for each in matches), tuple(each.removed for each in matches)
    name = name_of(node.key)
    if added or any(removed):
        changes.append(f"files of {name}: {added} added, {sum(map(len, removed))} removed")
    if old.stages != new.stages:
        changes.append(f"stages of {name}")
    if old.recipes != new.recipes:
        changes.append(f"weights inside {name}")
    reorders = any(shards.reorders(*match) for match, shards in zip(matches, lists, strict=True))
    before = old._replace(tables=tuple(match.before for match in matches))
    return Carried(before, tuple(match.after for match in matches), removed, reorders)


def _weights_name(key: str) -> str:
    return f"weights of {name_of(key)}" if key else "weights"


def _recipe_text(recipe: Recipe, digits: int = 9) -> str:
    shares = {name: weight / WEIGHT_STEPS for name, weight in recipe.weights.items() if weight}
    return ", ".join(f"{name!r} {share:.{digits}g}" for name, share in shares.items())


def _refusal(saved: Layout, current: Layout, cause: str) -> StateMismatchError:
    """It names the settings that no change may touch, if any of those differ."""
    old, new = (layout.settings.described(omitted=_CHANGEABLE) for layout in (saved, current))
    shared = [{name: each[name] for name in old if name in new} for each in (old, new)]
    found = differences(shared[0], shared[1], "in the state", "here") or difference(saved, current)
    return cannot_continue(f"{cause} ({found})")
