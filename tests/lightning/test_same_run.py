"""A resumed run is the same run: its weights, its logger's rows, its hooks and its decisions. SEEDS=200 draws more."""

import os
import random

import pytest
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from tests.support.ranks import run_ranks
from tests.support.scripts import Cuts, SaveEverywhere, Script, StockData

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = range(int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 16)))


def without_data_figures(events, end):
    """A stock loader logs nothing under `data/`."""

    def stripped(kind, step, row):
        return kind, step, {name: value for name, value in row.items() if not name.startswith("data/")}

    return [stripped(*event) if event[0] == "row" else event for event in events], end


def check(script, seed, folder):
    cuts = Cuts(folder)
    events, end = script.run(folder, more=[SaveEverywhere()], cuts=cuts)
    assert script.run(folder, datamodule=StockData(script))[1] == end
    assert without_data_figures(*script.run(folder)) == script.run(folder, datamodule=StockData(script))
    for path, select in cuts:
        assert script.run(folder, path, more=[SaveEverywhere()]) == (select(events), end), path.name

    whole, end = script.run(folder)
    stop_at = random.Random(seed).randrange(sum(event[0] == "train" for event in whole) - 1)
    is_signalled = int(os.environ.get("RANK", 0)) == script.ranks - 1
    saver = [OnExceptionCheckpoint(folder)]
    before, stopped = script.run(folder, more=saver, stop_at=stop_at if is_signalled else None)
    assert stopped is None and before == whole[: len(before)]
    after, resumed_end = script.run(folder, folder / "on_exception.ckpt")
    assert resumed_end == end
    # The batches of an unfinished optimizer step and an unfinished validation come again.
    assert len(after) >= len(whole) - len(before) and after[len(before) - len(whole) :] == whole[len(before) :]
    assert all(event in before for event in after[: len(after) + len(before) - len(whole)])


@pytest.mark.timeout(400)
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in SEEDS])
def test_every_checkpoint_and_a_sigterm_lead_to_the_same_run(seed, tmp_path):
    script = Script.drawn(seed)
    run_ranks(script.ranks, lambda _: check(script, seed, tmp_path), limit=380, join=script.ranks > 1)
