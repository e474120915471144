"""examples/crash_and_resume.py, on a user's own data."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.hub import hub

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
DEMO = str(ROOT / "examples" / "crash_and_resume.py")
EXACT = r"lost: +0\nrows repeated: +0\nfirst differing batch: none\nweights equal: +yes"


def demo(folder, *arguments, prepare="", **environment):
    """In a new interpreter, since Lightning refuses to fork from one that has looked for a GPU."""
    script = f"import runpy\nnames = runpy.run_path({DEMO!r})['main'].__globals__\n{prepare}\nnames['main']()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HOME": str(folder), **environment}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


@pytest.fixture
def everyday_files(tmp_path):
    for part in range(4):
        lines = [f'{number},"café {part}, ligne {number}"' if number % 9 else f"{number}," for number in range(1500)]
        (tmp_path / f"{part}.csv").write_bytes("\r\n".join(["id,body", *lines]).encode("utf-8-sig"))
    return sorted(tmp_path.glob("*.csv"))


def test_everyday_files(everyday_files, tmp_path):
    result = demo(tmp_path, "--column", "body", "--data", *everyday_files)
    assert result.returncode == 0, result.stderr
    assert re.search(EXACT, result.stdout)


def test_it_fails_when_the_resume_is_not_exact(everyday_files, tmp_path):
    forget_the_position = """
def forget(self, checkpoint):
    loader = self.trainer.train_dataloader
    checkpoint["resumable"]["loaders"] = [type(loader)(loader.dataset).state_dict()]
names["Bigrams"].on_save_checkpoint = forget
"""
    result = demo(tmp_path, "--column", "body", "--data", *everyday_files, prepare=forget_the_position)
    assert result.returncode == 1
    assert "The resume was not exact" in result.stderr
    assert re.search(r"repeated: +[1-9].*\nfirst differing batch: \d+\nweights equal: +no", result.stdout)


def test_a_wrong_column_is_named(everyday_files, tmp_path):
    result = demo(tmp_path, "--data", *everyday_files)
    assert result.returncode == 1
    assert "Pass --column with one of ['id', 'body']" in result.stderr


def test_a_hub_name(tmp_path):
    (tmp_path / "repository").mkdir()
    for part in range(6):
        table = pa.table({"text": [f"café {part}, line {number}" for number in range(1000)]})
        pq.write_table(table, tmp_path / "repository" / f"train-0000{part}-of-00006.parquet")
    # The Hub's viewer lives on another host, and the test stays on loopback.
    no_viewer = "names['datasets'].config.USE_PARQUET_EXPORT = False"
    with hub("example/text-1.0", tmp_path / "repository") as endpoint:
        result = demo(tmp_path, "--data", "example/text-1.0", prepare=no_viewer, HF_ENDPOINT=endpoint)
    assert result.returncode == 0, result.stderr
    assert re.search(EXACT, result.stdout)
