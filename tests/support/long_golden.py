"""Frozen runs that are long enough to cross every boundary in the format, and states from after each kind of change.

Each is a state and two digests: of the batches before it, and of those after it. Files whose bytes depend on a
library's release are stored. The others are written again by each test run.

`python -m tests.support.long_golden` adds the missing ones of the format that the code writes. It never rewrites one.
"""

import hashlib
import io
import json
import random
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import (
    Origin,
    Pipeline,
    ResumableDataLoader,
    ResumableDataset,
    Schedule,
    batch_by_length,
    bucket,
    from_shards,
    mix,
    open_documents,
    open_mds,
    open_tokens,
    pack,
)
from resumable.order.shares import ShareTree
from tests.support import data, golden
from tests.support.data import loader_over

STORED = golden.FILES / "long"


@dataclass(frozen=True)
class Run:
    """`loaders` take a scratch folder. Each but the last gives `steps` batches, and the next goes on from its state."""

    loaders: tuple[Callable, ...]
    steps: int = 17
    then: int | None = None  # the batches that are compared after the state; None is the rest of the epoch


def run(*loaders, **options):
    return Run(loaders, **options)


def numbers_in(value):
    if isinstance(value, dict):
        return numbers_in(value[next(name for name in ("input_ids", "id", "cls", "text") if name in value)])
    if isinstance(value, list):
        return [numbers_in(each) for each in value]
    return value if isinstance(value, str) else hashlib.sha256(np.asarray(value, np.int64).tobytes()).hexdigest()[:8]


def digest_of(batches):
    return hashlib.sha256(json.dumps([numbers_in(batch) for batch in batches]).encode()).hexdigest()[:16]


def over(source, batch_size=16, lanes=2, **dataset):
    return loader_over(source, batch_size, dataset, lanes=lanes, collate_fn=list)


def changed(source, batch_size=16, lanes=2, **dataset):
    return over(source, batch_size, lanes, on_change="continue", **dataset)


def shuffled(source, buffer=100):
    return source.shuffle(seed=7, buffer_size=buffer)


def table(size, shards=1, first=0):
    return datasets.Dataset.from_dict({"id": range(first, first + size)}).to_iterable_dataset(shards)


def drawn(row):
    return {"id": row["id"] + 100_000 * random.randrange(9)}


async def unchanged(row):
    return row


def drawing(first, start):
    for number in range(start, 300):
        yield {"id": first + number, "more": [random.randrange(9)] * 20}


def documents(count, longest, first=0, shortest=1):
    sizes = np.random.RandomState(first).randint(shortest, longest + 1, count).tolist()
    return [{"input_ids": np.full(size, 1 + first + row, np.int32)} for row, size in enumerate(sizes)]


def lines(folder, sizes, width=1):
    files = [folder / f"{number:02}.txt" for number in range(len(sizes))]
    for number, (file, size) in enumerate(zip(files, sizes, strict=True)):
        file.write_text("".join(f"{number} {row:{width}}\n" for row in range(size)))
    return files


def text(folder, sizes, width=1, kept=slice(None)):
    return data.stream("text", lines(folder, sizes, width)[kept])


def batched(source, size=50):
    return source.map(lambda batch: batch, batched=True, batch_size=size)


def tar(folder, count, size):
    with tarfile.open(folder / "a.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(count):
            for name, contents in ((f"{number}.cls", str(number).encode()), (f"{number}.blob", bytes(size))):
                member = tarfile.TarInfo(name)
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))
    return data.stream("webdataset", [folder / "a.tar"])


def token_files(folder, names, tokens=12_000):
    for name in names:
        np.arange(tokens * name, tokens * (name + 1), dtype=np.int32).tofile(folder / f"{name}.bin")
    return open_tokens([folder / f"{name}.bin" for name in names], 2, dtype="int32", shuffle=True)


