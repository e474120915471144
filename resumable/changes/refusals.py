"""How changes are worded."""

from urllib.parse import unquote

from resumable.errors import StateMismatchError


def name_of(key: str) -> str:
    return f"source {unquote(key[1:])!r}" if key else "the source"


def cannot_continue(cause: str) -> StateMismatchError:
    return StateMismatchError(
        f'on_change="continue" cannot carry this state over: {cause}. Only lanes, weights, sources, files and the '
        'stages after the shuffle may change. Undo the rest, or pass on_change="restart".'
    )
