"""A Lightning script as users write it, with settings drawn by a seed. It records all that a run decides."""

import os
import random
import signal
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

from resumable import ResumableDataset
from resumable.lightning import ResumableDataModuleMixin
from tests.support import data, training
from tests.support import torch_programs as programs

SOURCES = {
    "counted": data.numbers(32, 2).shuffle(seed=0, buffer_size=6),
    "uncounted": data.numbers(40, 2).filter(lambda row: row["id"] % 5).shuffle(seed=0, buffer_size=6),
}
UNWRAPPED = {
    "shuffle": lambda size: DataLoader(programs.Augmenting(32), size, shuffle=True),
    "sampler": lambda size: DataLoader(programs.Augmenting(32), size, sampler=programs.ByEpoch(32)),
    "class": lambda size: DataLoader(programs.HasABuffer(32), size),
}
HELD_OUT = data.numbers(16, 2, first=500)

# The values from which a run draws. The first is Lightning's default, or ours for a quiet test.
TRAINER_CHOICES = {
    "accumulate_grad_batches": [1, 1, 2, 3],
    "check_val_every_n_epoch": [1, 1, 1, 2, None],
    "enable_progress_bar": [False, False, False, True],
    "gradient_clip_val": [None, 0.5],
    "limit_train_batches": [None, None, 3],
    "limit_val_batches": [None, None, 1, 0],
    "log_every_n_steps": [1, 1, 2],
    "max_epochs": [3, 4],
    "max_steps": [-1, -1, -1, 5, 8],
    "min_epochs": [None, None, 3],
    "min_steps": [None, None, 6],
    "num_sanity_val_steps": [0, 2],
    "precision": ["32-true", "32-true", "64-true", "bf16-mixed"],
    "reload_dataloaders_every_n_epochs": [0, 0, 1, 2],
    "val_check_interval": [None, None, 2, 3],
}


@dataclass
class Script:
    options: dict = field(default_factory=dict)
    source: str = "counted"
    ranks: int = 1
    scheduler: str = "step"
    monitor: str = "train_loss_epoch"
    extras: tuple = ()
    stock_validation: bool = False
    unwrapped: str | None = None  # a key of `UNWRAPPED`
    setup: str | None = None  # one more thing that the epoch's start sets up

    @classmethod
    def drawn(cls, seed):
        chooser = random.Random(seed)
        options = {name: chooser.choice(values) for name, values in TRAINER_CHOICES.items()}
        if options["check_val_every_n_epoch"] is None:
            options["val_check_interval"] = 3
        validates = options["limit_val_batches"] != 0 and options["check_val_every_n_epoch"] in (1, None)
        extras = chooser.sample(
            ["stopping", "best", "steps", "accumulation", "rates", "skipping"], chooser.randint(1, 4)
        )
        if "accumulation" in extras:
            options["accumulate_grad_batches"] = 1
        return cls(
            options,
            chooser.choice(list(SOURCES)),
            chooser.choice([1, 1, 2]),
            chooser.choice(["step", "epoch", "plateau"]),
            chooser.choice(["train_loss_epoch", "train_error", *["val_loss"] * 2 * validates]),
            tuple(extras),
            chooser.random() < 0.3,
            chooser.choice([None, None, None, *UNWRAPPED]),
            chooser.choice([None, "dict", "counter", "swapped"]),
        )

    def callbacks(self, folder):
        when = {"strict": False, "check_on_train_epoch_end": self.monitor != "val_loss"}
        saving = {"enable_version_counter": False, "save_on_train_epoch_end": self.monitor != "val_loss"}
        made = {
            "stopping": lambda: callbacks.EarlyStopping(self.monitor, 0.02, patience=1, **when),
            "best": lambda: Saver(folder / "best", monitor=self.monitor, **saving),
            "steps": lambda: Saver(folder / "steps", every_n_train_steps=2, enable_version_counter=False),
            "accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 2, 2: 3}),
            "rates": callbacks.LearningRateMonitor,
        }
        return [made[name]() for name in self.extras if name in made]

    def simpler(self):
        """Each script that has one setting back at its default, with that setting's name."""
        for name, (default, *_) in TRAINER_CHOICES.items():
            if self.options[name] != default and (name, self.options["check_val_every_n_epoch"]) != (
                "val_check_interval",
                None,
            ):
                yield name, replace(self, options={**self.options, name: default})
        for extra in self.extras:
            yield extra, replace(self, extras=tuple(other for other in self.extras if other != extra))
        for name in ("source", "scheduler", "stock_validation", "unwrapped", "setup"):
            if getattr(self, name) != getattr(Script, name):
                yield name, replace(self, **{name: getattr(Script, name)})

    def run(self, folder, checkpoint=None, datamodule=None, more=(), cuts=None, stop_at=None):
        """Returns the events, which hold the logger's rows too, and what the run ends with."""
        rank = int(os.environ.get("RANK", 0))
        pl.seed_everything(7, verbose=False)
        model = Module(self, cuts, stop_at)
        if self.options.get("precision") == "64-true":
            model.double()  # Lightning loads the weights before it converts the module
        pl.seed_everything(rank + 100 * bool(checkpoint), verbose=False)  # nothing may depend on a resumed job's seed
        own = self.callbacks(folder)
        options = {**self.options, **(training.ddp(self.ranks) if self.ranks > 1 else {})}
        options["enable_progress_bar"] &= not datamodule  # without this library, the bar deadlocks on two ranks
        own += [Swapping()] * (self.setup == "swapped")
        trainer = training.trainer(callbacks=[*own, *more], logger=Rows(model.events), **options)
        try:
            trainer.fit(model, datamodule or Data(self), ckpt_path=checkpoint)
        except SystemExit:
            return model.events, None
        decisions = [
            {**plain(each.state_dict()), "current_score": None}
            for each in own
            if not isinstance(each, callbacks.LearningRateMonitor)
        ]
        return model.events, (plain(model.state_dict()) if not rank else None, trainer.global_step, decisions)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


