"""A Lightning job that logs its loss by source, and gives more weight to the source with the higher loss.

python examples/steer_by_loss.py --die-at 12    # run it again to resume
"""

import argparse
import os
import signal
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional
from torch.utils.data import DataLoader

from resumable import ResumableDataset, mix, pack
from resumable.lightning import ResumableDataModuleMixin

DOCUMENTS, WORDS, STEER_EVERY = 300, 8, 5


def documents(first, word_at):
    """Each begins with a token of its own, by which `Model.seen` counts it."""
    return [
        {"input_ids": [WORDS + first + number, *(word_at(number, place) % WORDS for place in range(7))]}
        for number in range(DOCUMENTS)
    ]


class Data(ResumableDataModuleMixin, lightning.LightningDataModule):
    def train_dataloader(self):
        sources = {
            "easy": documents(0, lambda number, place: place),
            "hard": documents(DOCUMENTS, lambda number, place: hash((number, place))),
        }
        return DataLoader(ResumableDataset(pack(mix(sources), 16, source_ids=True), shuffle_buffer=50), batch_size=2)


class Model(lightning.LightningModule):
    def __init__(self, die_at):
        super().__init__()
        self.die_at = die_at
        self.next_word = torch.nn.Embedding(WORDS + 2 * DOCUMENTS, WORDS)
        self.register_buffer("seen", torch.zeros(WORDS + 2 * DOCUMENTS))
        self.register_buffer("recent_loss", torch.ones(2))  # a buffer, so that the checkpoint holds it

    def training_step(self, batch):
        labels, sources = batch["labels"][:, 1:], batch["source_ids"][:, 1:]
        losses = functional.cross_entropy(self.next_word(batch["input_ids"][:, :-1]).mT, labels, reduction="none")
        for index, name in enumerate(self.trainer.train_dataloader.source_names):
            own = (sources == index) & (labels != -100)
            total, count = self.all_gather(torch.stack([losses[own].sum(), own.sum()])).view(-1, 2).sum(0)
            if count:
                self.recent_loss[index] += 0.3 * (total / count - self.recent_loss[index])
            self.log(f"loss/{name}", self.recent_loss[index].clone())
        self.seen += self.all_gather(batch["input_ids"]).flatten().bincount(minlength=len(self.seen))
        return losses.sum() / (labels != -100).sum()

    def on_train_batch_start(self, *_):
        if self.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_end(self, *_):
        if self.global_step % STEER_EVERY == 0:
            loader = self.trainer.train_dataloader
            loader.set_weights(dict(zip(loader.source_names, self.recent_loss**2, strict=True)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.5)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--die-at", type=int)
    arguments = parser.parse_args()
    lightning.seed_everything(0, verbose=False)

    model = Model(arguments.die_at)
    saving = ModelCheckpoint(
        "steered", every_n_train_steps=4, save_top_k=0, save_last=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_steps=45, callbacks=[saving], log_every_n_steps=5, enable_progress_bar=False
    )
    trainer.fit(model, Data(), ckpt_path="steered/last.ckpt" if Path("steered/last.ckpt").exists() else None)
    if trainer.is_global_zero:
        easy, hard = model.seen[WORDS:].view(2, -1)
        repeats = int((model.seen[WORDS:] > 1).sum())
        print(f"trained on {easy.sum():.0f} easy and {hard.sum():.0f} hard documents, with {repeats} repeats")
        print(f"weights: {model.next_word.weight[1, :3].tolist()}")


if __name__ == "__main__":
    main()
