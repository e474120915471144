"""`estimate()`, `progress()` and `profile()`, against what the loader really gives."""

import io
import json
import tarfile
import time
from itertools import islice

import pytest

from resumable import Pipeline, Schedule, batch_by_length, mix, pack
from tests.support import data
from tests.support.data import advanced, flat, loader_over, resumed
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def passes(report):
    return {name: each["passes"] for name, each in report["sources"].items()}


def with_tokens(row):
    return {"input_ids": [1] * (1 + row["id"] * 7919 % 40)}


@pytest.mark.parametrize("until", ["first", "all"])
def test_the_estimate_is_exact_for_parquet_and_the_same_on_each_rank(until, tmp_path):
    web, wiki = data.parquet(tmp_path / "web", [300, 41, 200]), data.parquet(tmp_path / "wiki", [50, 7])

    def work(_):
        loader = loader_over(mix({"web": web, "wiki": wiki}, {"web": 3, "wiki": 1}, until), lanes=4)
        state, estimate = loader.state_dict(), loader.estimate()
        assert loader.state_dict() == state
        assert (estimate["steps"], estimate["exact"]) == (len(list(loader)), True)
        given = loader.progress()["sources"]
        assert passes(estimate) == pytest.approx(
            {"web": given["web"]["rows"] / 541, "wiki": given["wiki"]["rows"] / 57}
        )
        return estimate

    first, second = run_ranks(2, work)
    assert first == second


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("write", [data.parquet, data.jsonl])
def test_the_estimate_is_within_5_percent_on_filtered_and_packed_data(write, tmp_path):
    web = write(tmp_path / "web", [1500] * 4).filter(lambda row: row["id"] % 3).map(with_tokens)
    wiki = write(tmp_path / "wiki", [200] * 2).map(with_tokens)
    schedule = Schedule({0: {"web": 9, "wiki": 1}, 5e4: {"web": 2, "wiki": 1}}, interpolate=True)
    source = mix({"web": web, "wiki": wiki}, schedule, by="input_ids", max_passes={"wiki": 3})
    loader = loader_over(pack(source, 128, eos=2), 8, lanes=2)
    estimate, early = loader.estimate(), loader.estimate(steps=50)
    steps = len(list(islice(batches := iter(loader), 50)))
    assert passes(early) == pytest.approx(passes(loader.progress()), rel=0.05)
    assert estimate["steps"] == pytest.approx(steps + len(list(batches)), rel=0.05)
    assert passes(estimate) == pytest.approx({"web": 1, "wiki": 3}, rel=0.05)


def test_the_estimate_reads_a_bounded_sample():
    read = []
    loader = loader_over(Pipeline(range(10**7)).filter(lambda row: read.append(row) or row % 4), 100)
    assert loader.estimate()["steps"] == pytest.approx(75_000, rel=0.05)
    assert len(read) < 40_000


def test_passes_in_more_steps_than_an_epoch_has():
    assert passes(loader_over(range(40)).estimate(steps=25)) == {"dataset": 2.5}


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_tar(path, texts):
    with tarfile.open(path, "w") as tar:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("builder", "suffix", "write"), [("json", "jsonl", write_lines), ("webdataset", "tar", write_tar)]
)
def test_the_fraction_of_large_files_is_true_after_a_resume(builder, suffix, write, tmp_path):
    for part in range(4):
        write(tmp_path / f"{part}.{suffix}", ["x" * 4000] * 3000)
    source = data.stream(builder, sorted(tmp_path.glob(f"*.{suffix}"))).shuffle(seed=0, buffer_size=100)
    for steps in (36, 108):
        progress = resumed(loader_over(source, 100), advanced(loader_over(source, 100), steps).state_dict()).progress()
        assert [progress["fraction"], progress["lanes"][0]["fraction"]] == pytest.approx([steps / 120] * 2, abs=0.03)


def packed(weight=1):
    sources = {"a": [{"input_ids": [1] * 9}] * 3000, "b": [{"input_ids": [2] * 4}] * 100}
    source = pack(mix(sources, {"a": 1, "b": weight}, "all", by="input_ids"), 50, eos=3)
    return loader_over(source, dataset={"on_change": "continue"}, lanes=2)


def test_tokens_include_every_eos_and_repeats_outlast_a_change():
    loader = packed()
    tokens = flat(batch["input_ids"].flatten().tolist() for batch in islice(loader, 40))
    before = loader.progress()["sources"]
    assert before["a"]["tokens"] + before["b"]["tokens"] == len(tokens)
    after = advanced(resumed(packed(2), loader.state_dict()), 1).progress()["sources"]
    assert after["b"]["repeats"] >= before["b"]["repeats"] >= 6
    assert before["b"]["passes"] == pytest.approx(tokens.count(2) / 400, abs=0.1)


def test_rows_are_those_in_the_lists():
    loader = loader_over(batch_by_length([{"input_ids": [1] * 5}] * 100, 50), None)
    assert advanced(loader, 3).progress()["rows"] == 30


def test_a_finished_epochs_figures_and_the_totals_outlast_a_resume():
    def make():
        sources = {"a": Pipeline(range(21)).map(lambda row: 1 // row), "b": range(20)}
        return loader_over(mix(sources, until="all", max_passes=1), dataset={"max_bad_rows": 1})

    loader = make()
    list(loader), list(loader)
    again = resumed(make(), loader.state_dict())
    for progress in (loader.progress(), again.progress()):
        assert (progress["skipped_rows"], progress["rows"], progress["fraction"]) == (1, 40, 1.0)
    progress = advanced(again, 1).progress()
    assert (progress["rows"], progress["last_epoch"]["rows"], progress["totals"]["b"]["rows"]) == (4, 40, 42)


def slow_decode(row):
    time.sleep(0.002)
    return row


@pytest.mark.parametrize("workers", [0, 2])
def test_the_profile_names_each_stage(workers):
    web = data.numbers(100).map(slow_decode).shuffle(seed=0, buffer_size=9).map(with_tokens)
    loader = loader_over(pack(mix({"web": web, "code": [{"input_ids": [1]}] * 200}), 16), num_workers=workers)
    list(loader)
    profile = loader.profile()
    assert profile["slow_decode"] >= 0.2
    assert profile["waiting"] >= 0.05
    assert {"reading web", "reading code", "with_tokens", "shuffling", "packing", "collating"} <= set(profile)


def test_a_slow_start_says_what_it_is_doing(caplog, monkeypatch):
    monkeypatch.setattr("resumable.support.diagnostics.SLOW_SECONDS", 0.01)
    advanced(loader_over(data.numbers(100).map(slow_decode).shuffle(seed=0, buffer_size=100)), 1)
    assert "Still opening shards and filling the buffers for the first batch" in caplog.text


@pytest.mark.parametrize("lanes", [1, 3, 4])
def test_a_mixture_of_capped_sources_has_an_exact_length(lanes):
    sources = {f"s{number}": range(5 + 7 * number) for number in range(6)}
    caps = {name: 1 + number for number, name in enumerate(sources)}
    loader = loader_over(mix(sources, max_passes=caps), 1, lanes=lanes, last_step="uneven")
    estimate = loader.estimate()
    assert (estimate["steps"], estimate["exact"]) == (len(list(loader)), True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shuffles", [False, True])
def test_the_fraction_moves_under_a_take_of_a_stream_that_is_not_counted(shuffles):
    source = data.generated([900, 900])
    loader = data.loader_over((source.shuffle(seed=0, buffer_size=50) if shuffles else source).take(100), 20)
    assert [loader.metrics()["data/fraction"] for _ in loader] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0], abs=0.02)
