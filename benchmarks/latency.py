"""Waiting: for the first batch after a resume, and for the other ranks."""

import statistics
import time
from itertools import islice

import datasets
import torch
import torch.distributed as dist

from benchmarks.contenders import BATCH, BUFFER, our_loader
from benchmarks.measuring import alone, medians, run_ranks, verdict
from resumable import ResumableDataLoader, ResumableDataset

STEP_SECONDS = 0.02


def late_state(make):
    loader = make()
    steps = sum(1 for _ in loader)
    loader.set_epoch(0)
    return next(loader.state_dict() for _ in islice(loader, int(0.95 * steps), None))


def first_batch(make, state):
    loader = make()
    started = time.perf_counter()
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - started


def resume(files, rounds):
    alone(files.write, "tokens", "tokens x10", "text", "litdata")
    print("seconds to the first batch, at 95% of an epoch and from a cold start")
    for workload in ("tokens", "tokens x10", "litdata"):
        make = lambda: our_loader(files, workload)  # noqa: B023, E731
        times = medians(
            rounds, {"cold": (first_batch, make, None), "late": (first_batch, make, alone(late_state, make))}
        )
        verdict(
            f"{workload}, {times['late']:.3f} against {times['cold']:.3f}", times["late"] / times["cold"], at_most=2
        )
    verdict("rows mapped up to the first batch after a resume, in windows", alone(mapped_again, files), at_most=3)


def mapped_again(files):
    calls = []
    source = files.stream("text").map(lambda row: calls.append(1) or row).shuffle(seed=0, buffer_size=BUFFER)
    make = lambda: ResumableDataLoader(ResumableDataset(source), BATCH)  # noqa: E731
    state = late_state(make)
    calls.clear()
    first_batch(make, state)
    return len(calls) / BUFFER


def step_seconds(source, exchanging, rank):
    """Both ranks read the same rows a step and meet in a collective. Only the exchange differs."""
    ranks = {} if exchanging else {"rank": 0, "world_size": 1}
    batches = iter(ResumableDataLoader(ResumableDataset(source, **ranks), BATCH))
    next(batches)
    dist.barrier()
    started = time.perf_counter()
    for _ in range(150):
        next(batches)
        time.sleep(STEP_SECONDS)
        dist.all_reduce(torch.ones(1))
    return (time.perf_counter() - started) / 150


def exchange(files, rounds):
    source = datasets.Dataset.from_dict({"id": range(100_000)}).to_iterable_dataset(40).shuffle(seed=0)

    def added(rank):
        with_it, without = step_seconds(source, True, rank), step_seconds(source, False, rank)
        return 100 * (with_it - without) / without

    print("percent that the exchange adds to a 20 ms step on 2 ranks")
    verdict("one lane a rank", statistics.median(run_ranks(2, added)[0] for _ in range(rounds)), at_most=3)
