"""A resume passes over a weighted sampler's earlier indices without searching for them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, WeightedRandomSampler

from resumable import ResumableDataLoader
from resumable.runtime.sampled.samplers import iterate


def weighted(size, count, replacement=True):
    weights = torch.arange(1, size + 1)
    return WeightedRandomSampler(weights, count, replacement, generator=torch.Generator().manual_seed(size))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 50), st.integers(1, 40), st.integers(0, 10), st.integers(-3, 45), st.booleans())
def test_the_other_indices_and_the_generator_are_those_of_torch(size, count, start, stop, replacement):
    count = count if replacement else min(count, size)
    ours = weighted(size, count, replacement)
    stock = weighted(size, count, replacement)
    unused = range(start, stop)
    pairs = enumerate(zip(iterate(ours, unused), stock, strict=True))
    assert all(found == expected for position, (found, expected) in pairs if position not in unused)
    assert torch.equal(ours.generator.get_state(), stock.generator.get_state())


@pytest.mark.parametrize("batch_size", [1, 3, 1000])
def test_a_late_resume_continues_as_the_stock_loader_does(batch_size):
    def make(kind):
        return kind(range(5000), batch_size, sampler=weighted(5000, 50 * batch_size), collate_fn=list)

    stock = make(DataLoader)
    expected = [*stock, *stock]
    loader = make(ResumableDataLoader)
    states = [loader.state_dict() for _ in loader]
    for step, state in enumerate(states[:-1], 1):
        resumed = make(ResumableDataLoader)
        resumed.load_state_dict(state)
        assert [*resumed, *resumed] == expected[step:]
