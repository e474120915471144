"""Random programs for torch's DataLoader. Ours must train as that does, and resume as the same run.

SEEDS=2000 runs more of them.
"""

import os
import random
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from resumable import ResumableDataLoader, ResumableDataset
from tests.support import torch_programs as programs
from tests.support.data import flat, through_file
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
EPOCHS = 3


@dataclass
class Program:
    dataset: str
    sampler: str | None  # None for an IterableDataset
    size: int
    batch_size: int | None
    drop_last: bool
    workers: int
    persistent: bool
    ranks: int
    wrapped: bool
    limit: int | None  # the loop breaks after so many steps of each epoch
    seed_by_rank: bool

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(seed)
        sampler = chance.choice(list(programs.SAMPLERS)) if chance.random() < 0.6 else None
        dataset = chance.choice(list(programs.MAP_STYLE if sampler else programs.CLASSES))
        batch_size, workers = chance.choice([None, 1, 3, 4, 8]), chance.choice([0, 0, 1, 2, 3])
        # Without a sampler, a wrapped dataset is divided among the ranks. It also continues after a break.
        limit = 4 if sampler == "endless" else chance.choice([None, None, 3])
        wrapped = chance.random() < 0.2 and not limit and not str(sampler).startswith(("none", "shuffle"))
        return cls(
            *(dataset, sampler, chance.choice([5, 12, 13, 23]), batch_size, bool(batch_size) and chance.random() < 0.3),
            *(workers, bool(workers) and chance.random() < 0.3, chance.choice([1, 1, 2, 3]), wrapped, limit),
            seed_by_rank=dataset != "ShufflesItsFiles" and chance.random() < 0.5,
        )

    def loader(self, kind, workers):
        dataset = (programs.MAP_STYLE | programs.CLASSES)[self.dataset](self.size)
        options = programs.SAMPLERS[self.sampler](dataset) if self.sampler else {}
        if "batch_sampler" not in options:
            options |= {"batch_size": self.batch_size, "drop_last": self.drop_last}
        if self.dataset == "SetUpByItsWorker":
            options["worker_init_fn"] = programs.narrow
        if kind is ResumableDataLoader:
            options["last_step"] = "uneven"
            dataset = ResumableDataset(dataset) if self.wrapped else dataset
        return kind(dataset, num_workers=workers, persistent_workers=self.persistent and workers > 0, **options)

    def train(self, loader, first_epoch=0, first_step=0):
        """Each batch as its rows, with where the script then stands. The model uses the global RNGs too."""
        for epoch in range(first_epoch, EPOCHS):
            for holder in (
                self.limit and loader,  # a state does not tell a `break` for good from one for a preemption
                loader.dataset,
                loader.sampler,
                loader.batch_sampler,
                getattr(loader.batch_sampler, "sampler", None),
            ):
                if hasattr(holder, "set_epoch"):
                    holder.set_epoch(epoch)
            steps = self.limit and self.limit - first_step
            for step, batch in enumerate(islice(loader, steps), first_step + 1):
                yield epoch, step, list(zip(*(np.ravel(column).tolist() for column in batch.values()), strict=True))
                torch.rand(3)
            first_step = 0
            yield epoch + 1, 0, None


def seed_everything(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def by_epoch(run):
    return [[rows for own, _, rows in run if own == epoch and rows] for epoch in range(EPOCHS)]


def run_and_resume(program, rank):
    seed = 7 + rank * program.seed_by_rank
    seed_everything(seed)
    stock = list(program.train(program.loader(DataLoader, program.workers)))
    seed_everything(seed)
    loader = program.loader(ResumableDataLoader, program.workers)
    whole, states = [], {}
    for epoch, step, rows in program.train(loader):
        whole.append((epoch, step, rows))
        states[epoch, step] = len(whole), through_file(loader.state_dict())
    saved = [states]
    if program.ranks > 1:
        torch.distributed.all_gather_object(saved := [None] * program.ranks, states)
    shared = sorted(set.intersection(*map(set, saved)))
    for place in random.Random(0).sample(shared, min(len(shared), 4)) if program.workers else shared:
        seed_everything(seed)
        again = program.loader(ResumableDataLoader, program.workers)
        again.load_state_dict(saved[0][place][1])
        random.random(), np.random.rand(), torch.rand(())
        assert list(program.train(again, *place)) == whole[states[place][0] :], place
    return by_epoch(stock), by_epoch(whole)


def ids_in(batches):
    return [[row[0] for row in rows] for rows in batches]


def assert_trains_as_stock(program, stock, ours, epoch):
    """`stock` and `ours` have the batches of each rank."""
    if program.sampler:
        for theirs, own in zip(stock, ours, strict=True):
            assert list(map(len, own)) == list(map(len, theirs))
            if program.sampler not in programs.OTHER_ORDER | programs.OTHER_ROWS:
                assert ids_in(own) == ids_in(theirs)
            elif program.sampler in programs.OTHER_ORDER and not program.drop_last and not program.limit:
                assert sorted(flat(ids_in(own))) == sorted(flat(ids_in(theirs)))
    elif program.limit is None and program.workers and not epoch:  # the same seeds give the same random values
        assert sorted(flat(ours)) == sorted(flat(stock))
        assert program.ranks > 1 or ours == stock
    elif program.limit is None:
        assert sorted(map(len, flat(ours))) == sorted(map(len, flat(stock)))
        assert program.drop_last or sorted(flat(ids_in(flat(ours)))) == list(range(program.size))


@pytest.mark.quick_cases(24)
@pytest.mark.parametrize("seed", range(int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 120))))
def test_a_program_trains_as_on_torchs_loader_and_resumes_at_any_step(seed):
    program = Program.drawn(seed)
    print(program)
    by_rank = run_ranks(program.ranks, lambda rank: run_and_resume(program, rank))
    for epoch in range(EPOCHS):
        stock, ours = ([runs[which][epoch] for runs in by_rank] for which in (0, 1))
        assert_trains_as_stock(program, stock, ours, epoch)
