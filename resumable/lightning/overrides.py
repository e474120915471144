"""Temporarily replaces methods and properties of single objects."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Overrides:
    """Methods and properties replaced on single objects, until `undo`. No class is changed."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any]] = []
        self._classes: list[tuple[Any, type]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method. `wrapper` is called with the original method, followed by the arguments."""
        self._made.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = partial(wrapper, getattr(owner, name))

    def wrap_property(self, owner: Any, name: str, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
        """Replace a property.

        Lightning has no hook for it and only a class can have one, so the owner gets a subclass.
        """
        kind = type(owner)
        self._classes.append((owner, kind))
        wrapped = property(lambda instance: wrapper(partial(getattr(kind, name).__get__, instance)))
        owner.__class__ = type(kind.__name__, (kind,), {name: wrapped, "__module__": kind.__module__})

    def undo(self, only: Any = None) -> None:
        """Undo all replacements, or only the replaced methods of the object `only`."""
        undone = [override for override in self._made if only is None or override[0] is only]
        self._made = [override for override in self._made if only is not None and override[0] is not only]
        for owner, name, before in reversed(undone):
            vars(owner).pop(name, None)
            if before is not None:
                vars(owner)[name] = before
        while only is None and self._classes:
            owner, kind = self._classes.pop()
            owner.__class__ = kind
