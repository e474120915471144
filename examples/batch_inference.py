"""Batch inference that writes each row's result exactly once, however often it is killed.

torchrun --nproc-per-node 2 examples/batch_inference.py --die-at 12    # run it again to resume
"""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

from resumable import ResumableDataLoader, ResumableDataset

CHECKPOINT = Path("inference.pt")


def save(loader, results):
    """The state covers every rank's batches, so all must have written theirs. It also notes each file's size."""
    results.flush()
    os.fsync(results.fileno())
    sizes = [None] * dist.get_world_size()
    dist.all_gather_object(sizes, (results.name, results.tell()))
    if dist.get_rank() == 0:
        earlier = torch.load(CHECKPOINT, weights_only=True)["sizes"] if CHECKPOINT.exists() else {}
        torch.save({"data": loader.state_dict(), "sizes": earlier | dict(sizes)}, "new.pt")
        os.replace("new.pt", CHECKPOINT)


def resume(loader):
    """What was written after the checkpoint comes again, so it is cut off."""
    saved = torch.load(CHECKPOINT, weights_only=True) if CHECKPOINT.exists() else {"sizes": {}}
    if "data" in saved:
        loader.load_state_dict(saved["data"])
    if dist.get_rank() == 0:
        for path in Path().glob("results-*.jsonl"):
            os.truncate(path, saved["sizes"].get(path.name, 0))
    dist.barrier()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--die-at", type=int)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")

    loader = ResumableDataLoader(ResumableDataset([{"id": number} for number in range(221)]), batch_size=4)
    resume(loader)
    with open(f"results-{dist.get_rank()}.jsonl", "a") as results:
        for batch in loader if loader.epoch == 0 else ():
            squares = batch["id"] ** 2  # the model
            if not loader.is_padding:
                for number, square in zip(batch["id"].tolist(), squares.tolist(), strict=True):
                    print(json.dumps({"id": number, "square": square}), file=results, flush=True)
            if loader.step % 5 == 0:
                save(loader, results)
            if loader.step == arguments.die_at:
                os.kill(os.getpid(), signal.SIGKILL)
        save(loader, results)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
