"""The errors that we raise."""


class ResumableError(RuntimeError):
    """The base of every error that this library raises on its own account."""


class StateMismatchError(ResumableError):
    """A state does not fit the dataset or loader that it was given to."""


class OptionError(ResumableError, ValueError):
    """An argument has a value that cannot work."""


class UnsupportedSourceError(ResumableError, TypeError):
    """A source cannot be read with the promises kept."""
