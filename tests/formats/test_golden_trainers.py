"""Released checkpoints of the trainers resume as their uninterrupted runs went on. If not, fix the code."""

import json

import pytest

from tests.support import two_loaders
from tests.support.golden_trainers import RUNS, checkpoint_of, noted
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("version", [3, 4, 5])
def test_a_released_checkpoint_resumes(version, name, tmp_path):
    checkpoint = checkpoint_of(version, name)
    expected = json.loads(checkpoint.with_suffix(".json").read_text())
    (found,) = run_ranks(1, lambda _: noted(name, tmp_path, checkpoint), join=False)
    assert found["batches"] == expected["batches"]
    if (version, name) != (3, "lightning"):  # it holds neither generators nor sums
        assert found["figures"] == expected["figures"]


def test_a_released_checkpoint_with_another_stateful_loader_resumes():
    expected = json.loads(two_loaders.CHECKPOINT.with_suffix(".json").read_text())
    events, weights, steps = two_loaders.run(checkpoint=two_loaders.CHECKPOINT)
    assert (events, weights, steps) == (expected[0], pytest.approx(expected[1]), expected[2])
