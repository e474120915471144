"""Every checkpoint of a run resumes as the uninterrupted run goes on."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader

from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.training import (
    COUNTED,
    UNCOUNTED,
    Data,
    Model,
    SaveEverywhere,
    SaveLast,
    ddp,
    fit,
    plain,
    still_to_come,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SHORT = data.numbers(10, shards=2, first=100).shuffle(seed=1, buffer_size=4)


def counted(_):
    return plain(COUNTED)


def uncounted(_):
    return plain(UNCOUNTED)


def several(mode):
    return lambda _: CombinedLoader({"long": plain(UNCOUNTED), "short": plain(SHORT)}, mode)


CASES = {
    "no length": (uncounted, "step", {}),
    "length": (counted, "epoch", {}),
    "plateau": (counted, "plateau", {"max_epochs": 3, "limit_train_batches": 3}),
    "accumulation": (uncounted, "step", {"accumulate_grad_batches": 3}),
    "validation inside a step": (counted, "step", {"accumulate_grad_batches": 2, "val_check_interval": 3}),
    "validation by fraction": (counted, "epoch", {"val_check_interval": 0.5}),
    "validation across epochs": (uncounted, "step", {"val_check_interval": 4, "check_val_every_n_epoch": None}),
    "limited": (uncounted, "epoch", {"limit_train_batches": 4, "accumulate_grad_batches": 3}),
    "limit past the end": (uncounted, "epoch", {"limit_train_batches": 50}),
    "endless": (lambda _: plain(SHORT.repeat(None)), "epoch", {"limit_train_batches": 3, "max_epochs": 3}),
    "max_steps": (uncounted, "step", {"max_steps": 10, "max_epochs": -1, "val_check_interval": 3}),
    "max_steps at an epoch's end": (counted, "epoch", {"max_steps": 7, "max_epochs": -1}),
    "reloaded": (
        lambda epoch: plain(data.numbers(10, 2, first=50 * epoch), shuffle_buffer=4),
        "step",
        {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
    ),
    "endless and reloaded": (
        lambda _: plain(SHORT.repeat(None)),
        "step",
        {"limit_train_batches": 2, "max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
    ),
    "saved rows": (lambda _: plain(UNCOUNTED, snapshot="rows"), "step", {"accumulate_grad_batches": 2}),
    "cycled loaders": (lambda _: {"long": plain(UNCOUNTED), "short": plain(SHORT)}, "step", {}),
    "shortest loader": (several("min_size"), "step", {}),
    "longest loader": (several("max_size"), "step", {"max_epochs": 1}),
}


def check_every_checkpoint(name, folder, more=dict, every=1):
    train, interval, options = CASES[name]
    savers = [SaveEverywhere(folder / "first"), SaveLast(folder / "last")]
    events, weights, step = fit(Data(train), Model(interval), callbacks=list(savers), **options, **more())
    assert events[-1][0] == "epoch end"
    for path, select in savers[0].saved[::every] + savers[1].saved:
        assert fit(Data(train), Model(interval), path, **options, **more()) == (select(events), weights, step), path
    return events


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", CASES)
def test_every_checkpoint(name, tmp_path):
    assert trained(check_every_checkpoint(name, tmp_path))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["accumulation", "validation inside a step", "saved rows", "cycled loaders"])
def test_checkpoints_under_ddp(name, tmp_path):
    first, second = run_ranks(2, lambda _: check_every_checkpoint(name, tmp_path, lambda: ddp(2), 2), limit=150)
    assert len(first) == len(second)
    assert trained(first) != trained(second)


@pytest.mark.parametrize("train", [counted, uncounted])
def test_an_uninterrupted_run_is_the_loaders_own_epochs(train):
    loader = data.loader_over(COUNTED if train is counted else UNCOUNTED)
    events, _, step = fit(Data(train), accumulate_grad_batches=3)
    assert trained(events) == data.ids(loader) + data.ids(loader)
    assert [event[:3] for event in events if event[0] != "train"] == [
        ("validated", 0, 3),
        ("epoch end", 0, 3),
        ("validated", 1, 6),
        ("epoch end", 1, 6),
    ]
    assert step == 6


@pytest.mark.parametrize("reload", [0, 1])
def test_an_endless_stream_goes_on_from_epoch_to_epoch(reload):
    endless = SHORT.repeat(None)
    options = {"limit_train_batches": 2, "max_epochs": 4, "reload_dataloaders_every_n_epochs": reload}
    batches = iter(data.loader_over(endless))
    assert trained(fit(Data(lambda _: plain(endless)), **options)[0]) == data.ids(next(batches) for _ in range(8))


def test_a_reloaded_endless_stream_with_saved_rows_goes_on_under_ddp():
    def work(_):
        endless = Data(lambda _: plain(SHORT.repeat(None), snapshot="rows"))
        options = {"limit_train_batches": 2, "max_epochs": 3, **ddp(2)}
        return [trained(fit(endless, reload_dataloaders_every_n_epochs=n, **options)[0]) for n in (0, 1)]

    for kept, reloaded in run_ranks(2, work):
        assert reloaded == kept


SHORT_EPOCHS = {"accumulate_grad_batches": 2, "max_epochs": 4, "limit_train_batches": 3}


@pytest.fixture(scope="module")
def uninterrupted():
    return fit(**SHORT_EPOCHS)


@pytest.mark.parametrize("where", ["step", "stepped", "scheduler", "validation", "epoch end"])
@pytest.mark.parametrize("call", [1, 2, 4])
def test_an_exception_anywhere(where, call, uninterrupted, tmp_path):
    options, calls = SHORT_EPOCHS, []

    def fault(model, place):
        if place == where and (place != "stepped" or not model.trainer.fit_loop._should_accumulate()):
            calls.append(still_to_come(model, model.global_step + (place == "stepped")))
            if len(calls) == call:
                raise InterruptedError

    events, weights, step = uninterrupted
    with pytest.raises(InterruptedError):
        fit(model=Model(fault=fault), callbacks=[OnExceptionCheckpoint(tmp_path)], **options)
    assert fit(checkpoint=tmp_path / "on_exception.ckpt", **options) == (calls[-1](events), weights, step)


@pytest.mark.parametrize("stop", [3, 7, 9])
@pytest.mark.parametrize("train", [counted, uncounted])
def test_going_on_from_a_max_steps_stop(train, stop, tmp_path):
    events, weights, step = fit(Data(train), Model("epoch"), max_steps=14)
    saver = ModelCheckpoint(tmp_path)
    fit(Data(train), Model("epoch"), max_steps=stop, callbacks=[saver])
    rest = events[next(place for place, event in enumerate(events) if event[0] == "train" and event[3] == stop) :]
    assert fit(Data(train), Model("epoch"), saver.best_model_path, max_steps=14) == (rest, weights, step)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 3)])
def test_another_number_of_devices(before, after, tmp_path):
    source = data.numbers(96).shuffle(seed=0, buffer_size=8)

    def run(devices, **options):
        def work(_):
            return fit(Data(lambda _: plain(source)), **options, **(ddp(devices) if devices > 1 else {}))[0]

        return run_ranks(devices, work) if devices > 1 else [work(0)]

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
    run(before, max_epochs=1, callbacks=[saver])
    by_rank = run(after, checkpoint=tmp_path / "step=6.ckpt")
    loader = data.loader_over(source, lanes=before)
    sequence = data.ids(loader)[6 * before :] + data.ids(loader)
    expected = [sorted(sequence[start : start + after]) for start in range(0, len(sequence), after)]
    assert data.steps(map(trained, by_rank)) == expected
    assert [event[0] for event in by_rank[0] if event[0] != "train"] == ["validated", "epoch end"] * 2


def test_overfitting_gives_the_same_batch_in_every_epoch():
    batches = trained(fit(overfit_batches=1, max_epochs=3)[0])
    assert batches == batches[:1] * 3


class Noisy(Model):
    def loss(self, batch):
        return super().loss(batch) * (torch.rand(()) + random.random() + np.random.rand())


@pytest.mark.parametrize("ranks", [1, 2])
def test_seeded_steps_give_equal_weights_in_spite_of_draws(ranks, tmp_path):
    def run(checkpoint=None, callbacks=()):
        datamodule = Data(lambda _: data.loader_over(UNCOUNTED, seed_steps=True))
        options = {"accumulate_grad_batches": 2, "callbacks": list(callbacks), **(ddp(ranks) if ranks > 1 else {})}
        return fit(datamodule, Noisy(), checkpoint, **options)[1]

    def work(_):
        expected = run(callbacks=[saver := SaveEverywhere(tmp_path)])
        return [run(path) == expected for path, _ in saver.saved[2::4]]

    assert set(data.flat(run_ranks(ranks, work))) == {True}
