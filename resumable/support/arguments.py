"""Checks of the arguments that users pass."""

import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from resumable.errors import OptionError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def require_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def optional_count(name: str, value: object, least: int) -> int | None:
    return None if value is None else require_count(name, value, least)


def optional_bytes(name: str, size: int | str | None) -> int | None:
    if isinstance(size, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)b?", size.lower())):
        size = int(float(match[1]) * _UNITS[match[2]])
    if size is None or (type(size) is int and size > 0):
        return size
    raise OptionError(f'{name} must be a positive number of bytes, or a size such as "20GB"; not {size!r}.')


def require_seconds(name: str, value: object, zero: bool = False) -> float:
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and (0 < float(value) < math.inf or (zero and not value))
    ):
        return float(value)
    raise OptionError(f"{name} must be a positive number of seconds, not {value!r}.")


def require_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        *others, last = (f'"{choice}"' for choice in choices)
        raise OptionError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def require_column(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise OptionError(f'{name} must be the name of a column, such as "input_ids", not {value!r}.')


def require_function(name: str, value: object) -> None:
    if not callable(value):
        raise OptionError(f"{name} must be a function, not {value!r:.60}.")


def require_amount(name: str, value: object) -> float:
    """Require a number above 0. An integer is returned as an integer."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise OptionError(f"{name} must be a number above 0, not {value!r}.")
    return int(value) if isinstance(value, Integral) else float(value)


def require_weights(weights: Mapping[str, float]) -> dict[str, float]:
    """Validate weights by name. A weight may also be a scalar tensor or array, such as a loss."""
    if not isinstance(weights, Mapping):
        raise OptionError(f'Weights must be given by name, as in {{"web": 9, "math": 1}}, not as {weights!r}.')
    passed: Mapping[str, Any] = weights
    numbers = {name: weight.item() if getattr(weight, "ndim", None) == 0 else weight for name, weight in passed.items()}
    for name, weight in numbers.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise OptionError(f"The weight of {name!r} must be a number of at least 0, not {weight!r}.")
    if not any(numbers.values()):
        raise OptionError("At least one weight must be above 0.")
    return numbers
