"""Maps beneath a small shuffle buffer run on a few rows at a time. The oracle is a run on whole blocks."""

import random
import weakref
from itertools import islice

import numpy as np
import pytest
import torch

from tests.support import data
from tests.support.data import advanced, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore")


def noisy(row):
    return {"noise": [*row.get("noise", ()), random.random(), np.random.randn(), torch.rand(()).item()]}


@pytest.mark.parametrize("buffer", [3, 70])
@pytest.mark.parametrize("kind", ["generator", "parquet"])
def test_the_rows_their_random_values_and_states_are_those_of_whole_blocks(kind, buffer, tmp_path):
    source = data.generated([150, 64, 9]) if kind == "generator" else data.parquet(tmp_path, [150, 64, 9])
    source = source.map(noisy).select_columns(["id", "noise"]).map(noisy).shuffle(seed=0, buffer_size=buffer)

    def make(max_bad_rows):  # with an allowance of bad rows, whole blocks run
        return loader_over(source, 7, {"max_bad_rows": max_bad_rows}, collate_fn=list)

    expected = list(make(1))
    assert list(make(0)) == expected
    for steps in range(1, len(expected), 4):
        for saving, loading in (0, 0), (0, 1), (1, 0):
            assert list(resumed(make(loading), advanced(make(saving), steps).state_dict())) == expected[steps:]


def test_about_a_buffer_of_mapped_rows_is_in_memory():
    class Clip:
        pass

    alive = weakref.WeakSet()
    counts = []

    def decode(row):
        alive.add(clip := Clip())
        counts.append(len(alive))
        return {"clip": clip}

    source = data.generated([100] * 8).map(decode).shuffle(seed=0, buffer_size=8)
    batches = iter(loader_over(source, 2, collate_fn=len))
    next(batches)
    assert len(counts) == 8
    list(islice(batches, 50))
    assert max(counts) <= 26
