"""The builders of media folders keep their metadata files in a set, whose order depends on the process."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image

SCRIPT = """
import sys, datasets, resumable
source = datasets.load_dataset("imagefolder", data_dir=sys.argv[1], split="train", streaming=True)
dataset = resumable.ResumableDataset(source, rank=int(sys.argv[2]), world_size=2)
print([row["id"] for row in dataset])
"""


@pytest.mark.slow
def test_two_processes_divide_a_folder_with_several_metadata_files(tmp_path):
    for first in range(0, 60, 10):
        (folder := tmp_path / f"part{first}").mkdir()
        rows = [{"file_name": f"{number}.png", "id": number} for number in range(first, first + 10)]
        (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for row in rows:
            Image.new("L", (1, 1)).save(folder / row["file_name"])
    found = []
    for rank in "01":
        environment = {**os.environ, "PYTHONHASHSEED": f"1{rank}", "HF_HOME": str(tmp_path / ".cache")}
        command = [sys.executable, "-c", SCRIPT, tmp_path, rank]
        found += json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=90).stdout)
    assert sorted(found) == list(range(60))
