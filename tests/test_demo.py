"""examples/crash_and_resume.py, on a user's own data."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.hub import hub
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[1]
DEMO = str(ROOT / "examples" / "crash_and_resume.py")
EXACT = r"lost: +0\nrows repeated: +0\nfirst differing batch: none\nweights equal: +yes"
pytestmark = pytest.mark.filterwarnings("ignore")


def demo(*arguments, prepare=lambda names: None):
    """Returns what it exits with."""

    def work(_):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_PORT"):
            del os.environ[name]
        sys.argv = [DEMO, *map(str, arguments)]
        main = runpy.run_path(DEMO)["main"]
        prepare(main.__globals__)
        with pytest.raises(SystemExit) as stop:
            main()
        sys.stdout.flush()
        return stop.value.code

    return run_ranks(1, work, limit=200, join=False)[0]


@pytest.fixture
def everyday_files(tmp_path):
    for part in range(4):
        lines = [f'{number},"café {part}, ligne {number}"' if number % 9 else f"{number}," for number in range(1500)]
        (tmp_path / f"{part}.csv").write_bytes("\r\n".join(["id,body", *lines]).encode("utf-8-sig"))
    return sorted(tmp_path.glob("*.csv"))


def test_everyday_files(everyday_files, capfd):
    assert demo("--column", "body", "--data", *everyday_files) == 0
    assert re.search(EXACT, capfd.readouterr().out)


def test_it_fails_when_the_resume_is_not_exact(everyday_files, capfd):
    def forget_the_position(names):
        names["Bigrams"].on_save_checkpoint = lambda self, checkpoint: checkpoint.pop("resumable")

    assert "not exact" in demo("--column", "body", "--data", *everyday_files, prepare=forget_the_position)
    assert re.search(r"repeated: +[1-9].*\nfirst differing batch: \d+\nweights equal: +no", capfd.readouterr().out)


def test_a_wrong_column_is_named(everyday_files, capfd):
    assert demo("--data", *everyday_files) == 1
    assert "Pass --column with one of ['id', 'body']" in capfd.readouterr().err


def test_a_hub_name(tmp_path):
    (tmp_path / "repository").mkdir()
    for part in range(6):
        table = pa.table({"text": [f"café {part}, line {number}" for number in range(1000)]})
        pq.write_table(table, tmp_path / "repository" / f"train-0000{part}-of-00006.parquet")
    # The Hub's viewer lives on another host, and the test stays on loopback.
    start = f"import datasets, runpy; datasets.config.USE_PARQUET_EXPORT = False; runpy.run_path({DEMO!r})['main']()"
    with hub("example/text-1.0", tmp_path / "repository") as endpoint:
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", start, "--data", "example/text-1.0"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert re.search(EXACT, result.stdout)
