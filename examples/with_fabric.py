"""Fabric saves and loads the loader like any other part of the state. Run it twice."""

import os

import datasets
import lightning as L
import torch

from resumable import ResumableDataLoader, ResumableDataset

fabric = L.Fabric(accelerator="cpu", devices=int(os.environ.get("DEVICES", 2)))
fabric.launch()

table = datasets.Dataset.from_dict({"x": [[n / 1000] for n in range(1000)]}).with_format("torch")
loader = ResumableDataLoader(ResumableDataset(table, shuffle_buffer=100), batch_size=8)
batches = fabric.setup_dataloaders(loader)  # Fabric's wrapper hides `epoch` and `step`, so keep both

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
state = {"model": model, "optimizer": optimizer, "loader": batches}
if os.path.exists("fabric.ckpt"):
    fabric.load("fabric.ckpt", state)

while loader.epoch < 2:
    for batch in batches:
        optimizer.zero_grad()
        fabric.backward((model(batch["x"]) - 2 * batch["x"]).square().mean())
        optimizer.step()
        if loader.step % 50 == 0:
            fabric.save("fabric.ckpt", state)

fabric.print(f"weights: {[each.item() for each in model.parameters()]}")
