"""Workloads unlike the tuned ones: wide tables, nested messages, tiny files and long skips."""

import json
import time
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.files import texts
from benchmarks.measuring import alone, measurements, ratio, verdict
from resumable import ResumableDataLoader, ResumableDataset, mix
from resumable.order.steps import LaneBatch
from resumable.runtime.distributed.cursor_deltas import CursorDeltas
from resumable.runtime.lane_group import Round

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


def megabytes_a_round(lanes=8192):
    """From one lane's report on a mixture of 20 sources, with whole cursors and with deltas."""
    table = datasets.Dataset.from_dict({"id": range(20_000)}).to_iterable_dataset(40).shuffle(seed=0, buffer_size=100)
    loader = ResumableDataLoader(ResumableDataset(mix({str(number): table for number in range(20)})), 32)
    deltas = CursorDeltas()
    for _ in islice(loader, 200):
        cursor = loader.state_dict()["resumable"].splitlines()[2]
        packed = deltas.packed(Round([LaneBatch(0, 32, cursor)], []))
    return lanes * len(cursor) / 1e6, lanes * len(packed.cursor_deltas[0]) / 1e6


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
    whole, shortened = alone(megabytes_a_round)
    verdict(f"MB of cursors a round on 8,192 lanes of 20 sources, from {whole:.0f}", shortened, at_most=3)
