"""The wording of messages about changes."""

from urllib.parse import unquote

from resumable.errors import StateMismatchError


def source_name(key: str) -> str | None:
    """Convert a source's key to its name in an `Origin`."""
    return unquote(key[1:]) if key else None


def name_of(key: str) -> str:
    return f"source {source_name(key)!r}" if key else "the source"


def cannot_continue(cause: str) -> StateMismatchError:
    return StateMismatchError(
        f'on_change="continue" cannot carry this state over: {cause}. Only lanes, weights, sources, files, exclusions '
        'and the stages after the shuffle may change. Undo the rest, or pass on_change="restart".'
    )
