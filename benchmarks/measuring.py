"""Rounds in processes of their own, and lines of results."""

import atexit
import resource
import warnings

import numpy as np

from tests.support.ranks import run_ranks


def alone(work, *arguments):
    def quietly(_):
        warnings.simplefilter("ignore")
        atexit._clear()
        try:
            return work(*arguments)
        finally:
            atexit._run_exitfuncs()  # a forked process skips them, and Mosaic frees its shared memory there

    return run_ranks(1, quietly, limit=900, join=False)[0]


def medians(rounds, works):
    """Each round runs every contender once, so that a busy moment does not fall on one alone."""
    results = [{name: alone(*work) for name, work in works.items()} for _ in range(rounds)]
    return {name: np.median([each[name] for each in results], axis=0) for name in works}


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def verdict(what, value, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f">= {at_least}" if at_most is None else f"<= {at_most}"
    print(f"  {what}: {value:.3g} (target {target}) {'met' if met else 'MISSED'}", flush=True)
