"""A user's stage that keeps state. The state is copied before each block, and a resume runs that block again."""

import base64
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from resumable.errors import OptionError, ResumableError, StateMismatchError
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, rewind
from resumable.state.fingerprints import bytes_digest
from resumable.state.samples import Reading, sample_of
from resumable.state.stable_digests import stable_digest
from resumable.streams.base import Reach, Stream, Traits, Wrapping
from resumable.streams.context import Context
from resumable.streams.holding.reader import BlockReader
from resumable.streams.profile import name_of_function
from resumable.streams.rows import snapshot
from resumable.streams.rows.checks import Check
from resumable.streams.rows.columns import ALREADY_DECODED, decoded_rows
from resumable.streams.rows.origins import COLUMNS, EXCLUDED, ROW, SHARD
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.snapshot import NotPlainError
from resumable.streams.rows.views import NO_ROWS, Rows, detached
from resumable.streams.stages.rowwise import each_decoded
from resumable.support.records import Record

STATEFUL_BLOCK_ROWS = 256  # part of the state format
TRIAL_ROWS = 32
LARGEST_STATE = 4 << 20  # bytes, for each lane

_METHODS = ("__call__", "state_dict", "load_state_dict")


class StatefulStage(Protocol):
    """The methods that the user's object must have. It may also have `flush`."""

    def __call__(self, row: Any) -> Iterable[Any] | None: ...

    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any) -> None: ...


@dataclass
class Stateful(Wrapping):
    make_stage: Callable[[], StatefulStage]
    number: int  # as in `RowByRow`

    @property
    def traits(self) -> Traits:
        name = f"the stateful stage {name_of_function(self.make_stage)}"
        return super().traits._replace(merges_rows=True, yields_lists=False, lane_state=name)

    def count(self, assignment: int, lanes: int) -> int | None:
        return None

    def outline(self) -> list[Any]:
        return ["stateful"]

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _StatefulStream(self, context, StatefulCursor.expect(cursor))


@dataclass
class StageState(Record, tag="stage", writes_tag=False):
    encoded: str = ""  # see `rows.snapshot`, in base64; empty for a stage that has not been called
    last_origin: tuple[int, ...] = ()  # the SHARD and ROW of its last input, for the rows of a `flush`
    is_flushed: bool = False


@dataclass
class StatefulCursor(Cursor, tag="u"):
    state: StageState  # at the block's start
    number: int = 0
    start: Cursor | None = None  # the inner stream's, at the block's start
    taken: int = 0  # rows of the block's result
    check: Check | None = None
    values: tuple[int, int] = (0, 0)  # digests of the values of the block's input and of its result
    fields: tuple[int, ...] = ()  # digests of the fields that tell the rows of its result apart

    def rewound(self) -> tuple[Cursor, int]:
        start, rows = rewind(self.start)
        return StatefulCursor(self.state, self.number, start), rows + self.taken


