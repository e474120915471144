"""What `on_train_epoch_start` sets up: an unchanged script gets the same run, and an edit wins."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from packaging.version import Version
from torch.utils.data import DataLoader

from tests.lightning.test_unwrapped import ROWS, Stock
from tests.support.training import Data, Model, SaveEverywhere, fit, plain, trained

pytestmark = pytest.mark.filterwarnings("ignore")


class Scaled(Model):
    def loss(self, batch):
        return super().loss(batch) * self.scale()


class InADict(Scaled):
    def __init__(self):
        super().__init__()
        self.weights = {"main": 1.0}

    def on_train_epoch_start(self):
        self.weights["main"] *= 0.5

    def scale(self):
        return self.weights["main"]


class InHparams(Scaled):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"main": 1.0, "job": str(torch.seed())})

    def on_train_epoch_start(self):
        self.hparams.main = 1 / (2 + self.current_epoch)

    def scale(self):
        return self.hparams.main


class Counting(Scaled):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def on_train_epoch_start(self):
        self.seen = 0

    def scale(self):
        self.seen += 1
        return 1 / self.seen


class InAListAndATensor(Scaled):
    def on_train_epoch_start(self):
        self.factors = [0.5, 1 / (1 + self.current_epoch)]
        self.offset = torch.tensor(self.current_epoch / 9)

    def scale(self):
        return self.factors[1] + self.offset


class SwappedEarlier(Model):
    def __init__(self):
        super().__init__()
        self.shaped = torch.nn.Identity()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.shaped = torch.nn.Softplus()

    def loss(self, batch):
        return self.shaped(super().loss(batch))


class WithATeacher(Scaled):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student = torch.nn.Linear(1, 1)
        self.teacher = copy.deepcopy(self.student)
        self.probe = torch.nn.Linear(1, 1)

    def on_train_epoch_start(self):
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        torch.nn.init.constant_(self.probe.weight, 0.1)

    def scale(self):
        return sum(layer(torch.ones(1)).sum().sigmoid() for layer in (self.student, self.teacher, self.probe))


class Halving(pl.Callback):
    factor = 1.0

    def on_train_epoch_start(self, trainer, module):
        self.factor /= 2

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.weight.grad *= self.factor


class Cropped:
    size = 0

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return {"id": index + self.size}


class Cropping(Model):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.size = 10 * (1 + self.current_epoch)


SCRIPTS = {kind.__name__: (kind, list, lambda: plain(ROWS)) for kind in Scaled.__subclasses__()} | {
    "swapped": (SwappedEarlier, list, lambda: plain(ROWS)),
    "callback": (Model, lambda: [Halving()], lambda: plain(ROWS)),
    "dataset": (Cropping, list, lambda: DataLoader(Cropped(), 4)),
    "wrapped dataset": (Cropping, list, lambda: plain(Cropped(), seed=0)),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_unchanged_script_gets_the_same_run(name, tmp_path):
    kind, callbacks, loader = SCRIPTS[name]

    def run(checkpoint=None, more=()):
        options = {"max_epochs": 3, "limit_val_batches": 0, "accumulate_grad_batches": 2}
        return fit(Data(lambda _: loader()), kind(), checkpoint, callbacks=[*callbacks(), *more], **options)

    events, *end = run(more=[saver := SaveEverywhere(tmp_path)])
    for path, select in saver.saved:
        assert run(path) == (select(events), *end), path
    (tmp_path / "again").mkdir()
    run(saver.saved[-7][0], [again := SaveEverywhere(tmp_path / "again")])
    assert list(run(again.saved[1][0])[1:]) == end


class Freezing(Model):
    def __init__(self, freezes):
        super().__init__()
        self.freezes = freezes
        self.other = torch.nn.Parameter(torch.zeros(()))

    def on_train_epoch_start(self):
        if self.freezes:
            self.weight.requires_grad_(False)

    def loss(self, batch):
        return super().loss(batch) + self.other


class NeverFreezing(Freezing):
    def on_train_epoch_start(self):
        pass


EDITS = {
    "argument": (lambda: (Freezing(True), []), lambda: (Freezing(False), [])),
    "code": (lambda: (Freezing(True), []), lambda: (NeverFreezing(True), [])),
    "schedule": (
        lambda: (Model(), [GradientAccumulationScheduler({0: 2})]),
        lambda: (Model(), [GradientAccumulationScheduler({0: 1, 1: 3})]),
    ),
    "removed": (lambda: (Model(), [GradientAccumulationScheduler({0: 2})]), lambda: (Model(), [])),
}


needs_exact_stock = pytest.mark.skipif(
    Version(pl.__version__) < Version("2.5"), reason="the oracle takes one step too many after a mid-epoch resume"
)


@pytest.mark.parametrize("step", [pytest.param(1, marks=needs_exact_stock), None], ids=["mid-epoch", "between epochs"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_script_resumes_as_in_stock(name, step, tmp_path):
    def run(kind, script, **options):
        model, callbacks = script()
        saver = ModelCheckpoint(tmp_path / kind.__name__, "saved", every_n_train_steps=step)
        same_batches = kind(lambda _: DataLoader([{"id": 9}] * 24, 4))  # stock starts the epoch's data again
        return fit(same_batches, model, callbacks=[*callbacks, saver], limit_val_batches=0, **options)

    results = []
    for kind in Data, Stock:
        run(kind, EDITS[name][0], **{"max_steps": step} if step else {"max_epochs": 1})
        results.append(run(kind, EDITS[name][1], checkpoint=tmp_path / kind.__name__ / "saved.ckpt")[1:])
    assert results[0] == results[1]


def test_an_early_stop_stands_until_its_arguments_change(tmp_path):
    def run(min_delta, checkpoint=None):
        callbacks = [EarlyStopping("loss", min_delta, patience=1), ModelCheckpoint(tmp_path, "saved")]
        return len(trained(fit(checkpoint=checkpoint, callbacks=callbacks, max_epochs=4)[0]))

    assert run(99) == 14
    assert run(99, tmp_path / "saved.ckpt") == 0
    assert run(-99, tmp_path / "saved.ckpt") > 0
