"""What is read more than once: bytes from a store, requests to the Hub, and a generator's rows."""

import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.hub import hub
from benchmarks.measuring import alone, verdict
from benchmarks.store import serving
from resumable import ResumableDataLoader, ResumableDataset

FEATURES = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("binary"))
ON_HUB = """
import sys, datasets, resumable
files, work = sys.argv[1:]
features = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("binary"))
source = datasets.load_dataset("owner/name", data_files=files, features=features, streaming=True)["train"]
if work == "datasets":
    sum(1 for _ in source)
elif work == "resumable":
    sum(1 for _ in resumable.ResumableDataset(source))
elif work == "estimate":
    resumable.ResumableDataLoader(resumable.ResumableDataset(source), 32).estimate()
"""


def random_table(rows):
    text = np.random.default_rng(0).integers(1, 256, rows * 4096, np.uint8).view("S4096")
    return pa.table({"id": range(rows), "text": text})


def bytes_by_epoch(store, names):
    urls = [f"{store.url}/{name}" for name in names]
    source = datasets.load_dataset("parquet", data_files=urls, features=FEATURES, streaming=True)["train"]
    loader = ResumableDataLoader(ResumableDataset(source.shuffle(seed=0, buffer_size=500)), 32, lanes=4)
    store.traffic()
    return [list(loader) and store.traffic()[1] for _ in range(3)]


def row_groups(folder):
    print("Parquet on 4 lanes: bytes fetched in the worst of 3 epochs, against the size of the files")
    table = random_table(5000)
    with serving(folder) as store:
        for files, groups in (4, 1), (1, 5), (3, 10), (20, 1):
            names = [f"{files}-{number}.parquet" for number in range(files)]
            for name in names:
                pq.write_table(table, folder / name, row_group_size=len(table) // groups)
            size = sum((folder / name).stat().st_size for name in names)
            verdict(
                f"{files} file(s) of {groups} group(s)", max(alone(bytes_by_epoch, store, names)) / size, at_most=1.2
            )


def share_reached(folder):
    """Each of 20 epochs has a new loader, and takes a tenth of the rows."""
    source = datasets.load_dataset("parquet", data_files=f"{folder}/*", streaming=True)["train"]
    reached = set()
    for epoch in range(20):
        loader = ResumableDataLoader(ResumableDataset(source.shuffle(seed=0, buffer_size=100)), 100)
        loader.set_epoch(epoch)
        for batch in islice(loader, 20):
            reached.update(batch["id"].tolist())
    return len(reached) / 20_000


def partial_passes(folder):
    print("short epochs over 4 Parquet files of one group")
    for number, ids in enumerate(np.arange(20_000).reshape(4, -1)):
        pq.write_table(pa.table({"id": ids}), folder / f"{number}.parquet")
    verdict("share of the rows that are reached", alone(share_reached, folder), at_least=1)


def hub_requests(folder, files, *works):
    """For each kind of work, its requests beyond those of `load_dataset`."""
    counts = []
    for work in ("nothing", *works):
        with hub("owner/name", folder, asked=(asked := [])) as endpoint:
            environment = {**os.environ, "HF_ENDPOINT": endpoint, "HF_HOME": str(folder.parent / work)}
            subprocess.run([sys.executable, "-c", ON_HUB, files, work], env=environment, check=True, timeout=600)
        counts.append(len(asked))
    return [count - counts[0] for count in counts[1:]]


def requests(folder):
    print("requests to a Hub on loopback")
    table = random_table(25_000)
    for name in "parquet", "arrow":
        (repository := folder / name).mkdir()
        if name == "parquet":
            pq.write_table(table, repository / "0.parquet")
        else:
            with pa.ipc.new_stream(repository / "0.arrow", table.schema) as writer:
                writer.write_table(table, max_chunksize=250)
        ours, theirs = hub_requests(repository, f"*.{name}", "resumable", "datasets")
        verdict(f"100 MB of {name}: {ours}, against {theirs} of datasets", ours / theirs, at_most=3)
    (repository := folder / "many").mkdir()
    for number in range(2000):
        pq.write_table(pa.table({"id": [number], "text": [b""]}), repository / f"{number}.parquet")
    (count,) = hub_requests(repository, "*.parquet", "estimate")
    verdict(f"the steps of 2,000 files: {count}, for each file", count / 2000, at_most=0.1)


def generator_passes():
    """The rows made before the first batch of epoch 12, against those that the earlier epochs took."""
    made = [0]

    def rows():
        for number in range(10**9):
            made[0] += 1
            yield {"id": number}

    source = datasets.IterableDataset.from_generator(rows).shuffle(seed=0, buffer_size=100)
    loader = ResumableDataLoader(ResumableDataset(source), 30)
    for epoch in range(12):
        loader.set_epoch(epoch)
        list(islice(loader, 100))
    loader.set_epoch(12)
    made[0] = 0
    next(iter(loader))
    return made[0] / (12 * 3000)


def traffic(files, rounds):
    row_groups(Path(files.scratch()))
    partial_passes(Path(files.scratch()))
    alone(requests, Path(files.scratch()))
    print("a generator with short epochs")
    verdict("passes over the earlier epochs' rows", alone(generator_passes), at_most=1.1)