def remote_tokens(_):
    for number in range(2):
        tokens = (np.arange(12 << 20, dtype=np.uint32) // 4099 + number).astype(np.uint8)
        MemoryFileSystem().pipe(f"golden/{number}.bin", tokens.tobytes())
    urls = [f"memory://golden/{number}.bin" for number in range(2)]
    return over(open_tokens(urls, 1 << 16, dtype="uint8", shuffle=True), 4, 1)


def mds(_):
    from tests.support.chunks import import_mosaic

    import_mosaic()
    return over(open_mds(STORED / "mds", shuffle=True), 64, 1)


def parquet(name):
    return data.stream("parquet", [STORED / f"{name}.parquet"])


def web(buffer=100):
    return shuffled(table(900, 9).map(lambda row: {"input_ids": [1 + row["id"]] * (1 + row["id"] % 9)}), buffer)


def sources(*names):
    known = {"web": web(), "code": documents(300, 30, 1000), "wiki": documents(40, 9, 2000)}
    return {name: known[name] for name in names}


def recipe(until="first", by=None, **weights):
    return mix(sources(*weights), weights, until, by=by)


def nested(weights, by=None):
    return mix({"inner": recipe(**weights), "wiki": documents(400, 9, 2000)}, by=by)


def is_odd(row):
    return row["id"] % 2


BOUNDARIES = {
    "slices": run(lambda _: over(shuffled(table(900, 3).map(drawn)).map(drawn))),
    "async_slices": run(lambda _: over(shuffled(table(1500)).map(unchanged)), steps=41),
    "select_slices": run(lambda _: over(shuffled(table(3000)).select_columns("id"), 64, 1), steps=21),
    "generator_draws": run(lambda _: over(from_shards([0, 1000, 2000], drawing), shuffle_buffer=50)),
    "ranges": run(lambda _: over(datasets.Dataset.from_dict({"id": range(3000)}), shuffle_buffer=100)),
    "pieces": run(lambda _: over(shuffled(table(3000, 2)), lanes=3)),
    "open_shards": run(lambda _: over(shuffled(table(6000, 60), 200), lanes=1)),
    "table_chunks": run(lambda _: over(table(5000), 128, 1)),
    "parquet_chunks": run(lambda _: over(parquet("narrow"), 128, 1)),
    "parquet_bytes": run(lambda _: over(parquet("wide"), 32, 1)),
    "sizes": run(lambda folder: over(text(folder, [3000, *range(100, 400, 13)]), lanes=5)),
    "even_sizes": run(lambda folder: over(text(folder, [500, 230, 500, 200]), lanes=2)),
    "uneven_sizes": run(lambda folder: over(text(folder, [500, 140, 500, 140]), lanes=2)),
    "large_lines": run(lambda folder: over(shuffled(batched(text(folder, [1100], 1000))))),
    "small_lines": run(lambda folder: over(shuffled(batched(text(folder, [900], 1000))))),
    "tar_rows": run(lambda folder: over(tar(folder, 400, 1), lanes=1)),
    "tar_bytes": run(lambda folder: over(tar(folder, 60, 100_000), 2, 1)),
    "local_tokens": run(lambda folder: over(token_files(folder, [0, 1]), 512, 1)),
    "remote_tokens": run(remote_tokens),
    "chunks": run(mds),
    "split": run(lambda _: over(pack(documents(2000, 30), 64, eos=0), 8)),
    "fit": run(lambda _: over(pack(documents(5000, 60), 64, method="fit"), 80, 1)),
    "fit_short": run(lambda _: over(pack(documents(9000, 3), 1024, method="fit"), 1, 1), steps=5),
    "fit_trims": run(lambda _: over(pack(documents(6000, 40, shortest=25), 512, method="fit"), 8, 1)),
    "fit_long": run(lambda _: over(pack(documents(600, 90_000), 1 << 17, method="fit"), 1, 1), steps=3, then=3),
    "lengths": run(lambda _: over(batch_by_length(documents(5000, 60), 2000), None, 1), steps=40),
    "weights": run(lambda _: over(mix({"a": range(9000), "b": range(10**4, 2 * 10**4)}, {"a": 1, "b": 2**0.5}))),
    "tokens": run(lambda _: over(recipe("all", "input_ids", web=3, code=2, wiki=1))),
    "rare_repeats": run(
        lambda _: over(table(1).filter(lambda _: random.random() < 0.1).repeat(400), 1, 1), steps=2, then=30
    ),
    "rows_at_once": run(
        lambda _: StatefulDataLoader(ResumableDataset(Drawing()), 5, collate_fn=list),
    ),
}
CHANGES = {
    "other_lanes": run(lambda _: over(web()), lambda _: changed(web(), lanes=3), steps=9),
    "other_lanes_in_bytes": run(
        lambda folder: over(shuffled(text(folder, [2000])), lanes=1),
        lambda folder: changed(shuffled(text(folder, [2000])), lanes=3),
    ),
    "other_weights": run(lambda _: over(recipe(web=3, code=1)), lambda _: changed(recipe(web=1, code=1)), steps=9),
    "inner_weights": run(
        lambda _: over(nested({"web": 3, "code": 1}, "input_ids")),
        lambda _: changed(nested({"web": 1, "code": 1}, "input_ids")),
        steps=7,
    ),
    "added_source": run(
        lambda _: over(recipe("all", web=3, code=1)), lambda _: changed(recipe("all", web=3, code=1, wiki=1)), steps=9
    ),
    "dropped_source": run(lambda _: over(recipe(web=3, code=1)), lambda _: changed(recipe(web=1)), steps=9),
    "returned_source": run(
        lambda _: over(nested({"web": 3, "code": 1})),
        lambda _: changed(nested({"web": 3, "code": 0}), lanes=3),
        lambda _: changed(nested({"web": 1, "code": 1})),
        steps=5,
    ),
    "added_files": run(
        lambda folder: over(shuffled(text(folder, [300] * 4, kept=slice(1, 3)))),
        lambda folder: changed(shuffled(text(folder, [300] * 4))),
    ),
    "removed_file": run(
        lambda folder: over(shuffled(text(folder, [300] * 4))),
        lambda folder: changed(shuffled(text(folder, [300] * 4, kept=slice(3))), verify=False),
    ),
    "added_token_files": run(
        lambda folder: over(token_files(folder, [1], 900)),
        lambda folder: changed(token_files(folder, [0, 1], 900)),
        steps=5,
    ),
    "removed_token_file": run(
        lambda folder: over(token_files(folder, [0, 1, 2], 900)),
        lambda folder: changed(token_files(folder, [0, 2], 900), verify=False),
        steps=5,
    ),
    "other_stages": run(
        lambda _: over(batched(shuffled(table(2000, 4)))),
        lambda _: changed(shuffled(table(2000, 4)).filter(is_odd).map(drawn)),
        steps=3,
    ),
    "added_packer": run(lambda _: over(web()), lambda _: changed(pack(web(), 16, method="fit"), 4), steps=9),
    "other_packer": run(
        lambda _: over(pack(recipe("all", "input_ids", web=3, code=1, wiki=1), 16, eos=0), 4),
        lambda _: changed(pack(recipe("all", "input_ids", web=3, code=1, wiki=1), 24, eos=0), 4, 3),
        steps=31,
    ),
}


class Thinning:
    """Its state and its draws both decide its rows."""

    count = 0

    def __call__(self, row):
        self.count += 1
        return [drawn({"id": self.count}), row][: self.count % 3]

    def flush(self):
        return [{"id": self.count}]

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


def ramp(end=30_000, by=None, **options):
    schedule = Schedule({0: {"a": 9, "b": 0}, end: {"a": 1, "b": 9}}, interpolate=True)
    return mix({"a": range(3000), "b": range(10**4, 13_000)}, schedule, by=by, **options)


def json_lines(folder, odd_line=None):
    """Above 1 MB. An integer that is written as a float makes a file not plain, if the probe reaches it."""
    lines = [{"id": number, "filler": "x" * 1000} for number in range(1500)]
    if odd_line:
        lines[odd_line]["id"] = 1.0
    (folder / "a.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    features = datasets.Features(id=datasets.Value("int64"), filler=datasets.Value("string"))
    return data.stream("json", [folder / "a.jsonl"], features=features)


def indexed(folder, count, length):
    (np.arange(count * length) // length % 60_000).astype("<u2").tofile(folder / "a.ds")
    np.arange(length, (count + 1) * length, length, dtype="<u8").tofile(folder / "a.ds.index")
    return open_documents(folder / "a.ds", shuffle=True)


def rare_key(size):
    return lambda _: over(bucket(range(12_000), lambda row: row == 5, size), None, 1)


def many_sources(sources, lanes, by=None):
    members = {f"{number:03}": range(number * 1000, number * 1000 + 400) for number in range(sources)}
    weights = {name: 1 + int(name) % 7 for name in members}
    return lambda _: over(mix(members, weights, by=by), 4, lanes)


def excluding(step):
    return [Origin("web", "part 0", row) for row in range(0, 100, step)]


def signed_shards(_):
    shards = [(f"https://store.example/{number}.txt?signature=abcdef0123456789", 1000 * number) for number in range(3)]
    return over(from_shards(shards, lambda shard, start: range(shard[1] + start, shard[1] + 400)), shuffle_buffer=50)


NEW_IN_3 = {
    "signed_shards": run(signed_shards),
    "own_stages": run(lambda _: over(Pipeline(web()).filter(lambda _: random.random() < 0.8).map(drawn))),
    "threads": run(lambda _: over(Pipeline(web()).map(dict, threads=3))),
    "stateful": run(lambda _: over(Pipeline(shuffled(table(1500, 3))).stateful(Thinning))),
    "buckets": run(rare_key(16)),
    "large_buckets": run(rare_key(64)),
    "costs": run(lambda _: over(batch_by_length(range(3000), 30.5, cost=lambda row: row % 13 / 4 + 1), None)),
    "kept": run(lambda _: over(pack(web(), 16, keep=["id"]), 8)),
    "truncated": run(lambda _: over(pack(documents(2000, 30), 20, overlong="truncate"), 8)),
    "dropped": run(lambda _: over(pack(documents(2000, 30), 20, method="fit", overlong="drop"), 8)),
    "schedule": run(lambda _: over(ramp())),
    "schedule_by_cost": run(lambda _: over(ramp(by=lambda row: 1 + row % 7 / 2))),
    "many_lanes": run(lambda _: over(mix({f"{n}": range(n * 999, n * 999 + 999) for n in range(5)}), 3, 32)),
    "caps": run(lambda _: over(mix(sources("web", "wiki"), max_passes={"wiki": 3}))),
    "many_members": run(lambda _: over(mix({f"{n:02}": range(n * 99, n * 99 + 99) for n in range(17)}), lanes=1)),
    "12_sources_16_lanes": run(many_sources(12, 16), then=200),
    "12_sources_by_cost": run(many_sources(12, 16, by=lambda row: 1 + row % 5), then=200),
    "70_sources_23_lanes": run(many_sources(70, 23), then=200),
    "json_chunks": run(lambda folder: over(json_lines(folder), lanes=1)),
    "json_probe": run(lambda folder: over(json_lines(folder, odd_line=100), lanes=1)),
    "document_bounds": run(lambda folder: over(indexed(folder, 12_000, 2), 256, 1)),
    "document_bytes": run(lambda folder: over(indexed(folder, 300, 4000), 8, 1)),
    "other_schedule": run(lambda _: over(ramp()), lambda _: changed(ramp(2000), lanes=3)),
    "other_caps": run(
        lambda _: over(mix(sources("web", "wiki"), max_passes={"wiki": 9})),
        lambda _: changed(mix(sources("web", "wiki"), max_passes={"wiki": 6})),
        steps=9,
    ),
    "other_exclusions": run(
        lambda _: over(pack(recipe(web=3, code=1), 16, method="fit"), 4, exclude=excluding(6)),
        lambda _: changed(pack(recipe(web=3, code=1), 16, method="fit"), 4, exclude=excluding(2)),
    ),
    "became_a_member": run(
        lambda folder: over(shuffled(text(folder, [300] * 4))),
        lambda folder: changed(mix({"old": shuffled(text(folder, [300] * 4)), "new": range(900)})),
    ),
    "weights_beneath_stateful": run(
        lambda _: over(recipe("all", web=3, code=1).stateful(Thinning)),
        lambda _: changed(recipe("all", web=1, code=1).stateful(Thinning)),
        steps=9,
    ),
    "other_own_stages": run(
        lambda _: over(Pipeline(web()).map(dict)),
        lambda _: changed(Pipeline(web()).filter(is_odd).map(drawn), lanes=3),
        steps=9,
    ),
}


def in_epoch(epoch, make_loader):
    """A new loader that only gets `set_epoch`."""

    def make(folder):
        loader = make_loader(folder)
        loader.set_epoch(epoch)
        return loader

    return make


def in_third_epoch(source):
    def make(folder):
        loader = over(source(folder))
        for epoch in (1, 2):
            list(islice(loader, 20))
            loader.set_epoch(epoch)
        return loader

    return make


def blocking(step):
    return shuffled(table(2000, 4).filter(lambda row: row["id"] % step))


def padded(count):
    return [
        {"input_ids": [1 + row] * 9, "attention_mask": [1] * (row % 9) + [0] * (9 - row % 9)} for row in range(count)
    ]


def with_left_source(_):
    members = {"heavy": range(40), "a": range(1000, 3000), "b": range(5000, 7000), "c": range(8000, 9000)}
    return over(mix(members, {"heavy": 9, "a": 2, "b": 2**0.5, "c": 1}, max_passes={"heavy": 1}))


def steered(_):
    loader = over(pack(recipe("all", web=3, code=1), 16), 4)
    list(islice(loader, 5))
    loader.set_weights({"web": 1, "code": 2})
    return loader


def out_of_order(_):
    loader = loader_over(shuffled(table(2000, 4)), 16, lanes=2, collate_fn=list, auto_ack=False)
    tickets = [loader.ticket for _ in islice(loader, 9)]
    for ticket in tickets[::2]:
        loader.ack(ticket)
    return loader


NEW_IN_4 = {
    "live_weights": run(steered, steps=3),
    "acknowledged": run(out_of_order, steps=0),
    "found_skip": run(
        lambda folder: over(shuffled(text(folder, [300] * 4).filter(lambda row: "7" not in row["text"]).skip(400)))
    ),
    "rotated_rows": run(in_third_epoch(lambda _: shuffled(table(3000, 3)))),
    "rotated_bytes": run(in_third_epoch(lambda folder: shuffled(text(folder, [900] * 4)))),
    "rotated_strides": run(in_third_epoch(lambda _: shuffled(data.generated([900] * 4)))),
    "edited_filter": run(lambda _: over(blocking(70)), lambda _: changed(blocking(35)), steps=2),
    "masks": run(lambda _: over(pack(padded(2000), 16), 8)),
    "left_source": run(with_left_source),
    "sampled_rows": run(lambda _: over(torch.utils.data.Subset(range(2000), range(1, 2000, 2)))),
    "sampled_generator": run(lambda _: over(data.generated([500, 500]))),
}


class Shuffling(torch.utils.data.IterableDataset):
    def __iter__(self):
        numbers = list(range(900))
        random.shuffle(numbers)
        return ({"id": number} for number in numbers)


def unwrapped(make_dataset, make_options=lambda dataset: {}):
    def make_loader(folder):
        torch.manual_seed(3)
        dataset = make_dataset(folder)
        return ResumableDataLoader(dataset, 16, collate_fn=list, **make_options(dataset))

    return make_loader


def tar_pipeline(rows, width):
    def make_dataset(folder):
        import webdataset

        urls = [str(folder / f"{shard}.tar") for shard in range(3)]
        for shard, url in enumerate(urls):
            with webdataset.TarWriter(url) as writer:
                for number in range(shard * rows, (shard + 1) * rows):
                    writer.write({"__key__": str(number), "cls": number, "bin": bytes(width)})
        return webdataset.WebDataset(urls, shardshuffle=3, seed=1).shuffle(50).decode(only="cls").map(drawn_class)

    return unwrapped(make_dataset)


def drawn_class(row):
    return {"id": row["cls"] * 100 + random.randrange(100)}


NEW_IN_5 = {
    "shuffle": run(unwrapped(lambda _: Drawing(), lambda _: {"shuffle": True}), steps=5),
    "weighted": run(
        unwrapped(lambda _: Drawing(), lambda _: {"sampler": torch.utils.data.WeightedRandomSampler([1, 2] * 99, 400)})
    ),
    "class": run(unwrapped(lambda _: Shuffling())),
    "webdataset_rows": run(tar_pipeline(300, 1)),
    "webdataset_bytes": run(tar_pipeline(100, 30_000), steps=7),
    "dealt": run(lambda _: over(list(range(1000)), lanes=3, shuffle_buffer=1, seed=0)),
}
RUNS = {2: BOUNDARIES | CHANGES, 3: BOUNDARIES | CHANGES | NEW_IN_3, 4: BOUNDARIES | CHANGES | NEW_IN_3 | NEW_IN_4}
RUNS[5] = RUNS[4] | NEW_IN_5


def in_row_groups(folder):
    return data.parquet(folder, [300, 16, 90]).shuffle(seed=0, buffer_size=30)


RUNS[6] = RUNS[5] | {
    "row_groups": run(lambda folder: over(in_row_groups(folder), lanes=4)),
    "rotated_row_groups": run(in_epoch(2, lambda folder: over(in_row_groups(folder), 4, lanes=2))),
}
RUNS[7] = RUNS[6]


class Drawing:
    def __len__(self):
        return 300

    def __getitem__(self, number):
        return drawn({"id": number})


def begin(case, folder):
    """The last loader's batches up to the frozen state, that state, and the batches that follow it."""
    state, given = None, []
    for make in case.loaders:
        loader = make(folder)
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        given += islice(batches, case.steps)
        state = loader.state_dict()
    return given, state, islice(batches, case.then)


def resume(case, folder, state):
    return digest_of(islice(data.resumed(case.loaders[-1](folder), state), case.then))


def deep_turns():
    """The first turns of some lanes, in a mixture that is too large to run: its tree has a depth for every stride."""
    sources, turns = 2100, []
    for lane in (1, 1000):
        tree = ShareTree(sources, lane, 1009, ("golden",))
        tree.start([1 + source % 7 for source in range(sources)], [0] * sources, [0] * sources)
        for _ in range(2000):
            turns.append(tree.next_source)
            tree.update(tree.next_source, 1, 1)
    return digest_of([turns])


def write_stored_files():
    from tests.support.chunks import import_mosaic

    STORED.mkdir()
    pq.write_table(pa.table({"id": range(3000)}), STORED / "narrow.parquet", compression="zstd", use_dictionary=False)
    wide = pa.table({"id": range(900), "filler": [f"{number:9000}" for number in range(900)]})
    pq.write_table(wide, STORED / "wide.parquet", compression="zstd", use_dictionary=False)
    options = {"columns": {"id": "int", "filler": "bytes"}, "compression": "gz", "size_limit": 300_000}
    with import_mosaic().MDSWriter(out=str(STORED / "mds"), **options) as writer:
        for number in range(12_000):
            writer.write({"id": number % 250, "filler": bytes(240)})


def write_missing():
    if not STORED.exists():
        write_stored_files()
    version = over(range(1)).state_dict()["format_version"]
    frozen = golden.FOLDER / f"v{version}" / "long"
    frozen.mkdir(exist_ok=True, parents=True)
    for name, case in RUNS[version].items():
        if not (frozen / f"{name}.pt").exists():
            with tempfile.TemporaryDirectory() as folder:
                given, state, following = begin(case, Path(folder))
                following = list(following)
                assert len(given) == case.steps * len(case.loaders) and following, name
                torch.save(
                    {"state": state, "before": digest_of(given), "after": digest_of(following)}, frozen / f"{name}.pt"
                )


if __name__ == "__main__":
    write_missing()
