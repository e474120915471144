"""A failure here means that released checkpoints would resume on other rows. Fix the code, not the files."""

import json
from itertools import islice

import pytest
import torch

from tests.support.data import advanced, ids, resumed
from tests.support.golden import LOADERS, LOADERS_2, LOADERS_3, VERSION_1, VERSION_2, VERSION_3, following
from tests.support.training import fit

MOSAIC = pytest.mark.xdist_group("mosaic")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", LOADERS)
def test_version_1_resumes_on_the_same_batches_also_after_it_is_saved_again(name):
    expected = json.loads((VERSION_1 / f"{name}.json").read_text())
    loader = resumed(LOADERS[name](), torch.load(VERSION_1 / f"{name}.pt", weights_only=True))
    assert following(loader) == expected
    state = advanced(resumed(LOADERS[name](), torch.load(VERSION_1 / f"{name}.pt")), 2).state_dict()
    assert following(resumed(LOADERS[name](), state)) == expected[2:]


@pytest.mark.filterwarnings("error:.*other rows")
@pytest.mark.parametrize("name", [pytest.param(name, marks=MOSAIC if "mosaic" in name else ()) for name in LOADERS_2])
def test_version_2_resumes_on_the_same_batches(name):
    loader = resumed(LOADERS_2[name](), torch.load(VERSION_2 / f"{name}.pt", weights_only=True))
    assert following(loader) == json.loads((VERSION_2 / f"{name}.json").read_text())


@pytest.mark.filterwarnings("error:.*other rows")
@pytest.mark.parametrize("name", [pytest.param(name, marks=MOSAIC if "mosaic" in name else ()) for name in LOADERS_3])
def test_version_3_resumes_on_the_same_batches(name):
    loader = resumed(LOADERS_3[name](), torch.load(VERSION_3 / f"{name}.pt", weights_only=True))
    assert following(loader) == json.loads((VERSION_3 / f"{name}.json").read_text())


# Format 2 splits line files by bytes where they are fewer than the lanes. Format 3 staggers mixtures.
# Format 4 rotates the pieces of later epochs, and divides a `skip` after a shuffle among the lanes.
# Format 5 deals the batches of an indexed source to the lanes in turn. Format 6 follows Parquet's row groups.
# Format 7 starts later epochs inside a row group.
REORDERED = ("strides", "mix", "whole_stream", "map_style", "parquet", "stages", "saved_rows")


@pytest.mark.parametrize("name", [name for name in LOADERS if name not in REORDERED])
def test_a_fresh_run_keeps_the_first_epoch_of_version_1(name):
    loader = LOADERS[name]()
    batches = iter(loader)
    list(islice(batches, 17))
    assert ids(batches) == json.loads((VERSION_1 / f"{name}.json").read_text())[:-5]


def test_a_version_1_trainer_checkpoint():
    events = fit(checkpoint=VERSION_1 / "trainer.ckpt", accumulate_grad_batches=2, val_check_interval=2, max_steps=7)[0]
    assert json.loads(json.dumps(events)) == json.loads((VERSION_1 / "trainer.json").read_text())
