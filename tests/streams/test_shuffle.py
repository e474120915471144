"""How well the shuffle mixes, and when it reads."""

import datasets
import numpy as np
import pytest
from torch.utils.data import default_collate

from resumable import ResumableDataset
from resumable.dataset import runtime_of
from resumable.runtime.lane_group import LaneGroup, LaneStart, Task
from resumable.streams.lane import Batching
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over

MAKERS = {
    "seekable": lambda shards, rows: data.numbers(shards * rows, shards),
    "generated": lambda shards, rows: data.generated([rows] * shards),
}
needs_interleaved_shards = pytest.mark.skipif(
    int(datasets.__version__.partition(".")[0]) < 5, reason="older versions read one shard at a time"
)


def shards_a_batch(batches, rows):
    return np.mean([len(set(np.asarray(batch["id"]) // rows)) for batch in batches])


@pytest.mark.quick_cases(2)
@needs_interleaved_shards
@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(("shards", "rows"), [(10, 1000), (20, 1000), (20, 100), (40, 500), (100, 50), (400, 20)])
def test_it_mixes_shards_as_well_as_datasets_does(shards, rows, kind):
    source = MAKERS[kind](shards, rows).shuffle(seed=0, buffer_size=1000)
    assert shards_a_batch(loader_over(source, 32), rows) >= max(9.3, shards_a_batch(source.iter(32), rows))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("snapshot", ["positions", "rows"])
@pytest.mark.parametrize("kind", MAKERS)
def test_more_shards_open_at_the_same_row_after_any_cut(kind, snapshot):
    source = MAKERS[kind](45, 6).map(lambda batch: batch, batched=True, batch_size=4).shuffle(seed=0, buffer_size=40)

    def make(batch_size=15):
        return loader_over(source, batch_size, {"snapshot": snapshot})

    assert advanced(make(), 7).progress()["shards"]["open"] == 20
    assert sorted(flat(ids(make()))) == list(range(270))
    assert flat(ids(make())) == flat(ids(make(1)))
    data.assert_resumes_at_every_step(make)


def test_long_shards_and_a_chosen_number_open_no_more():
    def opened(source, **options):
        return advanced(loader_over(source, 20, options), 5).progress()["shards"]["open"]

    assert opened(data.numbers(8000, 40).shuffle(seed=0, buffer_size=40)) == 10
    assert opened(data.numbers(400, 40).shuffle(seed=0, buffer_size=40), open_shards=10) == 10


@needs_interleaved_shards
def test_a_number_of_shards_chosen_in_the_source_is_kept():
    source = data.numbers(400, 40).shuffle(seed=0, buffer_size=40, max_buffer_input_shards=3)
    assert ids(loader_over(source)) == ids(loader_over(source, dataset={"open_shards": 3}))


@pytest.mark.slow
def test_the_state_stays_small_with_the_most_shards_open(tmp_path):
    source = data.parquet(tmp_path, [1500] * 60).map(lambda batch: batch, batched=True).filter(bool)
    loader = advanced(loader_over(source.shuffle(seed=0, buffer_size=10_000), 500), 42)
    assert loader.progress()["shards"]["open"] == 20
    assert len(repr(loader.state_dict())) <= 1024 + 7 * 60  # and a few bytes for each file


@pytest.mark.parametrize("rounds", [2, 100])
def test_a_worker_reads_a_row_for_each_that_it_gives_and_has_the_next_window_when_it_is_due(rounds):
    mapped = []
    source = data.numbers(8000, 1).map(lambda row: mapped.append(1) or row).shuffle(seed=0, buffer_size=2000)
    runtime = runtime_of(ResumableDataset(source, open_shards=1))
    task = Task(runtime.positions.start_of(0).layout.value, 0, 1, "lane", [LaneStart(0)])
    lanes = LaneGroup(runtime.builds.fresh.spec, Batching(10, False, default_collate), task)
    lanes.set_queue_rounds(rounds)
    read_ahead = []
    for _ in range(200):
        lanes.next_round()
        read_ahead.append(len(mapped) - 2000)
    due = range(0, 2000, 10)
    assert all(owed - 140 <= rows <= max(0, owed) + 64 for owed, rows in zip(due, read_ahead, strict=True))
