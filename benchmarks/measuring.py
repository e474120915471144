"""Rounds in processes of their own, and lines of results."""

import atexit
import multiprocessing
import os
import resource
import signal
import tempfile
import warnings
from contextlib import suppress

import numpy as np
import torch.distributed as dist

LONGEST_SECONDS = 900


def in_processes(count, work):
    """The results of `work(rank)`. Each process is forked, so that it need not import anything again."""

    def run(rank, pipe):
        os.setpgid(0, 0)
        pipe.send(work(rank))

    fork, pipes, processes = multiprocessing.get_context("fork"), [], []
    try:
        for rank in range(count):
            ours, theirs = fork.Pipe(duplex=False)
            processes.append(fork.Process(target=run, args=(rank, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        if not all(pipe.poll(LONGEST_SECONDS) for pipe in pipes):
            raise TimeoutError("A measurement did not end.")
        return [pipe.recv() for pipe in pipes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def run_ranks(count, work):
    def joined(rank):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        return work(rank)

    with tempfile.TemporaryDirectory() as folder:
        return in_processes(count, joined)


def alone(work, *arguments):
    def quietly(_):
        warnings.simplefilter("ignore")
        atexit._clear()
        try:
            return work(*arguments)
        finally:
            atexit._run_exitfuncs()  # a forked process skips them, and Mosaic frees its shared memory there

    return in_processes(1, quietly)[0]


def measurements(rounds, works):
    """Each round runs every contender once, so that a busy moment does not fall on one alone."""
    results = [{name: alone(*work) for name, work in works.items()} for _ in range(rounds)]
    return {name: np.array([each[name] for each in results]) for name in works}


def medians(rounds, works):
    return {name: np.median(values, axis=0) for name, values in measurements(rounds, works).items()}


def ratio(what, values, others, **target):
    """Of the medians, with the spread of the rounds' own ratios."""
    each = values / others
    verdict(f"{what} (rounds {each.min():.3g} to {each.max():.3g})", np.median(values) / np.median(others), **target)


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def verdict(what, value, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f">= {at_least}" if at_most is None else f"<= {at_most}"
    print(f"  {what}: {value:.3g} (target {target}) {'met' if met else 'MISSED'}", flush=True)
