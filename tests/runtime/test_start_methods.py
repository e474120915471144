"""Workers that are not forked get the user's lambdas, as on macOS and from Python 3.14 on."""

import multiprocessing

import datasets
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import Pipeline, ResumableDataLoader, ResumableDataset


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [(ResumableDataLoader, "forkserver"), (StatefulDataLoader, "spawn")])
def test_lambdas_reach_workers_and_shared_values_stay_shared(kind, method):
    calls, last = multiprocessing.get_context(method).Value("i"), torch.zeros(1).share_memory_()

    def count(row):
        calls.value += 1
        last[0] = row["x"]
        return row["x"]

    source = datasets.Dataset.from_dict({"x": range(6)}).to_iterable_dataset().map(lambda row: {"x": row["x"] * 2})
    own = {"collate_fn": lambda rows: rows, "worker_init_fn": lambda _: None} if kind is ResumableDataLoader else {}
    loader = kind(
        ResumableDataset(Pipeline(source).map(count)), 3, num_workers=1, multiprocessing_context=method, **own
    )
    assert [list(map(int, batch)) for batch in loader] == [[0, 2, 4], [6, 8, 10]]
    assert (calls.value, last.item()) == (6, 10)
