"""Parquet files are split and rotated between their row groups."""

from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import DataLoader

from resumable import ResumableDataset, mix
from resumable.sources.huggingface.parquet import ParquetShard
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore")


def source_of(folder, sizes, group_rows):
    return data.stream("parquet", data.write_parquet(folder, sizes, row_group_size=group_rows))


def shuffled(source):
    return source.shuffle(seed=0, buffer_size=20)


@pytest.mark.parametrize("stage", [shuffled, lambda source: source, lambda source: shuffled(source.skip(7))])
@pytest.mark.parametrize(
    ("files", "groups", "lanes"), [(4, 1, 4), (5, 1, 4), (1, 4, 4), (3, 5, 2), (20, 1, 4), (2, 1, 1)]
)
def test_each_group_is_decoded_once_in_every_epoch(files, groups, lanes, stage, tmp_path, monkeypatch):
    decoded = Counter()
    tables = ParquetShard._tables
    monkeypatch.setattr(
        ParquetShard, "_tables", lambda own, group: decoded.update([(own.name, group)]) or tables(own, group)
    )
    source = stage(source_of(tmp_path, [30 * groups] * files, 30))
    loader = loader_over(source, lanes=lanes)
    for _ in range(3):
        decoded.clear()
        assert sorted(flat(ids(loader))) == sorted(row["id"] for row in source)
        assert list(decoded.values()) == [1] * files * groups


@pytest.mark.parametrize("lanes", [1, 4])
def test_short_epochs_reach_all_over_files_of_one_group(lanes, tmp_path):
    loader = loader_over(shuffled(source_of(tmp_path, [250] * 4, 250)), 16, lanes=lanes)
    reached = set()
    for epoch in range(60):
        loader.set_epoch(epoch)
        reached.update(flat(ids(islice(loader, 8))))
    assert reached == set(range(1000))


@pytest.mark.parametrize("epoch", [0, 1])
def test_uneven_groups_resume_and_change_lanes(epoch, tmp_path):
    source = shuffled(source_of(tmp_path, [50, 9, 20], 20).map(dict, batched=True, batch_size=3))

    def make(lanes=4):
        loader = loader_over(source, 8, {"on_change": "continue"}, lanes=lanes)
        loader.set_epoch(epoch)
        return loader

    data.assert_resumes_at_every_step(make)
    for steps in range(1, 9):
        first = flat(ids(islice(make(), steps)))
        rest = flat(ids(resumed(make(3), advanced(make(), steps).state_dict())))
        assert sorted(first + rest) == list(range(79))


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
