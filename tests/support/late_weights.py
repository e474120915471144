"""A run that calls `set_weights` after its packer has read the mixture to its end.

`python -m tests.support.late_weights` writes the states that format 4 saved for it, if they are missing.
"""

import json
from itertools import islice

import torch

from resumable import batch_by_length, bucket, mix, pack
from tests.support.data import loader_over
from tests.support.golden import FOLDER

FROZEN = FOLDER / "v4" / "late_weights.pt"
PACKERS = {
    "batch_by_length": lambda source: batch_by_length(source, 40),
    "pack": lambda source: pack(source, 40, method="fit"),
    "bucket": lambda source: bucket(source, lambda row: len(row["input_ids"]), 9),
}


def make(packer, **dataset):
    members = {
        name: [{"input_ids": [number] * (1 + number % 7)} for number in numbers]
        for name, numbers in {"a": range(1, 56), "b": range(1000, 1030)}.items()
    }
    return loader_over(PACKERS[packer](mix(members, until="all")), None, dataset, collate_fn=tokens_in)


def tokens_in(batch):
    rows = batch if isinstance(batch, list) else [batch]
    return [int(token) for row in rows for token in row["input_ids"]]


def steered(packer):
    """The loader one step after the call, and its open pass."""
    batches = iter(loader := make(packer))
    list(islice(batches, 5))
    loader.set_weights({"a": 1, "b": 9})
    next(batches)
    return loader, batches


def write_missing():
    if not FROZEN.exists():
        runs = {packer: steered(packer) for packer in PACKERS}
        frozen = {packer: (loader.state_dict(), json.dumps(list(rest))) for packer, (loader, rest) in runs.items()}
        assert all(state["format_version"] == 4 for state, _ in frozen.values())
        torch.save(frozen, FROZEN)


if __name__ == "__main__":
    write_missing()
