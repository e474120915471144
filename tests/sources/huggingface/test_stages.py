import asyncio
import inspect
import io
import threading
import warnings

import datasets
import numpy as np
import pyarrow.compute as pc
import pytest
from datasets import Features, Value, concatenate_datasets, interleave_datasets
from datasets import iterable_dataset as hf
from PIL import Image

from resumable import ResumableDataset, ResumableError, ResumableWarning
from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.data import advanced, bag, flat, ids, loader_over, resumed

SIZES = [70, 3, 90, 37]
pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


async def slowly(row):
    await asyncio.sleep(0)
    return {"next": row["id"] + 1}


def twice_each(batch):
    return {name: [value for value in values for _ in range(2)] for name, values in batch.items()}


def shuffle(source):
    return source.shuffle(seed=5, buffer_size=24)


STAGES = {
    "map": lambda s: s.map(lambda row: {"square": row["id"] ** 2}),
    "batched map": lambda s: s.map(lambda batch: {"n": list(map(len, batch["text"]))}, batched=True, batch_size=7),
    "more rows": lambda s: s.map(twice_each, batched=True, batch_size=5),
    "async map": lambda s: s.map(slowly),
    "map with features": lambda s: s.map(lambda n: {"id": n + 1}, input_columns="id", features=s.features),
    "filter": lambda s: s.filter(lambda row: row["id"] % 3),
    "batched filter": lambda s: s.filter(lambda batch: [n > 80 for n in batch["id"]], batched=True, batch_size=9),
    "columns": lambda s: s.rename_column("text", "body").remove_columns("tokens").select_columns(["body"]),
    "select": lambda s: s.select_columns(["tokens", "id"]),
    "cast": lambda s: s.remove_columns("tokens").cast(Features({"id": Value("float32"), "text": Value("string")})),
    "cast column": lambda s: s.cast_column("id", Value("int16")).with_format("numpy"),
    "torch": lambda s: s.with_format("torch"),
    "torch, then map": lambda s: s.with_format("torch").map(lambda row: {"sum": row["tokens"].sum()}),
    "map, then torch": lambda s: s.map(lambda row: {"more": [1, row["id"]], "none": []}).with_format("torch"),
    "arrow map": lambda s: s.with_format("arrow").map(lambda t: t.append_column("n", pc.negate(t["id"])), batched=True),
    "repeat": lambda s: s.repeat(3),
    "three stages": lambda s: (
        s.filter(lambda row: row["id"] % 2).map(twice_each, batched=True, batch_size=3).map(slowly)
    ),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("place", ["before", "after", "alone"])
@pytest.mark.parametrize("name", STAGES)
def test_a_stage_gives_the_rows_of_the_source(name, place, tmp_path):
    stage, source = STAGES[name], data.parquet(tmp_path, SIZES)
    source = shuffle(stage(source)) if place == "before" else stage(shuffle(source) if place == "after" else source)
    expected = bag(source)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumableWarning)  # none of these falls back to one stream
        assert bag(flat(loader_over(source, 8, lanes=3, collate_fn=list))) == expected
    assert bag(ResumableDataset(source)) == expected
    assert_resumes_exactly(lambda: loader_over(source, 16, lanes=2, collate_fn=list), cuts=2)


@pytest.mark.parametrize("format", [None, "torch"])
def test_unshuffled_batches_are_cut_as_the_source_cuts_them(format, tmp_path):
    source = data.parquet(tmp_path, SIZES).filter(lambda row: row["id"] % 5).with_format(format)
    source = source.batch(32, drop_last_batch=True)
    assert list(map(data.exactly, ResumableDataset(source))) == list(map(data.exactly, source))


def test_batches_after_a_shuffle_and_a_filter_are_full(tmp_path):
    source = shuffle(data.parquet(tmp_path, SIZES)).filter(lambda row: row["id"] % 2).batch(7)
    batches = [batch["id"] for batch in loader_over(source, None, lanes=2)]
    assert sorted(flat(batches)) == list(range(1, 200, 2))
    assert sum(len(batch) != 7 for batch in batches) <= 2
    data.assert_resumes_at_every_step(lambda: loader_over(source, None, lanes=2))


