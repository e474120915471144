"""torchmetrics across a resume, and on ranks with different numbers of rows."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torchmetrics import wrappers
from torchmetrics.aggregation import MeanMetric, RunningMean, RunningSum
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.regression import MeanAbsoluteError

from resumable.lightning import ResumeCallback
from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.training import Model, SaveEverywhere, ddp, fit, plain, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class WithANetwork(MeanMetric):
    feature_network = "network"

    def __init__(self):
        super().__init__()
        self.network = torch.nn.Identity()


def values(ids):
    return (ids.float(),)


def pairs(ids):
    return ids.float(), ids.float() % 3


# Each metric, and its arguments from a batch's ids.
METRICS = {
    "BinaryTargetTransformer": (lambda: wrappers.BinaryTargetTransformer(MeanAbsoluteError(), 1), pairs),
    "BootStrapper": (lambda: wrappers.BootStrapper(MeanAbsoluteError(), 3, sampling_strategy="multinomial"), pairs),
    "ClasswiseWrapper": (
        lambda: wrappers.ClasswiseWrapper(MulticlassAccuracy(3, average=None)),
        lambda ids: (ids % 2, ids % 3),
    ),
    "FeatureShare": (lambda: wrappers.FeatureShare([WithANetwork()]), values),
    "LambdaInputTransformer": (lambda: wrappers.LambdaInputTransformer(MeanAbsoluteError(), torch.sqrt), pairs),
    "MetricInputTransformer": (lambda: wrappers.MetricInputTransformer(MeanAbsoluteError()), pairs),
    "MetricTracker": (lambda: wrappers.MetricTracker(MeanMetric(), maximize=True), values),
    "MinMaxMetric": (lambda: wrappers.MinMaxMetric(MeanMetric()), values),
    "MultioutputWrapper": (
        lambda: wrappers.MultioutputWrapper(MeanAbsoluteError(), 2),
        lambda ids: [part.view(-1, 2) for part in pairs(ids)],
    ),
    "MultitaskWrapper": (
        lambda: wrappers.MultitaskWrapper({"a": MeanAbsoluteError()}),
        lambda ids: [{"a": part} for part in pairs(ids)],
    ),
    "Running": (lambda: wrappers.Running(MeanAbsoluteError(), 3), pairs),
    "RunningMean": (lambda: RunningMean(4), values),
    "RunningSum": (lambda: RunningSum(4), values),
}


class Measuring(Model):
    def __init__(self, name):
        super().__init__()
        self.metric = METRICS[name][0]()
        self.arguments = METRICS[name][1]

    def training_step(self, batch, batch_idx):
        is_tracker = isinstance(self.metric, wrappers.MetricTracker)
        if is_tracker and batch_idx % 3 == 0:
            self.metric.increment()
        self.metric.update(*self.arguments(batch["id"]))
        self.events.append(("measured", str(self.metric.compute_all() if is_tracker else self.metric.compute())))
        return self.loss(batch)


def test_every_wrapper_is_covered():
    assert set(wrappers.__all__) <= set(METRICS)


@pytest.mark.parametrize("name", METRICS)
def test_a_wrapper_continues_after_a_resume(name, tmp_path):
    events, *end = fit(model=Measuring(name), callbacks=[saver := SaveEverywhere(tmp_path)], limit_val_batches=0)
    for path, select in saver.saved[2::4]:
        assert fit(model=Measuring(name), checkpoint=path, limit_val_batches=0) == (select(events), *end), path


def test_a_checkpoint_joins_the_tensors_of_a_list_state(tmp_path):
    model = Measuring("Running")
    model.metric = torchmetrics.CatMetric()
    model.arguments = values
    fit(model=model, callbacks=[saver := SaveEverywhere(tmp_path)], limit_val_batches=0, max_steps=5)
    (joined,) = torch.load(saver.saved[5][0])["resumable"]["ranks"][0]["metrics"]["metric"]["values"]["value"]
    assert len(joined) == 20


class Collecting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.rouge = torchmetrics.text.ROUGEScore(rouge_keys="rouge1")
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs += batch["id"].tolist()
        self.rouge.update(*texts(batch["id"].tolist()))

    def on_validation_epoch_end(self):
        self.score = self.rouge.compute()["rouge1_fmeasure"].item()


def texts(ids):
    return ["a b " + "c " * number for number in ids], ["a b d"] * len(ids)


@pytest.mark.parametrize(("rows", "batch_size"), [(11, 4), (11, 2), (96, 32)])
def test_uneven_ranks_keep_rouge_exact_and_add_at_most_one_row_each(rows, batch_size):
    pytest.importorskip("nltk")

    def work(_):
        model = Collecting()
        loader = plain([{"id": number} for number in range(rows)], batch_size)
        trainer(callbacks=[ResumeCallback()], **ddp(2)).validate(model, loader, verbose=False)
        return model.outputs, model.score

    outputs, scores = zip(*run_ranks(2, work), strict=True)
    expected = torchmetrics.text.ROUGEScore(rouge_keys="rouge1")(*texts(range(rows)))["rouge1_fmeasure"].item()
    assert scores == pytest.approx((expected, expected))
    assert set(data.flat(outputs)) == set(range(rows))
    assert len(data.flat(outputs)) <= rows + 1
