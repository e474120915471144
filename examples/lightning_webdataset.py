"""A WebDataset pipeline of images under Lightning. The mixin is the only change.

torchrun --nproc-per-node 2 examples/lightning_webdataset.py [--die-at STEP]
"""

import argparse
import os
import signal

import lightning as L
import numpy as np
import torch
import webdataset as wds
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from resumable.lightning import ResumableDataModuleMixin


def random_flip(image):
    return image.flip(-1) if torch.rand(()) < 0.5 else image


class Images(ResumableDataModuleMixin, L.LightningDataModule):
    def prepare_data(self):
        rng = np.random.default_rng(0)
        for shard in range(4):
            with wds.TarWriter(f"images-{shard}.tar") as writer:
                for number in range(60):
                    image = rng.integers(0, 128 * (1 + number % 2), (8, 8, 3), np.uint8)
                    writer.write({"__key__": f"{shard}-{number}", "png": image, "cls": number % 2})

    def train_dataloader(self):
        samples = wds.WebDataset("images-{0..3}.tar", shardshuffle=4, nodesplitter=wds.split_by_node).shuffle(50)
        pairs = samples.decode("torchrgb").to_tuple("png", "cls").map_tuple(random_flip, None)
        return DataLoader(pairs, batch_size=4, num_workers=1)


class Classifier(L.LightningModule):
    def __init__(self, die_at):
        super().__init__()
        self.layer = torch.nn.Linear(3 * 8 * 8, 2)
        self.die_at = die_at

    def training_step(self, batch):
        if self.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(images.flatten(1)), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--die-at", type=int)
    L.seed_everything(0)
    model = Classifier(parser.parse_args().die_at)
    saver = ModelCheckpoint("classifier", every_n_train_steps=10, save_last=True)
    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=2, callbacks=[saver], enable_progress_bar=False)
    trainer.fit(model, Images(), ckpt_path="last")
    print(f"weights: {model.layer.weight[0, :4].tolist()}")
