"""A resumed run is the same run: its weights, its logger's rows, its hooks and its decisions. SEEDS=200 draws more."""

import os
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, OnExceptionCheckpoint

from tests.support.ranks import run_ranks
from tests.support.scripts import Cuts, SaveEverywhere, Script, StockData

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = range(int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 16)))


def without_data_figures(events, end):
    """A stock loader logs nothing under `data/`."""

    def stripped(kind, step, row):
        return kind, step, {name: value for name, value in row.items() if not name.startswith("data/")}

    return [stripped(*event) if event[0] == "row" else event for event in events], end


def as_stock(script, seed, folder):
    events, end = script.run(folder)
    stock_events, stock_end = script.run(folder, datamodule=StockData(script))
    if script.unwrapped:  # its random values are others, and so are the losses
        sizes = [
            [(*event[1:4], len(event[5])) for event in run if event[0] == "train"] for run in (events, stock_events)
        ]
        assert "stopping" in script.extras or sizes[0] == sizes[1]
    else:
        assert without_data_figures(events, end) == (stock_events, stock_end)


def from_every_checkpoint(script, seed, folder):
    cuts = Cuts(folder)
    events, end = script.run(folder, more=[SaveEverywhere()], cuts=cuts)
    assert script.run(folder)[1] == end
    for path, select in cuts:
        assert script.run(folder, path, more=[SaveEverywhere()]) == (select(events), end), path.name


def after_a_sigterm(script, seed, folder):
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


def after_an_edit(script, seed, folder):
    """The second job has another schedule of accumulation, or none. It must step where stock's resume does."""
    options = {"max_steps": -1, "accumulate_grad_batches": 1, "min_epochs": None, "min_steps": None}
    script = replace(script, options=script.options | options, extras=())
    first_job = replace(script, options=script.options | {"max_epochs": 1})
    schedule = random.Random(seed).choice([None, {0: 1}, {0: 3}, {0: 1, 2: 2}])
    steps = []
    for kind in None, StockData:
        saver = ModelCheckpoint(folder, f"by {kind and kind.__name__}", save_on_train_epoch_end=True)
        first_job.run(folder, datamodule=kind and kind(script), more=[GradientAccumulationScheduler({0: 2}), saver])
        more = [GradientAccumulationScheduler(schedule)] if schedule else []
        events, _ = script.run(folder, saver.best_model_path, kind and kind(script), more)
        steps.append([event[1:4] for event in events if event[0] == "train"])
    assert steps[0] == steps[1]


def failure_of(check, script, seed, folder):
    """Empty if the check passes."""
    try:
        folder = Path(tempfile.mkdtemp(dir=folder))
        run_ranks(script.ranks, lambda _: check(script, seed, folder), limit=380, join=script.ranks > 1)
    except AssertionError as error:
        return str(error)
    return ""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("check", [as_stock, from_every_checkpoint, after_a_sigterm, after_an_edit])
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in SEEDS])
def test_a_script_is_the_same_run(seed, check, tmp_path):
    script = Script.drawn(seed)
    if failure := failure_of(check, script, seed, tmp_path):
        print(script, failure)
        needed = (name for name, simpler in script.simpler() if not failure_of(check, simpler, seed, tmp_path))
        pytest.fail(f"It passes with the default for {next(needed, 'no single setting')}.\n{failure}")
