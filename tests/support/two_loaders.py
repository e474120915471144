"""A Lightning checkpoint of format 4 with an unshuffled list, a `StatefulDataLoader` beside it, and an epoch setup.

`write_missing` needs the released commit's package first on the path.
"""

import json

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.golden import FOLDER
from tests.support.training import Data, Model, fit, plain

CHECKPOINT = FOLDER / "v4" / "two_loaders.ckpt"
SAVED_AT = 8


class SetUp(Model):
    def on_train_epoch_start(self):
        self.shaped = torch.nn.Softplus(1 + self.current_epoch)

    def loss(self, batch):
        return self.shaped(super().loss(batch))


def run(**options):
    rows = [{"id": number} for number in range(24)]
    datamodule = Data(lambda _: {"wrapped": plain(rows), "other": StatefulDataLoader(rows[::-1], 4)})
    return json.loads(json.dumps(fit(datamodule, SetUp(), max_epochs=3, limit_val_batches=0, **options)))


def write_missing():
    if not CHECKPOINT.exists():
        saver = ModelCheckpoint(CHECKPOINT.parent, CHECKPOINT.stem, every_n_train_steps=SAVED_AT)
        run(callbacks=[saver], max_steps=SAVED_AT)
        checkpoint = torch.load(CHECKPOINT)
        torch.save({**checkpoint, "callbacks": {}}, CHECKPOINT)  # they name the folder
        events, *end = run()
        CHECKPOINT.with_suffix(".json").write_text(json.dumps([events[SAVED_AT + 1 :], *end]) + "\n")
