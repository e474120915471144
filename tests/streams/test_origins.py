import datasets
import pytest

from resumable import Origin, ResumableError, batch_by_length, mix, pack
from tests.support import data
from tests.support.data import flat, loader_over
from tests.support.ranks import run_ranks

SIZES = [40, 60]
pytestmark = pytest.mark.filterwarnings("ignore")


def origin_of(number, source=None):
    shard = number >= SIZES[0]
    return Origin(source, f"part-{shard:03}.parquet", number - shard * SIZES[0])


def backwards(batch):
    return {name: values[::-1] for name, values in batch.items()}


def traced(loader):
    return [(row, origins) for batch in loader for row, origins in zip(batch, loader.origins(), strict=True)]


EXACT = {
    "plain": lambda s: s,
    "filter and map": lambda s: s.filter(lambda row: row["id"] % 3).map(lambda row: {"x": 1}),
    "reordering map": lambda s: s.map(backwards, batched=True, batch_size=7),
    "batched filter": lambda s: s.filter(lambda batch: [n % 2 for n in batch["id"]], batched=True, batch_size=7),
    "more rows": lambda s: s.map(
        lambda b: {name: 2 * values for name, values in b.items()}, batched=True, batch_size=7
    ),
}


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("name", EXACT)
def test_each_row_names_its_raw_row(name, before, tmp_path):
    source = data.parquet(tmp_path, SIZES)
    source = (
        EXACT[name](source).shuffle(seed=0, buffer_size=9)
        if before
        else EXACT[name](source.shuffle(seed=0, buffer_size=9))
    )
    rows = traced(loader_over(source, lanes=3, collate_fn=list))
    assert [origins for _, origins in rows] == [(origin_of(row["id"]),) for row, _ in rows] != []


@pytest.mark.parametrize("snapshot", ["positions", "rows"])
@pytest.mark.parametrize("before", [False, True])
def test_a_stage_that_hides_its_rows_gives_all_the_candidates(before, snapshot, tmp_path):
    def hide(source):
        columns = ["id", "text", "tokens"]
        return source.map(lambda batch: {"was": batch["id"][::-1]}, batched=True, batch_size=5, remove_columns=columns)

    source = data.parquet(tmp_path, SIZES)
    source = hide(source).shuffle(seed=0, buffer_size=9) if before else hide(source.shuffle(seed=0, buffer_size=9))
    for row, origins in traced(loader_over(source, dataset={"snapshot": snapshot}, collate_fn=list)):
        assert origin_of(row["was"]) in origins
        assert len(origins) == 5


def test_an_error_after_a_reordering_map_names_the_right_row(tmp_path):
    source = data.parquet(tmp_path, SIZES).map(backwards, batched=True).map(lambda row: {"x": 1 / (row["id"] - 43)})
    with pytest.raises(ZeroDivisionError, match=r"row 3 of shard 'part-001\.parquet'"):
        list(loader_over(source))


def test_sources_in_memory_are_told_apart():
    halves = datasets.concatenate_datasets([data.numbers(1, 1, first=10), data.numbers(1, 1, first=11)])
    loader = loader_over(mix({"a": data.table(2), "b": data.table(2, 5), "c": halves}), 6)
    with pytest.raises(ResumableError, match="no batch yet"):
        loader.origins()
    next(iter(loader))
    assert flat(loader.origins()) == [
        *(Origin(*each) for each in (("a", "dataset", 0), ("b", "dataset", 0), ("c", "part 0", 0))),
        *(Origin(*each) for each in (("a", "dataset", 1), ("b", "dataset", 1), ("c", "part 0 (2)", 0))),
    ]


@pytest.mark.parametrize("method", ["split", "fit"])
def test_a_packed_row_names_its_documents(method, tmp_path):
    source = data.parquet(tmp_path, SIZES).map(lambda row: {"input_ids": [row["id"] + 1] * (1 + row["id"] % 7)})
    packed = pack(mix({"web": source.remove_columns("tokens").shuffle(seed=0)}), 6, method=method)
    for row, origins in traced(loader_over(packed, collate_fn=list, num_workers=1)):
        assert origins == tuple(origin_of(each - 1, "web") for each in dict.fromkeys(row["input_ids"].tolist()) if each)


def test_a_batch_by_length_names_each_of_its_rows(tmp_path):
    rows = traced(
        loader_over(batch_by_length(data.parquet(tmp_path, SIZES), 20, column="tokens"), None, collate_fn=list)
    )
    assert [origins for _, origins in rows] == [(origin_of(row["id"]),) for row, _ in rows]
    assert len(rows) == 100


def test_origins_follow_a_batch_to_another_rank_and_leave_out_skipped_rows(tmp_path):
    source = data.parquet(tmp_path, SIZES).map(lambda row: {"x": 1 / (row["id"] % 30)})
    rows = flat(run_ranks(2, lambda _: traced(loader_over(source, 5, {"max_bad_rows": 4}, lanes=3, collate_fn=list))))
    assert [origins for _, origins in rows] == [(origin_of(row["id"]),) for row, _ in rows]
    assert len({row["id"] for row, _ in rows}) == 96
