"""The code in the manual and in the docstrings runs, and prints what they show."""

import doctest
import importlib
import os
import re
import runpy
import shutil
import sys
import zipfile

import pytest

from tests.support.pages import HEAVY, PAGES, ROOT, blocks, outputs
from tests.support.ranks import DIED, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page not in HEAVY], ids=lambda page: page.name
)
def test_a_pages_code_runs(page, tmp_path):
    assert outputs(page, tmp_path) == [shown for _, shown in blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.quick_cases(4)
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


@pytest.mark.parametrize("package", ["", ".accelerate", ".lightning", ".testing", ".transformers", ".trl"])
def test_each_public_name_has_its_arguments_and_an_example(package):
    module = importlib.import_module(f"resumable{package}")
    for name in module.__all__:
        value = getattr(module, name)
        if not (isinstance(value, type) and issubclass(value, Exception)):
            assert "Examples:" in value.__doc__, name
            assert re.search("Args:|Attributes:|takes no arguments", value.__doc__), name


def test_the_tutorials_job_is_killed_and_resumed(tmp_path, capfd, monkeypatch):
    def train(*arguments):
        sys.argv[1:] = arguments
        runpy.run_path("train.py")
        sys.stdout.flush()

    monkeypatch.chdir(tmp_path)
    make_data, *_, write_script = (code for code, _ in blocks(ROOT / "docs" / "tutorial" / "first-resume.md"))
    exec(make_data + write_script, {})
    assert run_ranks(2, lambda _: train("25"), join=False) == [DIED, DIED]
    run_ranks(2, lambda _: train(), join=False)
    assert capfd.readouterr().out.count("the sum is 499500") == 2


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
