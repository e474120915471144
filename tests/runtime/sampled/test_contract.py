"""What torch's DataLoader promises a map-style dataset and its sampler, wrapped or not."""

import inspect
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from resumable import ResumableDataLoader, ResumableDataset, ResumableError, StateMismatchError
from tests.support import torch_programs as programs
from tests.support.data import flat, ids, resumed
from tests.support.pages import ROOT
from tests.support.ranks import join_group, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
either = pytest.mark.parametrize("wrap", [lambda dataset: dataset, ResumableDataset], ids=["unwrapped", "wrapped"])


class Reseeded:
    """As MONAI's datasets, it has an RNG of its own, which `worker_init_fn` seeds."""

    classes = ("cat", "dog")
    level = epoch = 0
    rng = np.random.RandomState(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"id": index, "noise": self.rng.rand(), "epoch": self.epoch, "level": self.level}


def reseed(worker_id):
    info = get_worker_info()
    info.dataset.rng = np.random.RandomState(info.seed % 2**32)


def column(name, batches):
    return flat(batch[name].tolist() for batch in batches)


@either
def test_worker_seeds_differ_between_workers_and_epochs_and_after_a_resume(wrap):
    def make():
        return ResumableDataLoader(wrap(Reseeded()), 4, num_workers=2, worker_init_fn=reseed)

    loader = make()
    assert len(set(flat(column("noise", loader) for _ in range(3)))) == 72
    first = column("noise", islice(loader, 2))
    assert not set(first) & set(column("noise", resumed(make(), loader.state_dict())))


@either
def test_attributes_and_set_epoch_reach_the_dataset(wrap):
    loader = ResumableDataLoader(wrap(Reseeded()), 4, num_workers=1)
    assert (len(loader.dataset), loader.dataset.classes, len(DataLoader(loader.dataset, 4))) == (24, ("cat", "dog"), 6)
    loader.dataset.set_epoch(3)
    loader.dataset.level = 2
    batch = next(iter(loader))
    assert (set(column("epoch", [batch])), set(column("level", [batch]))) == ({3}, {2})


def test_the_length_is_right_before_the_process_group_exists():
    def work(_):
        loader = ResumableDataLoader(ResumableDataset(range(80)), 4)
        before = len(loader)
        join_group()
        return before, len(list(loader))

    assert run_ranks(2, work, join=False) == [(10, 10)] * 2


def test_each_pass_over_an_unwrapped_dataset_starts_anew():
    loader = ResumableDataLoader(programs.Augmenting(12), 4)
    assert [ids(islice(loader, 2)) for _ in range(3)] == [[[0, 1, 2, 3], [4, 5, 6, 7]]] * 3


@pytest.mark.parametrize(
    ("rows", "ranks", "lanes", "batch_size", "drop_last"),
    [(5994, 4, 32, 64, True), (500, 1, 8, 64, True), (66, 1, 2, 8, False)],
)
def test_a_wrapped_dataset_has_the_steps_of_the_stock_loader(rows, ranks, lanes, batch_size, drop_last):
    def work(rank):
        stock = DataLoader(range(rows), batch_size, sampler=DistributedSampler(range(rows)), drop_last=drop_last)
        ours = ResumableDataLoader(ResumableDataset(range(rows)), batch_size, True, drop_last=drop_last, lanes=lanes)
        assert list(map(len, ours)) == list(map(len, stock))

    run_ranks(ranks, work)


def test_a_table_is_permuted_as_a_whole():
    table = datasets.Dataset.from_dict({"id": range(50_000)})
    first = next(iter(ResumableDataLoader(ResumableDataset(table, shuffle_buffer=100), 500)))["id"]
    assert len(set((first // 1000).tolist())) >= 48


@either
def test_the_order_follows_the_scripts_seed_and_a_resume_keeps_it(wrap):
    def make(seed, generator=None):
        torch.manual_seed(seed)
        generator = generator and torch.Generator().manual_seed(generator)
        return ResumableDataLoader(wrap(programs.Augmenting(40)), 4, shuffle=True, generator=generator)

    assert ids(make(1)) == ids(make(1)) != ids(make(2))
    assert ids(make(1, generator=5)) == ids(make(2, generator=5)) != ids(make(1, generator=6))
    loader = make(1)
    next(iter(loader))
    assert ids(resumed(make(2), loader.state_dict())) == ids(make(1))[1:]


@pytest.mark.parametrize("name", ["shuffle", "weighted", "own RNG", "batch sampler"])
def test_a_resume_loads_no_row_twice_and_takes_other_workers(name):
    def make(workers=0):
        torch.manual_seed(0)
        dataset = programs.Augmenting(40)
        return ResumableDataLoader(dataset, num_workers=workers, **programs.SAMPLERS[name](dataset))

    loader = make(workers=2)
    batches = iter(loader)
    list(islice(batches, 5))
    again = resumed(make(), loader.state_dict())
    rest = list(batches)
    assert column("noise", again) == column("noise", rest)
    assert again.dataset.loaded == column("id", rest)


def test_a_distributed_sampler_resumes_on_other_ranks_and_a_ranks_own_sampler_does_not():
    def make(name):
        dataset = programs.Augmenting(36)
        return ResumableDataLoader(dataset, 2, **programs.SAMPLERS[name](dataset))

    def first_job(name):
        loader = make(name)
        return flat(ids(islice(loader, 3))), loader.state_dict()

    first = run_ranks(2, lambda _: first_job("distributed"))
    rest = run_ranks(3, lambda _: flat(ids(resumed(make("distributed"), first[1][1]))))
    assert sorted(flat([*(rows for rows, _ in first), *rest])) == list(range(36))
    (_, state), _ = run_ranks(2, lambda _: first_job("own RNG"))
    with pytest.raises(StateMismatchError, match="Resume on 2"):
        list(resumed(make("own RNG"), state))


def test_bad_rows_are_skipped_under_a_sampler():
    class Broken(programs.Augmenting):
        def __getitem__(self, index):
            return {"id": index // (index != 5)}

    assert flat(ids(ResumableDataLoader(ResumableDataset(Broken(9), max_bad_rows=1), 4, sampler=range(4, 9)))) == [
        4,
        6,
        7,
        8,
    ]
    with pytest.raises(ZeroDivisionError):
        list(ResumableDataLoader(Broken(9), 4))


def test_a_stream_takes_no_sampler():
    with pytest.raises(ResumableError, match="is a stream"):
        ResumableDataLoader(programs.Sharding(9), sampler=range(9))


def test_the_table_classes_every_argument_of_torchs_loader():
    table = (ROOT / "docs" / "guides" / "samplers.md").read_text().partition("## The arguments")[2]
    assert [name for name in inspect.signature(DataLoader).parameters if f"`{name}`" not in table] == []
