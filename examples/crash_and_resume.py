"""Train a tiny model with dropout on 2 ranks, kill it with SIGKILL, resume it, and compare with an uninterrupted run.

python examples/crash_and_resume.py [--data FILE [FILE ...] | --data HUB_NAME [--config NAME]] [--column text]
"""

import argparse
import json
import logging
import multiprocessing
import os
import signal
import sys
import sysconfig
import tempfile
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import datasets
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from resumable import ResumableDataset
from resumable.lightning import ResumableDataModuleMixin

RANKS, BLOCK, BATCH = 2, 129, 32
BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet", ".arrow": "arrow", ".txt": "text"}


def open_text(options):
    names = options.data or sorted(map(str, Path(sysconfig.get_path("stdlib")).glob("*.py")))
    builder = next((BUILDERS[suffix] for suffix in Path(names[0].lower()).suffixes if suffix in BUILDERS), None)
    if len(names) == 1 and not builder and not Path(names[0]).is_file():
        return datasets.load_dataset(names[0], options.config, split="train", streaming=True)
    return datasets.load_dataset(builder or "text", data_files=names, split="train", streaming=True)


def into_blocks(texts):
    data = "\n".join(str(text) for text in texts if text).encode()
    starts = range(0, len(data) - BLOCK + 1, BLOCK)
    return {"bytes": [torch.tensor(list(data[start : start + BLOCK])) for start in starts]}


class Text(ResumableDataModuleMixin, L.LightningDataModule):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def train_dataloader(self):
        column = self.options.column
        source = open_text(self.options).select_columns([column])
        source = source.map(into_blocks, batched=True, input_columns=column, remove_columns=column)
        dataset = ResumableDataset(source.shuffle(seed=42, buffer_size=1000))
        return DataLoader(dataset, batch_size=BATCH, num_workers=2)


class Bigrams(L.LightningModule):
    def __init__(self, folder, die_at):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(256, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 256))
        self.folder, self.die_at = folder, die_at

    def training_step(self, batch, batch_idx):
        if self.global_step == self.die_at and self.trainer.is_global_zero:
            os.killpg(0, signal.SIGKILL)  # both ranks and all their workers
        tokens = batch["bytes"]
        with (self.folder / f"rank{self.global_rank}.jsonl").open("a") as log:
            log.write(json.dumps([zlib.crc32(row.numpy().tobytes()) for row in tokens]) + "\n")
        loss = torch.nn.functional.cross_entropy(self.layers(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(tokens))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def check_data(options):
    try:
        columns = list(next(iter(open_text(options)), {}))
    except Exception as error:
        sys.exit(f"Cannot read --data: {error}")
    if options.column not in columns:
        sys.exit(f"The data has no column {options.column!r}. Pass --column with one of {columns}.")


def train(options, folder, save_every=None, die_at=None, checkpoint=None):
    warnings.filterwarnings("ignore", module="lightning|torch")
    for name in list(logging.root.manager.loggerDict):
        if "lightning" in name:
            logging.getLogger(name).setLevel(logging.ERROR)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Bigrams(folder, die_at)
    saver = ModelCheckpoint(folder, "latest", every_n_train_steps=save_every)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    limits = {"max_epochs": 1, "max_steps": options.max_steps}
    trainer = L.Trainer(accelerator="cpu", devices=RANKS, strategy="ddp_fork", callbacks=[saver], **limits, **quiet)
    trainer.fit(model, Text(options), ckpt_path=checkpoint)
    torch.save((model.state_dict(), trainer.callback_metrics["loss"].item()), folder / "outcome.pt")


def run_apart(work, exit_code=0):
    """In a process group of its own, so that it can be killed whole. Forking saves importing everything again."""
    job = multiprocessing.get_context("fork").Process(target=lambda: (os.setsid(), work()))
    job.start()
    try:
        job.join(timeout=1800)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    if job.exitcode != exit_code:
        sys.exit(job.exitcode or "The job did not end as planned.")


def launch(options, folder, exit_code=0, **plan):
    """Returns each rank's batches."""
    folder.mkdir()
    run_apart(lambda: train(options, folder, **plan), exit_code)
    logs = [folder / f"rank{rank}.jsonl" for rank in range(RANKS)]
    return [list(map(json.loads, log.read_text().splitlines())) if log.exists() else [] for log in logs]


def compare(options, scratch):
    print("1. An uninterrupted run", flush=True)
    expected = launch(options, scratch / "whole")
    steps = len(expected[0])
    if steps < 2:
        sys.exit(f"This data gives {steps} step(s), which leaves no middle to cut. Pass about 30 KB of text or more.")
    saved, killed = steps // 2, steps // 2 + steps // 10
    print(f"2. The same run, saved at step {saved} and killed in step {killed} of {steps}", flush=True)
    before = launch(options, scratch / "killed", -signal.SIGKILL, save_every=saved, die_at=killed)
    print("3. The resumed run", flush=True)
    after = launch(options, scratch / "resumed", checkpoint=scratch / "killed" / "latest.ckpt")

    found = [first[:saved] + rest for first, rest in zip(before, after, strict=True)]
    wanted, got = (Counter(row for rank in run for batch in rank for row in batch) for run in (expected, found))
    pairs = enumerate(zip_longest(zip_longest(*expected), zip_longest(*found)))
    differing = next((step for step, (one, other) in pairs if one != other), None)
    weights, losses = zip(*(torch.load(scratch / run / "outcome.pt") for run in ("whole", "resumed")), strict=True)
    equal = all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])
    print(f"rows trained:          {wanted.total()}")
    print(f"rows lost:             {(wanted - got).total()}")
    print(f"rows repeated:         {(got - wanted).total()}")
    print(f"first differing batch: {'none' if differing is None else differing}")
    print(f"weights equal:         {'yes' if equal else 'no'}")
    print(f"the epoch's loss:      {losses[0]:.6f} uninterrupted, {losses[1]:.6f} resumed")
    return equal and differing is None and losses[0] == losses[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", help="files, or a Hub name; the default is Python's standard library")
    parser.add_argument("--config", help="the configuration of a Hub dataset that has several")
    parser.add_argument("--column", default="text", help="the column that holds the text")
    parser.add_argument("--max-steps", type=int, default=600)
    options = parser.parse_args()
    run_apart(lambda: check_data(options))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if compare(options, Path(scratch)) else "The resume was not exact.")


if __name__ == "__main__":
    main()