class Rows(Logger):
    name = version = "rows"

    def __init__(self, events):
        super().__init__()
        self.events = events

    def log_metrics(self, metrics, step):
        untimed = {name: value for name, value in metrics.items() if not name.startswith("data/waiting")}
        self.events.append(("row", step, plain(untimed)))

    def log_hyperparams(self, *_):
        pass


class Saver(callbacks.ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        trainer.lightning_module.events.append(("saved", Path(filepath).name))
        super()._save_checkpoint(trainer, filepath)
        trainer.lightning_module.note_cut(filepath)


class Swapping(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.shaped = torch.nn.Softplus()


class SaveEverywhere(pl.Callback):
    def save(self, trainer, module, *_):
        if module.cuts is not None and not trainer.sanity_checking:
            trainer.save_checkpoint(path := module.cuts.folder / "scratch.ckpt")
            module.note_cut(path)

    on_train_batch_end = on_validation_end = on_train_epoch_start = on_train_epoch_end = on_train_end = save


class Cuts(list):
    """A copy of each checkpoint, with the function that picks the events which a resume from it must give."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder


class Module(pl.LightningModule):
    def __init__(self, script, cuts=None, stop_at=None):
        super().__init__()
        self.script, self.cuts, self.stop_at, self.events, self.calls = script, cuts, stop_at, [], count()
        layers = torch.nn.Linear(2, 6), torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.3), torch.nn.Linear(6, 1)
        self.layers = torch.nn.Sequential(*layers)
        self.register_buffer("average", torch.zeros(()))
        self.train_error, self.val_error = torchmetrics.MeanAbsoluteError(), torchmetrics.MeanAbsoluteError()
        self.ranking, self.lowest = torchmetrics.CatMetric(), torchmetrics.MinMetric()
        self.scale, self.is_skipping = 1.0, False
        self.weights, self.seen, self.shaped = {"main": 1.0}, 0, torch.nn.Identity()

    def note_cut(self, path):
        if self.cuts is not None:
            copy = self.cuts.folder / f"{len(self.cuts)}.ckpt"
            if self.trainer.is_global_zero:
                copy.write_bytes(Path(path).read_bytes())
            self.trainer.strategy.barrier()
            step = None if self.is_skipping else self.global_step
            self.cuts.append((copy, still_to_come(len(self.events), step, self.current_epoch)))

    def predicted(self, batch):
        numbers = batch["id"].to(self.average.dtype) % 100 / 30
        inputs = torch.stack([numbers, numbers.cos()], 1).repeat(2, 1)  # a batch norm needs two rows
        return self.layers(inputs).flatten().to(numbers.dtype), numbers.sin().repeat(2)

    def on_train_epoch_start(self):
        self.events.append(("epoch start", self.current_epoch))
        self.scale = 1 + random.random()
        if self.script.setup == "dict":
            self.weights["main"] *= 0.8
        if self.script.setup == "counter":
            self.seen = 0
        if self.current_epoch == 1:
            self.layers[2].p = 0.1
            self.layers[3].bias.requires_grad_(self.script.ranks > 1)

    def on_train_batch_start(self, batch, batch_idx):
        self.begun_at = self.global_step
        self.is_skipping = "skipping" in self.script.extras and (self.current_epoch, batch_idx) == (1, 2)
        return -1 if self.is_skipping else None

    def training_step(self, batch, batch_idx):
        self.signal_if_due()
        predicted, target = self.predicted(batch)
        loss = self.scale * (predicted - target + np.random.rand() / 9).square().mean()
        self.seen += self.script.setup == "counter"
        loss = self.shaped(loss) * self.weights["main"] / (1 + self.seen)
        rate = self.optimizers().param_groups[0]["lr"]
        self.events.append(("train", self.global_step, self.current_epoch, batch_idx, rate, batch["id"].tolist()))
        self.log("train_loss", loss, on_epoch=True, batch_size=len(target), sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.train_error.update(predicted.detach(), target)
        self.log("train_error", self.train_error, on_step=False, on_epoch=True)
        self.ranking.update(target)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.events.append(("batch end", self.begun_at, self.current_epoch))
        if self.global_step > self.begun_at:
            self.average.lerp_(self.layers[0].weight.detach().mean(), 0.1)

    def validation_step(self, batch, batch_idx):
        self.signal_if_due()
        predicted, target = self.predicted(batch)
        loss = (predicted - target + torch.rand(()) / 99).square().mean()
        self.log("val_loss", loss, batch_size=len(target), sync_dist=True)
        self.log("val_draw", random.random(), on_step=True, on_epoch=False)
        self.val_error.update(predicted, target)
        self.log("val_error", self.val_error)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.lowest.update(self.trainer.callback_metrics["val_loss"])
            self.log("lowest", self.lowest.compute(), sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.events.append(("validated", self.global_step))

    def on_train_epoch_end(self):
        self.events.append(("epoch end", self.current_epoch, self.global_step))
        self.log("median", self.ranking.compute().median(), sync_dist=True)
        self.ranking.reset()

    def signal_if_due(self):
        if not self.trainer.sanity_checking and next(self.calls) == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        if self.script.scheduler == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)
            return [optimizer], [{"scheduler": scheduler, "monitor": self.script.monitor, "strict": False}]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.script.scheduler}]


def still_to_come(seen, step, epoch):
    """The events after a checkpoint, and before them those of the batches whose optimizer step had not come."""

    def select(events):
        again = []
        for before, event in pairwise([(), *events[:seen]]):
            if event[0] in ("train", "batch end") and event[1:3] == (step, epoch):
                again += [before, event] if event[0] == "train" and "lr-Adam" in str(before) else [event]
        return again + events[seen:]

    return select


class Data(ResumableDataModuleMixin, pl.LightningDataModule):
    def __init__(self, script):
        super().__init__()
        self.script = script

    def train_dataloader(self):
        if self.script.unwrapped:
            return UNWRAPPED[self.script.unwrapped](4 // self.script.ranks)
        return DataLoader(ResumableDataset(SOURCES[self.script.source]), 4 // self.script.ranks)

    def val_dataloader(self):
        return DataLoader(list(HELD_OUT) if self.script.stock_validation else ResumableDataset(HELD_OUT), 4)


class Listed:
    def __init__(self, batches):
        self._batches = batches

    def __len__(self):
        return len(self._batches(0))

    def __iter__(self):
        yield from self._batches(None)


class StockData(pl.LightningDataModule):
    """The same batches, without this library in the Trainer."""

    def __init__(self, script):
        super().__init__()
        self.script = script
        loader = data.loader_over(SOURCES[script.source], 4 // script.ranks)
        self.epochs, self.held_out = [list(loader) for _ in range(4)], list(data.loader_over(HELD_OUT))

    def train_dataloader(self):
        if self.script.unwrapped:
            return UNWRAPPED[self.script.unwrapped](4 // self.script.ranks)
        return Listed(lambda epoch: self.epochs[self.trainer.current_epoch if epoch is None else epoch])

    def val_dataloader(self):
        return DataLoader(list(HELD_OUT), 4) if self.script.stock_validation else Listed(lambda _: self.held_out)
