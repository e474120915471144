"""Parquet files are split between their row groups, and rotated without decoding a group twice."""

from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from resumable import ResumableDataset, mix
from resumable.sources.huggingface.parquet import ParquetShard
from resumable.storage import spill
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore")


def source_of(folder, sizes, group_rows):
    return data.stream("parquet", data.write_parquet(folder, sizes, row_group_size=group_rows))


def shuffled(source):
    return source.shuffle(seed=0, buffer_size=20)


@pytest.fixture
def decoded(monkeypatch):
    """How often each row group was decoded."""
    counts = Counter()
    tables = ParquetShard._tables
    monkeypatch.setattr(
        ParquetShard, "_tables", lambda own, group: counts.update([(own.name, group)]) or tables(own, group)
    )
    return counts


def in_epoch(epoch, source, batch_size=16, **options):
    loader = loader_over(source, batch_size, **options)
    loader.set_epoch(epoch)
    return loader


@pytest.mark.parametrize("stage", [shuffled, lambda source: source, lambda source: shuffled(source.skip(7))])
@pytest.mark.parametrize(
    ("files", "groups", "lanes"), [(4, 1, 4), (5, 1, 4), (1, 4, 4), (3, 5, 2), (20, 1, 4), (2, 1, 1)]
)
def test_each_group_is_decoded_once_in_every_epoch(files, groups, lanes, stage, tmp_path, decoded):
    source = stage(source_of(tmp_path, [30 * groups] * files, 30))
    loader = loader_over(source, lanes=lanes)
    for _ in range(3):
        decoded.clear()
        assert sorted(flat(ids(loader))) == sorted(row["id"] for row in source)
        assert list(decoded.values()) == [1] * files * groups


def test_a_group_that_starts_inside_a_batch_of_a_map_is_decoded_once(tmp_path, decoded):
    source = shuffled(source_of(tmp_path, [100] * 2, 40).map(dict, batched=True, batch_size=3))
    for epoch in range(5):
        decoded.clear()
        assert sorted(flat(ids(in_epoch(epoch, source, lanes=1)))) == list(range(200))
        assert list(decoded.values()) == [1] * 6


def test_later_epochs_open_files_of_one_group_no_more_often(tmp_path, monkeypatch):
    opened = Counter()
    open_shard = ParquetShard.opened
    monkeypatch.setattr(ParquetShard, "opened", lambda *arguments: opened.update([epoch]) or open_shard(*arguments))
    source = shuffled(source_of(tmp_path, [30] * 4, 30))
    for epoch in range(3):
        assert len(flat(ids(in_epoch(epoch, source, lanes=4)))) == 120
    assert opened[0] == opened[1] == opened[2] > 0


@pytest.mark.parametrize("lanes", [1, 4])
def test_short_epochs_reach_all_over_files_of_one_group(lanes, tmp_path):
    loader = loader_over(shuffled(source_of(tmp_path, [250] * 4, 250)), 16, lanes=lanes)
    reached = set()
    for epoch in range(60):
        loader.set_epoch(epoch)
        reached.update(flat(ids(islice(loader, 8))))
    assert reached == set(range(1000))


@pytest.mark.parametrize(("lanes", "group_rows"), [(1, 250), (4, 250), (4, 125)])
def test_a_new_loader_for_each_short_epoch_reaches_all_rows(lanes, group_rows, tmp_path):
    source = shuffled(source_of(tmp_path, [250] * 4, group_rows))
    reached = set()
    for epoch in range(60):
        reached.update(flat(ids(islice(in_epoch(epoch, source, lanes=lanes), 8))))
    assert reached == set(range(1000))


@pytest.mark.parametrize("steps", [3, None])
def test_an_epoch_does_not_depend_on_how_earlier_epochs_ended(steps, tmp_path):
    source = shuffled(source_of(tmp_path, [250] * 2, 250))
    loader = loader_over(source, 16, lanes=2)
    for epoch in range(4):
        loader.set_epoch(epoch)
        assert ids(islice(loader, steps)) == ids(islice(in_epoch(epoch, source, lanes=2), steps))


@pytest.mark.parametrize("group_rows", [6000, 2500])
def test_a_group_that_cannot_be_stored_is_read_again_for_the_same_batches(group_rows, tmp_path, decoded, monkeypatch):
    source = source_of(tmp_path, [6000], group_rows).skip(3).shuffle(seed=0, buffer_size=500)
    monkeypatch.setattr(spill, "BYTES_IN_MEMORY", 1)
    for epoch in (1, 2, 3):
        decoded.clear()
        stored = ids(in_epoch(epoch, source, 500))
        assert sorted(flat(stored)) == list(range(3, 6000))
        assert set(decoded.values()) == {1}
        with monkeypatch.context() as patch:
            patch.setattr(spill, "MOST_BYTES", 0)
            decoded.clear()
            assert ids(in_epoch(epoch, source, 500)) == stored
            assert max(decoded.values()) == 2


