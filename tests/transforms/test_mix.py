from collections import Counter

import pytest
from datasets import interleave_datasets
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, ResumableError, StateMismatchError, mix
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed
from tests.support.ranks import run_ranks

WEB = data.numbers(120).shuffle(seed=0, buffer_size=10)
CODE = data.numbers(18, first=1000).shuffle(seed=1, buffer_size=5)
SOURCES, WEIGHTS = {"web": WEB, "code": CODE}, {"web": 3, "code": 1}


def test_proportions_hold_at_every_row_until_the_first_source_ends():
    rows = flat(ids(loader_over(mix(SOURCES, WEIGHTS))))
    for count in range(len(rows)):
        assert abs(sum(row >= 1000 for row in rows[:count]) - count / 4) < 1
    assert len(rows) == len(set(rows)) == pytest.approx(72, abs=3)
    assert set(range(1000, 1018)) <= set(rows)


@pytest.mark.parametrize("lanes", [1, 3])
def test_until_all_starts_sources_again_in_a_new_order(lanes):
    rows = flat(ids(loader_over(mix(SOURCES, WEIGHTS, until="all"), lanes=lanes)))
    code = [row for row in rows if row >= 1000]
    assert sorted(row for row in rows if row < 1000) == list(range(120))
    assert set(Counter(code).values()) == {2, 3}
    assert code[:18] != code[18:36]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("until", ["first", "all"])
def test_every_cut_resumes(until, tmp_path):
    sources = {**SOURCES, "nested": mix({"a": data.jsonl(tmp_path, [9, 8], 2000), "b": data.table(20, 3000)})}
    mixture = mix(sources, {"web": 0.6, "code": 0.15, "nested": 0.25}, until)
    data.assert_resumes_at_every_step(lambda: loader_over(mixture, 5, lanes=2))
    one_by_one = [row["id"] for row in ResumableDataset(mixture)]
    assert flat(ids(loader_over(mixture, 7))) == one_by_one


def test_positions_are_kept_by_name():
    loader = advanced(loader_over(mix(SOURCES, WEIGHTS)), 5)
    assert loader.progress()["sources"] == {
        "web": {"rows": 15, "share": 0.75, "passes": pytest.approx(15 / len(list(WEB)), rel=0.2)},
        "code": {"rows": 5, "share": 0.25, "passes": pytest.approx(5 / len(list(CODE)), rel=0.2)},
    }
    reordered = loader_over(mix({"code": CODE, "web": WEB}, {"code": 0.25, "web": 0.75}))
    assert ids(resumed(reordered, loader.state_dict())) == ids(loader)


def test_other_weights_and_sources_are_refused():
    state = advanced(loader_over(mix(SOURCES, WEIGHTS)), 5).state_dict()
    with pytest.raises(StateMismatchError, match="weights is"):
        resumed(loader_over(mix(SOURCES, {"web": 2, "code": 1})), state)
    with pytest.raises(StateMismatchError, match="source of code"):
        resumed(loader_over(mix({"web": WEB, "code": WEB}, WEIGHTS)), state)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("small", [data.table(2), data.numbers(40).filter(lambda row: row["id"] < 2)])
@pytest.mark.parametrize("until", ["first", "all"])
def test_a_source_may_have_fewer_rows_than_there_are_lanes(small, until):
    mixture = mix({"web": data.numbers(120, first=1000), "small": small}, {"web": 9, "small": 1}, until)
    counts = Counter(flat(ids(loader_over(mixture, lanes=3))))
    assert counts[0] and counts[1]
    assert all(count == 1 for row, count in counts.items() if row >= 1000 or until == "first")
    if until == "all":
        assert (len(counts), counts[0] + counts[1]) == (122, pytest.approx(120 / 9, abs=3))
    data.assert_resumes_at_every_step(lambda: loader_over(mixture, lanes=3))


@pytest.mark.parametrize(
    "arguments",
    [
        ([WEB],),
        ({},),
        (SOURCES, {"web": 1}),
        (SOURCES, {"web": 1, "code": -1}),
        (SOURCES, {"web": 0, "code": 0}),
        (SOURCES, WEIGHTS, "last"),
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(ResumableError, match=r"must|needs"):
        mix(*arguments)


def uneven_pair(folder, write, first, second):
    return [write(folder / name, sizes, start) for name, sizes, start in (("a", first, 0), ("b", second, 10_000))]


@pytest.mark.quick_cases(2)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", ["interleave", "shuffled", "mix", "nested"])
@pytest.mark.parametrize(
    ("write", "first", "second"), [(data.jsonl, [100, 1], [1, 100]), (data.parquet, [60, 6] * 4, [6, 60] * 4)]
)
def test_the_epoch_ends_only_when_a_source_is_whole(write, first, second, shape, tmp_path, monkeypatch):
    monkeypatch.setattr("resumable.order.assignment.MOST_UNEVEN", 9)  # as where the files' sizes are unknown
    a, b = uneven_pair(tmp_path, write, first, second)
    source = {
        "interleave": interleave_datasets([a, b]),
        "shuffled": interleave_datasets([a, b]).shuffle(seed=0, buffer_size=8).map(lambda row: row),
        "mix": mix({"a": a, "b": b}),
        "nested": mix({"both": mix({"a": a, "b": b}), "c": data.numbers(2000, first=50_000)}, {"both": 9, "c": 1}),
    }[shape]
    batches = ids(loader_over(source, 7, lanes=2))
    rows = flat(batches)
    counts = [sum(start <= row < start + 10_000 for row in rows) for start in (0, 10_000)]
    assert len(rows) == len(set(rows))
    assert max(counts) == sum(first)
    assert min(counts) > 0.8 * sum(first)
    data.assert_resumes_at_every_step(lambda: loader_over(source, 21, lanes=2))
    if shape == "interleave":
        by_rank = run_ranks(2, lambda _: ids(loader_over(source, 7, num_workers=1, last_step="uneven")))
        assert sorted(flat(by_rank)) == sorted(batches)


def test_a_plain_loader_warns_that_its_lanes_end_alone(tmp_path):
    source = interleave_datasets(uneven_pair(tmp_path, data.jsonl, [9, 1], [1, 9]))
    with pytest.warns(UserWarning, match="ends in each lane"):
        next(iter(StatefulDataLoader(ResumableDataset(source, rank=0, world_size=2))))


def test_an_empty_shard_of_an_interleave_has_no_rows():
    source = interleave_datasets([data.generated([4, 4]), data.generated([4, 4])])
    source.info.features = None  # with them, `datasets` itself cannot make the shard
    empty = source.shard(3, 2)
    assert list(loader_over(empty, dataset={"shuffle_buffer": 4})) == list(loader_over(empty)) == []
