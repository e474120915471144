"""Epochs that end before a shuffled source does must still reach all of it."""

import gzip
from itertools import islice

import datasets
import pytest
from torch.utils.data import DataLoader

from resumable import ResumableDataset, mix
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore:There are fewer shards")


def compressed(folder, sizes):
    files = data.write_jsonl(folder, sizes)
    for file in files:
        file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
    return data.stream("json", [file.with_suffix(".jsonl.gz") for file in files])


KINDS = {
    "parquet": data.parquet,
    "jsonl": data.jsonl,
    "table": lambda _, sizes: data.numbers(sum(sizes), len(sizes)),
    "compressed": compressed,
    "generator": lambda _, sizes: data.generated(sizes),
}


def source_of(kind, folder, sizes=(500,) * 4, buffer=100):
    return KINDS[kind](folder, list(sizes)).shuffle(seed=0, buffer_size=buffer)


def fresh_samples(rows, drawn, epochs):
    return rows * (1 - (1 - drawn / rows) ** epochs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_member_that_is_given_in_part_is_reached_all_over(kind, tmp_path):
    sources = {"small": data.numbers(800, first=10_000), "large": source_of(kind, tmp_path)}
    loader = loader_over(mix(sources, {"small": 4, "large": 1}), 250)
    reached = {number for _ in range(20) for number in flat(ids(loader)) if number < 10_000}
    assert len(reached) >= fresh_samples(2000, 200, 20)


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize(("sizes", "lanes"), [((250,) * 4, 1), ((1000,), 2), ((25,) * 40, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_short_epochs_reach_about_as_many_rows_as_fresh_samples(kind, sizes, lanes, tmp_path):
    loader, reached = loader_over(source_of(kind, tmp_path, sizes, 20), 16, lanes=lanes), set()
    for epoch in range(20):
        loader.set_epoch(epoch)
        reached.update(flat(ids(islice(loader, 4))))
    assert len(reached) >= 0.9 * fresh_samples(1000, 64, 20)


def test_a_plain_loader_reaches_them_too(tmp_path):
    dataset, reached = ResumableDataset(source_of("parquet", tmp_path)), set()
    for epoch in range(20):
        dataset.set_epoch(epoch)
        reached.update(flat(ids(islice(DataLoader(dataset, 100), 2))))
    assert len(reached) >= fresh_samples(2000, 200, 20)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_later_epoch_gives_every_row_once_and_resumes_and_changes(kind, lanes, tmp_path):
    source = source_of(kind, tmp_path, (70, 41), 10).map(dict)
    loader = advanced(loader_over(source, 8, lanes=lanes), 5)
    loader.set_epoch(1)
    start = loader.state_dict()
    data.assert_resumes_at_every_step(lambda: resumed(loader_over(source, 8), start))
    for cut in (0, 2, 7, 12):
        loader = resumed(loader_over(source, 8), start)
        given = flat(ids(islice(loader, cut)))
        for others, steps in (lanes + 1, 1), (lanes, None):
            changed = loader_over(source, 8, {"on_change": "continue"}, lanes=others)
            loader = resumed(changed, loader.state_dict())
            given += flat(ids(islice(loader, steps)))
        assert sorted(given) == list(range(111))


def test_a_generator_passes_the_rows_of_earlier_epochs_once():
    made = []

    def rows():
        for number in range(10**9):
            made.append(number)
            yield {"id": number}

    source = datasets.IterableDataset.from_generator(rows).shuffle(seed=0, buffer_size=10)
    loader = loader_over(source, 50, {"verify": False})
    for epoch in range(3):
        loader.set_epoch(epoch)
        made.clear()
        assert min(flat(ids(islice(loader, 6)))) == 300 * epoch
        assert made.count(100) == 1
    made.clear()
    next(iter(resumed(loader_over(source, 50, {"verify": False}), loader.state_dict())))
    assert made.count(100) == 1
