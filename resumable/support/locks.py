"""A lock for objects that are also sent to other processes."""

import threading
from typing import Any


class PicklableLock:
    """A reentrant lock. Its copy is a new lock that nobody has acquired."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return PicklableLock, ()
