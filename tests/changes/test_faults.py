"""Changes that once lost or repeated rows."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from resumable import ResumableError, ResumableWarning, mix, open_tokens, pack
from tests.support import data
from tests.support.data import flat, loader_over, resumed

CONTINUE = {"on_change": "continue"}
pytestmark = pytest.mark.filterwarnings("error::resumable.ResumableWarning")


def through(*stretches):
    """Each stretch is a loader, and its number of batches. Each goes on from the one before."""
    state, given = None, []
    for loader, count in stretches:
        given += flat(islice(resumed(loader, state) if state else loader, count))
        state = loader.state_dict()
    return given


def over(source, batch_size, verify=True, **options):
    return loader_over(source, batch_size, {**CONTINUE, "verify": verify}, collate_fn=list, **options)


def documents(count, first=0):
    return [{"input_ids": [number]} for number in range(first, first + count)]


@pytest.mark.parametrize("by", [None, "input_ids"])
def test_an_inner_mixture_that_drew_too_much_loses_no_row(by):
    def recipe(weight):
        return mix({"in": mix({"a": documents(10)}, by=by), "c": documents(1, 100)}, {"in": 3, "c": weight})

    given = through((over(recipe(0), 1), 1), (over(recipe(3), 8), 1), (over(recipe(0), 8), None))
    assert sorted(row["input_ids"][0] for row in given) == [*range(10), 100]


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("files", [["01", "0", "01"], ["012", "0", "02", "0", "0123"], ["012", "01", "0", "12", "012"]])
def test_token_files_that_return_go_on_where_they_were(files, lanes, tmp_path):
    for number in range(4):
        np.arange(100 * number, 100 * number + 100).tofile(tmp_path / f"{number}.bin")
    sources = [
        open_tokens([tmp_path / f"{name}.bin" for name in names], 1, dtype="int64", shuffle=True) for names in files
    ]
    counts = [*[1, 5, 1, 1][: len(files) - 1], None]
    given = through(*((over(source, 10, lanes=lanes), count) for source, count in zip(sources, counts, strict=True)))
    assert sorted(int(row["input_ids"]) for row in given) == list(range(100 * len(files[-1])))


@pytest.mark.parametrize("returns", [False, True])
def test_a_window_starts_again_only_at_the_change_that_removes_its_file(returns, tmp_path):
    def recipe(names, weight):
        web = data.stream("parquet", names).shuffle(seed=0, buffer_size=60)
        return over(
            mix({"web": web, "code": data.numbers(9000, first=1000)}, {"web": weight, "code": 1}), 4, verify=False
        )

    files = data.write_parquet(tmp_path, [100] * 3)
    stretches = [(recipe(files, 1), 3), *((recipe(files[:2], weight), 2) for weight in (1, 2, 3, 4))]
    with pytest.warns(ResumableWarning, match="up to 6 rows come twice") as caught:
        counts = Counter(row["id"] for row in through(*stretches, (recipe(files if returns else files[:2], 5), None)))
    assert len([each for each in caught if "twice" in str(each.message)]) == 1
    assert set(range(300 if returns else 200)) <= set(counts)
    assert max(counts.values()) == 2
    assert counts.total() - len(counts) <= 6


def test_an_extended_inner_mixture_is_no_resume():
    inner = mix({"a": documents(1), "b": documents(3, 10)})
    given = flat(over(mix({"in": inner, "c": documents(2, 20)}, by="input_ids"), 1, lanes=2))
    assert len(given) == len({row["input_ids"][0] for row in given}) >= 2


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_source_of_empty_documents_does_not_hold_up_the_epoch(lanes):
    sources = {"empty": [{"input_ids": []}] * 5, "web": documents(40, 1)}
    given = flat(over(pack(mix(sources, by="input_ids", until="all"), 4), 2, lanes=lanes))
    assert {int(token) for row in given for token in row["input_ids"]} >= set(range(1, 41))


@pytest.mark.parametrize("method", ["split", "fit"])
def test_a_packed_column_has_one_type_at_any_batch_size(method):
    rows = [{"input_ids": [1, 2], "weight": [1, 1] if number < 20 else [0.5, 0.5]} for number in range(40)]
    for batch_size in (1, 64):
        assert {batch["weight"].dtype for batch in loader_over(pack(rows, 4, method=method), batch_size)} == {
            torch.float32
        }
    with pytest.raises(ResumableError, match="'weight' is packed as int64"):
        list(loader_over(pack(rows[:20] * 9 + rows, 4, method=method)))
