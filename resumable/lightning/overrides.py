"""Replacing methods for a while."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Overrides:
    """Methods replaced on single objects, until `undo`. No class is changed."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper is called with the original, and then its arguments."""
        self._made.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = partial(wrapper, getattr(owner, name))

    def undo(self) -> None:
        while self._made:
            owner, name, before = self._made.pop()
            vars(owner).pop(name, None)
            if before is not None:
                vars(owner)[name] = before
