import itertools
import os

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.data import loader_over
from tests.support.ranks import run_ranks

SOURCE = data.numbers(80).shuffle(seed=0, buffer_size=16)


def test_the_stock_stack_fails_with_a_shuffle():
    with pytest.raises(
        AssertionError, match=r"resumed at step \d+.*batch\['id'\].* [1-9]\d* rows lost.*shuffle buffer"
    ):
        assert_resumes_exactly(lambda: StatefulDataLoader(data.numbers(80).shuffle(seed=0, buffer_size=16), 4))


def test_another_exact_loader_passes():
    assert assert_resumes_exactly(lambda: StatefulDataLoader(list(range(30)), 4)) is None


def test_a_function_that_keeps_state_is_named():
    def make():
        counter = itertools.count()
        return loader_over(SOURCE.repeat(None).map(lambda row: {"serial": next(counter)}))

    with pytest.raises(AssertionError, match=r"batch\['serial'\].*keeps state between calls"):
        assert_resumes_exactly(make, max_steps=60)


def test_a_state_that_is_not_loaded_shows_as_repeated_rows():
    def make():
        loader = loader_over(SOURCE)
        loader.load_state_dict = lambda state: None
        return loader

    with pytest.raises(AssertionError, match=r"step 5.*batch 5.*0 rows lost, 20 rows repeated.*not loaded"):
        assert_resumes_exactly(make, cuts=[5])


class Counting:
    """Counts to six in each epoch, and has the flaw that it is told to have."""

    def __init__(self, flaw):
        self.flaw, self.epoch, self.step, self.since_load = flaw, 0, 0, 0

    def __iter__(self):
        while self.step < 6:
            self.step, self.since_load = self.step + 1, self.since_load + 1
            pixel = self.step + (self.flaw == "pixel" and self.since_load < self.step)
            yield {"at": (self.epoch, np.array([self.step])), "deep": [{"image": Image.new("L", (1, 1), pixel)}]}
        self.epoch, self.step = self.epoch + 1, 0

    def state_dict(self):
        step = min(self.step, self.since_load) if self.flaw == "twice" else self.step
        return {"epoch": 0 if self.flaw == "epoch" else self.epoch, "step": step}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    ("flaw", "named"),
    [("twice", "and then at step"), ("epoch", "after the epoch's end"), ("pixel", r"\['deep'\]\[0\]\['image'\]")],
)
def test_each_kind_of_cut_is_tried(flaw, named):
    assert_resumes_exactly(lambda: Counting(None))
    with pytest.raises(AssertionError, match=named):
        assert_resumes_exactly(lambda: Counting(flaw))


def test_an_empty_loader_proves_nothing():
    with pytest.raises(AssertionError, match="no batch"):
        assert_resumes_exactly(lambda: loader_over(SOURCE.filter(lambda row: False)))


@pytest.mark.filterwarnings("ignore")
def test_a_source_shows_rows_that_an_exact_run_loses():
    def generate():
        ranks = torch.distributed.get_world_size() if os.environ.get("SHARDS_ITSELF") else 1
        yield from ({"id": number} for number in range(0, 40, ranks))

    def work(_):
        source = datasets.IterableDataset.from_generator(generate)
        assert_resumes_exactly(lambda: data.loader_over(source, 3, drop_last=True), source=source, cuts=1)
        rows, os.environ["SHARDS_ITSELF"] = list(source), "1"
        assert_resumes_exactly(lambda: data.loader_over(source), cuts=1)
        with pytest.raises(AssertionError, match="yields 20 rows and the source 40: 20 rows lost"):
            assert_resumes_exactly(lambda: data.loader_over(source), source=rows)

    assert run_ranks(2, work) == [None, None]


def test_a_source_is_compared_with_any_loader():
    def generate():
        worker = torch.utils.data.get_worker_info()
        yield from ({"id": number} for number in range(0, 40, worker.num_workers if worker else 1))

    source = datasets.IterableDataset.from_generator(generate)
    with pytest.raises(AssertionError, match="20 rows lost"):
        assert_resumes_exactly(
            lambda: StatefulDataLoader(source, 4, num_workers=2, multiprocessing_context="fork"), source=source
        )
