"""Accelerate, with accumulation and dropout. Run it twice: torchrun --nproc-per-node 2 examples/with_accelerate.py"""

import os

import datasets
import torch
from accelerate import Accelerator

from resumable import ResumableDataLoader, ResumableDataset
from resumable.accelerate import prepare

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
source = datasets.Dataset.from_dict({"x": range(1000)}).to_iterable_dataset(8).shuffle(seed=0, buffer_size=100)
loader = prepare(accelerator, ResumableDataLoader(ResumableDataset(source), batch_size=16, seed_steps=True))

if os.path.exists("accelerate-state"):
    accelerator.load_state("accelerate-state")
while loader.epoch < 2:
    for batch in loader:
        with accelerator.accumulate(model):
            inputs = batch["x"][:, None] / 1000
            accelerator.backward((model(inputs) - inputs.sin()).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and (loader.epoch, loader.step) == (1, 10):
            accelerator.save_state("accelerate-state")
accelerator.print(f"weights: {next(model.parameters()).flatten().tolist()}")
