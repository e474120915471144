import json
import subprocess
import sys
import tracemalloc
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, mix
from resumable.__main__ import main
from tests.support import data
from tests.support.data import advanced, loader_over
from tests.support.training import fit

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCE = data.numbers(200, 8).shuffle(seed=0, buffer_size=10)


def inspected(path, capsys, *flags):
    assert main(["inspect", str(path), *flags]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if flags else out


def test_a_trainer_checkpoint(tmp_path, capsys):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=10)
    fit(callbacks=[saver])
    (state,) = inspected(saver.best_model_path, capsys, "--json")
    assert (state["epoch"], state["step"], state["rows"]) == (1, 3, 12)


def test_files_and_folders_give_the_live_figures(tmp_path, capsys):
    loader = advanced(loader_over(SOURCE, lanes=2, dataset={"open_shards": 2}), 30)
    progress = loader.progress()
    assert (progress["step"], progress["rows"], sum(progress["shards"].values())) == (30, 120, 8)
    assert [lane["fraction"] for lane in progress["lanes"]] == [0.6, 0.6]
    model = torch.nn.Linear(2, 2)
    torch.save({"model": model, "args": Namespace(a={1}), "data": [loader.state_dict()]}, tmp_path / "file.pt")
    dcp.save({"model": model, "data": {"train": loader.state_dict()}}, checkpoint_id=tmp_path / "folder")
    assert inspected(tmp_path / "file.pt", capsys, "--json") == [{"key": "data.0", **progress}]
    assert inspected(tmp_path / "folder", capsys, "--json") == [{"key": "data.train", **progress}]


def test_uncounted_lanes_have_a_fraction_too(tmp_path):
    loader = advanced(loader_over(data.parquet(tmp_path, [500, 500]).shuffle(seed=0, buffer_size=20)), 125)
    assert loader.progress()["lanes"][0]["fraction"] == pytest.approx(0.5, abs=0.03)


def test_a_plain_loader_has_a_state_for_each_worker(tmp_path, capsys):
    torch.save(advanced(StatefulDataLoader(ResumableDataset(SOURCE), 4, num_workers=2), 5).state_dict(), tmp_path / "a")
    assert [state["rows"] for state in inspected(tmp_path / "a", capsys, "--json")] == [12, 8]


def test_the_text(tmp_path, capsys):
    failing = data.numbers(200).map(lambda row: {"x": 1 / row["id"]})
    mixture = mix({"web\x1b[2J": failing, "code": SOURCE}, {"web\x1b[2J": 3, "code": 1})
    loader = advanced(loader_over(mixture, dataset={"max_bad_rows": 1}, lanes=2, collate_fn=list), 10)
    torch.save([loader.state_dict(), advanced(loader_over(SOURCE, 2, lanes=50), 25).state_dict()], tmp_path / "a")
    text = inspected(tmp_path / "a", capsys)
    for part in (
        "epoch 0, step 10, 40 rows",
        r"source web\x1b[2J: 75.0%",
        "skipped rows: 1",
        "row 0 of shard",
        "lane 1 ",
    ):
        assert part in text
    assert "50 lanes" in text
    assert "fastest [###############...............]  50%" in text
    assert "\x1b" not in text


def test_no_tensor_is_loaded_and_no_code_runs(tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save(
        {"trap": Trap(), "weights": torch.zeros(20_000_000), "data": loader_over(SOURCE).state_dict()}, tmp_path / "a"
    )
    with (tmp_path / "a").open("r+b") as file:  # reading the tensor would now fail its checksum
        file.seek(40_000_000)
        file.write(b"damage")
    tracemalloc.start()
    assert len(inspected(tmp_path / "a", capsys, "--json")) == 1
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5_000_000
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["truncated", "foreign", "stateless", "missing", "folder"])
def test_a_bad_file_gets_one_line(name, tmp_path, capsys):
    torch.save({"weights": torch.zeros(9)}, tmp_path / "stateless")
    torch.save(loader_over(SOURCE).state_dict(), tmp_path / "whole")
    (tmp_path / "truncated").write_bytes((tmp_path / "whole").read_bytes()[:300])
    (tmp_path / "foreign").write_text("id,text\n")
    (tmp_path / "folder").mkdir()
    assert main(["inspect", str(tmp_path / name)]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert name in err


def test_as_a_module(tmp_path):
    command = [sys.executable, "-m", "resumable", "inspect", tmp_path / "nothing"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
