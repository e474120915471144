"""A tiny Trainer run that records all that happens in it."""

import logging

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from resumable import ResumableDataset
from resumable.lightning import ResumableDataModuleMixin
from tests.support import data

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)

COUNTED = data.numbers(28, shards=2).shuffle(seed=0, buffer_size=6)
UNCOUNTED = data.numbers(35, shards=2).filter(lambda row: row["id"] % 5).shuffle(seed=0, buffer_size=6)
HELD_OUT = data.numbers(8, shards=2, first=500).shuffle(seed=0, buffer_size=4)


def plain(source, batch_size=4, **options):
    return DataLoader(ResumableDataset(source, **options), batch_size)


def ids_in(batch):
    parts = batch.values() if "id" not in batch else [batch]
    return data.flat(part["id"].tolist() for part in parts if part is not None)


class Steps:
    """The hooks of a model, apart from its base class."""

    def __init__(self, interval="step", fault=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
        self.interval, self.events, self.fault = interval, [], fault or (lambda *_: None)

    def loss(self, batch):
        numbers = torch.tensor(ids_in(batch), dtype=torch.float64) / 30
        return ((self.weight[0] * numbers + self.weight[1] - numbers.sin()) ** 2).mean()

    def training_step(self, batch, batch_idx):
        self.fault(self, "step")
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.events.append(("train", self.current_epoch, batch_idx, self.global_step, rate, ids_in(batch)))
        return self.loss(batch)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.fault(self, "stepped")

    def lr_scheduler_step(self, *args):
        self.fault(self, "scheduler")
        super().lr_scheduler_step(*args)

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch, batch_idx):
        self.fault(self, "validation")
        self.validated += ids_in(batch)
        self.log("loss", self.loss(batch), batch_size=1, sync_dist=True)

    def on_validation_epoch_end(self):
        self.events.append(("validated", self.current_epoch, self.global_step, self.validated))

    def on_train_epoch_end(self):
        self.fault(self, "epoch end")
        self.events.append(("epoch end", self.current_epoch, self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        if self.interval == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "loss"}]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]

    def outcome(self):
        return self.events, self.weight.tolist(), self.trainer.global_step


class Model(Steps, pl.LightningModule):
    pass


class Data(ResumableDataModuleMixin, pl.LightningDataModule):
    def __init__(self, train=lambda _: plain(UNCOUNTED)):
        super().__init__()
        self.train = train

    def train_dataloader(self):
        return self.train(self.trainer.current_epoch)

    def val_dataloader(self):
        return plain(HELD_OUT)


class SaveEverywhere(pl.Callback):
    """Notes with each checkpoint how many events its weights account for."""

    def __init__(self, folder):
        self.folder, self.saved, self.step = folder, [], 0

    def save(self, trainer, module):
        path = self.folder / f"{len(self.saved)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, still_to_come(module)))

    def on_train_batch_end(self, trainer, module, *_):
        self.save(trainer, module)

    on_validation_end = on_train_epoch_start = on_train_epoch_end = on_train_end = save


class SaveLast(SaveEverywhere, pl.callbacks.Checkpoint):
    """Runs where a ModelCheckpoint does: after the module's own epoch-end hook."""

    on_train_batch_end = on_validation_end = on_train_epoch_start = on_train_end = lambda *_: None


def still_to_come(module, step=None):
    """From the uninterrupted events, those that a resume from this moment must give."""
    step, seen = module.global_step if step is None else step, len(module.events)

    def select(events):
        unfinished = [event for event in events[:seen] if event[0] == "train" and event[3] >= step]
        return unfinished + events[seen:]

    return select


def trainer(package=pl, **options):
    saves = any(isinstance(each, package.callbacks.Checkpoint) for each in options.get("callbacks", ()))
    quiet = {"logger": False, "enable_checkpointing": saves, "enable_progress_bar": False}
    defaults = {"max_epochs": 2, "accelerator": "cpu", "enable_model_summary": False, "num_sanity_val_steps": 0}
    return package.Trainer(**{**quiet, **defaults, **options})


def ddp(world_size):
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    return {"strategy": "ddp", "devices": world_size, "plugins": [TorchElasticEnvironment()]}


def fit(datamodule=None, model=None, checkpoint=None, **options):
    model = model or Model()
    trainer(**options).fit(model, datamodule or Data(), ckpt_path=checkpoint)
    return model.outcome()


def trained(events):
    return [event[-1] for event in events if event[0] == "train"]