@pytest.mark.parametrize("buffer", [0, 5])
def test_strides_keep_a_batch_of_neighbouring_rows_together(buffer, tmp_path):
    source = data.jsonl(tmp_path, [50]).batch(8)
    batches = loader_over(shuffle(source), None, {"shuffle_buffer": buffer}, lanes=3)
    assert sorted(batch["id"] for batch in batches) == [batch["id"] for batch in source]


def test_the_batch_size_moves_no_boundary(tmp_path):
    source = shuffle(data.parquet(tmp_path, SIZES)).map(
        lambda b: {"id": [sum(b["id"])] * len(b["id"])}, batched=True, batch_size=6
    )
    assert flat(ids(loader_over(source, 5))) == flat(ids(loader_over(source, 64)))


RANGES = {
    "skip": lambda s: s.skip(75),
    "take": lambda s: s.take(75),
    "both": lambda s: s.skip(10).take(100).skip(3),
    "past the end": lambda s: s.take(10_000).skip(199),
    "after a map": lambda s: s.map(lambda row: {"x": 1}).skip(71),
    "before a shuffle": lambda s: shuffle(s.skip(20)),
    "after a filter": lambda s: s.filter(lambda row: row["id"] % 2).skip(9).take(50),
    "take after a shuffle": lambda s: shuffle(s).take(40),
    "skip after a shuffle": lambda s: shuffle(s).skip(40).map(lambda row: {"x": 1}),
    "mapped, then split": lambda s: shuffle(s.map(lambda row: {"x": 1})).take(40).with_format("numpy"),
    "indices": lambda s: s.map(lambda row, index: {"index": index}, with_indices=True),
    "batched indices": lambda s: s.skip(5).map(lambda b, index: {"index": index}, with_indices=True, batched=True),
    "indices in a filter": lambda s: s.filter(lambda row, index: index % 7 == 0, with_indices=True),
    "indices after a filter": lambda s: s.filter(lambda r: r["id"] % 2).map(lambda r, i: {"i": i}, with_indices=True),
    "indices after a shuffle": lambda s: shuffle(s).map(lambda row, index: {"index": index}, with_indices=True),
    "one batch of all": lambda s: s.map(lambda b: {"n": [len(b["id"])] * len(b["id"])}, batched=True, batch_size=None),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("write", [data.parquet, data.jsonl, lambda _, sizes: data.generated(sizes)])
@pytest.mark.parametrize("name", RANGES)
def test_stages_that_speak_of_the_whole_stream(name, write, tmp_path):
    source = RANGES[name](write(tmp_path, SIZES))
    loader = loader_over(source, lanes=3, collate_fn=list)
    assert [bag(flat(loader)) for _ in range(2)] == [bag(source)] * 2
    assert_resumes_exactly(lambda: loader_over(source, 16, lanes=2, collate_fn=list), cuts=1)


def test_indices_before_a_shuffle_count_the_whole_stream(tmp_path):
    source = shuffle(data.parquet(tmp_path, SIZES).add_column("index", list(range(200))))
    rows = flat(loader_over(source, lanes=3, collate_fn=list))
    assert sorted((row["id"], row["index"]) for row in rows) == [(n, n) for n in range(200)]


def test_a_split_after_a_shuffle_says_so_once_and_runs_no_thread(tmp_path):
    threads = set()
    source = shuffle(data.parquet(tmp_path, SIZES).map(lambda row: threads.add(threading.get_ident()) or row))
    threads.clear()
    train, held_out = loader_over(source.skip(30), lanes=2), loader_over(source.take(30), lanes=2)
    with pytest.warns(ResumableWarning, match="exact but slow.*Split the data by files") as caught:
        first, second, validation = ids(train), ids(train), ids(held_out)
    assert len(caught) == 1
    assert first != second
    assert sorted(flat(second) + flat(validation)) == list(range(200))
    assert threads == {threading.get_ident()}
    with pytest.raises(ResumableError, match="Pass seed="):
        ResumableDataset(source.shuffle().take(5))


def test_an_unknown_stage_is_run_by_datasets():
    class EveryThird(hf.StepExamplesIterable):
        pass

    source = data.numbers(60)
    source = datasets.IterableDataset(EveryThird(source._ex_iterable, 3, 0), info=source.info)
    with pytest.warns(ResumableWarning, match="EveryThird"):
        assert sorted(flat(ids(loader_over(source, lanes=2)))) == list(range(0, 60, 3))
    assert_resumes_exactly(lambda: loader_over(source, lanes=2))


def test_an_endless_repeat_is_fair_to_uneven_shards(tmp_path):
    source = shuffle(data.jsonl(tmp_path, [90, 10])).repeat(None)
    batches = iter(loader_over(source, 10, lanes=2))
    assert np.bincount(flat(ids(next(batches) for _ in range(100)))).tolist() == [10] * 100
    assert_resumes_exactly(lambda: loader_over(source, 10, lanes=2), max_steps=40)


@pytest.mark.parametrize("inner", [False, True])
def test_concatenation(inner, tmp_path):
    parts = [data.parquet(tmp_path, SIZES), data.numbers(30, first=200).map(lambda row: {"text": "mapped"})]
    source = concatenate_datasets(list(map(shuffle, parts))) if inner else shuffle(concatenate_datasets(parts))
    assert bag(flat(loader_over(source, lanes=3, collate_fn=list))) == bag(concatenate_datasets(parts))
    assert_resumes_exactly(lambda: loader_over(source, 16, lanes=3))


def test_interleaving_keeps_turns_and_proportions(tmp_path):
    first, second = data.parquet(tmp_path, SIZES), data.numbers(200, first=1000)
    in_turn = interleave_datasets([first, second])
    assert [row["id"] for row in ResumableDataset(in_turn)] == flat((n, 1000 + n) for n in range(200))
    weighted = shuffle(interleave_datasets([first, second], [0.75, 0.25], seed=1).map(lambda row: {"x": 1}))
    rows = flat(ids(loader_over(weighted, lanes=2)))
    assert sorted(row for row in rows if row < 1000) == list(range(200))
    assert len(rows) - 200 == pytest.approx(200 / 3, abs=2)
    assert_resumes_exactly(lambda: loader_over(weighted, 16, lanes=2))
    assert len(flat(ids(loader_over(in_turn, dataset={"shuffle_buffer": 10**12})))) == 400
    until_all = interleave_datasets([shuffle(first), second.take(40)], stopping_strategy="all_exhausted")
    assert set(flat(ids(loader_over(until_all, lanes=2)))) == {*range(200), *range(1000, 1040)}


@pytest.mark.parametrize("format", [None, "torch"])
def test_images_stay_encoded_until_they_are_given(format, monkeypatch):
    def jpeg(number):
        file = io.BytesIO()
        Image.new("RGB", (8, 8), (number, 9, 9)).save(file, "JPEG")
        return {"bytes": file.getvalue(), "path": None}

    table = datasets.Dataset.from_dict({"id": range(60), "image": [jpeg(number) for number in range(60)]})
    source = table.cast_column("image", datasets.Image()).to_iterable_dataset(3).shuffle(seed=1).with_format(format)
    assert bag(flat(loader_over(source, lanes=2, collate_fn=list))) == bag(source)
    opened, real_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *args: opened.append(1) or real_open(*args))
    advanced(loader_over(source, collate_fn=list), 1)
    assert len(opened) == 4


def test_a_resume_maps_about_one_window_again(tmp_path):
    calls = []
    source = data.parquet(tmp_path, [1000] * 4).map(lambda row: calls.append(1) or row)
    source = source.shuffle(seed=0, buffer_size=200)
    state = advanced(loader_over(source, 10), 379).state_dict()
    calls.clear()
    advanced(resumed(loader_over(source, 10), state), 1)
    assert len(calls) <= 200 + 4 * 2 * 64


def test_an_interleave_still_makes_its_threads_by_the_name_that_we_stand_in_for():
    """A whole stream runs this code with other globals, so that draws in its sources can be seeded."""
    cycling = datasets.iterable_dataset.CyclingMultiSourcesExamplesIterable
    for method in filter(None, (getattr(cycling, name, None) for name in ("__iter__", "_iter_arrow"))):
        assert method.__code__.co_freevars == ()
        if "Thread" in inspect.getsource(method):
            assert {"concurrent", "futures", "ThreadPoolExecutor"} <= set(method.__code__.co_names)
