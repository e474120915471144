"""Describes a loader's samplers, and saves and restores them."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torchdata.stateful_dataloader import sampler as torchdata_samplers

from resumable.order.dealing import Division
from resumable.order.rng import Key, permute
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.options import LoaderOptions
from resumable.sources.base import announce_epoch
from resumable.state.torch_layouts import SamplerPasses
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.snapshot import NotPlainError, as_text, from_text, has_state

INDICES_AT_ONCE = 4096
_PLAIN_BATCHERS = (data.BatchSampler, torchdata_samplers.BatchSampler)
# Each takes all its random values as it starts, and carries nothing from one pass to the next but its `generator`.
_TORCH_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class IndexOrder(NamedTuple):
    """A loader's sampler. It yields *units*: indices, or whatever makes one batch if `batch_size` is None."""

    sampler: Any
    batch_size: int | None
    drop_last: bool
    collates_lists: bool  # False with `batch_size=None`, where `collate_fn` gets one item
    is_shuffle: bool  # whether it is what `shuffle=True` makes

    @classmethod
    def of(cls, loader: LoaderOptions) -> "IndexOrder":
        batcher = loader.batch_sampler
        if batcher is not None and type(batcher) not in _PLAIN_BATCHERS:
            return cls(batcher, None, bool(getattr(batcher, "drop_last", False)), True, False)
        sampler = loader.sampler if batcher is None else batcher.sampler
        is_shuffle = (
            type(sampler) is data.RandomSampler
            and not sampler.replacement
            and sampler.num_samples == len(sampler.data_source)
            and sampler.generator is loader.generator
        )
        if batcher is None:
            return cls(sampler, None, False, False, is_shuffle)
        return cls(sampler, batcher.batch_size, batcher.drop_last, True, is_shuffle)

    @property
    def is_sequential(self) -> bool:
        return type(self.sampler) is data.SequentialSampler

    @property
    def is_torchs(self) -> bool:
        """Whether this is one of torch's samplers.

        Their indices are fixed when a pass starts, so any can be read ahead.
        """
        return type(self.sampler) in _TORCH_SAMPLERS or is_distributed(self.sampler)

    @property
    def is_stateful(self) -> bool:
        return has_state(self.sampler) and not self.is_torchs

    def for_whole_job(self, group: DataParallelGroup) -> tuple["IndexOrder", Division | None]:
        """Convert a `DistributedSampler` of these ranks to its job-wide sequence and its rule for sharding.

        Any other sampler is returned unchanged.
        """
        sampler = self.sampler
        if not is_distributed(sampler) or (sampler.rank, sampler.num_replicas) != group[:2]:
            return self, None
        whole = copy.copy(sampler)
        whole.rank = 0
        whole.num_replicas = 1
        whole.num_samples = whole.total_size = len(sampler.dataset)
        return self._replace(sampler=whole), Division("interleaved", fills=not sampler.drop_last)


def is_distributed(sampler: Any) -> bool:
    known = data.DistributedSampler.__iter__, torchdata_samplers.StatefulDistributedSampler.__iter__
    return isinstance(sampler, data.DistributedSampler) and type(sampler).__iter__ in known


def permuted(size: int, key: Key, start: int) -> Iterator[int]:
    """Yield a permutation of `range(size)` from position `start` on, without storing all of it."""
    blocks = (np.arange(first, min(first + INDICES_AT_ONCE, size)) for first in range(start, size, INDICES_AT_ONCE))
    return chain.from_iterable(permute(block, size, key).tolist() for block in blocks)


def reshuffled(units: Sequence[Any], seed: int) -> Iterator[Any]:
    """Yield the units in the order that a `DistributedSampler` over them would use."""
    order = torch.randperm(len(units), generator=torch.Generator().manual_seed(seed), device="cpu")
    return map(units.__getitem__, order.tolist())


def iterate(sampler: Iterable[Any], unused: range) -> Iterator[Any]:
    """Like `iter(sampler)`, but the values at the `unused` positions may be wrong.

    A `WeightedRandomSampler` searches its weights for each index, which is most of the time of a late resume. Sampling
    from a single weight advances the RNG just as far, and needs no search.
    """
    if type(sampler) is not data.WeightedRandomSampler or not sampler.replacement or not sampler.weights.is_cpu:
        return iter(sampler)
    counts = unused.start, len(unused), sampler.num_samples - unused.stop
    if min(counts) < 2:  # torch draws a single index by another method
        return iter(sampler)
    weights = sampler.weights, sampler.weights.new_ones(1), sampler.weights
    first, _, last = (
        torch.multinomial(among, count, replacement=True, generator=sampler.generator)
        for among, count in zip(weights, counts, strict=True)
    )
    return chain(first.tolist(), repeat(0, len(unused)), last.tolist())


def saved_state(order: IndexOrder) -> str:
    """Encode the sampler's state, or its `generator`'s, as text. It is empty if there is no state of plain data."""
    generator = _generator_of(order)
    try:
        if generator:
            return as_text(generator.get_state())
        return as_text(order.sampler.state_dict()) if order.is_stateful else ""
    except NotPlainError:
        return ""


def load_state(order: IndexOrder, text: str) -> None:
    if text and (generator := _generator_of(order)):
        generator.set_state(from_text(text))
    elif text and order.is_stateful:
        order.sampler.load_state_dict(from_text(text))


def restore_between_passes(order: IndexOrder, text: str, epoch: int) -> None:
    """Restore a sampler state that was saved between two passes.

    The state is loaded only if `set_epoch` does not reproduce it. Many samplers treat a loaded count of indices as a
    position, and would skip that many in their next pass.
    """
    for earlier in (epoch - 1, epoch) if order.is_stateful else ():
        if text and earlier >= 0 and saved_state(order) != text:
            announce_epoch([order.sampler], earlier)
    if text and saved_state(order) != text:
        load_state(order, text)


def _generator_of(order: IndexOrder) -> torch.Generator | None:
    return getattr(order.sampler, "generator", None) if order.is_torchs and not order.is_shuffle else None


def with_pass(passes: tuple[SamplerPasses, ...], epoch: int, units: int | None) -> tuple[SamplerPasses, ...]:
    if passes and (passes[-1].first_epoch + passes[-1].epochs, passes[-1].units) == (epoch, units):
        return (*passes[:-1], passes[-1]._replace(epochs=passes[-1].epochs + 1))
    return (*passes, SamplerPasses(epoch, 1, units))


def each_pass(passes: Sequence[SamplerPasses]) -> list[SamplerPasses]:
    epochs = ((epoch, run.units) for run in passes for epoch in range(run.first_epoch, run.first_epoch + run.epochs))
    return [SamplerPasses(epoch, 1, units) for epoch, units in epochs]


def run_again(sampler: Iterable[Any], passes: Iterable[SamplerPasses], seed: int) -> None:
    """Repeat these passes over a sampler, to advance its RNG. No row is loaded."""
    for epoch, _, units in passes:
        with seeded(sampler_key(seed, epoch)):
            deque(islice(sampler, units), maxlen=0)


def sampler_key(seed: int, epoch: int) -> Key:
    return seed, "sampler", epoch
