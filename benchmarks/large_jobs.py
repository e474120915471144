"""The CPU time of a start, with many sources or many shards."""

import gc
import importlib
import json
import logging
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import datasets
import numpy as np

import resumable
from benchmarks.contenders import BATCH
from benchmarks.files import import_mosaic
from benchmarks.measuring import alone, measurements, ratio
from resumable import ResumableDataLoader, ResumableDataset, open_mds

STEPS = 1000
SOURCES = 100, 1000
ROOT = Path(__file__).parent.parent
VERSION_0_2 = "b47a5e1"


def many_sources(count, package=resumable):
    """Seconds for a resume, and for a row."""

    def make():
        sources = {f"source {number}": range(10**6) for number in range(count)}
        weights = {name: 1 + number % 7 for number, name in enumerate(sources)}
        return package.ResumableDataLoader(package.ResumableDataset(package.mix(sources, weights)), BATCH)

    batches = iter(loader := make())
    list(islice(batches, 200))
    started = time.process_time()
    list(islice(batches, STEPS))
    a_row = (time.process_time() - started) / STEPS / BATCH
    state = loader.state_dict()
    gc.collect()  # so that no collection of the first loader's objects is due
    started = time.process_time()
    (resumed := make()).load_state_dict(state)
    next(batches_after := iter(resumed))
    seconds = time.process_time() - started
    batches_after.close()
    return seconds, a_row


def generator_start(shards, package=resumable):
    def rows(numbers):
        yield from ({"id": row} for row in range(1000))

    source = datasets.IterableDataset.from_generator(rows, gen_kwargs={"numbers": list(range(shards))})
    source = source.shuffle(seed=0, buffer_size=1000)
    started = time.process_time()
    next(iter(package.ResumableDataLoader(package.ResumableDataset(source), BATCH)))
    return time.process_time() - started


def in_release(folder, work, size):
    """Run `work` on the package in this folder. A small run first imports all that it needs."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "resumable"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    package = importlib.import_module("resumable")
    logging.disable(logging.INFO)
    work(10, package)
    gc.collect()
    return np.ravel(work(size, package))[0]


def against_release(files, rounds):
    """Compare with version 0.2, which has fewer checks at a start. Its code is taken from the git history."""
    archive = subprocess.run(["git", "archive", VERSION_0_2, "resumable"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        print("the comparison with 0.2 needs a full git clone")
        return
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=(earlier := files.scratch()), check=True)
    print("large jobs, times as long as in 0.2")
    for name, work, size in (
        ("a resume with 1,000 sources", many_sources, 1000),
        ("the first batch of 100,000 generator shards", generator_start, 100_000),
    ):
        works = {folder: (in_release, folder, work, size) for folder in (str(ROOT), earlier)}
        ratio(name, *measurements(rounds, works).values(), at_most=1)


def write_mds_index(folder, shards):
    """One real shard, under so many names. Only the first few are files."""
    with import_mosaic().MDSWriter(out=folder, columns={"id": "int"}, size_limit=None) as writer:
        for number in range(1000):
            writer.write({"id": number})
    with open(f"{folder}/index.json") as file:
        (entry,) = json.load(file)["shards"]
    names = [f"shard.{number:05}.mds" for number in range(shards)]
    entries = [{**entry, "raw_data": {**entry["raw_data"], "basename": name}} for name in names]
    with open(f"{folder}/index.json", "w") as file:
        json.dump({"version": 2, "shards": entries}, file)
    for name in names[1:20]:
        shutil.copy(f"{folder}/{names[0]}", f"{folder}/{name}")


def mds_start(folder):
    started = time.process_time()
    next(iter(ResumableDataLoader(ResumableDataset(open_mds(folder)), BATCH)))
    return time.process_time() - started


def mds_parsing(folder):
    from streaming.base.format import reader_from_json

    started = time.process_time()
    with open(f"{folder}/index.json") as file:
        readers = [reader_from_json(folder, None, entry) for entry in json.load(file)["shards"]]
    assert readers
    return time.process_time() - started


def starts(files, rounds):
    print("large jobs, in CPU time")
    few, many = measurements(rounds, {count: (many_sources, count) for count in SOURCES}).values()
    ratio(
        f"a resume with 1,000 sources ({np.median(many[:, 0]):.2f} s), against 100", many[:, 0], few[:, 0], at_most=10
    )
    ratio("a row", many[:, 1], few[:, 1], at_most=2)
    (seconds,) = measurements(rounds, {"start": (generator_start, 100_000)}).values()
    ratio("seconds to the first batch of 100,000 generator shards", seconds, np.ones(rounds), at_most=1)
    import_mosaic()
    alone(write_mds_index, folder := files.scratch(), 300_000)
    start, parsing = measurements(rounds, {work: (work, folder) for work in (mds_start, mds_parsing)}).values()
    ratio(f"300,000 MDS shards ({np.median(start):.1f} s), against parsing their index", start, parsing, at_most=2)
