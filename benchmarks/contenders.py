"""Each contender is a function from the files and a number of workers to an iterator of batch sizes.

Those that have a state are asked for it at every step.
"""

import atexit
import logging
import time

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.files import TOKENS, import_mosaic
from resumable import ResumableDataLoader, ResumableDataset, open_mds

BATCH, BUFFER = 32, 10_000
_SMALLER_BUFFERS = {"slow map": 2000, "jpegs": 1000}

# Its five seconds of sleep after a pass would count against `datasets` on the wall clock.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def buffer_of(workload):
    return _SMALLER_BUFFERS.get(workload, BUFFER)


def pipeline(files, workload, copies=1):
    shuffle = {"seed": 0, "buffer_size": buffer_of(workload)}
    if workload == "tokenize":
        tokenizer = Tokenizer.from_file(str(files.folder("tokenizer") / "tokenizer.json"))
        tokenizer.enable_truncation(32)
        tokenizer.enable_padding(length=32)

        def encode(batch):
            return {"ids": np.array([each.ids for each in tokenizer.encode_batch(batch["text"])])}

        source = files.stream("short text", copies).map(encode, batched=True, remove_columns=["text"])
        return source.shuffle(**shuffle)
    if workload == "slow map":  # it waits, as on a remote call, so a busy machine hardly changes its speed
        source = files.stream("short text", copies).map(lambda row: time.sleep(0.0002) or row)
        return source.shuffle(**shuffle)
    if workload == "jpegs":
        source = files.stream("jpegs", copies).cast_column("image", datasets.Image()).shuffle(**shuffle)
        return source.map(lambda row: {"image": np.array(row["image"].resize((64, 64)))})
    return files.stream(workload, copies).shuffle(**shuffle)


def source(files, workload):
    if workload.startswith("litdata"):
        import litdata

        return litdata.StreamingDataset(str(files.folder(workload)), shuffle=True)
    if workload == "mds":
        import_mosaic()
        return open_mds(files.folder("mds"), shuffle=True)
    return pipeline(files, workload)


def sizes(batches, state=lambda: None):
    for batch in batches:
        state()
        yield len(next(iter(batch.values())))


def our_loader(files, workload, workers=0):
    return ResumableDataLoader(ResumableDataset(source(files, workload)), BATCH, num_workers=workers)


def ours(files, workload, workers):
    loader = our_loader(files, workload, workers)
    return sizes(loader, loader.state_dict)


def ours_in_plain_loader(files, workload, workers):
    loader = StatefulDataLoader(ResumableDataset(source(files, workload)), BATCH, num_workers=workers)
    return sizes(loader, loader.state_dict)


def stock(files, workload, workers):
    loader = StatefulDataLoader(pipeline(files, workload), BATCH, num_workers=workers)
    return sizes(loader, loader.state_dict)


def stock_batched(files, workload, workers):
    loader = StatefulDataLoader(pipeline(files, workload).batch(BATCH), None, num_workers=workers)
    return sizes(loader, loader.state_dict)


def bare_pyarrow(files, workload, workers):
    """Read, permute, slice: no state, and each window comes from neighbouring rows."""
    paths, chance = files.parquet(workload), np.random.default_rng(0)

    def windows():
        tables = []
        for path in paths:
            file = pq.ParquetFile(path)
            for group in range(file.num_row_groups):
                tables.append(file.read_row_group(group, use_threads=False))
                if sum(map(len, tables)) >= BUFFER:
                    yield pa.concat_tables(tables)
                    tables = []
        yield from [pa.concat_tables(tables)] if tables else []

    def batches():
        for window in windows():
            column = window.take(chance.permutation(len(window))).column(0).combine_chunks()
            for start in range(0, len(column), BATCH):
                part = column.slice(start, BATCH)
                if workload == "text":
                    yield {"text": part.to_pylist()}
                else:
                    yield {"tokens": torch.from_numpy(part.flatten().to_numpy().astype(np.int64)).view(-1, TOKENS)}

    return sizes(batches())


def grain(files, workload, workers):
    import grain

    paths = grain.MapDataset.source(files.parquet(workload)).shuffle(seed=0)
    rows = grain.experimental.InterleaveIterDataset(paths.map(grain.experimental.ParquetIterDataset), cycle_length=10)
    batches = iter(grain.experimental.WindowShuffleIterDataset(rows, window_size=BUFFER, seed=0).batch(BATCH))
    return sizes(batches, batches.get_state)


def zephon(files, workload, workers):
    """Iterated directly, with its row-group cache on. Its checkpoint is not asked for."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    logging.disable(logging.WARNING)
    dataset = Dataset.from_path("data", str(files.folder(workload)))
    work = StaticMixtureWorkSource([dataset], MixtureSpec({"data": 1.0}), seed=0, shuffle_block_size=BUFFER)
    cache = {"parquet": {"rg_cache": {"enabled": True, "root": files.scratch()}}}

    def batches():
        for batch in Pipeline(work).batch(BATCH).options(io_options=cache):
            values = [record.payload[workload] for record in batch.records]
            yield {workload: values if workload == "text" else torch.from_numpy(np.array(values, np.int64))}

    return sizes(batches())


def own_loader(files, workload, workers):
    if workload == "mds":
        streaming = import_mosaic()
        dataset = streaming.StreamingDataset(local=str(files.folder("mds")), shuffle=True, batch_size=BATCH)
        loader = streaming.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers)
        # Its threads would outlive its shared memory, and raise, when a round is cut short.
        atexit.register(lambda: hasattr(dataset, "_iterator") and dataset._iterator.exit())
        return sizes(loader, loader.state_dict)
    import litdata

    loader = litdata.StreamingDataLoader(source(files, workload), batch_size=BATCH, num_workers=workers)
    return sizes(loader, loader.state_dict)
