"""Stop it at any time and start it again, alone or under torchrun: it goes on from the last checkpoint."""

import os

import datasets
import torch
import torch.distributed as dist

from resumable import ResumableDataLoader, ResumableDataset

if "RANK" in os.environ:
    dist.init_process_group("gloo")

table = datasets.Dataset.from_dict({"x": [[n / 1000] for n in range(1000)]})
source = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=100).with_format("torch")
loader = ResumableDataLoader(ResumableDataset(source), batch_size=8)

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
parts = {"model": getattr(model, "module", model), "optimizer": optimizer, "loader": loader}
if os.path.exists("checkpoint.pt"):
    for name, state in torch.load("checkpoint.pt").items():
        parts[name].load_state_dict(state)

while loader.epoch < 2:
    for batch in loader:
        optimizer.zero_grad()
        (model(batch["x"]) - 2 * batch["x"]).square().mean().backward()
        optimizer.step()
        if loader.step % 50 == 0 and os.environ.get("RANK", "0") == "0":  # one rank's state is the whole job's
            torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.new")
            os.replace("checkpoint.new", "checkpoint.pt")

print(f"weights: {[each.item() for each in model.parameters()]}")
