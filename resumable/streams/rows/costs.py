"""What a row costs, for a mixture's shares or a batch's budget."""

import math
from collections.abc import Callable, Mapping, Sized
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from resumable.errors import InvalidRowError
from resumable.order.rng import Key
from resumable.streams.context import Context
from resumable.streams.profile import name_of_function
from resumable.streams.rows import checks
from resumable.streams.rows.bad_rows import blames_row
from resumable.streams.rows.columns import decoded_rows, decoded_singly, failed_row, value_in, values_of
from resumable.streams.rows.origins import COST_STEPS
from resumable.streams.rows.views import Rows

Cost = str | Callable[[Any], float]  # a column, or the user's function of a row

LEAST_COST = 1 / COST_STEPS  # what a row counts as if its cost is 0
LARGEST_COST = 1 << 40


def cost_name(cost: Cost) -> str:
    """Return the name of a cost in a state. A state contains no code, so all functions have the same name."""
    return cost if isinstance(cost, str) else "a function"


def measured(rows: Rows, cost: Cost, context: Context, key: Key, counts_text: bool = True) -> tuple[Rows, list[float]]:
    """Return the rows and their costs.

    A row that had to be decoded stays decoded. A bad row costs 1, and raises later.
    """
    if not len(rows):
        return rows, []
    measure = partial(_measure, cost, counts_text, context)
    try:
        return context.services.bad_rows.attempt(measure, rows, key if rows.uses_rng or callable(cost) else None)
    except Exception as error:
        if not blames_row(error):
            raise
        if len(rows) == 1:
            return failed_row(error, rows), [1]
    singles = [measured(rows[row : row + 1], cost, context, (*key, row), counts_text) for row in range(len(rows))]
    return Rows.join([single for single, _ in singles]), [costs[0] for _, costs in singles]


def _measure(cost: Cost, counts_text: bool, context: Context, rows: Rows) -> tuple[Rows, list[float]]:
    if isinstance(cost, str):
        values = values_of(rows, cost)
        costs = [_column_cost(value_in(row, cost), cost, counts_text, context) for row in values]
    else:
        values = decoded_singly(rows)
        name = name_of_function(cost)
        with context.services.profile.of(name):
            costs = [_checked_number(cost(row), f"{name} returned") for row in values]
    # Rows that cost little to decode again stay as they are stored, which takes less memory.
    stored = np.zeros(len(rows), bool)
    for (_, decoder), positions, _ in rows.by_part():
        stored[positions] = bool(decoder and decoder.keeps_values)
    if stored.all():
        return rows, costs
    return Rows.join([rows, decoded_rows(values, rows)])[np.arange(len(rows)) + len(rows) * ~stored], costs


def _column_cost(value: Any, column: str, counts_text: bool, context: Context) -> float:
    dimensions = getattr(value, "ndim", None)
    if isinstance(value, Real) or dimensions == 0:
        return _checked_number(value, f"Column {column!r} contains")
    if not isinstance(value, Sized) or (isinstance(value, str) and not counts_text):
        raise InvalidRowError(f"Column {column!r} contains a {type(value).__name__}, not tokens. Tokenize it in a map.")
    is_nested = isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | np.ndarray)
    if is_nested or (dimensions or 1) > 1:
        checks.refuse_doubtful(
            f"Column {column!r} contains arrays of several dimensions, of which the first may be their channels. Say "
            "what a row costs with a function: cost= in batch_by_length, or by= in mix.",
            context,
        )
    elif isinstance(value, Mapping):
        raise InvalidRowError(
            f"Column {column!r} contains a dict. Say what a row costs with a function, as cost= or by=."
        )
    return len(value)


def _checked_number(value: Any, whence: str) -> float:
    """Check that a cost is a number above 0. Only an empty row may cost nothing."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, Real) or isinstance(number, bool) or not 0 <= float(number) <= LARGEST_COST:
        raise InvalidRowError(f"{whence} {value!r:.40}, and a cost must be a number from 0 to {LARGEST_COST:,}.")
    return max(1, math.ceil(float(number) * COST_STEPS)) / COST_STEPS
