"""Sources whose rows lie in memory, such as lists and tables. Their values may be edited between two jobs."""

from collections.abc import Iterator
from typing import NamedTuple

from resumable.changes.refusals import name_of
from resumable.order.rng import digest
from resumable.state.layout import Layout, grouped_by_outer_keys, step_into
from resumable.state.samples import Verdict, compare
from resumable.state.settings import Settings


class Edit(NamedTuple):
    source: str  # in words
    verdict: Verdict


def edits_between(old: Settings, new: Settings, key: str = "") -> Iterator[Edit]:
    """Compare the rows of each list, table or Subset, in the sources whose other settings are equal."""
    if old == new:
        return
    for name in (old.members or {}).keys() & (new.members or {}).keys():
        yield from edits_between((old.members or {})[name], (new.members or {})[name], step_into(key, name))
    if _has_same_shape(old, new):
        for saved, found in zip(old.samples, new.samples, strict=False):
            if saved != found:
                yield Edit(name_of(key), compare(saved, found))


def is_edited(old: Settings, new: Settings) -> bool:
    """Whether any value in memory or any argument of a generator differs, even one that a resume would accept."""
    members = [is_edited(member, (new.members or {}).get(name, member)) for name, member in (old.members or {}).items()]
    return any(members) or old.samples not in ((), new.samples) or old.arguments not in (None, new.arguments)


def without_values(settings: Settings) -> Settings:
    """Return the settings without the digests of in-memory rows."""
    members = settings.members and {name: without_values(member) for name, member in settings.members.items()}
    contents = settings.source
    if contents and settings.samples:
        contents = contents._replace(digest=digest(_sizes(settings)))
    return settings._replace(source=contents, members=members, samples=())


def with_current_values(saved: Layout, current: Layout, trusts_old_states: bool) -> Layout:
    """Update the saved layout to the current values of the in-memory sources.

    A state of an earlier format has no samples. Its digests are replaced only with `trusts_old_states`.
    """
    if saved.settings == current.settings:
        return saved
    sources = dict(saved.sources or {})
    now = current.sources or {}
    keys_within = grouped_by_outer_keys(key for key in sources if key in now)

    def adopted(old: Settings, new: Settings, key: str) -> Settings:
        if old.members and new.members:
            shared = old.members.keys() & new.members.keys()
            members = {name: adopted(old.members[name], new.members[name], step_into(key, name)) for name in shared}
            result = old._replace(members=old.members | members)
        elif _has_same_shape(old, new) and (old.samples or trusts_old_states):
            result = old._replace(source=new.source, samples=new.samples)
        else:
            return old
        inside = [inner for inner in keys_within.get(key, ()) if inner == key or not old.members]
        if result == old or any(table.ids for inner in inside for table in now[inner].tables):
            return old  # files are compared by their names
        for inner in inside if result.described() != old.described() else ():
            sources[inner] = sources[inner]._replace(structure=now[inner].structure)
        return result

    settings = adopted(saved.settings, current.settings, "")
    return saved if settings == saved.settings else saved._replace(settings=settings, sources=sources)


def _has_same_shape(old: Settings, new: Settings) -> bool:
    """Whether both settings read the same number of in-memory rows in the same order. Later stages may differ."""
    if not (new.samples and old.source and new.source):
        return False
    if old.samples and _sizes(old) != _sizes(new):
        return False
    others = {"source": None, "samples": (), "transforms": (), "exclude": None, "stages": None}
    return old.source[:2] == new.source[:2] and old._replace(**others) == new._replace(**others)  # type: ignore[arg-type]


def _sizes(settings: Settings) -> list[tuple[int, ...]]:
    return [sample.counts for sample in settings.samples]
