"""Adds a row's location to an error, and sends errors between processes."""

import pickle
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from resumable.errors import ResumableError
from resumable.support.text import without_secrets

MOST_CAUSES = 20


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another process. It shows the original traceback."""


def locate(error: Exception, place: str) -> Exception:
    """Name the place in the error's message. Its type and traceback stay."""
    if not error.args:
        error.args = (place,)
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({place})",)
    if place not in str(error):
        error.add_note(place)
    return error


def scrubbed(error: Exception) -> Exception:
    """Return the error with no password or signature of a URL in its text or in its causes'.

    The error is changed in place where that is enough. Otherwise an instance of a subclass takes its place.
    """
    if not _leaks(error):
        return error
    link: BaseException | None = error
    for _ in range(MOST_CAUSES):
        if link is None:
            break
        link.args = tuple(map(_scrubbed_text, link.args))
        vars(link).update({name: _scrubbed_text(value) for name, value in vars(link).items()})
        if isinstance(link, OSError) and link.filename:
            link.filename = _scrubbed_text(link.filename)
        if hasattr(link, "__notes__"):
            link.__notes__ = list(map(without_secrets, link.__notes__))
        link = link.__cause__ or link.__context__
    if not _leaks(error):
        return error
    error.__cause__ = None
    error.__suppress_context__ = True
    return _with_text(error, without_secrets(str(error))) if _leaks(error) else error


def _with_text(error: Exception, text: str) -> Exception:
    """Copy an error whose `__str__` uses other objects, with a fixed text. `except` clauses still catch the copy."""
    kind: Any = type(type(error).__name__, (type(error),), {"__str__": lambda _: text})
    stand_in: Exception = kind.__new__(kind)
    stand_in.args = (text,)
    stand_in.__suppress_context__ = True
    vars(stand_in).update(vars(error))
    return stand_in.with_traceback(error.__traceback__)


def _leaks(error: BaseException) -> bool:
    text = "".join(traceback.format_exception(error, limit=0))
    return text != without_secrets(text)


def _scrubbed_text(value: Any) -> Any:
    return without_secrets(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Failure:
    """An error that keeps its place in the sequence of batches, in this process or another."""

    error: Exception

    def __post_init__(self) -> None:
        object.__setattr__(self, "error", scrubbed(self.error))

    def __reduce__(self) -> tuple[object, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        # Not the error's own pickle: many constructors cannot be called with their `args`.
        whole = _pickled(error) if isinstance(error, OSError | UnicodeError) else None
        kinds = [_ClassName(kind.__module__, kind.__qualname__, _pickled(kind)) for kind in type(error).__mro__]
        attributes = {name: data for name, value in vars(error).items() if (data := _pickled(value))}
        return _rebuild, (whole, kinds, _pickled(error.args) or pickle.dumps((str(error),)), attributes, trace)


class _ClassName(NamedTuple):
    module: str
    name: str
    pickled: bytes | None

    def find(self) -> Any:
        """Look up the class.

        One defined inside a function cannot be pickled, but a forked worker's parent has it too.
        """
        if self.pickled:
            return _unpickled(self.pickled)
        # A class that was sent to a worker by value has only the last part of its name there.
        known = [
            kind
            for kind in _subclasses(Exception)
            if kind.__module__ == self.module and self.name in (kind.__qualname__, kind.__name__)
        ]
        return known[-1] if known else None


def _subclasses(kind: type[Exception]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _unpickled(data: bytes | None) -> Any:
    try:
        return data and pickle.loads(data)
    except Exception:
        return None


def _rebuild(
    whole: bytes | None, kinds: list[_ClassName], args: bytes, attributes: dict[str, bytes], trace: str
) -> Failure:
    error = _unpickled(whole)
    try:
        if error is None:
            kind = next(filter(None, map(_ClassName.find, kinds)))
            error = kind.__new__(kind)
            error.args = pickle.loads(args)
            vars(error).update({name: _unpickled(data) for name, data in attributes.items()})
            str(error)  # it raises if its text needs an attribute that could not travel
    except Exception:
        error = ResumableError(f"Another process failed:\n{trace}")
    error.__cause__ = RemoteTraceback(f"\n{trace}")
    return Failure(error)
