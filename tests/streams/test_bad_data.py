import datetime
import itertools
import traceback

import datasets
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed
from tests.support.ranks import run_ranks
from tests.support.servers import flaky_http

BAD = {0, 57, 58, 119}
GOOD = sorted(set(range(120)) - BAD)
pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


def picky(row):
    row["tokens"].append(-1)  # in place, so a second try on the same row would show
    if row["id"] in BAD:
        raise KeyError("no such word")
    return row


def picky_batch(batch):
    return {
        "tokens": [picky({"id": n, "tokens": t})["tokens"] for n, t in zip(batch["id"], batch["tokens"], strict=True)]
    }


def shuffle(source):
    return source.shuffle(seed=0, buffer_size=16)


PIPELINES = {
    "before": lambda s: shuffle(s.map(picky)),
    "after": lambda s: shuffle(s.map(lambda row: row)).map(picky),
    "after a filter": lambda s: shuffle(s.filter(lambda row: row["id"] != 1000)).map(picky),
    "batched": lambda s: shuffle(s.map(picky_batch, batched=True, batch_size=10)),
    "unshuffled": lambda s: s.map(picky_batch, batched=True, batch_size=10),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_error_names_its_row_and_keeps_its_type(name, tmp_path):
    source = PIPELINES[name](data.parquet(tmp_path, [50, 70]).skip(1).take(57))
    with pytest.raises(KeyError, match=r"no such word \(in row 7 of shard .*part-001\.parquet") as caught:
        list(loader_over(source))
    assert "in picky" in "".join(traceback.format_exception(caught.value))
    assert "max_bad_rows" in caught.value.__notes__[0]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("snapshot", ["positions", "rows"])
@pytest.mark.parametrize("name", PIPELINES)
def test_bad_rows_are_skipped_the_same_way_after_a_resume(name, snapshot, tmp_path):
    source = PIPELINES[name](data.parquet(tmp_path, [50, 70]))

    def make(limit=4):
        return loader_over(source, 8, {"max_bad_rows": limit, "snapshot": snapshot}, lanes=2)

    with pytest.warns(UserWarning, match="Skipped bad row") as caught:
        batches = list(make())
    assert sorted(flat(ids(batches))) == GOOD
    assert {len(batch["tokens"]) for batch in batches} == {4}
    assert "4 of at most 4" in str(caught[-1].message)
    assert any("row 69 of shard 'part-001.parquet'" in str(each.message) for each in caught)
    data.assert_resumes_at_every_step(make)
    for loader in (make(), resumed(make(), advanced(make(), 6).state_dict())):
        assert [loader.progress()["skipped_rows"] for _ in loader][-1] == 4
    with pytest.raises(KeyError, match="max_bad_rows=3"):
        list(make(3))


def test_the_limit_is_the_whole_jobs_for_one_epoch():
    source = shuffle(data.numbers(120).map(picky))

    def work(rank):
        loader = loader_over(source, dataset={"max_bad_rows": 4}, last_step="uneven", num_workers=1)
        epochs = flat(ids(loader)) + flat(ids(loader))
        with pytest.raises(KeyError, match="max_bad_rows=3"):
            list(loader_over(source, dataset={"max_bad_rows": 3}))
        return epochs

    assert sorted(flat(run_ranks(2, work))) == sorted(GOOD * 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_image_that_cannot_be_decoded():
    from PIL import Image

    good = datasets.Image().encode_example(Image.new("L", (2, 2)))
    images = [{"bytes": b"junk", "path": None} if number in BAD else good for number in range(120)]
    table = datasets.Dataset.from_dict({"id": range(120), "image": images}).cast_column("image", datasets.Image())
    source = shuffle(table.to_iterable_dataset(2)).with_format("torch")
    with pytest.raises(OSError, match="of shard 'part"):
        list(loader_over(source))
    for make in (
        lambda: loader_over(source, 10, {"max_bad_rows": 4}),
        lambda: StatefulDataLoader(ResumableDataset(source, max_bad_rows=4), 10),
    ):
        assert sorted(flat(ids(make()))) == GOOD
        assert list(map(len, ids(make()))) == [10] * 11 + [6]
        data.assert_resumes_at_every_step(make)


def test_an_unreadable_file_is_named_and_never_skipped(tmp_path):
    files = data.write_jsonl(tmp_path, [5, 5])
    source = data.stream("json", files)
    files[1].write_text('{"id": 5, "text"\n{{')
    with pytest.raises(ValueError, match=r"part-001\.jsonl"):
        list(loader_over(source, dataset={"max_bad_rows": 9}))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "write"), [("parquet", data.write_parquet), ("json", data.write_jsonl)])
def test_a_flaky_server_costs_no_row(kind, write, workers, tmp_path, quick_retries):
    files = write(tmp_path, [60, 40, 50])
    with flaky_http(tmp_path) as server:
        source = shuffle(data.stream(kind, [f"{server.url}/{file.name}" for file in files]))
        expected = ids(loader_over(shuffle(data.stream(kind, files)), lanes=2))
        plan, faults = itertools.cycle(flat([fault, *[None] * 6] for fault in (502, "reset", "short"))), []
        server.fault = lambda: faults.append(next(plan)) or faults[-1]
        loader = loader_over(source, dataset={"max_bad_rows": 5}, lanes=2, num_workers=workers)
        assert [(batch["id"].tolist(), loader.progress()["skipped_rows"]) for batch in loader] == [
            (b, 0) for b in expected
        ]
        assert [len(flat(ids(loader))) for _ in range(6)] == [150] * 6
        assert len(set(faults)) == 4
        server.fault = lambda: 502
        with pytest.raises(Exception, match="while reading shard 'part-00"):
            list(loader_over(source, dataset={"retry_timeout": 0.3}, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([None, 0.5], "Column 'odd' has empty values. Fill them"),
        ([0.5, None], "Column 'odd' has empty values. Fill them"),
        ([[1], [1, 2]], "Column 'odd' has values of a kind, or of unequal lengths"),
        ([datetime.date(2020, 1, 1)] * 2, "Column 'odd' has values of a kind"),
    ],
)
def test_a_column_that_cannot_be_collated_is_named(values, named, workers):
    source = datasets.Dataset.from_dict({"id": [0, 1], "odd": values})
    with pytest.raises((TypeError, RuntimeError), match=named):
        list(loader_over(source, num_workers=workers))
