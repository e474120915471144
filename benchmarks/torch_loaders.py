"""A script's own dataset, sampler, class or WebDataset, against the loader that the script had."""

import resource
import tarfile
import time
from functools import partial
from io import BytesIO
from itertools import islice

import numpy as np
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.files import texts
from benchmarks.measuring import alone, measurements, ratio
from benchmarks.remote import LATENCY, SPEED
from benchmarks.store import serving
from resumable import ResumableDataLoader

BATCH = 64
INDICES = 10_000_000


class Rows(data.Dataset):
    def __init__(self, size, seconds=0.0):
        self.size = size
        self.seconds = seconds

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        until = time.perf_counter() + self.seconds
        while time.perf_counter() < until:
            pass
        return {"x": np.full(16, index, np.float32), "y": index}


class Streamed(data.IterableDataset):
    def __init__(self, size, seconds=0.0):
        self.rows = Rows(size, seconds)

    def __iter__(self):
        info = data.get_worker_info()
        return map(
            self.rows.__getitem__, range(info.id if info else 0, len(self.rows), info.num_workers if info else 1)
        )


def epoch(kind, make_dataset, options):
    """Seconds, and the peak memory of this process and its largest worker."""
    dataset = make_dataset()
    started = time.perf_counter()
    for _ in kind(dataset, BATCH, **options):
        pass
    seconds = time.perf_counter() - started
    return seconds, sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def against(peer, rounds, make_dataset, **options):
    """Our seconds and memory by round, and then the peer's."""
    works = {kind: (epoch, kind, make_dataset, options) for kind in (ResumableDataLoader, peer)}
    return [values.T for values in measurements(rounds, works).values()]


def late_resume(make_sampler):
    def make():
        return ResumableDataLoader(range(INDICES), 50_000, sampler=make_sampler(range(INDICES)), collate_fn=len)

    loader = make()
    list(islice(loader, 180))
    started = time.perf_counter()
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    return time.perf_counter() - started


SAMPLERS = {
    "shuffle=True": data.RandomSampler,
    "DistributedSampler": lambda rows: data.DistributedSampler(rows, 1, 0),
    "SubsetRandomSampler": data.SubsetRandomSampler,
    "WeightedRandomSampler": lambda rows: data.WeightedRandomSampler(torch.ones(len(rows)), len(rows)),
}


def samplers(files, rounds):
    print("a map-style dataset with shuffle=True, against torch's DataLoader")
    ours, theirs = against(data.DataLoader, rounds, lambda: Rows(12_000, 100e-6), shuffle=True)
    ratio("no workers, rows of 100 us, times as long", ours[0], theirs[0], at_most=1.1)
    ours, theirs = against(data.DataLoader, rounds, lambda: Rows(150_000), shuffle=True, num_workers=2)
    ratio("2 workers, cheap rows, times as fast", theirs[0], ours[0], at_least=2)
    ratio("memory", ours[1], theirs[1], at_most=1.2)
    for name, seconds in measurements(rounds, {name: (late_resume, make) for name, make in SAMPLERS.items()}).items():
        ratio(f"seconds to resume {name} at 90% of 10 million", seconds, np.ones(rounds), at_most=2)


def classes(files, rounds):
    print("an IterableDataset, times as fast as in a StatefulDataLoader")
    for workers, size, seconds in (0, 150_000, 0), (0, 12_000, 100e-6), (2, 150_000, 0):
        ours, theirs = against(StatefulDataLoader, rounds, lambda: Streamed(size, seconds), num_workers=workers)  # noqa: B023
        ratio(f"{workers} workers, rows of {seconds * 1e6:.0f} us", theirs[0], ours[0], at_least=1)


def write_tars(folder):
    for shard in range(8):
        with tarfile.open(f"{folder}/{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, text in enumerate(texts(1500, seed=shard)):
                for suffix, contents in ("txt", text.encode()), ("cls", b"3"):
                    member = tarfile.TarInfo(f"{shard}-{number}.{suffix}")
                    member.size = len(contents)
                    archive.addfile(member, BytesIO(contents))


def webdatasets(files, rounds):
    import webdataset

    def pipeline(root):
        return webdataset.WebDataset(root + "/{0..7}.tar", shardshuffle=8).shuffle(1000).decode().to_tuple("txt", "cls")

    alone(write_tars, folder := files.scratch())
    print("a WebDataset, times as fast as in torch's DataLoader")
    with serving(folder, LATENCY, SPEED) as store:
        for name, root in ("local files", folder), ("the store", store.url):
            for workers in 0, 2:
                ours, theirs = against(data.DataLoader, rounds, partial(pipeline, root), num_workers=workers)
                ratio(f"{name}, {workers} workers", theirs[0], ours[0], at_least=1.5)
