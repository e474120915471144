"""Warnings are collected where they are raised, and shown once, by rank 0."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from resumable.errors import ResumableWarning
from resumable.support.text import without_secrets

SLOW_SECONDS = 10

logger = logging.getLogger("resumable")
logger.setLevel(logging.INFO)
_datasets_logger = logging.getLogger("datasets")


def is_leader() -> bool:
    """Whether this process is rank 0 of the whole job, or one of its forked workers."""
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


@dataclass(frozen=True)
class Notice:
    """A warning, or a log record if it has a level. It is plain data, so that it can be sent to another process."""

    text: str
    origin: str  # the category's "module:name", or the logger's name
    filename: str = ""
    line: int = 0
    level: int | None = None

    def show(self) -> None:
        if self.origin == logger.name:
            log(self.text)
            return
        if self.level is not None:
            logging.getLogger(self.origin).log(self.level, "%s", self.text)
            return
        module, name = self.origin.split(":")
        category = getattr(sys.modules.get(module), name, UserWarning)
        warnings.showwarning(category(self.text), category, self.filename, self.line)


def warn(text: str) -> None:
    warnings.warn(without_secrets(text), ResumableWarning, stacklevel=2)


def log(text: str) -> None:
    """Log on rank 0, and to standard error where the program has set up no logging."""
    if not is_leader():
        return
    text = without_secrets(text)
    if logger.hasHandlers():
        logger.info("%s", text)
    elif logger.isEnabledFor(logging.INFO):
        print(text, file=sys.stderr)


@contextmanager
def telling_if_slow(doing: str) -> Iterator[None]:
    """Log what the block is doing if it takes long. No process may be forked inside the block."""
    timer = threading.Timer(SLOW_SECONDS, log, [f"Still {doing}, after {SLOW_SECONDS:g} s."])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def log_once(text: str) -> None:
    """Log from inside a lane. Under the resumable loader the line travels to rank 0, which shows it once."""
    collector = getattr(warnings.showwarning, "__self__", None)
    if isinstance(collector, Collector):
        collector.keep(Notice(text, logger.name, level=logging.INFO))
    else:
        log(text)


class Collector(logging.Handler):
    """Inside `with`, keeps warnings and the log records of `datasets` instead of showing them.

    The warning filters are left alone: changing them makes Python repeat warnings that it has shown.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Notice] = set()
        self._new: list[Notice] = []

    def __enter__(self) -> None:
        self._outer = warnings.showwarning, _datasets_logger.handlers, _datasets_logger.propagate
        warnings.showwarning = self._keep_warning
        _datasets_logger.handlers = [self]
        _datasets_logger.propagate = False

    def __exit__(self, *_: object) -> None:
        warnings.showwarning, _datasets_logger.handlers, _datasets_logger.propagate = self._outer

    def emit(self, record: logging.LogRecord) -> None:
        self.keep(Notice(record.getMessage(), record.name, level=record.levelno))

    def drain(self) -> list[Notice]:
        new = self._new
        self._new = []
        return new

    def _keep_warning(
        self, message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        self.keep(Notice(str(message), f"{category.__module__}:{category.__name__}", filename, lineno))

    def keep(self, notice: Notice) -> None:
        notice = replace(notice, text=without_secrets(notice.text))
        if notice not in self._seen:
            self._seen.add(notice)
            self._new.append(notice)


class Announcer:
    """Shows each distinct text once, on rank 0."""

    # Shared by all announcers, so that two loaders do not both say a thing. Like Python's own record of
    # shown warnings, it is reset inside `warnings.catch_warnings`, which swaps the list of filters.
    scope: tuple[object, set[str]] = (None, set())

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, notices: list[Notice]) -> None:
        if not notices or not is_leader():
            return
        if Announcer.scope[0] is not warnings.filters:
            Announcer.scope = (warnings.filters, set())
        shown_by_any = Announcer.scope[1]
        for notice in notices:
            if notice.text not in self._shown and notice.text not in shown_by_any:
                notice.show()
            self._shown.add(notice.text)
            shown_by_any.add(notice.text)

    def warn(self, text: str) -> None:
        with self.collecting():
            warn(text)

    @contextmanager
    def collecting(self, shows: bool = True) -> Iterator[None]:
        collector = Collector()
        try:
            with collector:
                yield
        finally:
            self.show(collector.drain() if shows else [])
