"""Timing the stages of a lane, for `profile()`."""

import os
from collections import defaultdict
from functools import partial
from time import perf_counter
from typing import Any, Self


class Profile:
    """Seconds spent in each stage. `with profile.of(name):` excludes the time of the stages nested in it."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = 0.0

    def of(self, name: str) -> Self:
        now = perf_counter()
        if self._open:
            self._seconds[self._open[-1]] += now - self._since
        self._open.append(name)
        self._since = now
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        now = perf_counter()
        self._seconds[self._open.pop()] += now - self._since
        self._since = now

    def pop_seconds(self) -> dict[str, float]:
        """Return the seconds counted since the last call."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return dict(seconds)


def name_of_function(function: Any) -> str:
    """Return a function's name, or for a lambda the place where it is defined."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        return f"lambda at {os.path.basename(function.__code__.co_filename)}:{function.__code__.co_firstlineno}"
    return name
