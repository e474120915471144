"""`skip` after a shuffle or a filter is read like any source, and stays the complement of `take`."""

import warnings
from collections import Counter

import pytest

from resumable import ResumableWarning, StateMismatchError
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

SIZES = [70, 3, 41, 0, 55, 20, 9, 33, 12, 26, 18, 30, 5]
SOURCES = {
    "parquet": lambda folder: data.parquet(folder, [size for size in SIZES if size]),
    "lines": lambda folder: data.jsonl(folder, [size for size in SIZES if size]),
    "one file of lines": lambda folder: data.jsonl(folder, [sum(SIZES)]),
    "table": lambda _: data.numbers(sum(SIZES), 7),
    "generator": lambda _: data.generated(SIZES),
}


def shuffled(source):
    return source.shuffle(seed=3, buffer_size=40)


def most(source):
    return source.filter(lambda row: row["id"] % 5)


def without_key(source):
    """Rows in which no column tells which row of a batch is which."""
    floats = source.map(lambda row: {"id": float(row["id"])}, remove_columns=["text"])
    return floats.filter(lambda batch: [each % 3 > 0 for each in batch["id"]], batched=True, batch_size=16)


BEFORE = {
    "shuffle": shuffled,
    "filter": most,
    "filter, shuffle": lambda source: shuffled(most(source)),
    "shuffle, filter": lambda source: most(shuffled(source)),
    "map, shuffle, map": lambda source: shuffled(source.map(dict)).select_columns("id").map(dict),
    "tensors": lambda source: shuffled(source).with_format("torch"),
    "batched filter": without_key,
    "batched filter, shuffle": lambda source: shuffled(without_key(source)),
    "another skip": lambda source: shuffled(source).skip(11),
}


def numbers_in(rows):
    return sorted(int(row["id"]) for row in rows)


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("kind", SOURCES)
def test_each_epoch_gives_what_the_stock_take_leaves(kind, before, tmp_path):
    whole = BEFORE[before](SOURCES[kind](tmp_path))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Because of", ResumableWarning)
        loader = loader_over(whole.skip(57), lanes=3)
        epochs = [sorted(flat(ids(loader))) for _ in range(2)]
    assert epochs[0] == epochs[1] == numbers_in(whole.skip(57))
    assert sorted(epochs[0] + numbers_in(whole.take(57))) == numbers_in(whole)


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 0}, {"shuffle_buffer": 9, "seed": 8}])
def test_our_own_shuffle_moves_no_row_across_the_split(options, tmp_path):
    source = most(shuffled(SOURCES["lines"](tmp_path))).skip(57)
    assert sorted(flat(ids(loader_over(source, lanes=2, dataset=options)))) == numbers_in(source)
    data.assert_resumes_at_every_step(lambda: loader_over(source, 32, lanes=2, dataset=options))


@pytest.mark.parametrize("before", ["shuffle", "filter", "batched filter"])
def test_a_later_shuffle_moves_no_row_across_the_split(before, tmp_path):
    whole = BEFORE[before](SOURCES["lines"](tmp_path))
    given = flat(ids(loader_over(whole.skip(57).shuffle(seed=9, buffer_size=11), lanes=2)))
    assert sorted(given + numbers_in(whole.take(57))) == numbers_in(whole)


def test_each_row_is_mapped_once_and_a_late_resume_maps_no_more_than_without_the_skip(tmp_path):
    mapped = Counter()
    whole = shuffled(data.parquet(tmp_path, [500] * 8).map(lambda row: mapped.update([row["id"]]) or row))
    list(loader_over(whole.skip(100), 10, lanes=4))
    assert (len(mapped), max(mapped.values())) == (3900, 1)

    def mapped_by_a_resume(source):
        state = advanced(loader_over(source, 10, lanes=4), 300).state_dict()
        mapped.clear()
        next(iter(resumed(loader_over(source, 10, lanes=4), state)))
        return mapped.total()

    assert mapped_by_a_resume(whole.skip(100)) <= 1.1 * mapped_by_a_resume(whole)


def test_lanes_may_change_and_the_split_may_not(tmp_path):
    def make(seed, lanes):
        source = SOURCES["lines"](tmp_path).filter(lambda row: row["id"] % 7 != seed).skip(30)
        return loader_over(source, lanes=lanes, dataset={"on_change": "continue", "shuffle_buffer": 20})

    first = make(0, 2)
    batches = iter(first)
    given = ids(next(batches) for _ in range(9))
    assert sorted(flat(given + ids(resumed(make(0, 3), first.state_dict())))) == sorted(flat(ids(make(0, 1))))
    with pytest.raises(StateMismatchError, match="differs in its rows"):
        resumed(make(1, 2), first.state_dict())


def test_the_estimate_leaves_the_skipped_rows_out(tmp_path):
    assert loader_over(shuffled(data.parquet(tmp_path, [500] * 2)).skip(400), 10).estimate()["steps"] == 60
