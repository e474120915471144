"""Lightning over a litdata set of images and captions, with random flips. Run it twice."""

import os

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from litdata import StreamingDataset
from litdata.streaming.cache import Cache
from PIL import Image
from torch.utils.data import DataLoader

from resumable import ResumableDataset
from resumable.lightning import ResumableDataModuleMixin

COLOURS = ["red", "green", "blue", "yellow"]


class Captioned(StreamingDataset):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        image = torch.from_numpy(np.array(row["image"])) / 255
        image = image.flip(1) if torch.rand(()) < 0.5 else image  # the same flip after a resume
        return image, COLOURS.index(row["caption"].split()[1])


class Data(ResumableDataModuleMixin, L.LightningDataModule):
    def prepare_data(self):
        if not os.path.exists("captions/index.json"):
            os.makedirs("captions", exist_ok=True)
            writer = Cache("captions", chunk_size=50, compression="zstd")
            for number in range(400):
                image, colour = Image.new("RGB", (8, 8)), COLOURS[number % 4]
                image.paste(colour, (0, 0, 1 + number % 7, 8))
                writer[number] = {"image": image, "caption": f"a {colour} stripe"}
            writer.done()
            writer.merge()

    def train_dataloader(self):
        return DataLoader(ResumableDataset(Captioned("captions", shuffle=True)), batch_size=16, num_workers=2)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8 * 8 * 3, len(COLOURS))

    def training_step(self, batch):
        images, colours = batch
        return torch.nn.functional.cross_entropy(self.layer(images.flatten(1)), colours)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, saver = Classifier(), ModelCheckpoint(".", "captions", every_n_train_steps=20, enable_version_counter=False)
    trainer = L.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=[saver])
    trainer.fit(model, Data(), ckpt_path="captions.ckpt" if os.path.exists("captions.ckpt") else None)
    print(f"weights: {model.layer.bias.tolist()}")
