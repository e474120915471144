"""Memory, many shards and many ranks."""

import pickle
import resource
import time
from itertools import islice

import datasets
import numpy as np

from benchmarks.contenders import BATCH, our_loader
from benchmarks.measuring import alone, medians, verdict
from resumable import ResumableDataLoader, ResumableDataset
from resumable.order.assignment import assign_in_order
from resumable.order.steps import LaneBatch, Sequencer, assign_batches
from resumable.runtime.lane_group import Round
from resumable.state.layout import Layout
from resumable.state.saved import Position, State, WrittenLayout
from resumable.state.settings import Settings


def peak_growth(files, workload):
    loader = our_loader(files, workload)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sum(1 for _ in loader)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def many_shards(shards):
    opened = []

    def rows(numbers):
        opened.extend(numbers)
        yield from ({"id": row} for row in range(1000))

    source = datasets.IterableDataset.from_generator(rows, gen_kwargs={"numbers": list(range(shards))})
    source = source.shuffle(seed=0, buffer_size=1000)
    started = time.perf_counter()
    loader = ResumableDataLoader(ResumableDataset(source), BATCH)
    next(iter(loader))
    return time.perf_counter() - started, len(opened)


def memory(files, rounds):
    alone(files.write, "tokens", "tokens x10")
    peaks = medians(rounds, {name: (peak_growth, files, name) for name in ("tokens", "tokens x10")})
    print("memory")
    what = f"peak growth on ten times the data, {peaks['tokens x10']:.0f} MB against {peaks['tokens']:.0f} MB"
    verdict(what, peaks["tokens x10"] / peaks["tokens"], at_most=1.25)
    seconds, opened = alone(many_shards, 100_000)
    verdict(f"shards opened of 100,000, with the first batch after {seconds:.1f} s", opened, at_most=10)


def simulate(ranks, workers, shards, cursor):
    """What one rank does with all ranks' reports. The network is left out."""
    lanes = ranks * workers
    started = time.perf_counter()
    assign_in_order(range(shards), lanes, seekable=True)
    assigning = time.perf_counter() - started
    reports = [
        pickle.dumps(
            Round([LaneBatch(lane, BATCH, cursor + " " * (lane // ranks)) for lane in range(rank, lanes, ranks)], [])
        )
        for rank in range(ranks)
    ]
    sequencer, position, started = (
        Sequencer(lanes, 0),
        Position(WrittenLayout(Layout(Settings(0), shards, 2))),
        time.perf_counter(),
    )
    for _ in range(10 * workers):
        if sequencer.batches < ranks:
            sequencer.add_round(Round.join(list(map(pickle.loads, reports))).batches)
        batches = sequencer.pop(ranks)
        position = position.after(batches, lanes)
        assign_batches([batch.lane for batch in batches], ranks, pad=True)
    step = (time.perf_counter() - started) / (10 * workers)
    state = State(position, lanes, None, "positions").dump()
    return 1000 * assigning, 1000 * step, sum(map(len, reports)) / 1000, len(state["resumable"]) / 1000


def real_cursor(files):
    loader = our_loader(files, "tokens")
    return next(loader.state_dict() for _ in islice(loader, 1000, None))["resumable"].splitlines()[2]


def planning(files, rounds):
    alone(files.write, "tokens")
    cursor = alone(real_cursor, files)  # memory freed in this process would hide the growth of later parts
    print("planning with 8 workers a rank: ms to assign, ms a step, KB a round, KB of state")
    figures = {}
    for ranks in (128, 1024):
        runs = [alone(simulate, ranks, 8, 100_000 * ranks // 1024, cursor) for _ in range(rounds)]
        figures[ranks] = np.median(runs, axis=0)
        print(
            f"  {ranks:>5} ranks, {100_000 * ranks // 1024:>7,} shards:", *(f"{each:9.2f}" for each in figures[ranks])
        )
    print("  growth at 8 times the size:   ", *(f"{each:9.2f}" for each in figures[1024] / figures[128]))
