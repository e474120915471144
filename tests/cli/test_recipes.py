"""`resumable check` and `resumable show`, on recipes as users write them."""

import json
import re
import textwrap
from itertools import islice

import pytest
import torch

from resumable.__main__ import main
from resumable.cli.recipes import LoaderFunction
from resumable.cli.show import pass_steps
from resumable.cli.tokens import documents_in
from tests.support import data, llama
from tests.support.data import advanced, loader_over, resumed
from tests.support.pages import ROOT, outputs
from tests.support.pipelines import Chooser
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
HEAD = """\
import os, random, torch
from torch.utils.data import DataLoader
from resumable import *
from tests.support import data

def make():
"""
MIXTURE = """
web = data.stream("parquet", ["data/part-000.parquet", "data/part-001.parquet"]).shuffle(seed=0, buffer_size=20)
rows = mix({"web": web, "wiki": data.numbers(30, 2, first=1000)}, {"web": 3, "wiki": 1}, until="all")
return ResumableDataLoader(ResumableDataset(rows), 4, lanes=2)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command on a recipe with this body. Returns the exit code, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    data.write_parquet(tmp_path / "data", [100, 80])

    def run(body, command, *flags, name="recipe.py:make"):
        (tmp_path / "recipe.py").write_text(HEAD + textwrap.indent(body.strip(), "    "))
        (code,) = run_ranks(1, lambda _: main([command, name, *map(str, flags)]), join=False)
        out, err = capfd.readouterr()
        assert "Traceback" not in out + err
        return code, json.loads(out) if "--json" in flags else out, err

    return run


def test_check_reports_a_sound_recipe(run):
    code, report, progress = run(f"print('hello')\n{MIXTURE}", "check", "--ranks", 2, "--json")
    (steps,) = set(run_ranks(2, lambda _: len(list(LoaderFunction("recipe.py:make").loader()))))
    assert (code, report["problem"], report["lanes"]) == (0, None, 2)
    assert abs(report["steps"] - steps) <= 1 and len(report["resumed_at"]) == 2
    assert report["columns"]["id"] == "torch.int64 [4]" and report["pipeline"][0] == "mix(until='all')"
    assert report["sources"]["wiki"] == pytest.approx({"share": 0.25, "passes": 2}, rel=0.03)
    assert report["rows_a_second"] > 0 and 500 < report["state_bytes"] < 10_000
    assert "Resuming at steps" in progress


def test_check_takes_a_module_a_plain_loader_workers_and_endless_data(run):
    body = "return DataLoader(ResumableDataset(data.numbers(9).repeat(None)), 2, num_workers=2)"
    code, out, _ = run(body, "check", name="recipe:make")
    assert code == 0 and "no end in sight" in out and "resume: exact at steps" in out


def test_check_counts_few_of_many_files(run, tmp_path):
    data.write_parquet(tmp_path / "many", [4] * 300)
    code, report, _ = run("return data.loader_over(data.stream('parquet', ['many/*']))", "check", "--json")
    assert (code, report["steps_are_exact"]) == (0, False) and report["steps"] == pytest.approx(300, rel=0.05)


PROBLEMS = {
    "a counter": (
        "seen = []\nreturn data.loader_over(Pipeline(range(99)).map(lambda row: seen.append(0) or len(seen)))",
        "a function keeps state",
    ),
    "another order on each rank": ("return data.loader_over(torch.randperm(99).tolist())", "The ranks disagree"),
    "a mistake": ("return loadr", "recipe.py, line 7: NameError"),
    "no syntax": ("return (", "SyntaxError"),
    "an exit": ("raise SystemExit(3)", "SystemExit"),
    "a death": ("os._exit(9)", "exit code 9"),
    "no loader": ("return ResumableDataset(range(9))", "must return a DataLoader"),
    "no rows": ("return data.loader_over(Pipeline(range(9)).filter(lambda _: False))", "yields no batch"),
    "a bad row in a worker": (
        "return data.loader_over(Pipeline(range(99)).map(lambda row: 1 / (row - 5)), num_workers=1)",
        "line 7: ZeroDivisionError: division by zero (in row 5",
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_check_exits_with_1_and_names_the_cause(name, run):
    body, cause = PROBLEMS[name]
    code, out, _ = run(body, "check", "--ranks", 2)
    assert code == 1 and cause in out


@pytest.mark.parametrize(
    ("name", "message"),
    [("recipe.py", "file.py:function"), ("no.py:f", "no file"), ("no:f", "No module"), ("recipe.py:f", "no function")],
)
def test_a_wrong_name_gets_a_short_message(name, message, run):
    code, _, err = run(MIXTURE, "show", "--step", 1, name=name)
    assert code == 1 and message in err.splitlines()[-1]


@pytest.mark.parametrize("flags", [["--step", "0"], ["--step", "x"], ["--step", "1", "--ranks", "999"], []])
def test_a_wrong_argument_gets_the_usage(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["show", "recipe.py:make", *flags])
    assert "usage" in capsys.readouterr().err


def shown_ids(batches):
    return [[row["values"]["id"] for row in batch["rows"]] for batch in batches]


def test_show_prints_what_each_rank_trains_on(run):
    def train(rank):
        loader, seen = LoaderFunction("recipe.py:make").loader(), {}
        for _ in range(2):
            for batch in loader:
                seen[loader.ticket] = batch["id"].tolist(), loader.origins()
                if loader.ticket == (0, 5) and not rank:
                    torch.save({"valid": loader_over(range(5)).state_dict(), "train": loader.state_dict()}, "saved.pt")
        return seen

    _, batches, _ = run(MIXTURE, "show", "--step", 9, "--ranks", 2, "--json")
    seen = run_ranks(2, train)
    assert shown_ids(batches) == [own[0, 9][0] for own in seen]
    assert batches[1]["rows"][2]["origins"] == [seen[1][0, 9][1][2][0]._asdict()]
    for epoch, step, flags in [(1, 3, []), (0, 6, ["--checkpoint", "saved.pt"]), (1, 1, ["--checkpoint", "saved.pt"])]:
        _, batches, _ = run(MIXTURE, "show", "--step", step, "--epoch", epoch, "--ranks", 2, "--json", *flags)
        assert shown_ids(batches) == [own[epoch, step][0] for own in seen]
    assert "only to later steps" in run(MIXTURE, "show", "--step", 5, "--checkpoint", "saved.pt")[2]
    last = max(step for epoch, step in seen[0] if not epoch)
    assert f"ends after step {last}" in run(MIXTURE, "show", "--step", 999, "--ranks", 2)[2]


def test_show_maps_only_the_rows_of_its_step(run):
    body = """
