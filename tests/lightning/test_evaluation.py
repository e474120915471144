"""Each row counts once in validation, test and predict."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics

from resumable import ResumableError
from resumable.lightning import ResumeCallback
from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.training import ddp, plain, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def figures(numbers):
    """Scores, labels and losses."""
    return (numbers * 7 % 10) / 10, (numbers % 3 == 0).long(), numbers.double().sqrt()


class Evaluated(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.accuracy, self.auroc = torchmetrics.Accuracy("binary"), torchmetrics.AUROC("binary")
        self.both = torchmetrics.MetricCollection([torchmetrics.Precision("binary"), torchmetrics.Recall("binary")])
        self.own, self.named = [], []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        scores, labels, losses = figures(batch["id"])
        self.log("loss", losses.mean(), batch_size=len(losses), sync_dist=True)
        self.log("rows", float(len(losses)), reduce_fx="sum", sync_dist=True)
        self.log("each", losses.mean(), on_step=True, on_epoch=False, sync_dist=True)  # a collective in each step
        self.accuracy(scores, labels)
        self.auroc.update(scores, labels)
        self.both.update(scores, labels)
        self.log_dict({"accuracy": self.accuracy, "auroc": self.auroc, **self.both})
        loader = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        self.own += [] if loader.is_padding else batch["id"].tolist()
        self.named.append([origin.row for (origin,) in loader.origins()] == batch["id"].tolist())

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        assert [origin.row for (origin,) in self.trainer.predict_dataloaders.origins()] == batch["id"].tolist()
        return batch["id"].tolist()


def expected(size):
    scores, labels, losses = figures(torch.arange(size))
    metrics = torchmetrics.functional
    return {
        "loss": losses.mean().item(),
        "rows": size,
        "accuracy": metrics.accuracy(scores, labels, "binary").item(),
        "auroc": metrics.auroc(scores, labels, "binary").item(),
        "BinaryPrecision": metrics.precision(scores, labels, "binary").item(),
        "BinaryRecall": metrics.recall(scores, labels, "binary").item(),
    }


def uncounted(size):
    return data.numbers(size, 1).filter(bool)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(("size", "ranks", "lanes"), [(25, 2, 2), (25, 3, 3), (4, 2, 1)])
@pytest.mark.parametrize("source", [lambda size: data.numbers(size, 1), uncounted])
def test_logged_values_and_metrics_are_exact(source, size, ranks, lanes):
    def work(_):
        evaluator, model = trainer(callbacks=[ResumeCallback()], **ddp(ranks)), Evaluated()
        for evaluate in evaluator.validate, evaluator.test:
            (found,) = evaluate(model, data.loader_over(source(size), lanes=lanes), verbose=False)
            assert found == pytest.approx(expected(size))
        assert all(model.named)
        return model.own

    assert sorted(data.flat(run_ranks(ranks, work))) == sorted([*range(size)] * 2)


def test_uneven_steps_are_exact_too_or_are_refused():
    class Quiet(Evaluated):
        def validation_step(self, batch, batch_idx):
            self.log("loss", figures(batch["id"])[2].mean(), batch_size=len(batch["id"]), sync_dist=True)

    def work(_):
        def validate(size):
            loader = data.loader_over(data.numbers(size, 1), last_step="uneven")
            return trainer(callbacks=[ResumeCallback()], **ddp(2)).validate(Quiet(), loader, verbose=False)[0]["loss"]

        assert validate(25) == pytest.approx(expected(25)["loss"])
        with pytest.raises(ResumableError, match=r"some rank gets no batch.*is_padding"):
            validate(1)

    run_ranks(2, work)


@pytest.mark.parametrize("make", [plain, data.loader_over])
def test_predict_gives_each_row_once_and_names_its_origins(make):
    def work(_):
        return trainer(callbacks=[ResumeCallback()], **ddp(2)).predict(Evaluated(), make(uncounted(33)))

    assert sorted(data.flat(data.flat(run_ranks(2, work)))) == list(range(33))
