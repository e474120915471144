"""The loader in a torch.distributed.checkpoint folder. Run it twice, alone or under torchrun."""

import os

import datasets
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from resumable import ResumableDataLoader, ResumableDataset

if "RANK" in os.environ:
    dist.init_process_group("gloo")

table = datasets.Dataset.from_dict({"x": [[n / 1000] for n in range(1000)]}).with_format("torch")
loader = ResumableDataLoader(ResumableDataset(table, shuffle_buffer=100), batch_size=8)

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
state = {"model": model, "loader": loader}  # at the top level, where `dcp` calls `state_dict`
if os.path.exists("checkpoint/.metadata"):
    dcp.load(state, checkpoint_id="checkpoint")
model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

while loader.epoch < 2:
    for batch in loader:
        optimizer.zero_grad()
        (model(batch["x"]) - 2 * batch["x"]).square().mean().backward()
        optimizer.step()
        if loader.step % 50 == 0:
            dcp.save(state, checkpoint_id="checkpoint")

print(f"weights: {[each.item() for each in model.parameters()]}")
