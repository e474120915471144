"""Find the rows behind a loss spike, in one process, and resume past them.

python examples/loss_spike.py [--checkpoint FILE] [--step 23] [--ranks 2]

Put your own data into `make_loader`. Without a checkpoint, it makes one at step 10 of a job with so many ranks.
"""

import argparse
import sysconfig
from itertools import islice
from pathlib import Path

import datasets
import torch

from resumable import ResumableDataLoader, ResumableDataset


def make_loader(**options):
    files = sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py")))
    source = datasets.load_dataset("text", data_files=files, split="train", streaming=True)
    return ResumableDataLoader(ResumableDataset(source.shuffle(seed=0, buffer_size=500)), batch_size=4, **options)


def example_state(ranks):
    """A step of the job is `ranks` batches of one process."""
    loader = make_loader(lanes=ranks)
    list(islice(loader, 10 * ranks))
    return {"data": loader.state_dict(), "step": 10}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", help="an earlier one, with the loader's state as 'data' and its 'step'")
    parser.add_argument("--step", type=int, default=23, help="the loader's step at the spike")
    parser.add_argument("--ranks", type=int, default=2, help="of the job")
    options = parser.parse_args()
    saved = torch.load(options.checkpoint) if options.checkpoint else example_state(options.ranks)
    if options.step <= saved["step"]:
        parser.error(f"the checkpoint is of step {saved['step']}; use one from before step {options.step}")

    loader = make_loader()
    loader.load_state_dict(saved["data"])
    loader.skip_steps((options.step - 1 - saved["step"]) * options.ranks)
    # While no lane has ended, and the lanes are a multiple of the ranks, a step's batches come in the ranks' order.
    for rank, batch in enumerate(islice(loader, options.ranks)):
        for text, (origin,) in zip(batch["text"], loader.origins(), strict=True):
            print(f"rank {rank}: {origin.shard} row {origin.row}: {text[:60]!r}")

    # The job itself resumes from the same checkpoint, and leaves that step out.
    job = make_loader()
    job.load_state_dict(saved["data"])
    batches = iter(job)
    for _ in range((options.step - 1 - saved["step"]) * options.ranks):
        next(batches)  # train on it
    job.skip_steps(options.ranks)  # on the job's own ranks, this is skip_steps(1)
    next(batches)
    (origin,), *_ = job.origins()
    print(f"The job continues with {origin.shard} row {origin.row}.")


if __name__ == "__main__":
    main()
