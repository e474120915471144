"""A failure here means that released checkpoints would resume on other rows. Mend the code, not the files."""

import json

import pytest
import torch

from tests.support.golden import LOADERS, VERSION_1, following
from tests.support.training import fit

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", LOADERS)
def test_version_1_resumes_on_the_same_batches(name):
    if name in ("litdata", "mds"):
        pytest.importorskip("litdata", reason="the oldest environment has neither litdata nor Mosaic")
    loader = LOADERS[name]()
    loader.load_state_dict(torch.load(VERSION_1 / f"{name}.pt", weights_only=True))
    assert following(loader) == json.loads((VERSION_1 / f"{name}.json").read_text())


def test_a_version_1_trainer_checkpoint():
    events = fit(checkpoint=VERSION_1 / "trainer.ckpt", accumulate_grad_batches=2, val_check_interval=2, max_steps=7)[0]
    assert json.loads(json.dumps(events)) == json.loads((VERSION_1 / "trainer.json").read_text())
