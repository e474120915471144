"""The errors that we raise, and the category of our warnings."""


class ResumableError(RuntimeError):
    """The base of every error that this library raises on its own account."""


class StateMismatchError(ResumableError):
    """A state does not fit the dataset or loader that it was given to."""


class DamagedStateError(StateMismatchError):
    """A state cannot be read, so no `on_change` can make it fit."""


class OptionError(ResumableError, ValueError):
    """An argument has a value that cannot work."""


class UnsupportedSourceError(ResumableError, TypeError):
    """A source cannot be read with the promises kept."""


class InvalidRowError(ResumableError, ValueError):
    """A row lacks what a stage of ours needs. `max_bad_rows` can skip it."""


class ResumableWarning(UserWarning):
    """The category of this library's own warnings."""


def damaged(cause: object) -> DamagedStateError:
    return DamagedStateError(f"The state is damaged ({cause}). Use an earlier checkpoint.")
