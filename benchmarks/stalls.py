"""How long a consumer at 80% of our speed waits for its batches."""

import statistics
import time
from itertools import islice

from benchmarks.contenders import BATCH, buffer_of, pipeline
from benchmarks.measuring import alone, verdict
from resumable import ResumableDataLoader, ResumableDataset

WARM_UP_SECONDS, SPEED_SECONDS, WAITING_SECONDS = 2, 10, 20
START_SECONDS = 3  # reported apart, as the workers' memory is still growing
LEAST_SLEEP_SECONDS = 0.002  # on 2 cores, waking at each 0.2 ms step would take an eighth of two workers' speed
WORKLOADS = ("tokens", "text", "tokenize", "jpegs", "slow map")


def fastest_step(batches, steps_a_window):
    """After a warm-up, and over whole windows, as a worker reads most of the next one in a window's second half."""
    next(batches)
    for seconds in (WARM_UP_SECONDS, SPEED_SECONDS):
        steps, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            steps += sum(1 for _ in islice(batches, steps_a_window))
    return elapsed / steps


def waiting(batches, step):
    """Percent of the time after the first batch that `next()` is blocked, the same after the start, and all its time.

    The consumer sleeps, as while an accelerator works. It makes up for oversleeping but not for being blocked,
    so a step that does not wait takes `step` seconds.
    """
    batch, owed, inside, busy, at_start = next(batches), 0.0, 0.0, 0.0, 0.0
    started = time.perf_counter()
    while (now := time.perf_counter()) - started < WAITING_SECONDS:
        del batch
        if owed + step >= LEAST_SLEEP_SECONDS:
            time.sleep(owed + step)
        before, cpu = time.perf_counter(), time.thread_time()
        batch = next(batches)
        took, worked = time.perf_counter() - before, time.thread_time() - cpu
        inside, busy, owed = inside + took, busy + worked, owed + step - (before - now) - worked
        if now - started < START_SECONDS:
            at_start = inside - busy
    later = (inside - busy - at_start) / (WAITING_SECONDS - START_SECONDS)
    return 100 * (inside - busy) / WAITING_SECONDS, 100 * later, 100 * inside / WAITING_SECONDS


def one_round(files, workload, workers):
    source = pipeline(files, workload, copies=80)  # so that the epoch outlasts the measurement
    loader = ResumableDataLoader(ResumableDataset(source), BATCH, num_workers=workers)
    step = fastest_step(iter(loader), workers * buffer_of(workload) // BATCH) / 0.8
    loader.set_epoch(0)
    return *waiting(iter(loader), step), 1000 * step


def stalls(files, rounds):
    alone(files.write, "tokens", "text", "short text", "tokenizer", "jpegs")
    print("percent of its time that a consumer at 80% of our speed is blocked")
    for workload in WORKLOADS:
        for workers in (1, 2):
            runs = [alone(one_round, files, workload, workers) for _ in range(rounds)]
            blocked, later, inside, step = map(statistics.median, zip(*runs, strict=True))
            details = (
                f"{step:.2g} ms steps, worst round {max(runs)[0]:.2g}, {later:.2g} after {START_SECONDS} s, "
                f"{inside:.2g} with next()'s own work"
            )
            verdict(f"{workload}, {workers} worker(s) ({details})", blocked, at_most=1)
