"""An IterableDataset that packs a `datasets` stream, as users write it. The mixin is the only change.

torchrun --nproc-per-node 2 examples/lightning_packer.py [--die-at STEP]
"""

import argparse
import os
import signal

import datasets
import lightning as L
import torch
from datasets.distributed import split_dataset_by_node
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from resumable.lightning import ResumableDataModuleMixin


class Packer(IterableDataset):
    def __init__(self, documents, length):
        self.documents = documents
        self.length = length

    def __iter__(self):
        tokens = []
        for document in self.documents:
            tokens += document["text"].encode()
            while len(tokens) >= self.length:
                yield torch.tensor(tokens[: self.length])
                del tokens[: self.length]


class Text(ResumableDataModuleMixin, L.LightningDataModule):
    def train_dataloader(self):
        texts = [f"The square of {number} is {number**2}. " for number in range(400)]
        documents = datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(8).shuffle(seed=0, buffer_size=50)
        documents = split_dataset_by_node(documents, self.trainer.global_rank, self.trainer.world_size)
        return DataLoader(Packer(documents, 33), batch_size=4, num_workers=1)


class Bigrams(L.LightningModule):
    def __init__(self, die_at):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(128, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 128))
        self.die_at = die_at

    def training_step(self, tokens):
        if self.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.nn.functional.cross_entropy(self.layers(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--die-at", type=int)
    L.seed_everything(0)
    model = Bigrams(parser.parse_args().die_at)
    saver = ModelCheckpoint("packer", every_n_train_steps=10, save_last=True)
    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=[saver], enable_progress_bar=False)
    trainer.fit(model, Text(), ckpt_path="last")
    print(f"weights: {model.layers[2].bias[:4].tolist()}")
