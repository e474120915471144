"""Recipes and functions that could keep an epoch, or a failed job, from ending."""

import subprocess
import sys
import threading
from collections import Counter
from itertools import islice

import pytest

from resumable import Pipeline, ResumableError, mix
from tests.support.data import assert_resumes_at_every_step, flat, loader_over


@pytest.mark.timeout(60)
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("until", ["first", "all"])
def test_a_source_that_has_left_loses_its_turns(until, lanes):
    def make():
        sources = {"heavy": range(10), "a": range(100, 150), "b": range(200, 250)}
        recipe = mix(sources, {"heavy": 10**6, "a": 1, "b": 1}, until, max_passes=1)
        return loader_over(recipe, 10, lanes=lanes, collate_fn=list)

    assert sorted(flat(make())) == [*range(10), *range(100, 150), *range(200, 250)]
    assert_resumes_at_every_step(make)


def test_the_others_keep_their_shares_after_a_source_has_left():
    sources = {"heavy": ["h"] * 10, "a": ["a"] * 3000, "b": ["b"] * 3000}
    recipe = mix(sources, {"heavy": 50, "a": 3, "b": 1}, max_passes={"heavy": 1})
    given = flat(loader_over(recipe, 7))
    assert given == flat(loader_over(recipe, 1000))
    assert Counter(given[:2010]) == {"h": 10, "a": 1500, "b": 500}


def test_a_source_whose_rows_cost_nothing_does_not_make_the_epoch_endless():
    recipe = mix({"free": range(5), "paid": range(100, 150)}, until="all", by=lambda row: int(row >= 100))
    given = flat(islice(loader_over(recipe, 10, collate_fn=list), 100))
    assert len(given) < 1000 and set(given) == {*range(5), *range(100, 150)}


def test_a_stuck_call_on_a_thread_meets_the_timeout_without_workers():
    released = threading.Event()
    source = Pipeline(range(20)).map(lambda row: released.wait() if row == 9 else row, threads=2)
    with pytest.raises(ResumableError, match=r"Waited 0\.2 s for .* row 9 .*timeout="):
        list(loader_over(source, dataset={"max_bad_rows": 5}, timeout=0.2))
    released.set()


@pytest.mark.slow
def test_a_stuck_call_does_not_keep_a_failed_job_alive():
    script = """
import time
from resumable import Pipeline, ResumableDataLoader, ResumableDataset
source = Pipeline(range(20)).map(lambda row: time.sleep(600) if row == 2 else row, threads=4)
for batch in ResumableDataLoader(ResumableDataset(source)):
    raise SystemExit(3)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=90).returncode == 3
