"""Streaming from an object store, against the stock stack and against litdata's and Mosaic's own loaders."""

import os
import time

import datasets
import numpy as np
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.bare_readers import bare_rows
from benchmarks.contenders import BATCH
from benchmarks.files import import_mosaic
from benchmarks.measuring import alone, measurements, ratio, verdict
from benchmarks.store import serving
from resumable import ResumableDataLoader, ResumableDataset, open_mds

LATENCY, SPEED = 0.06, 40e6
FILES, ROWS, BUFFER = 10, 60_000, 1000
# By suffix: the builder, and how many times as fast an epoch, the first batch and a resume are to be.
FORMATS = {
    "parquet": ("parquet", 1.5, 1, 3),
    "jsonl": ("json", 1.5, 2, 0.9),
    "jsonl.gz": ("json", 1.2, 1, 0.9),
    "tar": ("webdataset", 1.2, 1, 3),
}


def ours(source, workers=0):
    return ResumableDataLoader(ResumableDataset(source), BATCH, num_workers=workers)


def stock(source, workers=0):
    return StatefulDataLoader(source, BATCH, num_workers=workers)


def stream(store, protocol, builder, names):
    folder = f"{store.url}/remote" if protocol == "http" else "s3://remote"
    options = {"storage_options": {"s3": {"endpoint_url": store.url}}} if protocol == "s3" else {}
    files = [f"{folder}/{name}" for name in names]
    source = datasets.load_dataset(builder, data_files=files, split="train", streaming=True, **options)
    return source.shuffle(seed=0, buffer_size=BUFFER)


def first_batch(make, source, state=None):
    started = time.perf_counter()
    loader = make(source)
    if state:
        loader.load_state_dict(state)
    next(batches := iter(loader))
    return time.perf_counter() - started, batches


def epoch(make, store, workers, *where):
    """Seconds to the first batch and for the epoch, requests, bytes, and seconds for a resume at 90%."""
    source = stream(store, *where)
    store.traffic()
    started, state = time.perf_counter(), None
    for step, _ in enumerate(loader := make(source, workers)):
        if not step:
            first = time.perf_counter() - started
        elif step == int(0.9 * ROWS / BATCH) and not workers:
            state = loader.state_dict()
    seconds, traffic = time.perf_counter() - started, store.traffic()
    return first, seconds, *traffic, first_batch(make, source, state)[0] if state else 0


def peer_epoch(store, names):
    """The seconds of the bare reader, or for tars those of the webdataset library. In the shape of `epoch`."""
    urls = [f"{store.url}/remote/{name}" for name in names]
    if names[0].endswith(".tar"):
        import webdataset

        source = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(BUFFER).decode()
        started = time.perf_counter()
        rows = sum(len(batch["txt"]) for batch in stock(source))
    else:
        started = time.perf_counter()
        rows = sum(1 for _ in bare_rows(urls))
    assert rows == ROWS
    return 0, time.perf_counter() - started, 0, 0, 0


def formats(files, rounds, protocol):
    alone(files.write, "remote")
    with serving(files.root, LATENCY, SPEED) as store:
        for suffix, (builder, epoch_factor, first_factor, resume_factor) in FORMATS.items():
            if protocol == "s3" and suffix in ("jsonl.gz", "tar"):
                continue  # `datasets` hands its HTTP options to the S3 client, and fails
            where = protocol, builder, [f"{number}.{suffix}" for number in range(FILES)]
            works = {
                (make, workers): (epoch, make, store, workers, *where) for workers in (0, 2) for make in (ours, stock)
            }
            works["peer"] = peer_epoch, store, where[2]
            results = {key: values.T for key, values in measurements(rounds, works).items()}
            peer = results.pop("peer")[1]
            print(f"{suffix} over {protocol}: seconds to a first batch and an epoch, requests, MB, seconds to resume")
            for (make, workers), values in results.items():
                figures = np.median(values, axis=1) / [1, 1, 1, 1e6, 1]
                print(f"  {make.__name__:<6}{workers} workers", *(f"{each:9.2f}" for each in figures))
            own, theirs = results[ours, 0], results[stock, 0]
            ratio("an epoch, times as fast", theirs[1], own[1], at_least=epoch_factor)
            ratio("with 2 workers", results[stock, 2][1], results[ours, 2][1], at_least=1)
            if suffix == "tar":
                ratio("against webdataset", peer, own[1], at_least=1)
            else:
                ratio("against the bare reader", peer, own[1], at_least=0.75)
            ratio("the first batch", theirs[0], own[0], at_least=first_factor)
            ratio("with 2 workers", results[stock, 2][0], results[ours, 2][0], at_least=1)
            ratio("a resume", theirs[4], own[4], at_least=resume_factor)
            ratio("requests", own[2], theirs[2], at_most=3)
            ratio("bytes", own[3], theirs[3], at_most=1.1)


def bytes_to_a_batch(store):
    source = stream(store, "http", "json", ["large.json"])
    state = next(loader.state_dict() for loader in [ours(source)] for _ in loader if loader.step == 0.9 * ROWS // BATCH)
    counted = []
    for start in (None, state):
        time.sleep(1)  # for the last pass's requests to end
        store.traffic()
        _, batches = first_batch(ours, source, start)
        time.sleep(1)  # what is read ahead counts too
        counted.append(store.traffic()[1])
        batches.close()
    return counted


def seek(files, rounds):
    alone(files.write, "remote")
    with serving(files.root, LATENCY, SPEED) as store:
        start, resume = alone(bytes_to_a_batch, store)
    print("one JSON Lines file of 240 MB")
    verdict(f"a resume at 90% reads {resume / 1e6:.0f} MB, and a start {start / 1e6:.0f}", resume / start, at_most=2)


def chunk_epoch(files, store, workload, own):
    os.environ.update(AWS_ENDPOINT_URL=store.url, S3_ENDPOINT_URL=store.url)
    cache, url = files.scratch(), f"s3://{workload}"
    if workload == "litdata":
        import litdata
        from litdata.streaming.downloader import _OBSTORE_CLIENT_OPTIONS

        _OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for a store without TLS
        source = litdata.StreamingDataset(
            url, cache_dir=cache, shuffle=True, storage_options={"endpoint_url": store.url}
        )
        theirs = litdata.StreamingDataLoader
    elif streaming := import_mosaic():
        source = (
            streaming.StreamingDataset(remote=url, local=cache, shuffle=True, batch_size=BATCH)
            if own
            else open_mds(url, shuffle=True)
        )
        theirs = streaming.StreamingDataLoader
    started = time.perf_counter()
    loader = (
        theirs(source, batch_size=BATCH)
        if own
        else ResumableDataLoader(ResumableDataset(source, cache_dir=cache), BATCH)
    )
    assert sum(len(batch["id"]) for batch in loader) == ROWS
    return time.perf_counter() - started


def chunks(files, rounds):
    alone(files.write, "litdata", "mds")
    print("an epoch over s3, from an empty cache")
    with serving(files.root, LATENCY, SPEED) as store:
        for workload in ("litdata", "mds"):
            seconds = measurements(rounds, {own: (chunk_epoch, files, store, workload, own) for own in (False, True)})
            what = f"{workload}, {np.median(seconds[False]):.1f} s against its own {np.median(seconds[True]):.1f} s"
            ratio(what, seconds[True], seconds[False], at_least=1)
