"""Making sure that no option of a wrapped source is dropped without a word.

Each adapter lists the arguments that it knows. `docs/reference/sources.md` says what becomes of each.
"""

import inspect
from collections.abc import Collection
from typing import Any

from resumable.errors import UnsupportedSourceError


def unknown_arguments(function: Any, known: Collection[str]) -> dict[str, Any]:
    """Return a function's arguments that are not among the known ones, with their defaults."""
    parameters = inspect.signature(function).parameters.values()
    named = (
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    )
    return {
        argument.name: argument.default for argument in named if argument.name not in known and argument.name != "self"
    }


def refuse_unknown_options(source: Any, kind: type, known: Collection[str]) -> None:
    """Raise if the user has set an argument that a newer release has added to `kind`."""
    for name, default in unknown_arguments(kind, known).items():
        value = getattr(source, name, getattr(source, f"_{name}", default))
        if value is not default and repr(value) != repr(default):
            raise UnsupportedSourceError(
                f"This release of resumable does not know the option {name}= of {kind.__name__}, so it cannot honour "
                "it. Leave it out, or upgrade resumable."
            )


def refuse_loaded_position(source: Any) -> None:
    raise UnsupportedSourceError(
        f"A position was loaded into the {type(source).__name__} itself, and it speaks of that library's own order. "
        "Wrap the source without it, and load the state of the ResumableDataLoader or ResumableDataset."
    )
