"""Our way of running the user's code must not change its result."""

import multiprocessing
import random
import signal
import subprocess
import threading
import time

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import Pipeline, ResumableDataset
from resumable.sources.huggingface.decoding import Formatting
from tests.support import data
from tests.support.data import exactly, flat, ids, loader_over
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
@pytest.mark.parametrize("stage", ["generator", "map"])
def test_a_value_that_is_filled_again_is_given_as_it_was(stage, make):
    block = make([0, 0])

    def fill(number):
        block[:] = make([number, -number])
        return {"x": block, "nested": {"x": [block]}}

    if stage == "map":
        source = data.numbers(100).map(lambda row: fill(row["id"]))
    else:
        source = datasets.IterableDataset.from_generator(lambda: map(fill, range(100)))
    source = source.with_format("torch")
    assert list(map(exactly, ResumableDataset(source))) == list(map(exactly, source))


@pytest.mark.parametrize(
    "kind", [loader_over, lambda source, **more: StatefulDataLoader(ResumableDataset(source), 4, **more)]
)
def test_a_generator_that_shards_itself_by_worker_loses_nothing(kind):
    def generate():
        worker = get_worker_info()
        yield from ({"id": n} for n in (range(worker.id, 200, worker.num_workers) if worker else range(200)))

    assert sorted(flat(ids(kind(datasets.IterableDataset.from_generator(generate), num_workers=2)))) == list(range(200))


@pytest.mark.parametrize("size", [4, 300])
def test_workers_keep_a_tensors_layout(size):
    def collate(_):
        images = (
            torch.arange(2.0 * 3 * size * size).view(2, 3, size, size).contiguous(memory_format=torch.channels_last)
        )
        return images, images[:, :, ::2], images[0, 0].T, torch.ones(1).expand(3)

    for here, there in zip(
        collate(None), next(iter(loader_over(data.table(4), collate_fn=collate, num_workers=1))), strict=True
    ):
        assert torch.equal(here, there)
        assert here.clone().stride() == there.stride()


def test_an_error_that_cannot_be_pickled_keeps_its_type():
    class Local(KeyError):
        def __init__(self, lock, code):
            super().__init__(lock)
            self.lock, self.code = lock, code

    def fail(_):
        raise Local(threading.Lock(), 7)

    with pytest.raises(Local, match="lock object") as caught:
        list(loader_over(data.numbers(4).map(fail), num_workers=1))
    assert caught.value.code == 7


def test_a_workers_subprocess_can_be_terminated():
    def terminate(_):
        started = subprocess.Popen(["sleep", "30"])
        started.terminate()
        multiprocessing.current_process().daemon = False
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        forked.start()
        time.sleep(0.2)
        forked.terminate()
        forked.join()
        return started.wait(), forked.exitcode

    assert list(loader_over(data.table(4), collate_fn=terminate, num_workers=1)) == [(-signal.SIGTERM,) * 2]


def test_a_failure_in_our_own_code_is_no_bad_row(monkeypatch):
    monkeypatch.setattr(Formatting, "_views_of", None)
    with pytest.raises(TypeError, match="not callable") as caught:
        list(loader_over(data.numbers(8), dataset={"max_bad_rows": 100}))
    assert "max_bad_rows" not in str(getattr(caught.value, "__notes__", ""))


def test_draws_on_threads_differ_between_ranks_and_epochs_under_workers():
    def work(_):
        source = Pipeline(range(40)).map(lambda _: random.random(), threads=2)
        loader = loader_over(source, num_workers=1, collate_fn=list)
        return flat(loader) + flat(loader)

    assert len(set(flat(run_ranks(2, work)))) == 80
