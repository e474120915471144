"""Every argument of the Trainer is tested, refused, or irrelevant to the data. The guide has the table."""

import inspect
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.pages import ROOT
from tests.support.training import Data, Model, SaveEverywhere, fit, trained, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def table():
    rows = re.findall(
        r"^\| (Tested|Refused|Irrelevant)[^|]*\|(.*)", (ROOT / "docs/guides/stacks/lightning.md").read_text(), re.M
    )
    return {kind: re.findall(r"`(\w+)`", names) for kind, names in rows}


def test_the_table_classes_every_argument_once():
    classed = [name for names in table().values() for name in names]
    assert len(set(classed)) == len(classed)
    assert set(inspect.signature(pl.Trainer).parameters) - set(classed) == set()


def test_each_tested_argument_stands_in_a_test():
    support = [ROOT / "tests" / "support" / name for name in ("scripts.py", "training.py")]
    text = "".join(file.read_text() for file in [*Path(__file__).parent.glob("*.py"), *support])
    assert [name for name in table()["Tested"] if not re.search(rf'\b{name}(=|":)', text)] == []


@pytest.mark.parametrize(
    "options", [{"barebones": True}, {"use_distributed_sampler": False}, {"max_time": "00:01:00:00"}]
)
def test_an_argument_changes_no_batch_and_resumes(options, tmp_path):
    events, *end = fit(callbacks=[saver := SaveEverywhere(tmp_path)], **options)
    path, select = saver.saved[3]
    assert trained(events) == trained(fit()[0])
    assert fit(checkpoint=path, **options) == (select(events), *end)


def test_a_job_whose_time_was_up_goes_on(tmp_path):
    class TimeIsUp(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_step == 3

    fit(callbacks=[TimeIsUp(), saver := ModelCheckpoint(tmp_path)])
    assert trained(fit(checkpoint=saver.best_model_path)[0]) == trained(fit()[0])[3:]


@pytest.mark.parametrize("inference_mode", [True, False])
def test_limits_on_test_and_predict_take_the_first_batches(inference_mode):
    class Evaluated(Data):
        test_dataloader = predict_dataloader = Data.val_dataloader

    class Evaluating(Model):
        def test_step(self, batch):
            self.events.append(batch["id"].tolist())

        def predict_step(self, batch):
            return batch["id"].tolist()

    limited, model = trainer(limit_test_batches=1, limit_predict_batches=1, inference_mode=inference_mode), Evaluating()
    limited.test(model, Evaluated(), verbose=False)
    assert limited.predict(model, Evaluated()) == model.events == trainer().predict(model, Evaluated())[:1]
