"""The part of format 1's migration that needs the dataset.

Format 1 recorded only digests of a source's files and stages. Its layout is worked out from the dataset that it fits,
or that has grown out of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast
from urllib.parse import unquote

from resumable.changes.building import changeables, nodes_of, source_layout
from resumable.changes.refusals import cannot_continue, name_of
from resumable.formats import format2
from resumable.sources.base import Appended, Source
from resumable.state.layout import Layout, MixtureLayout, SourceLayout, is_within, step_into
from resumable.state.saved import Position, WrittenLayout
from resumable.state.settings import Settings, differences
from resumable.streams.base import Plan
from resumable.streams.mixing.mixture import Mixed
from resumable.streams.shards import file_tables


def completed(position: Position, current: Layout, source: Source, plan: Plan, continues: bool) -> Position:
    """Fill in the layout of a format 1 position from the dataset. Other formats pass through unchanged."""
    saved = position.layout.value
    if saved.sources is not None:
        return _with_returning_sources(position, current, source, plan) if continues else position
    if _fits(saved, source):
        layout = current
    elif continues:
        reader = _LayoutReader(saved, current, plan)
        reader.read(saved.settings, source, "")
        layout = saved._replace(sources=reader.sources, mixtures=reader.mixtures)
    else:
        return position._replace(layout=WrittenLayout(saved._replace(sources={})))  # so that it is seen to differ
    cursors = tuple(format2.with_source_cursors(cursor, layout.mixtures or {}) for cursor in position.cursors)
    return position._replace(layout=WrittenLayout(layout), cursors=cursors)


def _recorded(settings: Settings) -> dict[str, Any]:
    return settings.described(omitted=["filters"])


def _fits(saved: Layout, source: Source, key: str = "", settings: Settings | None = None) -> bool:
    settings = settings or saved.settings
    if _recorded(settings) != _recorded(source.settings):
        return False
    if settings.members and (saved.mixtures or {})[key].recipe != nodes_of(source.plan, Mixed)[0].recipe._replace(
        staggered=False
    ):
        return False
    members = (settings.members or {}).items()
    return all(_fits(saved, source.members[name], step_into(key, name), member) for name, member in members)


def _with_returning_sources(position: Position, current: Layout, source: Source, plan: Plan) -> Position:
    saved = position.layout.value
    dropped = dict(saved.dropped or {})
    returning = [key for key, entry in dropped.items() if entry.layout.only_settings and key in (current.sources or {})]
    for key in returning:
        member = source
        for step in key.split("/")[1:]:
            member = member.members[unquote(step)]
        settings = cast(Settings, dropped[key].layout.only_settings)
        layout = _LayoutReader(saved, current, plan).source_layout(settings, member, key)
        dropped[key] = dropped[key].replace(layout=layout)
    return position._replace(layout=WrittenLayout(saved._replace(dropped=dropped))) if returning else position


class _LayoutReader:
    def __init__(self, saved: Layout, current: Layout, plan: Plan) -> None:
        self._saved = saved
        self._current = current
        self._nodes = {node.key: node for node in changeables(plan)}
        self.sources: dict[str, SourceLayout] = {}
        self.mixtures: dict[str, MixtureLayout] = {}

    def read(self, settings: Settings, source: Source | None, key: str) -> None:
        if settings.members and key not in self._nodes:
            self.mixtures[key] = (self._saved.mixtures or {})[key]
            for name, member in settings.members.items():
                self.read(member, source.members.get(name) if source else None, step_into(key, name))
        elif source is None:
            self.sources[key] = SourceLayout("", (), only_settings=settings)
        elif key in self._nodes:
            self.sources[key] = self.source_layout(settings, source, key)
        else:  # an interleave, whose members have no settings of their own
            self._appended(settings, source, key)
            self.sources |= _beneath(key, self._current.sources)
            self.mixtures |= _beneath(key, self._current.mixtures)

    def source_layout(self, settings: Settings, source: Source, key: str) -> SourceLayout:
        node = self._nodes[key]
        appended = self._appended(settings, source, key)
        layout = source_layout(node, max(0, len(node.stages) - appended.stages))
        *others, last = layout.tables
        if appended.stages > len(node.stages) or (appended.files and (not last.ids or appended.files >= last.files)):
            raise cannot_continue(f"{name_of(key)} has changed before its shuffle")
        kept = last.files - appended.files
        last = last._replace(files=kept, ids=last.ids[: kept * file_tables.id_width(last)], sizes=last.sizes[:kept])
        return layout._replace(tables=(*others, last), buffer=layout.buffer and (settings.shuffle_buffer or 0))

    def _appended(self, settings: Settings, source: Source, key: str) -> Appended:
        has_weights = settings.members and key in (self._saved.mixtures or {})
        if _fits(self._saved, source, key, settings) if has_weights else _same(settings, source.settings):
            return Appended()
        layout = (self._current.sources or {}).get(key)
        appended = source.appended_since(settings) if layout and source.appended_since else None
        free = ["source", "stages", *(["shuffle_buffer"] if layout and layout.buffer else [])]
        if appended is None or not _same(settings, source.settings, free):
            found = differences(_recorded(settings), _recorded(source.settings), "in the state", "here")
            raise cannot_continue(
                f"in {name_of(key)}, {found or 'the weights differ'}. A state of format 1 takes new files and stages "
                "only at the end: save a state with this release first"
            )
        return appended


def _same(old: Settings, new: Settings, free: Sequence[str] = ()) -> bool:
    omitted = ["filters", "transforms", "exclude", *free]
    return old.described(omitted) == new.described(omitted)


def _beneath(key: str, by_key: Mapping[str, Any] | None) -> dict[str, Any]:
    return {inner_key: value for inner_key, value in (by_key or {}).items() if is_within(inner_key, key)}
