"""The layout that a state of format 1 would have had, worked out from the dataset that has grown out of it."""

from collections.abc import Mapping
from typing import Any

from resumable.changes.pipeline import source_layout
from resumable.changes.refusals import cannot_continue, name_of
from resumable.order.quota import whole_weights
from resumable.sources.base import Appended, Source
from resumable.state.layout import Layout, MixtureLayout, SourceLayout, step_into
from resumable.state.saved import differences
from resumable.streams import file_tables
from resumable.streams.segments import Changeable


class Format1Layout:
    def __init__(self, current: Layout, nodes: Mapping[str, Changeable]) -> None:
        self._current, self._nodes = current, nodes
        self.sources: dict[str, SourceLayout] = {}
        self.mixtures: dict[str, MixtureLayout] = {}
        self.unknown: dict[str, dict[str, Any]] = {}

    def read(self, settings: dict[str, Any], source: Source | None, key: str) -> None:
        if "weights" in settings and key not in self._nodes:
            self.mixtures[key] = MixtureLayout(settings["until"], None, whole_weights(settings["weights"]))
            for name in settings["weights"]:
                suffix = f" of {name}"
                own = {each.removesuffix(suffix): value for each, value in settings.items() if each.endswith(suffix)}
                self.read(own, source.members.get(step_into("", name)) if source else None, step_into(key, name))
        elif source is None:
            self.unknown[key] = settings
        elif key in self._nodes:
            self.sources[key] = self._layout(settings, source, key)
        else:  # an interleave, whose members have no settings of their own
            self._appended(settings, source, key, exact=True)
            for own, current in ((self.sources, self._current.sources), (self.mixtures, self._current.mixtures)):
                own |= {each: value for each, value in (current or {}).items() if f"{each}/".startswith(f"{key}/")}

    def returning(self, settings: Any, source: Source, key: str) -> SourceLayout:
        for step in key.split("/")[1:]:
            source = source.members[f"/{step}"]
        return self._layout(settings, source, key)

    def _layout(self, settings: dict[str, Any], source: Source, key: str) -> SourceLayout:
        node = self._nodes[key]
        appended = self._appended(settings, source, key, exact=False)
        layout = source_layout(node, max(0, len(node.stages) - appended.stages))
        *others, last = layout.tables
        if appended.stages > len(node.stages) or (appended.files and (not last.ids or appended.files >= last.files)):
            raise cannot_continue(f"{name_of(key)} has changed before its shuffle")
        kept = last.files - appended.files
        last = last._replace(files=kept, ids=last.ids[: kept * file_tables.id_width(last)], sizes=last.sizes[:kept])
        return layout._replace(tables=(*others, last), buffer=layout.buffer and settings["shuffle_buffer"])

    def _appended(self, settings: dict[str, Any], source: Source, key: str, exact: bool) -> Appended:
        now = {name: source.settings.get(name) for name in settings}
        if not differences(settings, now, "", ""):
            return Appended()
        appended = None if exact or not source.appended_since else source.appended_since(settings)
        derives_buffer = key in self._nodes and (self._current.sources or {})[key].buffer
        free = ("source", "stages", *(["shuffle_buffer"] if derives_buffer else []))
        if appended is None or any(settings[name] != now[name] for name in settings if name not in free):
            raise cannot_continue(
                f"in {name_of(key)}, {differences(settings, now, 'in the state', 'here')}. A state of format 1 takes "
                "new files and stages only at the end: save a state with this release first"
            )
        return appended
