"""The cost of logging, exchanging and loading the positions of 8,192 lanes."""

import pickle
import time
from dataclasses import replace
from itertools import islice
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.measuring import measurements, ratio, verdict
from resumable import ResumableDataLoader, ResumableDataset, mix
from resumable.formats.reading import parse_state
from resumable.runtime.distributed.channel import Channel
from resumable.runtime.distributed.cursor_deltas import CursorDeltas
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.lane_group import LaneGroup, LaneStart, Round, Task
from resumable.runtime.running_totals import RunningTotals
from resumable.state.progress import metrics_of
from resumable.streams.lane import Batching

LANES = 8192
REAL_LANES = 64


def simulate(sources):
    """Seconds for `metrics()`, seconds to load a state, and MB a round. The first 64 lanes stand for all."""
    table = datasets.Dataset(pa.table({"id": np.arange(LANES * 2000, dtype=np.int32)}), fingerprint="numbers")
    table = table.to_iterable_dataset(40).shuffle(seed=0, buffer_size=100)
    source = mix({str(number): table for number in range(sources)}) if sources > 1 else table
    loader = ResumableDataLoader(ResumableDataset(source), 32, lanes=LANES)
    state = parse_state(loader.state_dict())
    layout = state.position.layout
    task = Task(layout.value, 0, LANES, "job", [LaneStart(lane) for lane in range(REAL_LANES)])
    lanes = LaneGroup(loader._control.runtime.positions.spec_at(state.position), Batching(32, False, len), task)
    deltas = CursorDeltas()
    for made in islice(iter(lanes.next_round, None), 30):
        report = deltas.packed(Round([batch.report() for batch in made.batches], []))
    batches = [replace(made.batches[lane % REAL_LANES], lane=lane) for lane in range(LANES)]
    position = state.position.after(batches, LANES)

    totals = RunningTotals()
    totals.record(layout, batches)
    started = time.process_time()
    metrics_of(position, totals.at(position), loader.source_names, 0.0)
    logging = time.process_time() - started

    saved = state._replace(position=position).dump()
    resumed = ResumableDataLoader(ResumableDataset(source), 32)
    started = time.process_time()
    resumed.load_state_dict(saved)
    return logging, time.process_time() - started, len(pickle.dumps(report)) * LANES / REAL_LANES / 1e6


def flag_messages(ranks):
    """The messages that one rank sends to agree on the signal flags."""
    channel = mock.MagicMock(group=DataParallelGroup(0, ranks), _finish_last=None)
    Channel.union(channel, 0, "")
    return channel._gloo.send.call_count


def costs(files, rounds):
    print(f"{LANES:,} lanes, simulated")
    for sources, values in measurements(rounds, {count: (simulate, count) for count in (1, 20)}).items():
        logging, loading, megabytes = values.T
        ratio(f"{sources} source(s): ms for metrics()", 1000 * logging, np.ones(rounds), at_most=20)
        ratio(f"{sources} source(s): seconds to load a state", loading, np.ones(rounds), at_most=3)
        verdict(f"{sources} source(s): MB of reports a round", megabytes.max(), at_most=3)
    verdict("messages of a rank for the signal flags, on 1,024 ranks", flag_messages(1024), at_most=10)
