"""The code in the manual, the docstrings and the examples runs."""

import doctest
import importlib
import os
import re
import runpy
import shutil
import sys
import zipfile
from itertools import islice
from pathlib import Path

import pytest

from tests.support import causal, data
from tests.support.ranks import DIED, Job, run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore")


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    def work(_):
        os.chdir(tmp_path)
        names = {"__name__": "page"}
        exec("\n".join(blocks(page)), names)
        return sum(len(batch["id"]) for batch in names["Data"]().train_dataloader()) if "Data" in names else 200

    data.write_jsonl(tmp_path / "data", [120, 80])
    assert run_ranks(1, work, join=False) == [200]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "module",
    [
        "dataset",
        "loader",
        "transforms.mix",
        "transforms.packing",
        "transforms.opening",
        "transforms.pipeline",
        "streams.rows.origins",
        "testing.resuming",
        "accelerate",
    ],
)
def test_docstrings(module):
    tested = importlib.import_module(f"resumable.{module}")
    ((failed, attempted),) = run_ranks(1, lambda _: tuple(doctest.testmod(tested)), join=False)
    assert attempted and not failed


def test_the_tutorials_job_is_killed_and_resumed(tmp_path, capfd, monkeypatch):
    def train(*arguments):
        sys.argv[1:] = arguments
        runpy.run_path("train.py")
        sys.stdout.flush()

    monkeypatch.chdir(tmp_path)
    make_data, *_, write_script = blocks(ROOT / "docs" / "tutorial.md")
    exec(make_data + write_script, {})
    assert run_ranks(2, lambda _: train("25"), join=False) == [DIED, DIED]
    run_ranks(2, lambda _: train(), join=False)
    assert capfd.readouterr().out.count("the sum is 499500") == 2


def run_example(name, *arguments):
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    sys.stdout.flush()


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


def test_pretraining_is_killed_on_two_ranks_and_resumed_on_one(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Job(2, lambda _: run_example("pretraining_mixture", "--die-at", 25), join=False) as job:
        assert job.results(90) == [DIED, DIED]
    run_ranks(1, lambda _: run_example("pretraining_mixture"), join=False)
    output = capfd.readouterr().out
    assert "unbroken run: yes" in output
    assert re.search(r"trained on: (\d{6,}), drawn: \1\n.*never trained on: 0\n", output)
    assert list(map(float, re.findall(r"([\d.]+)% of", output))) == pytest.approx([60, 10, 30], abs=1)


def test_the_loss_spike_example_prints_the_rows_of_a_step_and_skips_them(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_ranks(1, lambda _: run_example("loss_spike"), join=False)
    printed = re.findall(r"rank (\d): (\S+) row (\d+)", output := capfd.readouterr().out)

    def train(_):
        loader = runpy.run_path(str(ROOT / "examples" / "loss_spike.py"))["make_loader"]()
        return [[(origin.shard, str(origin.row)) for (origin,) in loader.origins()] for _ in islice(loader, 24)]

    by_rank = run_ranks(2, train)
    assert printed == [(str(rank), *row) for rank, steps in enumerate(by_rank) for row in steps[22]]
    assert "goes on with {} row {}".format(*by_rank[0][23][0]) in output


def test_the_fine_tuning_example_resumes(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    causal.model().save_pretrained("tiny")
    causal.tokenizer().save_pretrained("tiny")
    for _ in range(2):
        run_ranks(1, lambda _: run_example("finetune_causal_lm", "--model", "tiny", "--length", 16), join=False)
        shutil.rmtree("finetuned/checkpoint-20")
    first, second = re.findall(r"weights: \[.*?\]", capfd.readouterr().out)
    assert first == second


def test_the_wheel_is_whole(tmp_path):
    from setuptools import build_meta

    def work(_):
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, tmp_path)
        shutil.copytree(ROOT / "resumable", tmp_path / "resumable")
        os.chdir(tmp_path)
        return build_meta.build_wheel("dist")

    names = set(zipfile.ZipFile(tmp_path / "dist" / run_ranks(1, work, join=False)[0]).namelist())
    assert {"resumable/py.typed", *(str(path.relative_to(ROOT)) for path in ROOT.glob("resumable/**/*.py"))} <= names
