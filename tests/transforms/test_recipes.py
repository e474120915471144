"""Shares over the whole job, schedules and caps."""

import logging
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resumable import ResumableError, Schedule, mix, pack
from resumable.order.shares import ShareTree
from tests.support import data
from tests.support.data import assert_resumes_at_every_step, flat, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore")
CONTINUE = {"on_change": "continue"}


class Documents:
    """Each is `length` times one token."""

    def __init__(self, token, length, count=1_000_000):
        self._row, self._count = {"input_ids": np.full(length, token)}, count

    def __len__(self):
        return self._count

    def __getitem__(self, _):
        return self._row


def letters(name, count=9000):
    return [name] * count


def as_lists(source, batch_size=4, **options):
    return loader_over(source, batch_size, CONTINUE, collate_fn=list, **options)


def through(loaders, batches):
    """So many batches of each loader, which goes on from the one before."""
    state, given = None, []
    for loader in loaders:
        given += islice(resumed(loader, state) if state else loader, batches)
        state = loader.state_dict()
    return given


def worst_window(amounts, expected):
    """The largest error of any run of consecutive steps."""
    return np.ptp(np.cumsum([0, *(np.array(amounts) - expected)]))


@given(st.lists(st.integers(1, 200), min_size=2, max_size=8), st.integers(1, 40))
def test_the_lanes_together_keep_each_share(weights, lanes):
    trees = [ShareTree(len(weights), lane, lanes, (0,)) for lane in range(lanes)]
    counts = np.zeros(len(weights))
    for tree in trees:
        tree.start(weights, [0] * len(weights), [0] * len(weights))
    for step in range(1, 30):
        for tree in trees:
            counts[source := tree.next_source] += 1
            tree.update(source, 1, 1)
        assert np.abs(counts - np.array(weights) / sum(weights) * step * lanes).max() <= 8


def test_rows_keep_their_shares_in_every_window_on_256_lanes():
    weights = {"a": 90, "b": 9, "c": 1}
    rows = flat(
        islice(as_lists(mix({name: letters(name, 20_000) for name in weights}, weights), 1, lanes=256), 256 * 30)
    )
    for name, weight in weights.items():
        assert worst_window([step.count(name) for step in np.reshape(rows, (30, 256)).tolist()], 2.56 * weight) <= 6


def books_in(batches, lanes):
    return [int((batch["input_ids"] == 2).sum()) for batch in batches][: len(batches) // lanes * lanes]


def packed_books(weight=1, lanes=16):
    source = mix({"web": Documents(1, 6), "books": Documents(2, 600)}, {"web": 99, "books": weight}, by="input_ids")
    return loader_over(pack(source, 40), 8, CONTINUE, lanes=lanes)


@pytest.mark.slow
def test_long_rare_documents_keep_their_share_from_the_first_step_on_256_lanes():
    books = np.reshape(books_in(list(islice(packed_books(lanes=256), 256 * 12)), 256), (12, 256)).sum(1)
    assert worst_window(books, 256 * 320 / 100) <= 3 * 600


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "lanes"])
def test_changes_do_not_start_the_shares_again(change):
    changes = [{"weight": 1 + n % 2 / 1000} if change == "weights" else {"lanes": 16 - n % 2 * 4} for n in range(12)]
    books = books_in(through((packed_books(**each) for each in changes), 192), 1)
    assert worst_window(books, 3.2) <= 4 * 600
    assert sum(books) > 3000


STEPPING = Schedule({0: {"a": 1}, 400: {"a": 1, "b": 3}, 1200: {"b": 1}})


def test_a_schedule_counts_over_the_job_its_epochs_and_a_change_of_lanes():
    source = mix({"a": letters("a", 300), "b": letters("b", 300)}, STEPPING, until="first")
    loader = as_lists(source, lanes=4)
    rows = flat(loader) + flat(islice(loader, 60))
    loader = resumed(as_lists(source, lanes=3), loader.state_dict())
    while len(rows) < 1600:
        rows += flat(loader)
    assert set(rows[:380]) == {"a"}
    assert rows[420:1180].count("b") == pytest.approx(570, abs=10)
    assert set(rows[1230:]) == {"b"}


