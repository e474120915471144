"""A DeepSpeed engine whose checkpoint holds the data's position. Run it again, and it resumes.

deepspeed examples/with_deepspeed.py
"""

from pathlib import Path

import deepspeed
import torch

from resumable import ResumableDataLoader, ResumableDataset

CONFIG = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}

if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    # The loader stays outside: `training_data=` would divide the rows among the ranks again.
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=CONFIG)
    loader = ResumableDataLoader(ResumableDataset(range(200), shuffle_buffer=50), batch_size=4)
    if Path("checkpoints/latest").exists():
        _, client_state = engine.load_checkpoint("checkpoints")
        loader.load_state_dict(client_state["data"])
    for batch in loader:
        inputs = batch[:, None].float().to(engine.device) / 200
        engine.backward((engine(inputs) - 2 * inputs).square().mean())
        engine.step()
        if loader.step % 10 == 0:
            engine.save_checkpoint("checkpoints", client_state={"data": loader.state_dict()})
    print(f"weights: {model.weight.flatten().tolist()}")
