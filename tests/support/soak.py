"""Kill a job again and again while it changes course on a failing store. `python -m tests.support.soak 1000`.

Every token of the data is unique. The ledger holds the tokens of each step up to the last checkpoint, as the
weights would.
"""

import json
import logging
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
import warnings
from collections import Counter, deque
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
from fsspec.implementations.http import HTTPFileSystem
from litdata import StreamingDataset

from benchmarks.store import serving
from resumable import Origin, Pipeline, ResumableDataLoader, ResumableDataset, Schedule, mix, pack
from tests.support import data
from tests.support.chunks import write_litdata
from tests.support.pipelines import SCHEMA, TOKENS_AN_ID, Delay, document, ids_of, tokens_of, write
from tests.support.ranks import Job

FAILING_SHARE, HANG_SECONDS = 0.05, 120
FILES, BUFFER = 12, 40


@dataclass(frozen=True)
class Setup:
    weights: dict[str, int]
    files: dict[str, int]  # how many of each source's files are in use
    method: str = "split"
    ranks: int = 2
    workers: int = 1
    lanes: int = 2
    schedule: int = 0  # the tokens after which the weights have become equal; 0 keeps them as they are
    capped: tuple[str, ...] = ()
    excluded: tuple[Origin, ...] = ()
    fetches_ahead: int = 2  # batches that wait for `ack`
    steers: bool = True  # whether the job calls `set_weights` as it runs
    stateful: bool = False  # it stays for the whole run, and so do its lanes

    def changed(self, chance, unwanted):
        name = chance.choice(["parquet", "jsonl", "litdata"])
        weights = {**self.weights, name: chance.choice([0, 1, 2, 5])}
        grown = {**self.files, name: min(FILES, self.files[name] + 1)} if name in self.files else self.files
        return chance.choice(
            [
                replace(self, ranks=chance.choice([1, 2, 2, 2, 3])),
                replace(self, workers=chance.choice([0, 1, 1, 2])),
                replace(self, lanes=self.lanes if self.stateful else chance.randint(1, 5)),
                replace(self, schedule=chance.choice([0, 10**4, 10**6])),
                replace(self, capped=tuple(sorted({*self.capped} ^ {name}))),
                replace(self, excluded=(*self.excluded, *chance.sample(unwanted, 20))),
                replace(self, weights=weights if any(weights.values()) else self.weights),
                replace(self, method=chance.choice(["split", "fit"])),
                replace(self, files=grown),
                replace(self, fetches_ahead=chance.randint(0, 4), steers=chance.random() < 0.7),
            ]
        )


