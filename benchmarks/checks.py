"""What the checks against wrong data cost: an epoch with each, against one in which it does nothing."""

import time

import torch

from benchmarks.contenders import BATCH, BUFFER
from benchmarks.files import import_mosaic
from benchmarks.measuring import alone, measurements, ratio
from benchmarks.remote import FILES, stream
from benchmarks.store import serving
from resumable import ResumableDataLoader, ResumableDataset, from_shards, open_mds, pack
from resumable.storage.download import Download
from resumable.storage.remote import Identity
from resumable.streams.packing.dropped import DroppedColumns
from resumable.streams.rows.verdicts import EarlierVerdicts


def cpu_seconds(source, **options):
    started = time.process_time()
    loader = ResumableDataLoader(ResumableDataset(source, **options), BATCH)
    for _ in loader:
        loader.state_dict()
    return time.process_time() - started


def sampled_dataset(files, is_on):
    return cpu_seconds(torch.utils.data.Subset(range(200_000), range(200_000)), verify=is_on)


def sampled_generator(files, is_on):
    def read(shard, start):
        return ({"id": row} for row in range(start, 10_000))

    return cpu_seconds(from_shards(range(10), read), verify=is_on, shuffle_buffer=BUFFER)


def filter_verdicts(files, is_on):
    if not is_on:
        EarlierVerdicts.applied = lambda _, block, rows, kept: (kept, None)
    rows = files.stream("text").filter(lambda row: row["text"][0] != "q")
    return cpu_seconds(rows.shuffle(seed=0, buffer_size=BUFFER))


def dropped_columns(files, is_on):
    if not is_on:
        DroppedColumns.check = lambda *_: None
    return cpu_seconds(pack(files.stream("documents"), 2048))


def mds_hashes(files, is_on):
    import_mosaic()
    return cpu_seconds(open_mds(files.folder("hashed mds" if is_on else "mds"), shuffle=True))


def costs(files, rounds):
    def remote_identity(files, is_on):
        if not is_on:
            Identity.require_same, Download._is_as_asked = lambda *_: None, lambda *_: True
        return cpu_seconds(stream(store, "http", "parquet", [f"{number}.parquet" for number in range(FILES)]))

    alone(files.write, "text", "documents", "mds", "hashed mds", "remote")
    print("an epoch's CPU time with a check, against the time without it")
    with serving(files.root) as store:
        for work in (sampled_dataset, sampled_generator, filter_verdicts, dropped_columns, mds_hashes, remote_identity):
            seconds = measurements(2 * rounds, {is_on: (work, files, is_on) for is_on in (True, False)})
            ratio(work.__name__.replace("_", " "), seconds[True], seconds[False], at_most=1.05)
