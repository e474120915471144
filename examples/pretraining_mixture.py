"""Pre-training on two sources, mixed three to one, tokenized and packed into blocks. Run it twice."""

import os
import re
import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from resumable import ResumableDataset, mix
from resumable.lightning import ResumableDataModuleMixin

VOCABULARY, BLOCK = 512, 33


def tokenize(text):
    """Words and signs, hashed. A real tokenizer goes here."""
    return [zlib.crc32(word.encode()) % VOCABULARY for word in re.findall(r"\w+|\S", text)]


def pack(batch):
    """Each batch drops its own remainder. One carried from call to call could not be resumed."""
    tokens = [token for text in batch["text"] for token in tokenize(text)]
    return {"tokens": [tokens[start : start + BLOCK] for start in range(0, len(tokens) - BLOCK + 1, BLOCK)]}


def blocks(source):
    return source.map(pack, batched=True, remove_columns="text").shuffle(seed=0, buffer_size=500).with_format("torch")


class Data(ResumableDataModuleMixin, L.LightningDataModule):
    def train_dataloader(self):
        files = sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("*.py")))
        code = datasets.load_dataset("text", data_files=files, split="train", streaming=True)
        prose = datasets.Dataset.from_dict({"text": list(topics.values())}).to_iterable_dataset(num_shards=4)
        mixture = mix({"code": blocks(code), "prose": blocks(prose)}, weights={"code": 3, "prose": 1}, until="all")
        return DataLoader(ResumableDataset(mixture), batch_size=16, num_workers=2)


class Bigrams(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 16), torch.nn.Linear(16, VOCABULARY))

    def training_step(self, batch):
        tokens = batch["tokens"]
        return torch.nn.functional.cross_entropy(self.layers(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, saver = Bigrams(), ModelCheckpoint(".", "mixture", every_n_train_steps=60, enable_version_counter=False)
    trainer = L.Trainer(max_steps=100, accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=[saver])
    trainer.fit(model, Data(), ckpt_path="mixture.ckpt" if os.path.exists("mixture.ckpt") else None)
    print("sources:", trainer.train_dataloader.progress()["sources"])
    print("weights:", model.layers[1].bias[:4].tolist())