@pytest.mark.parametrize("by", [None, len])
def test_a_schedule_moves_linearly(by):
    schedule = Schedule({0: {"a": 1, "b": 0}, 4000: {"a": 0, "b": 1}}, interpolate=True)
    rows = flat(islice(as_lists(mix({"a": letters("a"), "b": letters("b")}, schedule, by=by), lanes=5), 1000))
    assert [part.count("b") for part in np.reshape(rows, (4, -1)).tolist()] == pytest.approx(
        [125, 375, 625, 875], abs=8
    )


def test_a_schedule_resumes_and_an_edit_is_a_change_of_weights():
    def make(end=100):
        schedule = Schedule({0: {"a": 1}, end: {"b": 1, "a": 1}}, interpolate=True)
        return as_lists(mix({"a": range(90), "b": range(100, 190)}, schedule), lanes=2)

    assert_resumes_at_every_step(make)
    rows = flat(through([make(), edited := make(20)], 10))
    assert len(set(rows)) == 80
    assert sum(row >= 100 for row in rows[40:]) == pytest.approx(20, abs=3)
    assert "weights" in edited.progress()["changes"][0]["changed"]


@pytest.mark.parametrize("points", [{}, {5: {"a": 1}}, {0: {"a": 0}}, {0: {"a": 1}, -1: {"a": 1}}, {0: {"z": 1}}])
def test_a_bad_schedule_is_refused(points):
    with pytest.raises(ResumableError):
        mix({"a": range(3)}, Schedule(points))


@pytest.mark.parametrize("by", [None, lambda row: 1 + row % 3])
@pytest.mark.parametrize("lanes", [1, 5])
def test_a_capped_source_leaves_and_the_others_go_on(by, lanes, caplog):
    caplog.set_level(logging.INFO, "resumable")
    source = mix({"web": range(900), "wiki": range(1000, 1023)}, by=by, max_passes={"wiki": 4})
    counts = Counter(flat(as_lists(source, lanes=lanes)))
    assert counts == dict.fromkeys(range(900), 1) | dict.fromkeys(range(1000, 1023), 4)
    assert caplog.text.count("'wiki' has reached max_passes=4") == 1


def test_one_pass_of_all_gives_every_row_once_on_uneven_shards(tmp_path):
    sources = {
        "a": data.parquet(tmp_path / "a", [50, 1, 9]),
        "b": data.jsonl(tmp_path / "b", [3, 80], 100),
        "c": data.numbers(5, 1, 200),
    }
    loader = loader_over(mix(sources, {"a": 1, "b": 1, "c": 7}, until="all", max_passes=1), lanes=4)
    assert sorted(flat(data.ids(loader))) == [*range(60), *range(100, 183), *range(200, 205)]


def test_a_capped_source_keeps_the_rows_that_were_drawn_past_the_mixtures_end():
    def make(**weights):
        return as_lists(mix({"a": range(20), "b": range(100, 125)}, weights, max_passes={"b": 1}), 64)

    assert sorted(flat(through([make(a=1, b=1), make(a=0, b=1)], 1))) == [*range(20), *range(100, 125)]


def test_a_lone_source_becomes_a_member(tmp_path):
    web, code = data.parquet(tmp_path / "web", [40, 30]), data.parquet(tmp_path / "code", [50], 100)
    options = {"dataset": {**CONTINUE, "shuffle_buffer": 9}, "lanes": 2}
    first = loader_over(web, **options)
    given = data.ids(islice(first, 7))
    grown = loader_over(mix({"code": code, "web": web}, until="all", max_passes=1), **options)
    assert sorted(flat(given + data.ids(resumed(grown, first.state_dict())))) == [*range(70), *range(100, 150)]
