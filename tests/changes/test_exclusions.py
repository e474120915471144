import json
from collections import Counter
from itertools import islice

import pytest

from resumable import Origin, ResumableDataset, ResumableError, ResumableWarning, StateMismatchError, mix, pack
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore:.*lanes")


@pytest.mark.parametrize("write", [data.parquet, data.jsonl])
@pytest.mark.parametrize(("lanes", "later_lanes"), [(1, 1), (1, 5), (5, 1)])
def test_the_rows_that_origins_named_are_left_out_in_every_epoch(write, lanes, later_lanes, tmp_path):
    def source():
        other = data.numbers(20, first=500).map(lambda batch: batch, batched=True, batch_size=1)
        return mix(
            {"a": write(tmp_path, [60, 9]).shuffle(seed=0, buffer_size=9), "b": other}, until="all", max_passes=1
        )

    loader = loader_over(source(), lanes=lanes)
    (unwanted,), origins = ids(islice(loader, 3, 4)), loader.origins()
    loader = loader_over(source(), dataset={"exclude": origins}, lanes=later_lanes)
    expected = sorted({*range(69), *range(500, 520)} - set(unwanted))
    assert [sorted(flat(ids(loader))) for _ in range(2)] == [expected] * 2


def test_an_origin_without_a_row_names_its_shard(tmp_path):
    loader = loader_over(data.parquet(tmp_path, [9, 9]), dataset={"exclude": [Origin(None, "part-000.parquet")]})
    assert flat(ids(loader)) == list(range(9, 18))


@pytest.mark.slow
def test_a_million_are_not_in_the_state():
    origins = [Origin(None, "dataset", row) for row in range(0, 2_000_000, 2)]
    loader = loader_over(range(2_000_000), dataset={"exclude": origins})
    assert next(iter(loader)).tolist() == [1, 3, 5, 7]
    assert len(json.dumps(loader.state_dict())) < 3000


@pytest.mark.parametrize("method", ["split", "fit"])
def test_a_longer_list_applies_from_the_next_row_under_a_packer(method):
    documents = [{"input_ids": [1 + number] * (1 + number % 7)} for number in range(3000)]

    def make(rows, on_change="continue"):
        options = {"exclude": [Origin(None, "dataset", row) for row in rows], "on_change": on_change}
        return loader_over(pack(documents, 16, method=method), dataset={**options, "shuffle_buffer": 50}, lanes=2)

    def tokens(batches):
        return Counter(token - 1 for batch in batches for token in batch["input_ids"].flatten().tolist() if token)

    loader = make(range(0, 3000, 10))
    before, state = tokens(islice(loader, 30)), loader.state_dict()
    after = tokens(resumed(make(range(0, 3000, 5)), state))
    assert not [number for number in after if not number % 5]
    assert {n: count for n, count in (before + after).items() if n % 5} == {n: 1 + n % 7 for n in range(3000) if n % 5}
    with pytest.raises(StateMismatchError, match="exclude"):
        resumed(make(range(0, 3000, 5), "refuse"), state)


def test_a_list_that_names_nothing_is_reported():
    with pytest.warns(ResumableWarning, match="does not read, such as 'other'"):
        advanced(loader_over(range(9), dataset={"exclude": [Origin(None, "other", 1)]}), 1)
    with pytest.raises(ResumableError, match="takes Origins"):
        loader_over(range(9), dataset={"exclude": [3]})


def test_a_dataset_that_is_iterated_directly_takes_a_longer_list(tmp_path):
    source = data.parquet(tmp_path, [100]).shuffle(seed=0, buffer_size=30)
    loader = loader_over(source, 1)
    rows = [(batch["id"].item(), loader.origins()[0][0]) for batch in loader]

    def without(*places):
        return ResumableDataset(source, exclude=[rows[place][1] for place in places], on_change="continue")

    first, second = without(2, 5), without(2, 5, 40)
    given = [row["id"] for row in islice(first, 10)]
    second.load_state_dict(first.state_dict())
    given += [row["id"] for row in second]
    assert sorted(given) == sorted(number for place, (number, _) in enumerate(rows) if place not in (2, 5, 40))


def test_exclusions_follow_a_shard_that_other_folders_rename(tmp_path):
    first, second = data.write_jsonl(tmp_path / "a", [20, 20]), data.write_jsonl(tmp_path / "b", [5, 5, 5], 40)

    def given(files, shard):
        return flat(ids(loader_over(data.stream("json", files), dataset={"exclude": [Origin(None, shard, 3)]})))

    without = [number for number in range(40) if number != 23]
    assert given(first, "part-001.jsonl") == given(first, "a/part-001.jsonl") == without
    assert given([*first, second[2]], "part-001.jsonl") == [*without, *range(50, 55)]
    with pytest.raises(ResumableError, match=r"a/part-001\.jsonl.* or .*b/part-001\.jsonl"):
        given(first + second, "part-001.jsonl")


def test_a_batched_map_that_joins_rows_leaves_out_only_the_excluded_one():
    def joined(batch):
        return {"tokens": [flat(batch["tokens"][start : start + 3]) for start in range(0, len(batch["id"]), 3)]}

    source = data.numbers(40, 1).map(lambda row: {"tokens": [row["id"]]})
    source = source.map(joined, batched=True, batch_size=10, remove_columns=["id", "text"])
    rows = ResumableDataset(source, exclude=[Origin(None, "part 0", 14)])
    assert flat(row["tokens"] for row in rows) == [number for number in range(40) if number != 14]
