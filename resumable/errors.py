"""The errors that `resumable` raises, and the category of its warnings."""

from resumable.support.text import without_secrets


class ResumableError(RuntimeError):
    """The base class of this library's own errors."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(argument) if isinstance(argument, str) else argument for argument in args))


class StateMismatchError(ResumableError):
    """A state does not fit the dataset or loader that it was loaded into."""


class DamagedStateError(StateMismatchError):
    """A state cannot be read, so no `on_change` can make it fit."""


class DataChangedError(StateMismatchError):
    """The data behind a saved position has changed. `cause` describes that in one sentence, without the remedy."""

    def __init__(self, where: str, advice: str = "") -> None:
        self.cause = f"The source differs: {where} contains other data than when the state was saved."
        remedy = 'Restore it, or pass on_change="restart" to restart the data.'
        super().__init__(f"{self.cause} {remedy} {advice}".rstrip())

    def __reduce__(self) -> tuple[object, ...]:
        return StateMismatchError, self.args


class OtherRowsError(DataChangedError):
    """The user's functions produce different rows from the same raw data than when the state was saved."""

    def __init__(self, cause: str = "", remedy: str = "") -> None:
        self.cause = cause or (
            "A filter, a batched map or a generator yields other rows at the saved position than when the state was "
            "saved, so a resume would lose some rows and repeat others."
        )
        remedy = remedy or (
            'Restore that function. on_change="continue" follows an edited filter that drops few rows, and "restart" '
            'restarts the data. If the function is random on purpose, snapshot="rows" saves the buffer itself, '
            "and verify=False continues by counting rows."
        )
        StateMismatchError.__init__(self, f"{self.cause} {remedy}")


class OptionError(ResumableError, ValueError):
    """An argument has a value that cannot work."""


class UnsupportedSourceError(ResumableError, TypeError):
    """A source cannot be read in a way that resumes exactly."""


class InvalidRowError(ResumableError, ValueError):
    """A row lacks something that a built-in stage needs. `max_bad_rows` can skip such a row."""


class ResumableWarning(UserWarning):
    """The category of this library's own warnings."""


def damaged(cause: object) -> DamagedStateError:
    return DamagedStateError(f"The state is damaged ({cause}). Use an earlier checkpoint.")


def replaced(url: str) -> ResumableError:
    return ResumableError(
        f"{url} was replaced while it was being read, so its rows would be a mix of both versions. Restore it and "
        "resume, and give new data a new name."
    )


def require(condition: object, field: str) -> None:
    """Refuse a state in which this field has a value that no run could have saved."""
    if not condition:
        raise damaged(f"{field} is out of range")
