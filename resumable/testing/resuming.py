"""Comparing resumed runs with the uninterrupted one."""

import io
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import torch

from resumable.loader import ResumableDataLoader, control_of
from resumable.runtime.torch_control import TorchControl
from resumable.streams.rows.randomness import seeded
from resumable.support.arguments import require_count
from resumable.testing.comparing import Summary, first_difference, summarise
from resumable.testing.coverage import assert_gives_source

LONGEST_UNLIMITED_EPOCH = 100_000
STEPS_INTO_NEXT_EPOCH = 8


def assert_resumes_exactly(
    make_loader: Callable[[], Any],
    *,
    source: Any = None,
    max_steps: int | None = None,
    cuts: int | Sequence[int] = 4,
    seed: int = 0,
) -> None:
    """Raise an AssertionError unless loaders that resume from saved states match the uninterrupted run.

    It resumes at the start, at `cuts` sampled steps (or at those listed), twice in a row, after the last batch and
    after the loop's end. It follows each resume into the next epoch. In a distributed job, call it on every rank.

    Args:
        make_loader: Returns a fresh loader with `state_dict` and `load_state_dict`.
        source: The unwrapped source. An epoch must then also yield its rows, each once: a run can resume exactly
            and still lose half of them. Leave it out where rows are random, or where some are left out on purpose.
        max_steps: The steps to compare. An endless stream needs it.
        cuts: How many steps to resume at, or which.
        seed: Picks those steps.

    Examples:
        >>> from datasets import Dataset
        >>> from resumable import ResumableDataLoader, ResumableDataset
        >>> source = Dataset.from_dict({"x": range(20)})
        >>> def make_loader():
        ...     return ResumableDataLoader(ResumableDataset(source, shuffle_buffer=8), batch_size=4)
        >>> assert_resumes_exactly(make_loader, source=source)
    """
    if max_steps is not None:
        require_count("max_steps", max_steps, 1)
    if source is not None:
        assert_gives_source(make_loader(), source, max_steps)
    check = ResumeCheck(make_loader, max_steps)
    steps = check.steps
    inner = range(1, steps)
    chosen = random.Random(seed).sample(inner, min(cuts, len(inner))) if isinstance(cuts, int) else cuts
    chosen = sorted({cut for cut in chosen if 0 < cut < steps})
    for cut in (0, *chosen):
        check.resume([cut])
    if chosen:
        check.resume([chosen[0], chosen[0]])
        check.resume([chosen[0], (chosen[0] + steps + 1) // 2])
    if check.ends:
        check.resume([steps])
        check.compare_next_epochs()
        check.resume_after_loop()


class _Run(NamedTuple):
    first: list[Summary]
    second: list[Summary]


def _summaries(batches: Iterator[Any], limit: int) -> list[Summary]:
    return [summarise(batch) for batch in islice(batches, limit)]


def _with_fixed_seed(make_loader: Callable[[], Any]) -> Any:
    """Build a loader with a fixed seed. One over a sampler or a class would take its seed from torch's RNG."""
    loader = make_loader()
    if isinstance(loader, ResumableDataLoader) and isinstance(control_of(loader), TorchControl):
        with seeded((0, "check")):
            control_of(loader).choose_seed()
    return loader


class ResumeCheck:
    """Keeps the digests of an uninterrupted run. Its methods raise an AssertionError if another run differs."""

    def __init__(self, make_loader: Callable[[], Any], max_steps: int | None) -> None:
        self._make = partial(_with_fixed_seed, make_loader)
        self._next_epochs: list[tuple[list[Summary], str]] = []
        self._limit = max_steps or LONGEST_UNLIMITED_EPOCH
        loader = self._make()
        first = _summaries(iter(loader), self._limit)
        self.ends = len(first) < self._limit
        if not first:
            raise AssertionError("The loader yields no batch, so there is nothing to check.")
        if not self.ends and not max_steps:
            raise AssertionError(f"The epoch has not ended after {self._limit:,} steps. Pass max_steps=.")
        self.expected = _Run(first, self._next_epoch(loader))

    @property
    def steps(self) -> int:
        return len(self.expected.first)

    def resume(self, cuts: list[int]) -> None:
        """Run one epoch, and resume in a new loader at each of these steps."""
        loader = self._make()
        given = 0
        for cut in cuts:
            batches = iter(loader)
            found = _summaries(batches, cut - given)
            where = f"resumed at step {given}" if given else "not resumed at all"
            self._compare(self.expected.first[given:cut], found, given, where, resumed=bool(given))
            loader = self._resumed(loader)
            given = cut
            del batches
        where = f"resumed at step {' and then at step '.join(map(str, cuts))}"
        rest = self.expected.first[given:]
        found = _summaries(iter(loader), len(rest) + (self._limit if self.ends else 0))
        # Some loaders take a state from after the last batch for the start of the next epoch.
        if rest or not found:
            self._compare(rest, found, given, where, resumed=bool(given), earlier=self.expected.first[:given])
            found = self._next_epoch(loader)
        self._next_epochs.append((found[: len(self.expected.second)], f"{where}, in the next epoch"))

    def compare_next_epochs(self) -> None:
        """Compare the following epochs. Call it last, since a difference within the epoch says more about its cause."""
        for found, where in self._next_epochs:
            self._compare(self.expected.second, found, 0, where)

    def resume_after_loop(self) -> None:
        loader = self._make()
        _summaries(iter(loader), self._limit)
        loader = self._resumed(loader)
        found = self._next_epoch(loader) or self._next_epoch(loader)
        self._compare(self.expected.second, found, 0, "resumed after the epoch's end")

    def _next_epoch(self, loader: Any) -> list[Summary]:
        return _summaries(iter(loader), STEPS_INTO_NEXT_EPOCH) if self.ends else []

    def _resumed(self, loader: Any) -> Any:
        file = io.BytesIO()
        torch.save(getattr(loader, "gather_state_dict", loader.state_dict)(), file)
        fresh = self._make()
        # The bytes are this call's own, and another library's state may contain more than plain data.
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        return fresh

    def _compare(
        self,
        expected: list[Summary],
        found: list[Summary],
        offset: int,
        where: str,
        resumed: bool = True,
        earlier: Sequence[Summary] = (),
    ) -> None:
        for step, (wanted, got) in enumerate(zip_longest(expected, found), offset):
            if difference := first_difference(wanted, got):
                wanted_rows = _rows(expected)
                rows = _rows(found)
                lost = (wanted_rows - rows).total()
                extra = rows - wanted_rows
                known = wanted_rows + _rows(earlier)
                repeated = sum(count for row, count in extra.items() if row in known)
                changed = extra.total() - repeated
                raise AssertionError(
                    f"Not exact when {where}. The first batch that differs is batch {step}: {difference}. "
                    f"From that step on: {lost} rows lost, {repeated} rows repeated, {changed} rows that the "
                    f"uninterrupted run does not yield. Likely cause: {_cause(resumed, lost, repeated, changed)}"
                )


def _rows(batches: Sequence[Summary]) -> Counter[bytes]:
    return Counter(row for batch in batches for row in batch.rows)


def _cause(resumed: bool, lost: int, repeated: int, changed: int) -> str:
    if changed and changed >= lost / 2:
        return (
            "the values differ, so a function keeps state between calls (a counter, a carried remainder), or "
            "uses an RNG of its own."
        )
    if not resumed:
        return "fresh loaders already differ, so a shuffle has no seed, or make_loader shares state between calls."
    if lost:
        return "the state lacks rows that were read ahead, such as those in a shuffle buffer."
    if repeated:
        return "the state is behind the yielded batches, or is not loaded."
    return "the rows come in another order, so the state lacks the shuffle's RNG state or the epoch."
