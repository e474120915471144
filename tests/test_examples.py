"""The examples run, and resume."""

import json
import os
import re
import runpy
import shutil
import sys
from itertools import islice

import pytest

from tests.support import causal
from tests.support.examples import EXAMPLES, run_example
from tests.support.ranks import DIED, Job, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("plain_pytorch", 2),
        ("distributed_checkpoint", 2),
        ("with_fabric", 2),
        ("litdata_captions", 1),
        ("with_accelerate", 2),
    ],
)
def test_an_example_resumes_to_the_same_weights(name, ranks, tmp_path, capfd, caplog):
    def work(_):
        os.chdir(tmp_path)
        os.environ["TORCHELASTIC_RUN_ID"] = "started by the test"
        caplog.handler.stream = sys.stdout
        run_example(name)

    outputs = []
    for _ in range(2):
        run_ranks(ranks, work, join=False)
        outputs.append(capfd.readouterr().out)
    first, second = (set(re.findall(r"weights: \[.*?\]", output)) for output in outputs)
    assert len(first) == 1
    assert first == second
    assert [len(re.findall(r"Resuming at epoch \d, step [1-9]", output)) for output in outputs] == [0, 1]


@pytest.mark.slow
def test_pretraining_is_killed_on_two_ranks_and_resumed_on_one(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Job(2, lambda _: run_example("pretraining_mixture", "--die-at", 25), join=False) as job:
        assert job.results(90) == [DIED, DIED]
    run_ranks(1, lambda _: run_example("pretraining_mixture"), join=False)
    output = capfd.readouterr().out
    assert "uninterrupted run: yes" in output
    assert re.search(r"trained on: (\d{6,}), drawn: \1\n.*never trained on: 0\n", output)
    expected = re.findall(r"(\w+) (\d\.\d\d)", re.findall(r"expecting .*", output)[-1])
    passes = {name: float(each) for name, each in re.findall(r"(\w+): .* ([\d.]+) passes", output)}
    assert passes == pytest.approx({name: float(each) for name, each in expected}, rel=0.05)
    assert passes["email"] == 2


def test_the_loss_spike_example_prints_the_rows_of_a_step_and_skips_them(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_ranks(1, lambda _: run_example("loss_spike"), join=False)
    printed = re.findall(r"rank (\d): (\S+) row (\d+)", output := capfd.readouterr().out)

    def train(_):
        loader = runpy.run_path(str(EXAMPLES / "loss_spike.py"))["make_loader"]()
        return [[(origin.shard, str(origin.row)) for (origin,) in loader.origins()] for _ in islice(loader, 24)]

    by_rank = run_ranks(2, train)
    assert printed == [(str(rank), *row) for rank, steps in enumerate(by_rank) for row in steps[22]]
    assert "continues with {} row {}".format(*by_rank[0][23][0]) in output


@pytest.mark.slow
def test_the_fine_tuning_example_resumes(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    causal.model().save_pretrained("tiny")
    causal.tokenizer().save_pretrained("tiny")
    for _ in range(2):
        run_ranks(1, lambda _: run_example("finetune_causal_lm", "--model", "tiny", "--length", 16), join=False)
        shutil.rmtree("finetuned/checkpoint-20")
    first, second = re.findall(r"weights: \[.*?\]", capfd.readouterr().out)
    assert first == second


@pytest.mark.parametrize("name", ["image_buckets", "audio_by_duration", "stateful_stage"])
def test_an_example_survives_a_kill(name, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_ranks(1, lambda _: run_example(name, "--die-at", 12), join=False) == [DIED]
    assert list(tmp_path.glob("*.pt"))
    run_ranks(1, lambda _: run_example(name), join=False)
    assert re.search(r"trained on 200 \w+, of which 200 differ", capfd.readouterr().out)


@pytest.mark.parametrize("way", ["prefetch", "rollouts"])
def test_work_that_runs_ahead_survives_two_kills(way, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert run_ranks(1, lambda _: run_example("rollouts", way, "--die-at", 12), join=False) == [DIED]
    run_ranks(1, lambda _: run_example("rollouts", way), join=False)
    assert "trained on 200 rows, of which 200 differ" in capfd.readouterr().out


def test_batch_inference_writes_each_row_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (3, 12):
        assert (
            run_ranks(2, lambda _, step=step: run_example("batch_inference", "--die-at", step), join=False)
            == [DIED] * 2
        )
    for _ in range(2):
        run_ranks(2, lambda _: run_example("batch_inference"), join=False)
    lines = [line for path in tmp_path.glob("results-*") for line in path.read_text().splitlines()]
    assert sorted(json.loads(line)["id"] for line in lines) == list(range(221))


@pytest.mark.slow
def test_a_job_that_steers_by_its_loss_survives_a_kill(tmp_path, capfd):
    def work(folder, *arguments):
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        os.environ["TORCHELASTIC_RUN_ID"] = "started by the test"
        run_example("steer_by_loss", *arguments)

    run_ranks(2, lambda _: work(tmp_path / "whole"), join=False)
    assert run_ranks(2, lambda _: work(tmp_path, "--die-at", 22), join=False) == [DIED] * 2
    run_ranks(2, lambda _: work(tmp_path), join=False)
    whole, resumed = re.findall(
        r"trained on (\d+) easy and (\d+) hard documents, with 0 repeats\n(.*)", capfd.readouterr().out
    )
    assert whole == resumed
    assert int(whole[0]) + int(whole[1]) == 45 * 2 * 2 * 2
    assert int(whole[1]) > int(whole[0]) + 20  # the script's own weights are equal
    header = next(tmp_path.glob("whole/lightning_logs/*/metrics.csv")).read_text().splitlines()[0].split(",")
    assert {"loss/easy", "loss/hard", "data/hard/share", "data/fraction", "data/waiting"} <= set(header)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning_packer", "lightning_webdataset"])
def test_a_ported_lightning_script_survives_a_kill_on_two_ranks(name, tmp_path, capfd):
    def work(folder, *arguments):
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
        os.environ["TORCHELASTIC_RUN_ID"] = "started by the test"
        run_example(name, *arguments)

    run_ranks(2, lambda _: work(tmp_path / "whole"), join=False)
    assert run_ranks(2, lambda _: work(tmp_path, "--die-at", 24), join=False) == [DIED] * 2
    assert list(tmp_path.glob("*/last.ckpt"))
    run_ranks(2, lambda _: work(tmp_path), join=False)
    weights = re.findall(r"weights: \[.*?\]", capfd.readouterr().out)
    assert weights == weights[:1] * 4