class _StatefulStream(Stream):
    def __init__(self, plan: Stateful, context: Context, at: StatefulCursor | None) -> None:
        self._plan = plan
        self._context = context
        self._role = f"stateful {plan.number}"
        self._name = name_of_function(plan.make_stage)
        self._at = at or StatefulCursor.expect(context.reading.handed_to(self._role)) or StatefulCursor(StageState())
        self._state = self._at.state  # after the current block
        self._stage: StatefulStage | None = None
        self._rest = NO_ROWS
        self._input_ended = False
        self._reader = BlockReader(context)
        self.inner = plan.inner.open(self._reader.inner_context(context), self._at.start)

    def restore(self) -> None:
        if taken := self._at.taken:
            self._run_block([], self._at)  # its bad rows were reported when it was first read
            self._give(taken)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        taken = []
        while count and (len(self._rest) or not self._input_ended):
            if not len(self._rest):
                self._run_block(bad_rows)
            taken.append(self._give(count))
            count -= len(taken[-1])
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._at if len(self._rest) else StatefulCursor(self._state, self._at.number, self.inner.cursor())

    def hand_over(self) -> dict[str, Cursor]:
        return {**super().hand_over(), self._context.reading.name(self._role): StatefulCursor(self._state)}

    def report(self, reach: Reach) -> None:
        super().report(reach)
        if not self._state.is_flushed:
            reach.unfinished.add(self._context.reading.name(self._role))

    def _give(self, count: int) -> Rows:
        rows = self._rest[:count]
        self._rest = self._rest[count:]
        at = self._at
        self._at = at.replace(taken=at.taken + len(rows)) if len(self._rest) else at.replace(number=at.number + 1)
        return rows

    def _run_block(self, bad_rows: list[BadRow], saved: StatefulCursor | None = None) -> None:
        context = self._context
        number = self._at.number
        block = self._reader.read(self.inner, STATEFUL_BLOCK_ROWS, bad_rows)
        rows = block.rows
        self._input_ended = len(rows) < STATEFUL_BLOCK_ROWS
        key = (context.seed, *context.key(self._role, number))
        wanted = rows[np.flatnonzero(rows.origins[:, EXCLUDED] == 0)]
        inputs = list(each_decoded(wanted, context, lambda place: (*key, place), bad_rows))
        before = self._state
        values = [row for _, row in inputs]
        # A run tries its stage's state once, at its start, while the remedy is cheap.
        is_trial = number == 1 and context.lane == 0 and self._stage is not None and context.rules.refuses_doubtful_rows
        copies = list(map(detached, values if saved else values[:TRIAL_ROWS] if is_trial else ()))
        input_digest = _digest(values)
        with context.services.profile.of(self._name), seeded(key):
            self._rest, results = self._results(wanted, inputs, bad_rows)
        check = self._reader.verified(self.inner, block, saved.check if saved else None, [len(self._rest)])
        made = self._rest.decode() if len(self._rest) else []
        digests = input_digest, _digest(made)
        fields = _field_digests(made)
        is_edited = context.services.follows_edits or (saved and set(saved.fields) & set(fields))
        if saved and saved.values[0] == input_digest and saved.values != digests and not is_edited:
            self._require_repeatable(before, copies, key, None)
        elif is_trial:
            self._require_repeatable(before, copies, key, [row for result in results[:TRIAL_ROWS] for row in result])
        self._at = StatefulCursor(before, number, block.start, 0, check, digests, fields)

    def _require_repeatable(self, state: StageState, rows: list[Any], key: Key, expected: list[Any] | None) -> None:
        """Raise if the stage, restored from this state, does not yield the expected rows.

        `expected` is None if the rows are already known to differ. A stage whose results differ between two restored
        runs uses its own RNG, and cannot be checked.
        """
        if not self._context.verifies:
            return
        stage = self._plan.make_stage()
        digests = set()
        for _ in range(2):
            self._load(stage, state)
            results: list[Any] = []
            with seeded(key):
                for row in rows:
                    with suppress(Exception):  # the run itself has dealt with bad rows
                        results += self._as_rows(stage(detached(row)))
            digests.add(_digest(results))
            if expected is not None and _digest(expected) in digests:
                return
        if len(digests) == 1:
            raise StateMismatchError(
                f"The stateful stage {self._name} yields other rows once it is restored from its state_dict(), so a "
                "resume would lose some rows and repeat others. Save all that it remembers, and keep rows in a list or "
                "a dict: a restored set has another order. If its rows differ on purpose, pass verify=False."
            )

    def _results(
        self, rows: Rows, inputs: list[tuple[int, Any]], bad_rows: list[BadRow]
    ) -> tuple[Rows, list[list[Any]]]:
        """Call the stage on one block, and take its state after that. Also returns the results for each input."""
        stage = self._current_stage()
        state = self._state
        results: list[list[Any]] = []
        for place, row in inputs:
            try:
                results.append(self._as_rows(stage(row)))
            except Exception as error:
                self._context.services.bad_rows.skip(rows[place : place + 1], error, bad_rows)
                results.append([])
        places = np.repeat(np.array([place for place, _ in inputs], int), list(map(len, results)))
        made = decoded_rows([row for result in results for row in result], rows[places])
        last_origin = (
            (int(rows.origins[-1, SHARD]), _unsigned(rows.origins[-1, ROW])) if len(rows) else state.last_origin
        )
        is_flushed = state.is_flushed and not len(rows)
        if self._input_ended and not is_flushed and not self._context.reading.goes_on(self._role):
            made = Rows.join([made, self._flushed(stage, last_origin)])
            is_flushed = True
        self._state = StageState(self._encoded(stage), last_origin, is_flushed)
        return made, results

    def _flushed(self, stage: StatefulStage, last_origin: tuple[int, ...]) -> Rows:
        values = self._as_rows(stage.flush()) if hasattr(stage, "flush") else []
        origins = np.zeros((len(values), COLUMNS), np.int64)
        shard, row = last_origin or (0, 0)
        origins[:, :3] = shard, _signed(row), 1
        return Rows.of([values], origins).decoded_by(ALREADY_DECODED)

    def _as_rows(self, results: Any) -> list[Any]:
        if isinstance(results, Mapping | str | bytes) or not isinstance(results, Iterable | None):
            raise OptionError(
                f"The stateful stage {self._name} returned a {type(results).__name__}. It must return or yield rows: "
                "[row] for one, and [] for none."
            )
        return [detached(row) for row in (() if results is None else results)]

    def _current_stage(self) -> StatefulStage:
        if self._stage is None:
            self._stage = stage = self._plan.make_stage()
            if lacking := [name for name in _METHODS if not hasattr(stage, name)]:
                raise OptionError(f"The stateful stage {self._name} needs the method(s) {', '.join(lacking)}.")
            self._load(stage, self._state)
        return self._stage

    def _load(self, stage: StatefulStage, state: StageState) -> None:
        if state.encoded:
            stage.load_state_dict(snapshot.from_text(state.encoded))

    def _encoded(self, stage: StatefulStage) -> str:
        try:
            encoded = snapshot.encode_value(stage.state_dict())
        except NotPlainError as error:
            raise ResumableError(
                f"The state of the stateful stage {self._name} contains a {error}, which is not plain data. Return "
                "only numbers, strings, bytes, lists, tuples, sets, dicts, arrays and tensors from its state_dict()."
            ) from None
        if len(encoded) > LARGEST_STATE:
            raise ResumableError(
                f"The state of the stateful stage {self._name} takes {len(encoded):,} bytes, and the limit is "
                f"{LARGEST_STATE:,} for each lane. Bound it, as by keeping only recent rows or a Bloom filter."
            )
        return base64.b64encode(encoded).decode()


def _digest(rows: list[Any]) -> int:
    return stable_digest(rows, ()) if rows else 1


def _field_digests(rows: list[Any]) -> tuple[int, ...]:
    sample = sample_of(Reading(rows[:: 1 + len(rows) // TRIAL_ROWS]))
    return tuple(bytes_digest(field.hashes) for field in sample.fields if field.tells_apart)


def _unsigned(row: Any) -> int:
    """Encode a row number as a non-negative integer for the state. A row named by its offset has a negative number."""
    return int(2 * row if row >= 0 else 2 * ~row + 1)


def _signed(row: int) -> int:
    return ~(row // 2) if row % 2 else row // 2
