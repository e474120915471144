"""One rank's batches of indices in one pass, each with the lane's cursor after it."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from resumable.errors import DataChangedError
from resumable.order.dealing import Division
from resumable.order.rng import Key
from resumable.runtime.sampled import samplers
from resumable.runtime.sampled.samplers import IndexOrder
from resumable.sources.base import length_of
from resumable.state import codec
from resumable.state.cursors import Cursor
from resumable.state.fields import hashes_of
from resumable.state.fingerprints import bytes_digest
from resumable.state.lanes import LaneCursor
from resumable.streams.rows.randomness import RngStates, seeded
from resumable.support import diagnostics

CHECKED_UNITS = 8


@dataclass
class SamplerCursor(Cursor, tag="x"):
    units: int = 0  # consumed, of the sequence that the ranks share or of this rank's own
    checked: int = 0  # how many of the last of those `digest` covers
    digest: int = 0  # 0 is unknown
    state: str = ""  # the sampler's own, if that alone leads back to this position


class IndexBatch(NamedTuple):
    indices: Any  # a list, or one index with `batch_size=None`
    key: Key  # seeds the loading of these rows


class PassPlan(NamedTuple):
    """Everything that determines one rank's batches in one pass."""

    order: IndexOrder
    division: Division
    rank: int  # among those that share the sequence
    ranks: int
    seed: int
    epoch: int
    reshuffle_seed: int | None
    verifies: bool

    def steps(self, units: int) -> int:
        order = self.order
        return self.division.steps(units, order.batch_size or 1, self.rank, self.ranks, order.drop_last)


class IndexPass:
    """Runs the sampler under separate RNG states, so that neither the model nor the loading affects its indices."""

    def __init__(self, plan: PassPlan, start: LaneCursor, rows_in_epoch: int) -> None:
        self._plan = plan
        self._step_size = (plan.order.batch_size or 1) * plan.ranks
        self._at = SamplerCursor.expect(start.at) or SamplerCursor()
        self._rows = start.rows
        self._rows_in_epoch = rows_in_epoch
        self._is_done = start.done
        self._writer = codec.Writer()
        self._rngs: Key | RngStates | None = samplers.sampler_key(plan.seed, plan.epoch)
        self._units: Iterator[Any] = iter(())
        self._first_units: Sequence[Any] = ()  # they fill the last step
        # A sampler's state replaces a replay only if it moves with each batch, and if no global RNG is involved.
        self._saves_state = plan.order.is_stateful and plan.ranks == 1 and plan.reshuffle_seed is None
        self._last_state = ""
        self.units_read: int | None = 0  # from the sampler; None once it has ended

    def cursor(self) -> str:
        return self._writer.write(LaneCursor(self._rows, self._rows_in_epoch, self._at, self._is_done))[0]

    def open(self) -> None:
        """Advance the sampler to the cursor."""
        with seeded(self._rngs):
            self._initial_rngs = RngStates.current()
            self._units = self._opened()
            self._rngs = RngStates.current()
        self.units_read = self._at.units
        if self._is_done:  # as in the run that saved it, the sampler gets to its end
            self._read()

    def next_batch(self) -> tuple[IndexBatch, int] | None:
        """Return the next batch and its number of rows, or None at the end."""
        plan = self._plan
        order = plan.order
        before = self._at.units
        if self._is_done:
            return None
        units = self._read()
        if len(self._first_units) < self._step_size and len(self._first_units) == before:
            self._first_units = [*self._first_units, *units]
        rank_units = plan.division.share(
            units, self._first_units, order.batch_size or 1, plan.rank, plan.ranks, order.drop_last
        )
        if units:
            checked = units[-CHECKED_UNITS:]
            state = "" if self.units_read is None else self._state()  # at its end, a sampler may reset itself
            self._at = SamplerCursor(before + len(units), len(checked), _digest(checked), state)
        if not rank_units:
            self._is_done = True
            return None
        indices = rank_units if order.batch_size else rank_units[0]
        rows = max(1, len(indices)) if order.collates_lists and hasattr(indices, "__len__") else 1
        self._rows += rows
        return IndexBatch(indices, (plan.seed, "rows", plan.epoch, before, plan.rank)), rows

    def _read(self) -> list[Any]:
        if self.units_read is None:
            return []
        with seeded(self._rngs):
            units = list(islice(self._units, self._step_size))
            self._rngs = None if self._plan.order.is_torchs else RngStates.current()
        self.units_read = self._at.units + len(units) if len(units) == self._step_size else None
        return units

    def _state(self) -> str:
        if not self._saves_state or not isinstance(self._rngs, RngStates) or self._rngs.differing(self._initial_rngs):
            return ""
        before = self._last_state
        self._last_state = samplers.saved_state(self._plan.order)
        return self._last_state if before not in ("", self._last_state) else ""

    def _opened(self) -> Iterator[Any]:
        """Return the sampler's sequence from the cursor on."""
        at = self._at
        order = self._plan.order
        if at.state and self._saves_state:
            length = length_of(order.sampler)  # before the load, after which it may count only what is left
            samplers.load_state(order, at.state)
            self._last_state = at.state
            return _limited(order.sampler, None if length is None else max(0, length - at.units))
        units = self._sequence()
        self._first_units = list(islice(units, min(at.units, self._step_size)))
        passed = at.units - at.checked
        if order.is_shuffle and self._plan.reshuffle_seed is None and passed > len(self._first_units):
            units = self._sequence(passed)
            last = list(islice(units, at.checked))
        else:
            deque(islice(units, max(0, passed - len(self._first_units))), maxlen=0)
            rest = islice(units, min(at.checked, at.units - len(self._first_units)))
            last = [*self._first_units[passed:], *rest]
        if at.digest and at.digest != _digest(last):
            self._found_other_indices()
        return units

    def _sequence(self, start: int = 0) -> Iterator[Any]:
        plan = self._plan
        order = plan.order
        if plan.reshuffle_seed is not None:
            is_plain = order.is_shuffle or order.is_sequential
            units = range(len(order.sampler)) if is_plain else list(order.sampler)
            return samplers.reshuffled(units, plan.reshuffle_seed + plan.epoch)
        if order.is_shuffle:
            return samplers.permuted(len(order.sampler), samplers.sampler_key(plan.seed, plan.epoch), start)
        passed = self._at.units - self._at.checked
        return samplers.iterate(order.sampler, unused=range(max(2, self._step_size), passed))

    def _found_other_indices(self) -> None:
        name = type(self._plan.order.sampler).__name__
        cause = f"The {name} yields other indices up to position {self._at.units:,} than before."
        if not self._plan.verifies:
            diagnostics.warn(f"{cause} The resume continues by counting them.")
            return
        raise DataChangedError(
            "the sampler",
            f"{cause} Build it with the same arguments and seed, and call its set_epoch with the saved epoch after "
            "load_state_dict. If it has an RNG without a seed, give it state_dict and load_state_dict. on_change= and "
            "verify=False are options of a ResumableDataset around the dataset.",
        )


def _limited(sampler: Any, left: int | None) -> Iterator[Any]:
    """Yield the remaining indices of a restored sampler.

    Its state may contain only an RNG state, and it would then yield a whole epoch.
    """
    units = iter(sampler)
    yield from islice(units, left)
    next(units, None)  # a sampler may reset itself after its last index


def _digest(units: Sequence[Any]) -> int:
    plain = units if set(map(type, units)) == {int} else list(map(hashes_of, units))
    return bytes_digest(repr(plain).encode())
