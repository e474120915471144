"""Waiting: for the first batch after a resume, at a window's turn, and for the other ranks."""

import statistics
import time
from itertools import islice

import datasets
import torch
import torch.distributed as dist

from benchmarks.contenders import BATCH, BUFFER, our_loader, pipeline
from benchmarks.measuring import alone, medians, verdict
from resumable import ResumableDataLoader, ResumableDataset
from tests.support.ranks import run_ranks

STEP_SECONDS = 0.02
STALL_SECONDS = 5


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


def waiting_share(files, workload, workers):
    """Percent of the time blocked, and inside `next()`. The consumer sleeps, as while an accelerator works."""
    source = pipeline(files, workload, copies=20)  # so that the epoch outlasts the measurement
    loader = ResumableDataLoader(ResumableDataset(source), BATCH, num_workers=workers)

    def run(pace):
        loader.set_epoch(0)
        batches, steps, inside, busy = iter(loader), 0, 0.0, 0.0
        next(batches)
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < STALL_SECONDS:
            time.sleep(pace) if pace else None
            before, cpu = time.perf_counter(), time.thread_time()
            next(batches)
            busy, inside = busy + time.thread_time() - cpu, inside + time.perf_counter() - before
            steps += 1
        return elapsed / steps, 100 * (inside - busy) / elapsed, 100 * inside / elapsed

    return run(run(0)[0] / 0.8)[1:]


def stalls(files, rounds):
    alone(files.write, "tokens", "short text", "tokenizer", "jpegs")
    print("percent of its time that a consumer at 80% of our speed waits")
    for workload in ("tokens", "tokenize", "jpegs"):
        for workers in (1, 2):
            runs = [alone(waiting_share, files, workload, workers) for _ in range(rounds)]
            blocked, inside = map(statistics.median, zip(*runs, strict=True))
            verdict(
                f"{workload}, {workers} worker(s), blocked ({inside:.2g} with next()'s own work)", blocked, at_most=1
            )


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
