"""Audio from a manifest, in batches of at most 20 seconds with their padding. Kill it, and start it again.

python examples/audio_by_duration.py --die-at 12
python examples/audio_by_duration.py
"""

import argparse
import json
import os
import signal
import wave
from pathlib import Path

import datasets
import numpy as np
import torch

from resumable import ResumableDataLoader, ResumableDataset, batch_by_length

CHECKPOINT, FOLDER, RATE = Path("audio.pt"), Path("audio"), 8000


def write_clips():
    FOLDER.mkdir(exist_ok=True)
    rows = [{"path": str(FOLDER / f"{number}.wav"), "duration": 0.5 + number % 9 / 2} for number in range(200)]
    for row in rows:
        with wave.open(row["path"], "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(bytes(2 * int(RATE * row["duration"])))
    (FOLDER / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path):
    with wave.open(path) as file:
        return torch.from_numpy(np.frombuffer(file.readframes(-1), np.int16) / 32768)


def load(rows):
    paths = [row["path"] for row in rows]
    return {"samples": torch.nn.utils.rnn.pad_sequence(list(map(read, paths)), batch_first=True), "paths": paths}


def main(die_at):
    write_clips()
    manifest = datasets.load_dataset("json", data_files=str(FOLDER / "manifest.jsonl"), split="train", streaming=True)
    batches = batch_by_length(manifest, 20, cost=lambda row: row["duration"]).map(load)
    loader = ResumableDataLoader(ResumableDataset(batches, shuffle_buffer=100), batch_size=None)
    trained = []  # it stands for the model: each row that it has been trained on
    if CHECKPOINT.exists():
        checkpoint = torch.load(CHECKPOINT)
        trained = checkpoint["trained"]
        loader.load_state_dict(checkpoint["data"])
    for batch in loader:
        trained += batch["paths"]
        if loader.step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if loader.step % 5 == 0:
            torch.save({"trained": trained, "data": loader.state_dict()}, "checkpoint.new")
            os.replace("checkpoint.new", CHECKPOINT)
    print(f"trained on {len(trained)} clips, of which {len(set(trained))} differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--die-at", type=int, help="the step at which the job kills itself")
    main(parser.parse_args().die_at)
