"""The `map` and `filter` of a `Pipeline`. They read nothing ahead, so they run only on rows about to be yielded."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from resumable.errors import OptionError
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import PassingOn, Stream, Traits
from resumable.streams.context import Context
from resumable.streams.profile import name_of_function
from resumable.streams.rows.columns import decoded_rows, decoded_singly
from resumable.streams.rows.randomness import seed_all, seeded
from resumable.streams.rows.views import Rows, detached
from resumable.streams.stages.dropping import take_kept


@dataclass
class RowByRow(PassingOn, is_stateless=True):
    """The plan of one `map` or `filter`."""

    function: Callable[[Any], Any]
    filters: bool
    number: int  # how many pipeline steps precede this one, so that each has its own RNG key

    def count(self, assignment: int, lanes: int) -> int | None:
        return None if self.filters else self.inner.count(assignment, lanes)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(loads_late=True)

    def outline(self) -> list[Any]:
        return ["filter" if self.filters else "map"]

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _RowStream(self, context, RowCursor.expect(cursor) or RowCursor())


@dataclass
class RowCursor(Cursor, tag="r"):
    seen: int = 0  # input rows; each one's random values follow from its number
    at: Cursor | None = None

    @property
    def has_members(self) -> bool:
        return bool(self.at and self.at.has_members)


class _RowStream(Stream):
    def __init__(self, plan: RowByRow, context: Context, at: RowCursor) -> None:
        self._plan = plan
        self._context = context
        self._seen = at.seen
        self._name = name_of_function(plan.function)
        self._key = (context.seed, *context.key("row", plan.number))
        self.inner = plan.inner.open(context, at.at)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        return take_kept(partial(self._take, bad_rows), count, self.inner, self._context.lanes)

    def cursor(self, by_value: bool = False) -> Cursor:
        return RowCursor(self._seen, self.inner.cursor(by_value))

    def _take(self, bad_rows: list[BadRow], count: int) -> tuple[Rows, int]:
        services = self._context.services
        rows = self.inner.take(count, bad_rows)
        places = []
        values = []
        with seeded(self._key):
            for place, row in each_decoded(rows, self._context, partial(self._row_key, "decode"), bad_rows):
                try:
                    with services.profile.of(self._name):
                        result = services.retrier.call(partial(self._call, row, place))
                except Exception as error:
                    services.bad_rows.skip(rows[place : place + 1], error, bad_rows)
                    continue
                if not self._plan.filters or result:
                    places.append(place)
                    values.append(row if self._plan.filters else detached(result))
        self._seen += len(rows)
        return decoded_rows(values, rows[np.array(places, int)]), len(rows)

    def _call(self, row: Any, place: int) -> Any:
        seed_all(self._row_key("call", place))
        result = self._plan.function(row)
        return bool(result) if self._plan.filters else require_row(result, self._name)

    def _row_key(self, purpose: str, place: int) -> Key:
        return (*self._key, purpose, self._seen + place)


def require_row(result: Any, name: str) -> Any:
    if result is None or inspect.iscoroutine(result):
        raise OptionError(
            f"{name} returned {'None' if result is None else 'a coroutine'}, and the result of a map replaces the row. "
            "Return the row from a plain function. To drop rows, use .filter(); to overlap calls, use threads=."
        )
    return result


def each_decoded(
    rows: Rows, context: Context, key_of: Callable[[int], Key], bad_rows: list[BadRow]
) -> Iterator[tuple[int, Any]]:
    """Yield the index and value of each row that can be decoded.

    A row whose decoder may use an RNG is decoded alone, under its own key.
    """
    policy = context.services.bad_rows
    profile = context.services.profile
    alone = rows.uses_rng
    for start in range(len(rows)) if alone else range(min(1, len(rows))):
        some = rows[start : start + 1] if alone else rows
        with profile.of("decoding"):
            values, kept = policy.run(decoded_singly, some, key_of(start) if alone else None, bad_rows)
        places = range(len(some)) if kept is None else kept.tolist()
        yield from ((start + place, value) for place, value in zip(places, values or (), strict=False))
