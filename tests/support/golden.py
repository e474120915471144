"""Frozen states, each with the batches that must follow it.

`python -m tests.support.golden` adds those that are missing. It never rewrites one: a released state stays.
"""

import json
import random
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, mix, open_mds
from tests.support import data
from tests.support.data import loader_over

FOLDER = Path(__file__).parents[1] / "golden"
FILES, VERSION_1 = FOLDER / "files", FOLDER / "v1"
SIZES = [150, 7, 90]


def shuffled(source):
    return source.shuffle(seed=7, buffer_size=20)


def parquet():
    return data.stream("parquet", sorted(FILES.glob("parquet/*")))


def jsonl():
    return data.stream("json", sorted(FILES.glob("jsonl/*")))


def drawn(row):
    return {"id": row["id"] + 1000 * (random.randrange(9) + np.random.randint(9) + torch.randint(9, ()).item())}


def litdata_source():
    import litdata

    return litdata.StreamingDataset(str(FILES / "litdata"), shuffle=True)


def mds():
    from tests.support.chunks import import_mosaic

    import_mosaic()
    return open_mds(FILES / "mds", shuffle=True, seed=3)


def stages():
    before = parquet().filter(lambda row: row["id"] % 5).map(lambda batch: batch, batched=True, batch_size=9)
    return shuffled(before).map(drawn)


def mixture():
    return mix(
        {"web": shuffled(parquet()), "code": shuffled(data.numbers(30, first=500))}, {"web": 3, "code": 1}, "all"
    )


LOADERS = {
    "parquet": lambda: loader_over(shuffled(parquet()), lanes=3),
    "jsonl": lambda: loader_over(shuffled(jsonl()), lanes=2),
    "strides": lambda: loader_over(jsonl(), lanes=4),
    "generator": lambda: loader_over(shuffled(data.generated(SIZES)), lanes=2),
    "arrow": lambda: loader_over(shuffled(data.numbers(200, 13)), lanes=1),
    "short_shards": lambda: loader_over(data.numbers(900, 45).shuffle(seed=7, buffer_size=50), 8),
    "short_generators": lambda: loader_over(data.generated([20] * 45).shuffle(seed=7, buffer_size=50), 8),
    "map_style": lambda: loader_over(data.table(300), dataset={"shuffle_buffer": 20}, lanes=2),
    "stages": lambda: loader_over(stages(), lanes=2),
    "repeat": lambda: loader_over(shuffled(data.numbers(30)).repeat(9), lanes=2),
    "whole_stream": lambda: loader_over(shuffled(parquet().filter(lambda row: row["id"] % 9).skip(10)), lanes=2),
    "interleave": lambda: loader_over(shuffled(datasets.interleave_datasets([parquet(), data.numbers(99, first=500)]))),
    "mix": lambda: loader_over(mixture(), lanes=2),
    "saved_rows": lambda: loader_over(stages(), dataset={"snapshot": "rows"}, lanes=2),
    "plain_loader": lambda: StatefulDataLoader(ResumableDataset(shuffled(parquet())), 4),
    "litdata": lambda: loader_over(litdata_source(), 2, lanes=2),
    "mds": lambda: loader_over(mds(), 2, lanes=2),
}


def following(loader):
    """The rest of the epoch, and the start of the next."""
    return data.ids(loader) + data.ids(islice(loader, 5))


def write_missing():
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.chunks import write_litdata, write_mds
    from tests.support.training import fit

    if not FILES.exists():
        data.write_parquet(FILES / "parquet", SIZES, row_group_size=64)
        data.write_jsonl(FILES / "jsonl", SIZES)
        write_litdata(FILES / "litdata", [{"id": number} for number in range(90)], compression="zstd")
        write_mds(FILES / "mds", 60, compression="gz")
    VERSION_1.mkdir(exist_ok=True)
    for name, make in LOADERS.items():
        if not (VERSION_1 / f"{name}.pt").exists():
            loader = make()
            batches = iter(loader)
            list(islice(batches, 17))
            torch.save(loader.state_dict(), VERSION_1 / f"{name}.pt")
            rest = data.ids(batches) + data.ids(islice(loader, 5))
            (VERSION_1 / f"{name}.json").write_text(json.dumps(rest) + "\n")
    if not (VERSION_1 / "trainer.ckpt").exists():
        saver = ModelCheckpoint(VERSION_1, "trainer", every_n_train_steps=4, save_top_k=1)
        events = fit(accumulate_grad_batches=2, val_check_interval=2, callbacks=[saver], max_steps=7)[0]
        checkpoint = torch.load(VERSION_1 / "trainer.ckpt")
        torch.save({**checkpoint, "callbacks": {}}, VERSION_1 / "trainer.ckpt")  # without this folder's path
        first = next(place for place, event in enumerate(events) if event[:2] == ("epoch end", 0))
        (VERSION_1 / "trainer.json").write_text(json.dumps(events[first:]) + "\n")


if __name__ == "__main__":
    write_missing()
