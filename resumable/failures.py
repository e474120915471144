"""Anyone's error: naming its place, and carrying it to another process."""

import pickle
import traceback
from dataclasses import dataclass

from resumable.errors import ResumableError


class RemoteTraceback(Exception):
    """Stands as the cause of an error from another process, to show where it was raised."""


def locate(error: Exception, place: str) -> Exception:
    """Name the place in the error's message. Its type and traceback stay."""
    if not error.args:
        error.args = (place,)
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({place})",)
    if place not in str(error):
        error.add_note(place)
    return error


@dataclass(frozen=True)
class Failure:
    """An error that waits its turn in the sequence of batches, in this process or another."""

    error: Exception

    def __reduce__(self) -> tuple[object, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        try:
            # Not the error's own pickle: many constructors cannot be called with their `args`.
            parts = pickle.dumps((type(error), error.args, vars(error)))
            whole = pickle.dumps(error) if isinstance(error, OSError | UnicodeError) else None
        except Exception:
            parts, whole = pickle.dumps((ResumableError, (f"{type(error).__name__}: {error}",), {})), None
        return _arrived_failure, (parts, whole, trace)


def _arrived_failure(parts: bytes, whole: bytes | None, trace: str) -> Failure:
    try:
        if whole:
            error = pickle.loads(whole)
        else:
            kind, args, attributes = pickle.loads(parts)
            error = kind.__new__(kind)
            error.args = args
            vars(error).update(attributes)
    except Exception:
        error = ResumableError(f"Another process failed:\n{trace}")
    error.__cause__ = RemoteTraceback(f"\n{trace}")
    return Failure(error)
