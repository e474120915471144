"""Running sums and random draws on another number of ranks, and from a checkpoint that one rank wrote alone."""

import warnings

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.training import Data, Model, ddp, fit, plain

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = Data(lambda _: plain(data.numbers(72), 3))


class Summing(Model):
    def __init__(self, fault=None):
        super().__init__(fault=fault)
        self.mean, self.seen, self.draws = torchmetrics.MeanMetric(), torchmetrics.CatMetric(), []

    def training_step(self, batch, batch_idx):
        numbers, options = batch["id"].double(), {"on_step": False, "on_epoch": True, "sync_dist": True}
        self.log("mean", numbers.mean(), batch_size=len(numbers), **options)
        self.log("sum", numbers.sum(), reduce_fx="sum", **options)
        self.log("max", numbers.max(), reduce_fx="max", **options)
        self.mean.update(numbers)
        self.seen.update(numbers)
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        self.draws.append(torch.rand((), dtype=torch.float64).item())
        return super().training_step(batch, batch_idx)


def run(ranks, fault=None, **options):
    def work(_):
        torch.manual_seed(0)
        model = Summing(fault)
        fit(ROWS, model, max_epochs=1, limit_val_batches=0, **options, **(ddp(ranks) if ranks > 1 else {}))
        figures = {name: value.item() for name, value in model.trainer.callback_metrics.items()}
        return figures, sorted(model.seen.compute().tolist()), model.draws

    return run_ranks(ranks, work, join=ranks > 1)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("before", "after", "step"), [(2, 1, 6), (1, 2, 6), (2, 3, 6), (3, 2, 8)])
def test_sums_are_merged_and_every_rank_gets_new_draws(before, after, step, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    used = {draw for *_, draws in run(before, callbacks=[saver]) for draw in draws[:step]}
    by_rank = run(after, checkpoint=tmp_path / f"step={step}.ckpt")
    for figures, seen, _ in by_rank:
        assert figures == pytest.approx({"mean": 35.5, "sum": 2556, "max": 71, "metric": 35.5})
        assert seen == list(range(72))
    draws = data.flat(draws for *_, draws in by_rank)
    assert len(set(draws)) == len(draws) and not used & set(draws)


def test_a_checkpoint_that_rank_0_wrote_alone_says_what_it_lacks(tmp_path, monkeypatch):
    def fault(model, place):
        if place == "step" and model.global_step == 5 and model.global_rank == 0:
            raise InterruptedError

    def cut(rank):
        torch.manual_seed(0)
        with pytest.raises((InterruptedError, RuntimeError)):
            fit(ROWS, Summing(fault), max_epochs=1, callbacks=[OnExceptionCheckpoint(tmp_path)] * (rank == 0), **ddp(2))

    def go_on(_):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(ROWS, model := Summing(), tmp_path / "on_exception.ckpt", max_epochs=1, **ddp(2))
        return [str(each.message) for each in caught], model.draws

    monkeypatch.setattr("resumable.lightning.preemption.WAIT_FOR_OTHERS_TO_RAISE", 0.2)
    run_ranks(2, cut)
    (said, first), (_, second) = run_ranks(2, go_on)
    assert sum("lacks the others' RNG states" in each for each in said) == 1
    whole = run(2)[0][2]
    assert first == whole[5:] and not set(second) & set(whole)


def test_a_run_that_stopped_at_max_steps_goes_on_with_its_sums_and_draws(tmp_path):
    ((figures, seen, draws),) = run(1)
    torch.manual_seed(0)
    fit(ROWS, model := Summing(), max_steps=5, limit_val_batches=0)
    torch.rand(9)
    model.trainer.save_checkpoint(tmp_path / "five.ckpt")
    assert run(1, checkpoint=tmp_path / "five.ckpt") == [(figures, seen, draws[5:])]
