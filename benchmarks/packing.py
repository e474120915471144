"""Packing against Grain and Zephon, and the user's own data against the plain ways of reading it."""

import logging
import time

import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.contenders import BATCH, BUFFER
from benchmarks.measuring import alone, cpu_seconds, measurements, ratio, verdict
from resumable import ResumableDataLoader, ResumableDataset, open_tokens, pack

LENGTH, PACKED_BATCH = 2048, 8
LONGEST_SECONDS = 4  # a peer that needs longer is measured on part of its epoch, after its buffer is full


def ours(files, method):
    source = pack(files.stream("documents").shuffle(seed=0, buffer_size=BUFFER), LENGTH, method=method)
    return (batch["input_ids"].numpy() for batch in ResumableDataLoader(ResumableDataset(source), PACKED_BATCH))


def grain(files, method):
    import grain

    tools, lengths = grain.experimental, {"input_ids": LENGTH}
    paths = grain.MapDataset.source(files.parquet("documents")).shuffle(seed=0)
    rows = tools.InterleaveIterDataset(paths.map(tools.ParquetIterDataset), cycle_length=10)
    rows = tools.WindowShuffleIterDataset(rows, window_size=BUFFER, seed=0)
    rows = rows.map(lambda row: {"input_ids": np.asarray(row["input_ids"])})
    if method == "split":
        packed = tools.ConcatThenSplitIterDataset(rows, length_struct=lengths)
    else:
        packed = tools.BestFitPackIterDataset(rows, length_struct=lengths, num_packing_bins=128)
    return (batch["input_ids"] for batch in packed.batch(PACKED_BATCH))


def zephon(files, method):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    logging.disable(logging.WARNING)
    dataset = Dataset.from_path("data", str(files.folder("documents")))
    work = StaticMixtureWorkSource([dataset], MixtureSpec({"data": 1.0}), seed=0, shuffle_block_size=BUFFER)
    options = (
        {"algorithm": "wrap"} if method == "split" else {"algorithm": "best_fit", "num_bins": 128, "pad_token_id": 0}
    )
    pipeline = Pipeline(work).pack_flat(LENGTH, tokens_field="input_ids", **options).batch(PACKED_BATCH)
    cache = {"parquet": {"rg_cache": {"enabled": True, "root": files.scratch()}}}
    for batch in pipeline.options(io_options=cache):
        yield np.array([record.payload["input_ids"] for record in batch.records], np.int64)


def packed_rate(contender, files, method):
    """Millions of tokens a CPU-second, and the percent of padding."""
    batches, started = contender(files, method), cpu_seconds()
    real, size = np.count_nonzero(first := next(batches)), first.size
    filled, deadline = cpu_seconds(), time.perf_counter() + LONGEST_SECONDS
    for batch in batches:
        real, size = real + np.count_nonzero(batch), size + batch.size
        if contender is not ours and time.perf_counter() > deadline:
            started = filled
            break
    return real / (cpu_seconds() - started) / 1e6, 100 * (1 - real / size)


def packers(files, rounds):
    alone(files.write, "documents")
    for method in ("split", "fit"):
        results = measurements(
            rounds, {each.__name__: (packed_rate, each, files, method) for each in (ours, grain, zephon)}
        )
        print(f"pack, {method}: millions of tokens a CPU-second, percent of padding")
        for name, values in results.items():
            print(f"  {name:<8}", *(f"{each:9.2f}" for each in np.median(values, axis=0)))
        ratio("against Grain", results["ours"][:, 0], results["grain"][:, 0], at_least=5)
    verdict("percent of padding", results["ours"][0, 1], at_most=1.4)


def token_files(files):
    return sorted(files.folder("token files").glob("*.bin"))


def our_tokens(files):
    return ResumableDataLoader(
        ResumableDataset(open_tokens(token_files(files), LENGTH, dtype="uint16", shuffle=True)), BATCH
    )


def numpy_gather(files):
    """One index into one mapped file for each batch."""
    for path in token_files(files):
        rows = np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, LENGTH)
        order = np.random.default_rng(0).permutation(len(rows))
        for start in range(0, len(rows), BATCH):
            yield torch.from_numpy(rows[order[start : start + BATCH]].astype(np.int64))


class Features(torch.utils.data.Dataset):
    """As cheap as a dataset gets, so that the loaders' own costs show."""

    def __init__(self):
        self.values = torch.zeros(100_000, 64)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"values": self.values[index], "label": index}


def our_dataset(files, workers=0):
    return ResumableDataLoader(ResumableDataset(Features(), shuffle_buffer=1), BATCH, num_workers=workers)


def stateful_dataset(files, workers=0):
    return StatefulDataLoader(Features(), BATCH, shuffle=True, num_workers=workers)


def epochs_a_second(make, files, *workers):
    clock = time.perf_counter if workers else cpu_seconds
    loader, started = make(files, *workers), clock()
    state = loader.state_dict if make in (our_dataset, stateful_dataset) else lambda: None
    for _ in loader:
        state()
    return 1 / (clock() - started)


def own_data(files, rounds):
    alone(files.write, "token files")
    print("the user's own data, by CPU time")
    for what, pair, least, *workers in (
        ("open_tokens against a NumPy gather", (our_tokens, numpy_gather), 0.5),
        ("a torch Dataset against StatefulDataLoader", (our_dataset, stateful_dataset), 1),
        ("the same with 2 workers, by the wall clock", (our_dataset, stateful_dataset), 1, 2),
    ):
        rates = measurements(rounds, {each: (epochs_a_second, each, files, *workers) for each in pair})
        ratio(what, *rates.values(), at_least=least)
