"""Fetching and parsing a shard on a thread, ahead of its lane. No function of the user's runs here."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

from resumable.storage.retry import Retrier, Stopped

Item = TypeVar("Item")

BYTES_AHEAD = 8 << 20  # for each open shard; one more chunk may be on its way


class ReadAhead(Generic[Item]):
    """Runs a generator on a thread, and yields its items and its error in order.

    The thread ends when this object is closed or garbage collected. It first buffers one item, and buffers more only as
    items are taken, so that reading a few rows stays cheap.
    """

    def __init__(self, items: Generator[Item, None, None], size: Callable[[Item], int], retrier: Retrier) -> None:
        self._queue: _Queue[Item] = _Queue(size)
        self._retrier = retrier
        thread = threading.Thread(target=self._queue.fill, args=(items,), name="resumable-read-ahead", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _close, self._queue, thread, retrier, os.getpid())

    @property
    def finished(self) -> bool:
        """Whether nothing is left to fetch."""
        return self._queue.finished

    def __iter__(self) -> "ReadAhead[Item]":
        return self

    def __next__(self) -> Item:
        return self._queue.take()


class _Queue(Generic[Item]):
    def __init__(self, size: Callable[[Item], int]) -> None:
        self._size = size
        self._items: deque[tuple[Item, int]] = deque()
        self._held = self._taken = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self.finished = self._closed = False

    def fill(self, items: Generator[Item, None, None]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._items.append((item, size := self._size(item)))
                    self._held += size
                    del item
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed or self._held <= min(BYTES_AHEAD, self._taken // 2))
                    if self._closed:
                        break
            items.close()
        except (Exception, Stopped) as error:
            self._error = error
        with self._changed:
            self.finished = True
            self._changed.notify_all()

    def take(self) -> Item:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self.finished)
            if not self._items:
                raise self._error or StopIteration
            item, size = self._items.popleft()
            self._held -= size
            self._taken += size
            self._changed.notify_all()
            return item

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def _close(queue: _Queue[Item], thread: threading.Thread, retrier: Retrier, pid: int) -> None:
    if pid == os.getpid() and thread is not threading.current_thread():  # a forked child has no such thread
        queue.close()
        if retrier.stopped.is_set() or not threading.main_thread().is_alive():
            retrier.stop()
            thread.join(10)