def noted(row):
    print("mapped")
    return row
rows = data.numbers(6400).shuffle(seed=0, buffer_size=50).map(noted)
return data.loader_over(Pipeline(rows).map(noted))
"""
    code, _, err = run(body, "show", "--step", 1500)
    assert code == 0 and 8 <= err.count("mapped") <= 2 * 64 + 4


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 1)) for seed in range(30)])
def test_passing_over_steps_leads_to_the_same_batches(seed, tmp_path):
    recipe = Chooser(seed, tmp_path).recipe()
    expected, loader = list(islice(recipe.loader(), 14)), recipe.loader()
    pass_steps(resumed(loader, advanced(recipe.loader(), 1).state_dict()), 0, 7)
    assert list(islice(loader, 7)) == expected[7:]


def test_show_gives_tokens_as_text_and_keeps_text_harmless(run):
    tokenizer = llama.tokenizer()
    tokenizer.save_pretrained("tokenizer")
    body = "return data.loader_over(pack([{'input_ids': [5, 6, 7]}, {'input_ids': [8, 9]}], 5), 1)"
    _, out, _ = run(body, "show", "--step", 1, "--tokenizer", "tokenizer")
    assert out.splitlines()[1:5] == [
        "  row 0, from dataset row 0; dataset row 1",
        "    document 0, 3 token(s)",
        f"      no labels: {tokenizer.decode([5])!r}",
        f"      labels: {tokenizer.decode([6, 7])!r}",
    ]
    _, out, _ = run(r"return data.loader_over([{'\x1b[2J': '\x1b[31m\u202e' + 'a' * 9999}])", "show", "--step", 1)
    assert out.replace("\n", "").isprintable() and "(10,005 characters)" in out and len(out) < 400


def test_the_guide_shows_what_the_commands_print(tmp_path, monkeypatch, capfd):
    def untimed(text):
        return re.sub(r"(took|then|slowest stage:|a state:) .*", r"\1", text)

    page = ROOT / "docs" / "guides" / "checking.md"
    outputs(page, tmp_path)
    capfd.readouterr()
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"```console\n\$ resumable (.*?)\n(.*?)```", page.read_text(), re.DOTALL)
    for command, shown in commands:
        assert run_ranks(1, lambda _, command=command: main(command.split()), join=False) == [0]
        assert untimed(capfd.readouterr().out) == untimed(shown)
    assert len(commands) == 2


def test_check_resumes_beyond_the_first_block_of_a_stage(run):
    code = """
    import numpy
    rng = numpy.random.RandomState(0)
    def sample(batch):
        return {"id": [number for number in batch["id"] if rng.rand() < 0.9]}
    rows = data.numbers(3000, 1).select_columns("id").map(sample, batched=True)
    return data.loader_over(rows, 8)
    """
    code, out, _ = run(textwrap.dedent(code), "check")
    assert code == 1 and "map(sample, batch_size=1000)" in out and "PROBLEM" in out


def test_check_takes_an_unwrapped_class_and_says_what_its_resume_costs(run):
    code, out, _ = run(
        "import torch, tests.support.torch_programs as p; return torch.utils.data.DataLoader(p.Sharding(99), 4)",
        "check",
    )
    assert code == 0 and "resume: exact" in out and "Sharding has no state_dict" in out


def test_an_encoders_input_is_not_shown_as_labels():
    tokenizer = llama.tokenizer()
    ((span,),) = documents_in({"input_ids": [7, 8, 9], "labels": [5, 6, 5]}, tokenizer)
    assert span["has_labels"] is None
    ((span,),) = documents_in({"input_ids": [7, 8, 9], "labels": [7, 8, 9]}, tokenizer)
    assert span["has_labels"]
