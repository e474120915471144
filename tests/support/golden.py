"""Frozen states, each with the batches that must follow it.

`python -m tests.support.golden` adds those that are missing. It never rewrites one: a released state stays.
"""

import gzip
import io
import json
import random
import shutil
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, batch_by_length, from_shards, mix, open_documents, open_mds, open_tokens, pack
from tests.support import data
from tests.support.data import loader_over

FOLDER = Path(__file__).parents[1] / "golden"
FILES, VERSION_1, VERSION_2, VERSION_3 = (FOLDER / name for name in ("files", "v1", "v2", "v3"))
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


def formatted(builder, pattern, **options):
    return data.stream(builder, sorted(FILES.glob(f"formats/{pattern}")), **options)


def id_loader(source, name="id", batch_size=4, **options):
    """Each row stands for its first number."""

    def collate(rows):
        return {"id": torch.tensor([int(np.ravel(row[name])[0]) for row in rows])}

    return loader_over(source, batch_size, collate_fn=collate, **options)


def documents(source):
    return source.map(lambda row: {"input_ids": [1 + row["id"]] * (1 + row["id"] % 7)}, remove_columns="tokens")


def by_tokens(weights):
    sources = {"web": documents(shuffled(parquet())), "code": documents(shuffled(data.numbers(30, first=500)))}
    return mix(sources, weights, "all", by="input_ids")


def mosaic_sample():
    from tests.support.chunks import import_mosaic

    copy = shutil.copytree(FILES / "mds", Path(tempfile.mkdtemp(), "mds"))  # its constructor unpacks in place
    return import_mosaic().StreamingDataset(local=str(copy), epoch_size=100, shuffle=True, batch_size=1)


def extended():
    sources = {"a": data.generated([90, 2]), "b": data.generated([2, 90]).map(lambda row: {"id": row["id"] + 500})}
    return loader_over(mix(sources), lanes=2)


def changed():
    """It resumes from the state of another loader, which `BEFORE` makes."""
    return id_loader(pack(by_tokens({"web": 1, "code": 1}), 8, method="fit"), "input_ids", dataset=CONTINUE, lanes=3)


CONTINUE = {"on_change": "continue"}
LOADERS_2 = {
    **LOADERS,
    # Only where `datasets` knows a JSON file's features is it split by bytes.
    "strides": lambda: loader_over(formatted("json", "*.gz", chunksize=500), lanes=4),
    "jsonl": lambda: loader_over(
        shuffled(data.stream("json", sorted(FILES.glob("jsonl/*")), features=parquet().features)), lanes=2
    ),
    "bytes": lambda: id_loader(shuffled(formatted("text", "*.txt", chunksize=100)), "text", lanes=2),
    "csv": lambda: loader_over(shuffled(formatted("csv", "*.csv", chunksize=16))),
    "tar": lambda: id_loader(shuffled(formatted("webdataset", "*.tar")), "cls"),
    "list": lambda: loader_over(data.shard_rows([200])[0], dataset={"shuffle_buffer": 1}, lanes=2),
    "tokens": lambda: id_loader(
        open_tokens(FILES / "formats/*.bin", 2, dtype="uint16", shuffle=True), "input_ids", lanes=2
    ),
    "from_shards": lambda: loader_over(
        from_shards([0, 100], lambda first, start: map(data.row, range(first + start, first + 100))),
        dataset={"shuffle_buffer": 20},
    ),
    "mosaic_sample": lambda: loader_over(mosaic_sample(), lanes=2),
    "extended": extended,
    "split": lambda: id_loader(pack(by_tokens({"web": 3, "code": 1}), 8, eos=0), "input_ids", lanes=2),
    "fit": lambda: id_loader(pack(documents(shuffled(parquet())), 6, method="fit"), "input_ids", lanes=2),
    "by_length": lambda: id_loader(batch_by_length(documents(shuffled(parquet())), 16), batch_size=None, lanes=2),
    "changed": changed,
}
LOADERS_3 = {
    **LOADERS_2,
    "documents": lambda: id_loader(open_documents(FILES / "documents" / "a.ds", shuffle=True), "input_ids", lanes=2),
}
BEFORE = {"changed": LOADERS_2["split"]}


def following(loader):
    """The rest of the epoch, and the start of the next."""
    return data.ids(loader) + data.ids(islice(loader, 5))


def write_formats(folder):
    folder.mkdir()
    (folder / "a.txt").write_text("".join(f"{number}\n" for number in range(200)))
    (folder / "a.csv").write_text("id,text\n" + "".join(f'{number},"two\nlines"\n' for number in range(200)))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress((FILES / "jsonl" / "part-000.jsonl").read_bytes(), mtime=0))
    for number in range(2):
        np.arange(200 * number, 200 * number + 201, dtype=np.uint16).tofile(folder / f"{number}.bin")
    with tarfile.open(folder / "a.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for number in range(90):
            member = tarfile.TarInfo(f"{number}.cls")
            member.size = len(str(number))
            tar.addfile(member, io.BytesIO(str(number).encode()))


def write_missing():
    if not (FILES / "formats").exists():
        write_formats(FILES / "formats")
    if not (FILES / "documents").exists():
        (FILES / "documents").mkdir()
        np.arange(600, dtype="<u2").tofile(FILES / "documents" / "a.ds")
        np.arange(3, 601, 3, dtype="<u8").tofile(FILES / "documents" / "a.ds.index")
    VERSION_3.mkdir(exist_ok=True)
    for name, make in LOADERS_3.items():
        if not (VERSION_3 / f"{name}.pt").exists():
            loader = make()
            if name in BEFORE:
                loader.load_state_dict(data.advanced(BEFORE[name](), 9).state_dict())
            batches = iter(loader)
            list(islice(batches, 17))
            torch.save(loader.state_dict(), VERSION_3 / f"{name}.pt")
            rest = data.ids(batches) + data.ids(islice(loader, 5))
            (VERSION_3 / f"{name}.json").write_text(json.dumps(rest) + "\n")


if __name__ == "__main__":
    write_missing()
