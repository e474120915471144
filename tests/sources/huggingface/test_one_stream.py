"""Pipelines that run as one stream, beneath a later shuffle."""

import datasets
import pytest

from resumable import ResumableError
from tests.support import data
from tests.support.data import advanced, flat, loader_over, resumed
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Because of")


def scored(source):
    return source.add_column("score", list(range(60)))


def halves(folder):
    return [data.jsonl(folder / name, [15, 15], first) for name, first in (("a", 0), ("b", 30))]


PIPELINES = {
    "add_column": lambda folder: scored(data.jsonl(folder, [15] * 4)),
    "after a filter": lambda folder: scored(data.parquet(folder, [15] * 4).filter(lambda _: True)),
    "after a concatenation": lambda folder: scored(datasets.concatenate_datasets(halves(folder))),
    "between shuffles": lambda folder: scored(data.jsonl(folder, [15] * 4)).shuffle(buffer_size=3).map(dict),
    "one batch": lambda folder: data.jsonl(folder, [15] * 4).map(
        lambda batch: {"score": list(range(60))}, batched=True, batch_size=None
    ),
    "columns": lambda folder: datasets.concatenate_datasets(
        [data.jsonl(folder, [15] * 4), data.numbers(60).select_columns("id").rename_column("id", "score")], axis=1
    ),
}


def pairs(batches):
    return [pair for batch in batches for pair in zip(batch["id"].tolist(), batch["score"].tolist(), strict=True)]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("name", PIPELINES)
def test_each_row_comes_once_with_its_own_value_across_a_resume(name, seed, tmp_path):
    def make():
        return loader_over(PIPELINES[name](tmp_path).shuffle(seed=seed, buffer_size=5), lanes=2)

    whole = pairs(make())
    assert sorted(whole) == [(number, number) for number in range(60)]
    assert pairs(resumed(make(), advanced(make(), 6).state_dict())) == whole[24:]


def test_two_ranks_agree_without_a_seed(tmp_path):
    source = PIPELINES["add_column"](tmp_path)
    given = run_ranks(2, lambda _: pairs(loader_over(source.shuffle(buffer_size=5), 5)))
    assert sorted(flat(given)) == [(number, number) for number in range(60)]


def test_a_seeded_shuffle_inside_keeps_its_rows_under_one_without_a_seed(tmp_path):
    numbered = scored(data.jsonl(tmp_path, [15] * 4).shuffle(seed=0, buffer_size=9))
    expected = sorted((row["id"], row["score"]) for row in numbered)
    assert sorted(pairs(loader_over(numbered.shuffle(buffer_size=5)))) == expected


def test_a_column_that_a_shuffled_concatenation_would_misplace_is_right_or_refused(tmp_path):
    members = [scored(data.jsonl(tmp_path / name, [15] * 4)) for name in "ab"]
    source = datasets.concatenate_datasets(members).shuffle(seed=0, buffer_size=5)
    if hasattr(source, "_shuffling"):  # before version 5, a shuffle leaves the members whole
        assert all(number == score for number, score in pairs(loader_over(source)))
        return
    with pytest.raises(ResumableError, match="Add the column after"):
        loader_over(source)
