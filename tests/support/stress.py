"""Kill 2 ranks of 2 workers again and again on a small cache. For a long run: `python -m tests.support.stress 200`."""

import json
import random
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from litdata import StreamingDataset

from tests.support.chunks import write_litdata
from tests.support.data import ids, loader_over
from tests.support.ranks import Job
from tests.support.s3 import s3_server

ROWS, CHUNK_ROWS, BATCH = 640, 20, 8


def damage(cache, chance):
    for path in sorted(path for path in cache.rglob("*") if path.is_file()):
        fate = chance.random()
        if fate < 0.2:
            path.unlink()
        elif fate < 0.4:
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    if chance.random() < 0.1:
        shutil.rmtree(cache, ignore_errors=True)


def stress(folder, s3, kills):
    """Returns the steps and epochs that were checked."""
    local = write_litdata(folder / "data", ROWS, CHUNK_ROWS, compression="zstd", compression_level="chunk")
    url = s3.upload(local, folder.name)
    uploaded = s3.contents(folder.name)
    chunk = json.loads((local / "index.json").read_text())["chunks"][0]["chunk_bytes"]
    source = StreamingDataset(url, cache_dir=str(folder / "index"), storage_options=s3.options, shuffle=True)
    checkpoint, chance = folder / "state.pt", random.Random(0)

    def make(**options):
        dataset = {"cache_dir": folder / "cache", "cache_size": 4 * chunk, "open_shards": 2}
        return loader_over(source, BATCH, dataset, lanes=4, **options)

    def train(rank, epochs):
        warnings.simplefilter("ignore")
        loader = make(num_workers=2, sync_timeout=60)
        if checkpoint.exists():
            loader.load_state_dict(torch.load(checkpoint))
        last = loader.epoch + epochs
        with (folder / f"log{rank}").open("a", buffering=1) as log:
            while loader.epoch < last:
                for batch in loader:
                    log.write(json.dumps([loader.epoch, loader.step, batch["id"].tolist()]) + "\n")
                    torch.distributed.barrier()
                    if rank == 0:
                        torch.save(loader.state_dict(), folder / "state.new")
                        (folder / "state.new").replace(checkpoint)
        return last

    s3.fail(0.05)
    for _ in range(kills):
        with Job(2, lambda rank: train(rank, 10**6)) as job:
            time.sleep(chance.uniform(0.2, 2.5))
            assert all(process.is_alive() for process in job.processes), job.results(90)
        damage(folder / "cache", chance)
    with Job(2, lambda rank: train(rank, 2)) as job:
        epochs, _ = job.results(120)

    reference = loader_over(
        StreamingDataset(str(local), shuffle=True), BATCH, {"open_shards": 2, "cache_dir": folder / "other"}, lanes=4
    )
    sequences = [ids(reference) for _ in range(epochs)]
    assert all(sorted(row for batch in sequence for row in batch) == list(range(ROWS)) for sequence in sequences)
    for rank in range(2):
        # A step that was logged and not yet saved comes again, and must then be the same.
        logged = dict.fromkeys((folder / f"log{rank}").read_text().splitlines())
        expected = [
            [epoch, step, batch]
            for epoch, sequence in enumerate(sequences)
            for step, batch in enumerate(sequence[rank::2], 1)
        ]
        assert list(map(json.loads, logged)) == expected
    assert s3.contents(folder.name) == uploaded
    return len(expected), epochs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, s3_server(Path(scratch)) as server:
        print("{} steps in {} epochs were exact".format(*stress(Path(scratch), server, int(sys.argv[1]))))
