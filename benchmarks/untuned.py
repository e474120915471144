"""Workloads unlike the tuned ones: wide tables, nested messages, tiny files and long skips."""

import json
import time

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.files import texts
from benchmarks.measuring import alone, measurements, ratio
from resumable import ResumableDataLoader, ResumableDataset, mix

WIDE_BATCH = 4096


def write(folder):
    values = np.random.default_rng(0).random((300, 20_000), np.float32)
    for number in range(2):
        pq.write_table(
            pa.table({f"c{place}": column for place, column in enumerate(values)}), f"{folder}/{number}.wide"
        )
    chats = [[{"role": role, "content": text} for role in ("user", "assistant")] for text in texts(20_000, 200)]
    pq.write_table(pa.table({"messages": chats}), f"{folder}/0.chats", row_group_size=2000)
    for number in range(1000):
        with open(f"{folder}/{number}.tiny", "w") as file:
            file.writelines(json.dumps({"id": row, "text": "some words"}) + "\n" for row in range(5))


def stream(folder, suffix, builder="parquet"):
    return datasets.load_dataset(builder, data_files=f"{folder}/*.{suffix}", split="train", streaming=True)


def seconds_of(make_source, iterate):
    source = make_source()
    started = time.process_time()
    for _ in iterate(source):
        pass
    return time.process_time() - started


def ours(batch_size, **options):
    return lambda source: ResumableDataLoader(ResumableDataset(source), batch_size, **options)


class Counting:
    loads = 0

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self.loads += 1
        return index


def loads_for_a_skip():
    loader = ResumableDataLoader(ResumableDataset(source := Counting()), 32)
    loader.skip_steps(1000)
    next(iter(loader))
    return source.loads


def gaps(files, rounds):
    alone(write, folder := files.scratch())

    def compare(what, first, second, **target):
        ratio(what, *measurements(rounds, {0: (seconds_of, *first), 1: (seconds_of, *second)}).values(), **target)

    def wide():
        return stream(folder, "wide").with_format("torch")

    def shuffled():
        return wide().shuffle(seed=0, buffer_size=10_000)

    print("untuned workloads, in CPU time")
    for name, source in ("in order", wide), ("shuffled", shuffled):
        peer = source, lambda rows: rows.iter(WIDE_BATCH)
        compare(f"300 columns {name}, times as fast as datasets", peer, (source, ours(WIDE_BATCH)), at_least=1)
    mixture = lambda: mix({"a": shuffled(), "b": shuffled()}), ours(WIDE_BATCH)
    twice = lambda: shuffled().repeat(2), ours(WIDE_BATCH)
    compare("a mixture of those, times as long as one source", mixture, twice, at_most=2)
    for name, source in (
        ("chats", lambda: stream(folder, "chats")),
        ("tiny files", lambda: stream(folder, "tiny", "json")),
    ):
        compare(f"{name}, times as fast as datasets", (source, iter), (source, ours(32, collate_fn=list)), at_least=1)
    ratio("rows loaded for a skip of 1,000 steps", np.array([alone(loads_for_a_skip)]), np.ones(1), at_most=100)