def test_a_resume_accepts_a_position_in_the_stored_rows(tmp_path):
    source = source_of(tmp_path, [5000, 3000], 4000).shuffle(seed=0, buffer_size=300)
    data.assert_resumes_at_every_step(lambda: in_epoch(1, source, 500))


NO_ARRAYS = pytest.mark.skipif(datasets.__version__ == "3.3.2", reason="it cannot read Array2D with pyarrow 20")


@pytest.mark.parametrize("kind", ["label", "time", "turns", pytest.param("grid", marks=NO_ARRAYS)])
def test_stored_rows_keep_their_values_and_types(kind, tmp_path):
    rows = range(3000)
    grid = datasets.Features(grid=datasets.Array2D((2, 2), "float32"))
    table = datasets.Dataset.from_dict({"grid": np.arange(12_000).reshape(-1, 2, 2)}, grid).data.table
    columns = {
        "id": pa.array(rows),
        "label": pa.array([f"label {row % 7}" for row in rows]).dictionary_encode(),
        "time": pa.array(rows, pa.timestamp("ms", "UTC")),
        "turns": pa.array([[{"role": "user", "text": str(row)}] * (row % 3) if row % 5 else None for row in rows]),
    }
    for name, column in columns.items():
        table = table.append_column(name, column)
    pq.write_table(table.select(["id", kind]), tmp_path / "rows.parquet")
    source = data.stream("parquet", [tmp_path / "rows.parquet"])
    found = flat(in_epoch(1, shuffled(source), 100, collate_fn=list))
    assert repr(sorted(found, key=lambda row: row["id"])) == repr(list(source))


def test_a_short_epoch_frees_its_stored_rows(tmp_path):
    loader = loader_over(shuffled(source_of(tmp_path, [3000] * 2, 3000)), 16)
    others = set(spill._sizes)
    files = set()
    for epoch in (1, 2, 3):
        loader.set_epoch(epoch)
        batches = iter(loader)
        next(batches)
        assert all(file.closed for file in files)
        files = set(spill._sizes) - others
        assert len(files) == 2
        del batches


@pytest.mark.parametrize("epoch", [0, 1])
def test_uneven_groups_resume_and_change_lanes(epoch, tmp_path):
    source = shuffled(source_of(tmp_path, [50, 9, 20], 20).map(dict, batched=True, batch_size=3))

    def make(lanes=4):
        return in_epoch(epoch, source, 8, dataset={"on_change": "continue"}, lanes=lanes)

    data.assert_resumes_at_every_step(make)
    for steps in range(1, 9):
        first = flat(ids(islice(make(), steps)))
        rest = flat(ids(resumed(make(3), advanced(make(), steps).state_dict())))
        assert sorted(first + rest) == list(range(79))


@pytest.mark.parametrize("steps", [1, 4])
def test_a_head_that_a_change_of_lanes_has_shortened_is_read_from_its_file(steps, tmp_path, monkeypatch):
    # The first buffer contains a whole tail and part of its head, so the resume reads that piece from its start.
    source = source_of(tmp_path, [100] * 2, 40).shuffle(seed=0, buffer_size=70)

    def make(lanes):
        return in_epoch(1, source, dataset={"on_change": "continue"}, lanes=lanes)

    first = flat(ids(islice(make(1), steps)))
    state = advanced(make(1), steps).state_dict()
    drained = []
    drain = spill.Spill.drain
    monkeypatch.setattr(spill.Spill, "drain", lambda own: drained.append(own) or drain(own))
    rest = flat(ids(resumed(make(2), state)))
    assert sorted(first + rest) == list(range(200))
    assert not drained


def test_the_estimate_counts_the_uneven_lanes(tmp_path):
    loader = loader_over(source_of(tmp_path, [33] * 5, 100), 8, lanes=4)
    assert loader.estimate()["exact"]
    assert loader.estimate()["steps"] == len(list(loader))


def test_mixtures_and_plain_loaders_keep_even_lanes(tmp_path):
    source = source_of(tmp_path, [40] * 5, 40)
    loader = loader_over(mix({"a": source, "b": source}), 10, lanes=4)
    assert [[lane["rows"] for lane in loader.progress()["lanes"]] for _ in loader][-1] == [100] * 4
    ranks = [DataLoader(ResumableDataset(source, rank=rank, world_size=4), 10) for rank in range(4)]
    assert [len(list(rank)) for rank in ranks] == [5] * 4
