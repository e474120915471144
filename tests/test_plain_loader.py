"""A ResumableDataset in torchdata's own StatefulDataLoader."""

import pytest
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, StateMismatchError
from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.data import advanced, flat, ids, resumed
from tests.support.ranks import join_group, run_ranks

SOURCE = data.numbers(300, shards=5).shuffle(seed=1, buffer_size=20)


def make(source=SOURCE, dataset=None, **options):
    return StatefulDataLoader(ResumableDataset(source, **dataset or {}), batch_size=8, **options)


def test_every_cut_resumes():
    data.assert_resumes_at_every_step(lambda: make(SOURCE.filter(lambda row: row["id"] % 4).map(lambda row: row)))


@pytest.mark.slow
@pytest.mark.parametrize("snapshot", ["positions", "rows"])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers(persistent, snapshot):
    def with_workers():
        return make(dataset={"snapshot": snapshot}, num_workers=2, persistent_workers=persistent)

    assert sorted(flat(ids(with_workers()))) == list(range(300))
    assert_resumes_exactly(with_workers, cuts=2)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_epochs(workers):
    loader, epochs = make(**workers), []
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        epochs.append(ids(loader))
    assert epochs[0] != epochs[1] != epochs[2]
    loader.dataset.set_epoch(1)
    state = advanced(loader, 6).state_dict()
    assert ids(resumed(make(**workers), state)) == epochs[1][6:]
    again = resumed(make(**workers), state)
    for epoch, expected in ((1, epochs[1][6:]), (2, epochs[2])):
        again.dataset.set_epoch(epoch)
        assert ids(again) == expected
    assert ids(resumed(again, state)) == epochs[1][6:]


def test_another_ranks_state_is_refused():
    ranks = [make(split_dataset_by_node(SOURCE, rank, 2)) for rank in range(2)]
    assert sorted(flat(ids(ranks[0]) + ids(ranks[1]))) == list(range(300))
    with pytest.raises(StateMismatchError, match="another rank"):
        iter(resumed(ranks[1], advanced(ranks[0], 2).state_dict()))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataset_built_before_the_process_group(start):
    def work(rank):
        loader = make(num_workers=1, multiprocessing_context=start)
        join_group()
        return flat(ids(loader))

    first, second = run_ranks(2, work, join=False)
    assert (len(first), sorted(first + second)) == (150, list(range(300)))
