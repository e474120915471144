"""How well the shuffle mixes shards that are sorted by class."""

import datasets
import numpy as np

from benchmarks.contenders import BATCH, BUFFER
from benchmarks.measuring import alone, verdict
from resumable import ResumableDataLoader, ResumableDataset

SHAPES = ((10, 10_000), (16, 20_000), (20, 4000), (40, 5000), (100, 500), (400, 200))


def sorted_shards(shards, rows):
    source = datasets.Dataset.from_dict({"id": np.arange(shards * rows)}).to_iterable_dataset(shards)
    return source.shuffle(seed=0, buffer_size=BUFFER)


def shards_a_batch(batches, rows):
    return np.mean([len(set(np.asarray(batch["id"]) // rows)) for batch in batches])


def ours_and_theirs(shards, rows, size):
    source = sorted_shards(shards, rows)
    ours = shards_a_batch(ResumableDataLoader(ResumableDataset(source), size), rows)
    return ours, shards_a_batch(source.iter(size), rows)


def shuffle(files, rounds):
    for size in (BATCH, 4 * BATCH):
        print(f"distinct shards in a batch of {size}, against datasets")
        for shards, rows in SHAPES:
            ours, theirs = alone(ours_and_theirs, shards, rows, size)
            what = f"{shards} shards of {rows:,} rows, {ours:.1f} against {theirs:.1f}"
            verdict(what, ours / theirs, at_least=1) if size == BATCH else print(f"  {what}")
