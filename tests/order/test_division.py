"""The ranks share a sequence as they do under torch's `DistributedSampler`."""

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from resumable.order.dealing import Division


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 5), st.booleans(), st.booleans())
def test_each_rank_gets_the_batches_of_a_distributed_sampler(rows, size, ranks, fills, drop_last):
    division = Division("interleaved", fills)
    units = list(range(rows))
    steps = [units[start : start + size * ranks] for start in range(0, rows, size * ranks)]
    for rank in range(ranks):
        sampler = DistributedSampler(units, ranks, rank, shuffle=False, drop_last=not fills)
        expected = list(BatchSampler(sampler, size, drop_last))
        shares = [division.share(step, steps[0], size, rank, ranks, drop_last) for step in steps]
        assert list(filter(None, shares)) == expected
        assert division.steps(rows, size, rank, ranks, drop_last) == len(expected)
