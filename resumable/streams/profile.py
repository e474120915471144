"""Where a lane's time goes."""

import os
from collections import defaultdict
from functools import partial
from time import perf_counter
from typing import Any, Self


class Profile:
    """Seconds by the name of a stage. `with profile.of(name):` counts what no stage inside it counts."""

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
        """What was counted since the last call."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return dict(seconds)


def name_of_function(function: Any) -> str:
    """Its own name. A lambda has none, so it gets its place."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        return f"lambda at {os.path.basename(function.__code__.co_filename)}:{function.__code__.co_firstlineno}"
    return name
