from collections import Counter

import pytest

from resumable import ResumableDataset, ResumableError, StateMismatchError, mix
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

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


@pytest.mark.parametrize("until", ["first", "all"])
def test_every_cut_resumes(until, tmp_path):
    sources = {**SOURCES, "nested": mix({"a": data.jsonl(tmp_path, [9, 8], 2000), "b": data.table(20, 3000)})}
    mixture = mix(sources, {"web": 0.6, "code": 0.15, "nested": 0.25}, until)
    data.assert_resumes_at_every_step(lambda: loader_over(mixture, 5, lanes=2))
    one_by_one = [row["id"] for row in ResumableDataset(mixture)]
    assert flat(ids(loader_over(mixture, 7))) == one_by_one


def test_positions_are_kept_by_name():
    loader = advanced(loader_over(mix(SOURCES, WEIGHTS)), 5)
    assert loader.progress()["sources"] == {"web": {"rows": 15, "share": 0.75}, "code": {"rows": 5, "share": 0.25}}
    reordered = loader_over(mix({"code": CODE, "web": WEB}, {"code": 0.25, "web": 0.75}))
    assert ids(resumed(reordered, loader.state_dict())) == ids(loader)


def test_other_weights_and_sources_are_refused():
    state = advanced(loader_over(mix(SOURCES, WEIGHTS)), 5).state_dict()
    with pytest.raises(StateMismatchError, match="weights is"):
        resumed(loader_over(mix(SOURCES, {"web": 2, "code": 1})), state)
    with pytest.raises(StateMismatchError, match="source of code"):
        resumed(loader_over(mix({"web": WEB, "code": WEB}, WEIGHTS)), state)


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
