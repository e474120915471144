"""The defaults that shape the order, each against its alternatives."""

import resource
import time

from benchmarks.contenders import BATCH, pipeline, source
from benchmarks.measuring import alone, cpu_seconds, medians
from benchmarks.mixing import shards_a_batch, sorted_shards
from resumable import ResumableDataLoader, ResumableDataset
from resumable.order import windows
from resumable.sources.huggingface import stages


def loader_over(source, **options):
    return ResumableDataLoader(ResumableDataset(source, **options), BATCH)


def costs(loader):
    """Rows a CPU-second, milliseconds to the first batch, and megabytes that the peak grows by."""
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cpu, started, batches = cpu_seconds(), time.perf_counter(), iter(loader)
    next(batches)
    first = time.perf_counter() - started
    speed = (1 + sum(1 for _ in batches)) * BATCH / (cpu_seconds() - cpu)
    return speed, 1000 * first, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024


def open_shards(files, count):
    mixed = loader_over(sorted_shards(40, 10_000), open_shards=count)
    return *costs(loader_over(pipeline(files, "tokens"), open_shards=count)), shards_a_batch(mixed, 10_000)


def strata(files, count):
    windows.STRATA = count
    return [shards_a_batch(loader_over(sorted_shards(*shape)), shape[1]) for shape in ((10, 10_000), (400, 200))]


def slice_rows(files, rows):
    stages.BLOCK_ROWS = rows
    calls = []
    mapped = files.stream("short text").map(lambda row: calls.append(1) or row)
    loader = loader_over(mapped.shuffle(seed=0, buffer_size=1000))
    next(iter(loader))
    before_first = len(calls)
    loader.set_epoch(0)
    return costs(loader)[0], before_first


def chunk_buffer(files, rows):
    loader = loader_over(source(files, "litdata zstd"), shuffle_buffer=rows, cache_dir=files.scratch())
    return costs(loader)


SWEEPS = [
    (open_shards, (1, 5, 10, 20), "tokens: rows a CPU-second, ms to a batch, MB; shards a batch of 40 x 10,000"),
    (strata, (1, 8, 32, 128), "shards a batch, of 10 x 10,000 and of 400 x 200"),
    (slice_rows, (8, 64, 512), "a row-wise map, buffer 1,000: rows a CPU-second, rows mapped for the first batch"),
    (chunk_buffer, (1000, 10_000, 50_000), "litdata with zstd: rows a CPU-second, ms to a batch, MB"),
]


def defaults(files, rounds):
    alone(files.write, "tokens", "short text", "litdata zstd")
    for sweep, values, columns in SWEEPS:
        print(f"{sweep.__name__}: {columns}")
        for value, figures in medians(rounds, {value: (sweep, files, value) for value in values}).items():
            print(f"  {value:>7,}", *(f"{each:>10,.1f}" for each in figures), flush=True)
