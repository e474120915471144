"""How long a loop with 20 ms steps waits for its batches."""

import statistics
import time

from benchmarks.contenders import BATCH, pipeline
from benchmarks.measuring import alone, verdict
from resumable import ResumableDataLoader, ResumableDataset

STEP_SECONDS, STEPS = 0.02, 400  # enough to cross from one window into the next


def waiting(files, workload):
    """Percent of the time after the first batch that `next()` is blocked. The loop sleeps, as while a GPU works."""
    batches = iter(ResumableDataLoader(ResumableDataset(pipeline(files, workload, copies=4)), BATCH, num_workers=1))
    next(batches)
    blocked = 0.0
    for _ in range(STEPS):
        time.sleep(STEP_SECONDS)
        started, cpu = time.perf_counter(), time.thread_time()
        next(batches)
        blocked += time.perf_counter() - started - (time.thread_time() - cpu)
    return 100 * blocked / (STEPS * STEP_SECONDS)


def stalls(files, rounds):
    alone(files.write, "tokens", "text", "short text", "tokenizer")
    print("percent of its time that a loop with 20 ms steps and one worker is blocked")
    for workload in ("tokens", "text", "tokenize"):
        verdict(workload, statistics.median(alone(waiting, files, workload) for _ in range(rounds)), at_most=1)
