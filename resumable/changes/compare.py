"""What differs between a state and a dataset, and whether a job can continue in spite of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from resumable.changes import files
from resumable.changes.building import changeables, shard_lists
from resumable.changes.changeable import Changeable
from resumable.changes.edits import edits_between
from resumable.changes.refusals import cannot_continue, name_of
from resumable.errors import StateMismatchError
from resumable.order.quota import WEIGHT_STEPS
from resumable.order.recipes import Recipe, Weights
from resumable.state.layout import FileTable, Layout, SourceLayout, step_into
from resumable.state.settings import Settings, differences
from resumable.streams.base import Plan
from resumable.streams.rows.sampling import require_same_rows

_CHANGEABLE = ("source", "transforms", "exclude")


def difference(saved: Layout, current: Layout) -> str:
    """Describe how the layouts differ. The text is empty if the state fits."""
    has_same_settings = saved.settings == current.settings and saved.recipes == current.recipes
    if not has_same_settings and (found := differences(described(saved), described(current), "in the state", "here")):
        return found
    shapes = [
        {key: (source.structure, source.stages) for key, source in (layout.sources or {}).items()}
        for layout in (saved, current)
    ]
    return "" if shapes[0] == shapes[1] else "the way in which its shards are read differs"


def described(layout: Layout) -> dict[str, Any]:
    """Return every setting that a state must match, under the name that error messages use."""
    recipes = {key: mixture.recipe for key, mixture in (layout.mixtures or {}).items()}
    weights = {_weights_name(key): _recipe_text(recipe) for key, recipe in recipes.items()}
    for key, source in (layout.sources or {}).items():
        if source.recipes:
            weights[f"weights inside {name_of(key)}"] = _recipes_text(source)
    return {**weights, **layout.settings.described()}


class Carried(NamedTuple):
    """One source that is in both the state and the dataset."""

    old: SourceLayout  # its tables have the ids by which the present files are found
    tables: tuple[FileTable, ...]  # after the change
    removed: tuple[tuple[int, ...], ...]  # for each table, the files that this change takes out
    reorders: bool  # whether the order of its rows depends on files that come or go


class Comparison(NamedTuple):
    """The differences between a state and a dataset, all of which a job can continue with."""

    carried: dict[str, Carried]
    changes: list[str]  # in words
    was_alone: str | None  # the key of the member that was the whole dataset


def compare(saved: Layout, current: Layout, plan: Plan) -> Comparison:
    """Compare a saved layout with the current one. Raises unless `on_change="continue"` supports every difference."""
    nodes = {node.key: node for node in changeables(plan)}
    member = _member_that_was_alone(saved, current, nodes)
    if saved.settings.seed != current.settings.seed and member is None:
        raise _refusal(saved, current, "the seed differs")
    if _packs(saved) and not _packs(current):
        raise _refusal(saved, current, "pack was removed")
    if member is not None:
        _require_same_indices(saved.settings, current.settings, member)
    changes = [] if member is None else [f"the source is now {name_of(member)} of a mixture"]
    sources = saved.sources or {}
    dropped = saved.dropped or {}
    if member is not None:
        sources = {member: sources[""]._replace(lone_seed=saved.settings.seed)}
    changes += _mixture_changes(saved._replace(sources=sources), current)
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
                beneath = f", or beneath {node.traits.lane_state}" if node.traits.lane_state else ""
                raise _refusal(saved, current, f"{name_of(key)} differs in its rows, or before its shuffle{beneath}")
            carried[key] = _carry(old, new, node, changes)
    changes += (f"{name_of(key)} dropped" for key in sources if key not in nodes)
    return Comparison(carried, [*changes, *_setting_changes(saved.settings, current.settings)], member)


def _require_same_indices(lone: Settings, mixture: Settings, key: str) -> None:
    """Check that a lone source still has the same rows, now that it is the member with this key."""
    member = mixture
    for step in key.split("/")[1:]:
        member = (member.members or {}).get(unquote(step), member)
    for edit in edits_between(lone, member, key):
        require_same_rows(*edit, accepts_edits=True)


def _setting_changes(old: Settings, new: Settings, key: str = "") -> Iterator[str]:
    if old.transforms != new.transforms:
        steps = ", ".join(map(str, new.transforms)) or "no packing"
        yield f"now {steps} in {name_of(key)}" if key else f"now {steps}"
    if old.exclude != new.exclude:
        yield "the excluded rows"
    for name, member in (new.members or {}).items():
        if name in (old.members or {}):
            yield from _setting_changes((old.members or {})[name], member, step_into(key, name))


def _packs(layout: Layout) -> bool:
    """Whether the dataset has a packer. Only a packer can yield the rest of a partly consumed document."""
    return any(transform.kind == "pack" for transform in layout.settings.transforms)


def _member_that_was_alone(saved: Layout, current: Layout, nodes: dict[str, Changeable]) -> str | None:
    """If a lone source has become a mixture, return the key of the member that has its files."""
    old = (saved.sources or {}).get("")
    if not old or "" in nodes:
        return None
    alike = [key for key, new in (current.sources or {}).items() if new.structure == old.structure]
    found = [key for key in alike if files.overlap(old.tables, shard_lists(nodes[key]))]
    if len(found) > 1:  # other files of the same names lie in another folder
        found = [key for key in found if (current.sources or {})[key].tables[0].root == old.tables[0].root]
    if len(found) != 1:
        raise cannot_continue(
            "the source has become a mixture, and not exactly one of its members has the same files, shuffle and "
            "stages before the shuffle"
        )
    return found[0]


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
    added = sum(match.added for match in matches)
    removed = tuple(match.removed for match in matches)
    name = name_of(node.key)
    if old.excluded != new.excluded:
        raise cannot_continue(
            f"other rows of {name} are excluded, and they lie beneath a stateful stage or an inner packer, whose "
            "rows would no longer be those that the state counts. Exclude them from the next epoch on"
        )
    if added or any(removed):
        changes.append(f"files of {name}: {added} added, {sum(map(len, removed))} removed")
    if old.stages != new.stages:
        changes.append(f"stages of {name}")
    if _recipes_text(old) != _recipes_text(new):
        changes.append(f"weights inside {name}")
    reorders = any(shards.reorders(*match) for match, shards in zip(matches, lists, strict=True))
    before = old._replace(tables=tuple(match.before for match in matches))
    return Carried(before, tuple(match.after for match in matches), removed, reorders)


def _weights_name(key: str) -> str:
    return f"weights of {name_of(key)}" if key else "weights"


def _recipes_text(source: SourceLayout) -> str:
    return "; ".join(map(_recipe_text, (source.recipes or {}).values()))


def _recipe_text(recipe: Recipe, digits: int = 9) -> str:
    def shares(weights: Weights) -> str:
        return ", ".join(f"{name!r} {weight / WEIGHT_STEPS:.{digits}g}" for name, weight in weights.items() if weight)

    text = shares(recipe.weights)
    for position, weights in recipe.later:
        text += f", {'moving to' if recipe.interpolates else 'then'} {shares(weights)} at {position:.{2 * digits}g}"
    return f"{text}, with max_passes {recipe.max_passes}" if recipe.max_passes else text


def fixed_difference(saved: Layout, current: Layout) -> str:
    """Describe the differences among the settings that no change may touch."""
    old, new = (layout.settings.described(omitted=_CHANGEABLE) for layout in (saved, current))
    shared = [{name: settings[name] for name in old if name in new} for settings in (old, new)]
    return differences(shared[0], shared[1], "in the state", "here")


def _refusal(saved: Layout, current: Layout, cause: str) -> StateMismatchError:
    return cannot_continue(f"{cause} ({fixed_difference(saved, current) or difference(saved, current)})")