class Soak:
    def __init__(self, folder, url, rows):
        self.folder, self.checkpoint = folder, folder / "state.pt"
        self.names = {
            # Later files sort first.
            kind: [f"{99 - number}-{(place * FILES + number) * rows}-{rows}.{kind}" for number in range(FILES)]
            for place, kind in enumerate(["parquet", "jsonl"])
        }
        for name in data.flat(self.names.values()):
            write(folder / "bucket" / name)
        self.chunked_ids = range(2 * FILES * rows, 3 * FILES * rows)
        write_litdata(folder / "bucket" / "chunks", map(document, self.chunked_ids), rows // 2, compression="zstd")
        options = {"cache_dir": str(folder / "index"), "storage_options": {"endpoint_url": url}}
        self._chunked, self._url, self._streams = StreamingDataset("s3://bucket/chunks", **options), url, {}

    def prepare(self, setup):
        """`datasets` does not retry its listing, so that is done while the store is well."""
        HTTPFileSystem.clear_instance_cache()  # forked ranks have spoiled the connections that `datasets` keeps
        for kind, count in setup.files.items():
            if (kind, count) not in self._streams:
                urls = [f"{self._url}/bucket/{name}" for name in sorted(self.names[kind][:count])]
                options = {"chunksize": 2000} if kind == "jsonl" else {}
                features = datasets.Features.from_arrow_schema(SCHEMA)
                self._streams[kind, count] = data.stream(kind.rstrip("l"), urls, features=features, **options)

    def loader(self, setup):
        sources = {
            "litdata": Pipeline(self._chunked).stateful(Delay) if setup.stateful else self._chunked,
            **{kind: self._streams[kind, count] for kind, count in setup.files.items()},
        }
        weights = setup.weights
        if setup.schedule:
            weights = Schedule({0: weights, setup.schedule: dict.fromkeys(weights, 1)}, interpolate=True)
        mixture = mix(sources, weights, by="input_ids", max_passes=dict.fromkeys(setup.capped, 1))
        dataset = ResumableDataset(
            pack(mixture, 32, method=setup.method),
            shuffle_buffer=BUFFER,
            on_change="continue",
            exclude=setup.excluded,
            cache_dir=self.folder / "cache",
        )
        options = {"lanes": setup.lanes, "num_workers": setup.workers, "last_step": "uneven", "sync_timeout": 90}
        return ResumableDataLoader(dataset, 2, auto_ack=False, **options)

    def saved(self):
        return torch.load(self.checkpoint) if self.checkpoint.exists() else {"data": None, "steps": 0}

    def train(self, setup, rank, pause):
        """Rank 0 appends each step's tokens to the ledger, and then saves. It never leaves the epoch."""
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*(other rows|come twice)")
        logging.getLogger("resumable").setLevel(logging.WARNING)
        loader, saved = self.loader(setup), self.saved()
        if saved["data"]:
            loader.load_state_dict(saved["data"])
        batches, steps, ahead = iter(loader), saved["steps"], deque()
        names = [name for name, weight in setup.weights.items() if weight]
        steers = setup.steers and not setup.schedule and len(names) > 1
        while True:
            while len(ahead) <= setup.fetches_ahead and batches.is_open and batches.has_next():
                ahead.append(next(batches, None))
                if steers and ahead[-1] is not None and batches.has_next() and loader.step % 7 == 0:
                    chance = random.Random(loader.step)
                    loader.set_weights({name: chance.randint(1, 5) * (name in names) for name in setup.weights})
            if not ahead:
                return
            state, gathered = None, [None] * setup.ranks
            if (batch := ahead.popleft()) is not None:
                loader.ack()
                state = loader.state_dict()
            dist.all_gather_object(gathered, (state, [] if batch is None else batch["input_ids"].flatten().tolist()))
            steps += 1
            if rank == 0:
                with (self.folder / "ledger").open("a") as ledger:
                    ledger.write(f"\n{json.dumps([steps, data.flat(tokens for _, tokens in gathered)])}")
                torch.save({"data": next(state for state, _ in gathered if state), "steps": steps}, self.folder / "new")
                os.replace(self.folder / "new", self.checkpoint)
            time.sleep(pause)

    def ledger(self):
        """Each step's tokens. A step that was written and not saved was trained again, so its last entry counts."""
        lines = (self.folder / "ledger").read_text().splitlines()
        steps = dict(json.loads(line) for line in lines if re.fullmatch(r"\[.*\]\]", line))
        return {step: list(filter(None, steps[step])) for step in range(1, self.saved()["steps"] + 1)}


def soak(folder, kills, seed=0, stateful=False):
    """Returns the number of changes, of steps and of tokens."""
    failing, chance, faults = (
        multiprocessing.get_context("fork").Value("b", 0, lock=False),
        random.Random(seed),
        random.Random(seed),
    )

    def fault(_):
        return (
            faults.choice([429, 500, 503, "reset", "short"])
            if failing.value and faults.random() < FAILING_SHARE
            else None
        )

    with serving(folder, fault=fault) as store:
        os.environ["AWS_ALLOW_HTTP"] = "true"
        job = Soak(folder, store.url, rows=20 + 4 * kills)
        setup, changes = (
            Setup({"parquet": 2, "jsonl": 1, "litdata": 1}, {"parquet": 4, "jsonl": 1}, stateful=stateful),
            0,
        )
        first_files = [(kind, name) for kind in job.names for name in job.names[kind][: setup.files[kind]]]
        unwanted = [Origin(kind, name, row) for kind, name in first_files for row in range(0, len(ids_of(name)), 4)]
        excluded_after = {}  # by a row's id: the last step that may hold it

        def start(setup, pause=0.0):
            steps_saved = job.saved()["steps"]
            for origin in setup.excluded:
                excluded_after.setdefault(ids_of(origin.shard)[origin.row], steps_saved)
            failing.value = 0
            job.prepare(setup)
            failing.value = 1
            return Job(setup.ranks, lambda rank: job.train(setup, rank, pause))

        killed = 0
        while killed < kills:
            steps, deadline = job.saved()["steps"], time.monotonic() + HANG_SECONDS
            with start(setup, pause=0.01) as ranks:
                # Mostly after some steps, and else while it starts or works out a change.
                if chance.random() < 0.85:
                    while job.saved()["steps"] == steps and ranks.running():
                        assert time.monotonic() < deadline, f"no step in {HANG_SECONDS} s with {setup}"
                        time.sleep(0.01)
                    time.sleep(chance.uniform(0, 0.1))
                else:
                    time.sleep(chance.uniform(0, 0.5))
                if all(process.is_alive() for process in ranks.processes):
                    killed += 1
                else:  # a source has run out, so go on with others
                    ranks.results(HANG_SECONDS)
                    setup = replace(setup, files=dict.fromkeys(setup.files, FILES)).changed(chance, unwanted)
            if chance.random() < 0.5:
                setup, changes = setup.changed(chance, unwanted), changes + 1
        for name in setup.weights:  # read each source to its end
            last = replace(
                setup,
                weights={each: int(each == name) for each in setup.weights},
                schedule=0,
                ranks=2,
                workers=1,
                lanes=2,
            )
            with start(replace(last, files=dict.fromkeys(setup.files, FILES))) as ranks:
                ranks.results(HANG_SECONDS + kills)

    ids = [*data.flat(map(ids_of, data.flat(job.names.values()))), *job.chunked_ids]
    by_step = job.ledger()
    expected, ledger = Counter(tokens_of(ids)), Counter(data.flat(by_step.values()))
    assert all(step <= excluded_after.get(token // TOKENS_AN_ID, step) for step in by_step for token in by_step[step])
    lost = sorted({token // TOKENS_AN_ID for token in expected - ledger} - set(excluded_after))
    repeated = sorted({token // TOKENS_AN_ID for token in ledger - expected})
    assert (lost, repeated) == ([], [])
    return changes, job.saved()["steps"], ledger.total()


if __name__ == "__main__":
    count = int(sys.argv[1]) // 2
    for stateful in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            changes, steps, tokens = soak(Path(scratch), count, stateful=stateful)
        print(f"{count:,} kills, {changes:,} changes, {steps:,} steps, {tokens:,} tokens: none lost, none repeated")
