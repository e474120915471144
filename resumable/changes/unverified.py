"""Under `verify=False`, a source that lies in memory may hold other values, as long as it has as many rows."""

from resumable.state.layout import Layout, step_into
from resumable.state.settings import Settings


def without_values(settings: Settings) -> Settings:
    members = settings.members and {name: without_values(each) for name, each in settings.members.items()}
    contents = settings.source
    if contents and contents.unit == "rows":
        contents = contents._replace(digest="")
    return settings._replace(source=contents, members=members)


def with_current_values(saved: Layout, current: Layout) -> Layout:
    """The saved layout, as if it had been made over the values that such sources hold now."""
    sources, now = dict(saved.sources or {}), current.sources or {}

    def adopted(old: Settings, new: Settings, key: str) -> Settings:
        if old.members and new.members:
            shared = old.members.keys() & new.members.keys()
            members = {name: adopted(old.members[name], new.members[name], step_into(key, name)) for name in shared}
            result = old._replace(members=old.members | members)
        else:
            result = old._replace(source=new.source) if without_values(old) == without_values(new) else old
        if result != old and key in sources and key in now:
            if any(table.ids for table in now[key].tables):
                return old  # it has files
            sources[key] = sources[key]._replace(structure=now[key].structure)
        return result

    settings = adopted(saved.settings, current.settings, "")
    return saved if settings == saved.settings else saved._replace(settings=settings, sources=sources)
