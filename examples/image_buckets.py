"""Images in batches of one aspect ratio, loaded late and on threads. Kill it, and start it again.

python examples/image_buckets.py --die-at 12
python examples/image_buckets.py
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from resumable import ResumableDataLoader, ResumableDataset, bucket

CHECKPOINT, FOLDER = Path("images.pt"), Path("images")
SHAPES = [(48, 32), (40, 40), (32, 48)]


def write_images():
    """Returns the manifest. It holds the sizes, so no image is opened to find its bucket."""
    FOLDER.mkdir(exist_ok=True)
    manifest = [{"path": str(FOLDER / f"{n}.png"), "size": (40 + n * 7 % 50, 40 + n * 11 % 50)} for n in range(200)]
    for row in manifest:
        Image.new("RGB", row["size"]).save(row["path"])
    return manifest


def nearest_shape(row):
    width, height = row["size"]
    return min(SHAPES, key=lambda shape: abs(shape[0] / shape[1] - width / height))


def load(rows):
    images = [np.asarray(Image.open(row["path"]).resize(nearest_shape(row))) for row in rows]
    return {"pixels": np.stack(images), "paths": [row["path"] for row in rows]}


def main(die_at):
    batches = bucket(write_images(), nearest_shape, batch_size=8).map(load, threads=4)
    loader = ResumableDataLoader(ResumableDataset(batches, shuffle_buffer=200), batch_size=None)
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
    print(f"trained on {len(trained)} images, of which {len(set(trained))} differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--die-at", type=int, help="the step at which the job kills itself")
    main(parser.parse_args().die_at)
