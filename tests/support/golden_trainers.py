"""Checkpoints of the trainers, and what must follow them.

`python -m tests.support.golden_trainers` adds the missing ones of the format that the code writes.
"""

import json
import random
import shutil
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from resumable import ResumableDataLoader, ResumableDataset
from resumable.accelerate import prepare
from resumable.lightning import ResumeCallback
from resumable.transformers import ResumableTrainer
from tests.support import data
from tests.support.golden import FOLDER

STREAM = data.numbers(40, 4).select_columns("id").shuffle(seed=0, buffer_size=9)
SAVED_AT = 3


class Noting(pl.LightningModule):
    """Notes each batch and a draw, and each epoch's mean."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches, self.figures = torch.nn.Parameter(torch.zeros(1)), [], []

    def forward(self, id):
        self.batches.append(id.tolist())
        self.figures.append(random.randrange(1000))
        return {"loss": (self.weight - id.float().mean()).square().sum()}

    def training_step(self, batch):
        self.log("id", batch["id"].float().mean(), on_step=False, on_epoch=True, batch_size=1)
        return self(**batch)

    def on_train_epoch_end(self):
        self.figures.append(round(self.trainer.callback_metrics["id"].item(), 3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Saving(pl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == SAVED_AT:
            trainer.save_checkpoint(self.folder / f"checkpoint-{SAVED_AT}.ckpt")


def lightning_run(model, folder, checkpoint):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = pl.Trainer(
        max_epochs=2, callbacks=[ResumeCallback(), Saving(folder)], enable_checkpointing=False, **quiet
    )
    trainer.fit(model, DataLoader(ResumableDataset(STREAM), 4), ckpt_path=checkpoint)


def transformers_run(model, folder, checkpoint):
    """Over a `Dataset`, which the Trainer shuffles only since format 4."""
    options = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "per_device_train_batch_size": 4}
    arguments = TrainingArguments(str(folder), num_train_epochs=2, save_steps=SAVED_AT, **options)
    dataset = ResumableDataset(data.table(40).select_columns("id"))
    ResumableTrainer(model, arguments, train_dataset=dataset).train(checkpoint and str(checkpoint))


def accelerate_run(model, folder, checkpoint):
    accelerator = Accelerator(cpu=True)
    loader = prepare(accelerator, ResumableDataLoader(ResumableDataset(STREAM), 4))
    if checkpoint:
        accelerator.load_state(checkpoint)
    while loader.epoch < 2:
        for batch in loader:
            model(**batch)
            if (loader.epoch, loader.step) == (0, SAVED_AT):
                accelerator.save_state(folder / f"checkpoint-{SAVED_AT}")


RUNS = {"lightning": lightning_run, "transformers": transformers_run, "accelerate": accelerate_run}


def noted(name, folder, checkpoint=None):
    random.seed(bool(checkpoint))
    RUNS[name](model := Noting(), folder, checkpoint)
    return {"batches": model.batches, "figures": model.figures}


def checkpoint_of(version, name):
    return FOLDER / f"v{version}" / "trainers" / (f"{name}.ckpt" if name == "lightning" else name)


def write_missing():
    version = ResumableDataset(range(1)).state_dict()["format_version"]
    for name in RUNS:
        if not (frozen := checkpoint_of(version, name)).exists():
            frozen.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory() as folder:
                whole = noted(name, Path(folder))
                shutil.move(Path(folder, f"checkpoint-{SAVED_AT}{frozen.suffix}"), frozen)
            for unread in frozen.glob("training_args.bin"):
                unread.unlink()
            rest = {key: values[SAVED_AT:] for key, values in whole.items()}
            frozen.with_suffix(".json").write_text(json.dumps(rest) + "\n")


if __name__ == "__main__":
    write_missing()
