"""Datasets and samplers as users write them for torch's DataLoader."""

import random
from itertools import count, islice

import datasets
import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data as torch_data
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from resumable import ResumableDataset


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def augmented(number):
    return {"id": number, "noise": random.random() + np.random.rand() + torch.rand(()).item()}


class Augmenting(torch_data.Dataset):
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(int(index))
        return augmented(int(index))


class InBatches(Augmenting):
    def __getitems__(self, indices):
        return [augmented(int(index)) for index in indices]


MAP_STYLE = {
    "class": Augmenting,
    "__getitems__": InBatches,
    "list": lambda size: [{"id": number} for number in range(size)],
    "Dataset": lambda size: datasets.Dataset.from_dict({"id": range(size)}),
    "Subset": lambda size: torch_data.Subset(Augmenting(99), range(size)),
}


class ByEpoch:
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.size), self.size))


class FromGlobalRngs:
    """It has no length."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        rest = np.random.permutation(self.size).tolist()
        while rest:
            yield rest.pop(random.randrange(len(rest)))


class CarriesItsRng(FromGlobalRngs):
    def __init__(self, size):
        super().__init__(size)
        self.rng = random.Random(rank_and_size()[0])

    def __iter__(self):
        rest = list(range(self.size))
        while rest:
            yield rest.pop(self.rng.randrange(len(rest)))


class Endless(CarriesItsRng):
    def __iter__(self):
        return (self.rng.randrange(self.size) for _ in count())


class SavesItsPosition(ByEpoch):
    position = 0

    def __iter__(self):
        order = list(super().__iter__())
        while self.position < self.size:
            self.position += 1
            yield order[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class SavesItsRng(CarriesItsRng):
    """Its state says nothing of its position."""

    def __iter__(self):
        yield from self.rng.sample(range(self.size), self.size)

    def state_dict(self):
        return self.rng.getstate()

    def load_state_dict(self, state):
        self.rng.setstate(state)


class SkipsOnce(SavesItsPosition):
    """It follows torchdata's samplers: a loaded count makes the next pass skip so many indices."""

    to_skip = 0

    def __iter__(self):
        self.position, self.to_skip = self.to_skip, 0
        for index in list(ByEpoch.__iter__(self))[self.position :]:
            self.position += 1
            yield index

    def load_state_dict(self, state):
        self.epoch, self.to_skip = state["epoch"], state["position"]


class UnevenBatches(ByEpoch):
    def __iter__(self):
        indices = super().__iter__()
        return iter(lambda sizes=count(): list(islice(indices, 1 + next(sizes) % 4)), [])  # noqa: B008

    def __len__(self):
        return len(list(iter(self)))


def seeded():
    return torch.Generator().manual_seed(5)


def distributed(dataset, kind=torch_data.DistributedSampler, **options):
    rank, size = rank_and_size()
    return {"sampler": kind(dataset, size, rank, **options)}


# From the dataset to the loader's arguments.
SAMPLERS = {
    "none": lambda dataset: {},
    "shuffle": lambda dataset: {"shuffle": True},
    "shuffle with a generator": lambda dataset: {"shuffle": True, "generator": seeded()},
    "weighted": lambda dataset: {"sampler": torch_data.WeightedRandomSampler([1.0] * len(dataset), 17)},
    "weighted with a generator": lambda dataset: {
        "sampler": torch_data.WeightedRandomSampler([1.0] * len(dataset), 17, generator=seeded())
    },
    "subset": lambda dataset: {"sampler": torch_data.SubsetRandomSampler(range(0, len(dataset), 2))},
    "list": lambda dataset: {"sampler": list(range(len(dataset)))[::-1]},
    "distributed": distributed,
    "distributed, dropping": lambda dataset: distributed(dataset, drop_last=True, seed=3),
    "torchdata's distributed": lambda dataset: distributed(dataset, StatefulDistributedSampler),
    "set_epoch": lambda dataset: {"sampler": ByEpoch(len(dataset))},
    "global RNGs": lambda dataset: {"sampler": FromGlobalRngs(len(dataset))},
    "own RNG": lambda dataset: {"sampler": CarriesItsRng(len(dataset))},
    "endless": lambda dataset: {"sampler": Endless(len(dataset))},
    "saves its position": lambda dataset: {"sampler": SavesItsPosition(len(dataset))},
    "saves its RNG": lambda dataset: {"sampler": SavesItsRng(len(dataset))},
    "skips once": lambda dataset: {"sampler": SkipsOnce(len(dataset))},
    "batch sampler": lambda dataset: {"batch_sampler": UnevenBatches(len(dataset))},
    "torch's batch sampler": lambda dataset: {
        "batch_sampler": torch_data.BatchSampler(distributed(dataset)["sampler"], 3, False)
    },
}
# These follow the process's seed in another way than under torch's loader.
OTHER_ORDER = {"shuffle", "shuffle with a generator", "global RNGs", "subset"}
OTHER_ROWS = {"weighted"}


class Sharding(IterableDataset):
    """It takes every nth row for its rank and worker."""

    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def own_rows(self, rows):
        rank, ranks = rank_and_size()
        info = get_worker_info()
        rows = rows[rank::ranks]
        return rows[info.id :: info.num_workers] if info else rows

    def __iter__(self):
        return map(augmented, self.own_rows(random.Random(self.epoch).sample(range(self.size), self.size)))


class ShufflesItsFiles(Sharding):
    """It is right only if all ranks shuffle alike."""

    def __iter__(self):
        rank, ranks = rank_and_size()
        info = get_worker_info()
        rows = list(range(self.size))[info.id :: info.num_workers] if info else list(range(self.size))
        random.shuffle(rows)
        for number in rows[rank::ranks]:
            yield augmented(number)


class HasABuffer(Sharding):
    def __iter__(self):
        buffer = []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class SetUpByItsWorker(Sharding):
    """`narrow` is its `worker_init_fn`, and must run once for each copy."""

    def __init__(self, size):
        super().__init__(size)
        self.rows = list(range(size))[rank_and_size()[0] :: rank_and_size()[1]]

    def __iter__(self):
        return map(augmented, self.rows)


def narrow(worker_id):
    info = get_worker_info()
    info.dataset.rows = info.dataset.rows[worker_id :: info.num_workers]


class Stateful(Sharding):
    position = 0

    def order(self):
        return self.own_rows(list(range(self.size)))

    def row(self, number):
        return {"id": number}

    def __iter__(self):
        order = self.order()
        while self.position < len(order):
            self.position += 1
            yield self.row(order[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StatefulAndRandom(Stateful):
    row = staticmethod(augmented)


class StatefulAndShuffling(StatefulAndRandom):
    """It shuffles as it starts, and its state does not contain that order."""

    def order(self):
        order = super().order()
        random.shuffle(order)
        return order


class AroundAResumableDataset(IterableDataset):
    def __init__(self, size):
        self.inner = ResumableDataset(range(size), shuffle_buffer=1, seed=0)

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def __iter__(self):
        return ({"id": number} for number in self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


CLASSES = {
    kind.__name__: kind
    for kind in (
        *(Sharding, ShufflesItsFiles, HasABuffer, SetUpByItsWorker),
        *(Stateful, StatefulAndRandom, StatefulAndShuffling, AroundAResumableDataset),
    )
}
