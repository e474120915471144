import warnings

import lightning
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, ResumableError, StateMismatchError
from resumable.lightning import ResumableDataModuleMixin, ResumeCallback
from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.training import (
    COUNTED,
    HELD_OUT,
    UNCOUNTED,
    Data,
    Model,
    SaveEverywhere,
    Steps,
    ddp,
    fit,
    plain,
    trained,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def saving(folder, package=pl):
    saver = package.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    return {"callbacks": [saver]}


def ours(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action()
    return result, [str(each.message) for each in caught if each.category.__name__ == "ResumableWarning"]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_the_callback_without_a_datamodule(name, tmp_path):
    package = pytest.importorskip(name)

    def run(checkpoint=None, callbacks=(), **options):
        model = type("Model", (Steps, package.LightningModule), {})()
        callbacks = [*callbacks, ResumeCallback()]
        trainer(package, callbacks=callbacks, **options).fit(
            model, plain(UNCOUNTED), plain(HELD_OUT), ckpt_path=checkpoint
        )
        return model.outcome()

    events, *end = run(**saving(tmp_path, package))
    assert run(tmp_path / "step=3.ckpt") == (events[3:], *end) != (events, *end)
    assert fit() == (events, *end)


def test_the_datamodules_own_hooks_work_and_it_may_be_renamed(tmp_path):
    class Own(ResumableDataModuleMixin, pl.LightningDataModule):
        loaded = None

        def setup(self, stage):
            self.loader = StatefulDataLoader(ResumableDataset(UNCOUNTED), 4)

        def train_dataloader(self):
            return self.loader

        def val_dataloader(self):
            return plain(HELD_OUT)

        def state_dict(self):
            return {"mine": 7, "loader": self.loader.state_dict()}

        def load_state_dict(self, state):
            self.loaded = state["mine"]
            self.loader.load_state_dict(state["loader"])

    events, *end = fit(Own(), **saving(tmp_path))
    own = Own()
    assert fit(own, checkpoint=tmp_path / "step=3.ckpt") == (events[3:], *end)
    assert own.loaded == 7
    assert fit(Data(), checkpoint=tmp_path / "step=3.ckpt") == (events[3:], *end)
    assert torch.load(tmp_path / "step=3.ckpt", weights_only=True)["resumable"]["batches"] == 3


@pytest.mark.parametrize(
    "make",
    [lambda: data.loader_over(COUNTED), lambda: StatefulDataLoader(ResumableDataset(COUNTED), 4, num_workers=2)],
)
def test_a_trainer_with_neither_is_refused(make):
    with pytest.raises(ResumableError, match="Add ResumableDataModuleMixin"):
        trainer(limit_val_batches=0).fit(Model(), make())
    assert ours(lambda: fit(Data(lambda _: make()), num_sanity_val_steps=2))[1] == []


@pytest.mark.parametrize(("step", "epoch"), [(3, 0), (9, 1)])
def test_a_stock_checkpoint_from_mid_epoch_is_refused_unless_the_data_may_restart(step, epoch, tmp_path):
    trainer(limit_val_batches=0, **saving(tmp_path)).fit(Model(), StatefulDataLoader(UNCOUNTED, 4))
    path = tmp_path / f"step={step}.ckpt"
    for _ in range(2):
        with pytest.raises(StateMismatchError, match=rf"{step % 7} batches into epoch {epoch}.*restart"):
            fit(checkpoint=path, callbacks=[pl.callbacks.OnExceptionCheckpoint(tmp_path)])
        path = tmp_path / "on_exception.ckpt"
    restarting = Data(lambda _: plain(UNCOUNTED, on_change="restart"))
    (events, _, end), said = ours(lambda: fit(restarting, checkpoint=tmp_path / f"step={step}.ckpt"))
    assert len(said) == 1
    assert "restarts" in said[0]
    assert trained(events) == trained(fit()[0])[7 * epoch :]
    assert (events[0][1:4], end) == ((epoch, 0, step), step + 7 * (2 - epoch))


@pytest.mark.parametrize("every", [{"every_n_epochs": 1}, {"every_n_train_steps": 7}])
def test_a_stock_checkpoint_from_an_epochs_end_is_accepted(every, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    trainer(limit_val_batches=0, callbacks=[saver]).fit(Model(), DataLoader(UNCOUNTED, 4))
    (events, _, end), said = ours(lambda: fit(checkpoint=tmp_path / "step=7.ckpt"))
    assert (trained(events), end, said) == (trained(fit()[0])[7:], 14, [])


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    fit(**saving(tmp_path))
    path = tmp_path / "step=3.ckpt"
    with pytest.raises(StateMismatchError, match="seed is 0 in the state and 9 here"):
        fit(Data(lambda _: plain(UNCOUNTED, seed=9)), checkpoint=path)
    with pytest.raises(StateMismatchError, match="train loaders differ"):
        fit(Data(lambda _: {"a": plain(UNCOUNTED), "b": plain(COUNTED)}), checkpoint=path)
    checkpoint = torch.load(path)
    loop = checkpoint["loops"]["fit_loop"]
    loop["moved"] = loop.pop("epoch_loop.batch_progress")
    torch.save(checkpoint, path)
    with pytest.raises(ResumableError, match=r"batch_progress.*upgrade resumable"):
        fit(checkpoint=path)


def test_a_refused_resume_does_not_spoil_the_checkpoint_that_it_saves(tmp_path):
    events, *end = fit(**saving(tmp_path))
    with pytest.raises(StateMismatchError):
        other = Data(lambda _: plain(UNCOUNTED, seed=9))
        fit(other, checkpoint=tmp_path / "step=3.ckpt", callbacks=[pl.callbacks.OnExceptionCheckpoint(tmp_path)])
    assert fit(checkpoint=tmp_path / "on_exception.ckpt") == (events[3:], *end)


def test_a_lightning_whose_counters_have_moved_is_refused():
    unknown = trainer()
    del unknown.fit_loop.epoch_loop._batches_that_stepped
    with pytest.raises(ResumableError, match="_batches_that_stepped"):
        unknown.fit(Model(), Data())


def test_evaluation_loaders_start_from_their_beginning():
    class Evaluated(Data):
        test_dataloader = predict_dataloader = Data.val_dataloader

    class Evaluating(Model):
        def test_step(self, batch, batch_idx):
            self.events.append(batch["id"].tolist())

        def predict_step(self, batch, batch_idx):
            return batch["id"].tolist()

    expected = data.ids(data.loader_over(HELD_OUT))
    events, _, _ = fit(val_check_interval=2, num_sanity_val_steps=1)
    assert [event[-1] for event in events if event[0] == "validated"] == [expected[0]] + [data.flat(expected)] * 6
    evaluator, model = trainer(), Evaluating()
    for _ in range(2):
        evaluator.test(model, Evaluated(), verbose=False)
        assert evaluator.predict(model, Evaluated()) == expected
    assert model.events == expected * 2


def test_predictions_under_ddp_hold_each_row_once():
    class Predicting(Model):
        def predict_step(self, batch, batch_idx):
            return batch["id"].tolist()

    def work(_):
        return trainer(callbacks=[ResumeCallback()], **ddp(2)).predict(Predicting(), plain(data.numbers(9)))

    assert sorted(data.flat(data.flat(run_ranks(2, work)))) == list(range(9))


def test_the_data_ranks_come_from_the_strategy():
    class TensorParallel(DDPStrategy):
        @property
        def distributed_sampler_kwargs(self):
            return {"num_replicas": 2, "rank": self.global_rank // 2}

    by_rank = run_ranks(4, lambda _: trained(fit(max_epochs=1, **{**ddp(4), "strategy": TensorParallel()})[0]))
    assert by_rank[0] == by_rank[1] != by_rank[2] == by_rank[3]
    assert set(data.flat(by_rank[0] + by_rank[2])) == {row["id"] for row in UNCOUNTED}


@pytest.mark.parametrize(("count", "kept"), [(2, [0, 1, 2, 5, 6]), (99, [0, 1, 2])])
def test_skipping_steps_from_a_run(count, kept, tmp_path):
    class Skip(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                trainer.train_dataloader.skip_steps(count)

    everything, options = trained(fit(Data(lambda _: plain(COUNTED)))[0]), saving(tmp_path)
    options["callbacks"].append(Skip())
    events, *end = fit(Data(lambda _: plain(COUNTED)), Model("epoch"), **options)
    assert trained(events) == [everything[step] for step in kept] + everything[7:]
    assert [event[0] for event in events].count("validated") == 2
    assert events[-3][4] == pytest.approx(0.09)
    assert fit(Data(lambda _: plain(COUNTED)), Model("epoch"), tmp_path / "step=3.ckpt") == (events[3:], *end)


@pytest.mark.parametrize("step", [3, 7])
def test_skipping_right_after_a_resume(step, tmp_path):
    class Skip(pl.Callback):
        def on_train_start(self, trainer, _):
            trainer.train_dataloader.skip_steps(2)

    everything, saver = trained(fit()[0]), ModelCheckpoint(tmp_path)
    fit(max_steps=step, callbacks=[saver])
    assert trained(fit(checkpoint=saver.best_model_path, callbacks=[Skip()])[0]) == everything[step + 2 :]


def test_debugging_flags():
    assert len(trained(fit(fast_dev_run=2)[0])) == 2
    assert len(trained(fit(overfit_batches=2)[0])) == 4


def test_a_second_fit_goes_on():
    model, once, datamodule = Model(), trainer(max_steps=4), Data()
    once.fit(model, datamodule)
    once.fit_loop.epoch_loop.max_steps = 10
    once.fit(model, datamodule)
    assert trained(model.events) == trained(fit()[0])[:10]


def test_estimated_steps_and_manual_optimization(tmp_path):
    class Manual(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 2 or self.trainer.is_last_batch:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1 / self.trainer.estimated_stepping_batches)

    def run(**options):
        return fit(Data(lambda _: plain(COUNTED)), Manual(), **options)

    events, *end = run(**saving(tmp_path))
    assert events[0][4] == 1 / 14
    assert run(checkpoint=tmp_path / "step=3.ckpt") == (events[6:], *end)


@pytest.mark.slow
def test_a_loader_with_its_own_iteration_is_left_to_lightning_and_needs_a_state_beside_ours(tmp_path):
    class OwnDataLoader(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class OwnStateful(StatefulDataLoader):
        def __iter__(self):
            return super().__iter__()

    rows = [{"id": number} for number in range(900, 920)]
    assert len(trained(fit(Data(lambda _: OwnDataLoader(rows, 4)))[0])) == 10
    with pytest.raises(ResumableError, match="DataLoader without a state"):
        fit(Data(lambda _: {"ours": plain(COUNTED), "other": OwnDataLoader(rows, 4)}))

    def work(_):
        def other():
            return OwnStateful(rows, 2, sampler=torch.utils.data.DistributedSampler(rows))

        both = Data(lambda _: {"ours": plain(COUNTED, 2), "other": other()})
        events, *end = fit(both, callbacks=[saver := SaveEverywhere(tmp_path)], **ddp(2))
        return [fit(both, checkpoint=path, **ddp(2)) == (select(events), *end) for path, select in saver.saved[::2]]

    assert set(data.flat(run_ranks(2, work))) == {True}


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize("step", [3, 7])
def test_progress_bars_survive_a_resume(bar, step, tmp_path):
    events, saver = fit()[0], ModelCheckpoint(tmp_path)
    fit(max_steps=step, callbacks=[saver])
    rest = fit(checkpoint=saver.best_model_path, callbacks=[bar()], enable_progress_bar=True)[0]
    assert trained(rest) == trained(events)[step:]


def test_fabric(tmp_path):
    def work(_):
        fabric = lightning.Fabric(accelerator="cpu", **ddp(2))
        fabric.launch()
        loader, given = fabric.setup_dataloaders(data.loader_over(UNCOUNTED, 2)), []
        for step, batch in enumerate(loader):
            given.append(batch["id"].tolist())
            if step == 2:
                fabric.save(tmp_path / "state.ckpt", {"loader": loader})
        given += data.ids(loader)
        assert (loader.epoch, loader.progress()["rows"], loader.is_padding) == (2, 28, fabric.global_rank == 1)
        loader.set_epoch(5)
        assert loader.epoch == 5
        fresh = fabric.setup_dataloaders(data.loader_over(UNCOUNTED, 2))
        fabric.load(tmp_path / "state.ckpt", {"loader": fresh})
        return given[3:], data.ids(fresh) + data.ids(fresh)

    for expected, found in run_ranks(2, work):
        assert found == expected
