import json
import random
import re
import shutil
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import lightning
import litdata
import numpy as np
import pytest
import torch
import torch.distributed as dist
from litdata import ParallelStreamingDataset, StreamingDataset, TokensLoader
from litdata.streaming.item_loader import ParquetLoader, PyTreeLoader
from litdata.streaming.serializers import IntegerSerializer
from litdata.utilities.encryption import FernetEncryption
from PIL import Image
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.hub import hub
from benchmarks.store import serving
from resumable import ResumableDataset, ResumableError
from resumable.sources.litdata.items import TESTED_RELEASES
from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.chunks import contents, write_litdata
from tests.support.data import advanced, bag, exactly, flat, ids, loader_over, resumed
from tests.support.ranks import run_ranks
from tests.support.training import ddp

pytestmark = pytest.mark.filterwarnings("ignore")


class Doubling(StreamingDataset):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return {"id": row["id"], "twice": 2 * row["id"], "first": super().__getitem__(0)["id"]}


def picture(number):
    return {"image": Image.new("RGB", (8, 8), (number, 0, 0)), "caption": f"picture {number}"}


def parquet(folder):
    data.write_parquet(folder, [30, 5, 20])
    litdata.index_parquet_dataset(str(folder))
    return lambda path: StreamingDataset(path, item_loader=ParquetLoader())


def encrypted(level):
    def write(folder):
        key = FernetEncryption("secret", level)
        write_litdata(folder, 55, encryption=key)
        return lambda path: StreamingDataset(path, encryption=key)

    return write


def written(items=55, open_it=StreamingDataset, **options):
    def write(folder):
        write_litdata(folder, items, **options)
        return open_it

    return write


KINDS = {
    "plain": written(),
    "zstd chunks": written(compression="zstd", compression_level="chunk"),
    "zstd batches": written(compression="zstd", compression_level="batch", compression_batch_size=4),
    "zstd samples": written(compression="zstd", compression_level="sample"),
    "nested": written([{"id": n, "meta": {"tags": ["a"] * (1 + n % 3)}} for n in range(55)], compression="zstd"),
    "tensors": written([(torch.arange(n + 1), torch.ones(2, n + 1)) for n in range(55)]),
    "images": written([picture(n) for n in range(25)]),
    "tokens": written(
        [torch.arange(n * 13, n * 13 + 13) for n in range(40)],
        lambda path: StreamingDataset(path, item_loader=TokensLoader(8)),
        chunk_size=64,
        item_loader=TokensLoader(),
    ),
    "parquet": parquet,
    "encrypted chunks": encrypted("chunk"),
    "encrypted samples": encrypted("sample"),
    "transform": written(open_it=lambda path: StreamingDataset(path, transform=[lambda row: row["id"], str])),
    "override": written(open_it=Doubling),
    "subsample": written(open_it=lambda path: StreamingDataset(path, subsample=0.45, shuffle=True)),
    "upsample": written(open_it=lambda path: StreamingDataset(path, subsample=1.5)),
    "split": written(open_it=lambda path: litdata.train_test_split(StreamingDataset(path), [0.3, 0.7])[1]),
}


def owned(value):
    """litdata gives views of its file where we give bytes."""
    if isinstance(value, dict):
        return {name: owned(each) for name, each in value.items()}
    return bytes(value) if isinstance(value, memoryview) else value


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", KINDS)
def test_items_equal_litdatas_own(kind, tmp_path):
    open_it = KINDS[kind](tmp_path / "source")
    before = contents(tmp_path / "source")
    oracle = open_it(str(shutil.copytree(tmp_path / "source", tmp_path / "copy")))  # its own reads delete files
    expected = bag(owned(row) for row in oracle)

    def make(**options):
        dataset = {"shuffle_buffer": 16, "cache_dir": tmp_path / "cache"}
        return loader_over(open_it(str(tmp_path / "source")), 4, dataset, lanes=3, collate_fn=list, **options)

    context = "fork" if "encrypted" in kind else None  # litdata's ciphers cannot be pickled
    batches = list(make(num_workers=2, multiprocessing_context=context))
    assert bag(flat(batches)) == expected
    assert len(make()) == len(batches)
    assert_resumes_exactly(make, cuts=2)
    assert contents(tmp_path / "source") == before


def test_shuffle_and_seed_are_followed_and_lanes_are_balanced(tmp_path):
    path = str(write_litdata(tmp_path, 101))
    assert flat(ids(loader_over(StreamingDataset(path)))) == list(range(101))
    orders = [ids(loader_over(StreamingDataset(path, shuffle=True, seed=seed))) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    loader = loader_over(StreamingDataset(path, shuffle=True), 100, lanes=4)
    assert list(map(len, ids(loader))) == [26, 25, 25, 25]


@pytest.mark.slow
def test_spawned_workers(tmp_path):
    source = Doubling(str(write_litdata(tmp_path / "data", 30, compression="zstd")), cache_dir=str(tmp_path / "cache"))
    assert ids(loader_over(source, num_workers=1, multiprocessing_context="spawn")) == ids(loader_over(source))


def test_a_transform_may_work_in_place_and_draw(tmp_path):
    def augment(row):
        row["values"] += 1
        return {**row, "draws": (random.random(), np.random.rand(), torch.rand(()).item())}

    write_litdata(tmp_path, [{"values": torch.zeros(3), "id": number} for number in range(30)])
    source = StreamingDataset(str(tmp_path), transform=augment, subsample=2.0, shuffle=True)
    rows = flat(loader_over(source, lanes=2, collate_fn=list))
    assert {tuple(row["values"].tolist()) for row in rows} == {(1, 1, 1)}
    assert len({row["draws"] for row in rows}) == 60
    data.assert_resumes_at_every_step(lambda: loader_over(source, lanes=2))
    data.assert_resumes_at_every_step(lambda: StatefulDataLoader(ResumableDataset(source), 7))


@pytest.mark.parametrize("level", ["chunk", "batch"])
def test_a_resume_decodes_and_fetches_only_what_it_gives(level, tmp_path, s3, monkeypatch):
    url = s3.upload(write_litdata(tmp_path / "data", 200, compression="zstd", compression_level=level), tmp_path.name)
    source = StreamingDataset(url, cache_dir=str(tmp_path / "own"), storage_options=s3.options, shuffle=True)
    loader = advanced(loader_over(source, 5), 37)
    state, rest = loader.state_dict(), flat(ids(loader))
    s3.downloads()
    decoded, decode = [], IntegerSerializer.deserialize
    monkeypatch.setattr(IntegerSerializer, "deserialize", lambda *args: decoded.append(decode(*args)) or decoded[-1])
    assert flat(ids(resumed(loader_over(source, 5, {"cache_dir": tmp_path / "empty"}), state))) == rest == decoded
    assert {int(name.split("-")[2].split(".")[0]): n for name, n in s3.downloads().items()} == {
        row // 10: 1 for row in rest
    }


def test_fabric_ranks_finish_together_over_a_subclass(tmp_path):
    path = str(write_litdata(tmp_path, 125))

    def work(_):
        source = Doubling(path, shuffle=True)  # before the process group
        fabric = lightning.Fabric(accelerator="cpu", **ddp(2))
        fabric.launch()
        loader, epochs = fabric.setup_dataloaders(loader_over(source, num_workers=2)), [[], []]
        for epoch in epochs:
            for batch in loader:
                dist.all_reduce(torch.ones(1))
                epoch += batch["id"].tolist()
            fabric.barrier()
        return epochs

    for one, other in zip(*run_ranks(2, work, join=False), strict=True):
        assert sorted(one + other) == list(range(125))


def test_bad_rows(tmp_path):
    source = StreamingDataset(
        str(write_litdata(tmp_path, 40)), transform=lambda row: {"id": row["id"], "x": 1 / (row["id"] - 23)}
    )
    with pytest.raises(ZeroDivisionError, match=r"row 3 of shard 'chunk-0-2\.bin'"):
        list(loader_over(source))
    assert flat(ids(loader_over(source, dataset={"max_bad_rows": 1}))) == [n for n in range(40) if n != 23]


def test_what_we_cannot_honour_is_refused(tmp_path, monkeypatch):
    class OwnOrder(StreamingDataset):
        def __iter__(self):
            yield from reversed(range(3))

    path = str(write_litdata(tmp_path, 20))
    with pytest.raises(ResumableError, match="overrides __iter__"):
        ResumableDataset(OwnOrder(path))
    with pytest.raises(ResumableError, match="ParallelStreamingDataset"):
        ResumableDataset(ParallelStreamingDataset([StreamingDataset(path)] * 2))
    moved = StreamingDataset(path)
    monkeypatch.delattr(moved, "region_of_interest")
    with pytest.raises(ResumableError, match=r"Install litdata 0\.2\.78"):
        ResumableDataset(moved)
    index = json.loads((tmp_path / "index.json").read_text())
    index["chunks"][0]["filename"] = "../../elsewhere.bin"
    (tmp_path / "index.json").write_text(json.dumps(index))
    with pytest.raises((ResumableError, ValueError), match=r"outside the dataset|safe relative path"):  # or litdata's
        ResumableDataset(StreamingDataset(path))


def test_a_truncated_source_chunk_is_named(tmp_path):
    source = StreamingDataset(str(write_litdata(tmp_path, 20)))
    (tmp_path / "chunk-0-1.bin").write_bytes((tmp_path / "chunk-0-1.bin").read_bytes()[:99])
    with pytest.raises(ResumableError, match=r"chunk-0-1\.bin.*99 bytes"):
        list(loader_over(source, dataset={"max_bad_rows": 99}))


def test_saved_rows(tmp_path):
    source = StreamingDataset(str(write_litdata(tmp_path, 50)), shuffle=True)
    assert_resumes_exactly(lambda: loader_over(source, dataset={"snapshot": "rows", "shuffle_buffer": 12}))
    assert list(map(exactly, loader_over(source, dataset={"snapshot": "rows"}))) == list(
        map(exactly, loader_over(source))
    )


def jpeg(number):
    """With EXIF data, which litdata decodes without torchvision."""
    (exif := Image.Exif())[0x0112] = 1
    Image.new("RGB", (8, 8), (9 * number, 0, 0)).save(f"{number}.jpg", exif=exif)
    return Image.open(f"{number}.jpg")


SHAPES = {
    "one int": lambda n: {"id": n},
    "int and text": lambda n: {"id": n, "text": "w" * n},
    "bare int": lambda n: n,
    "scalars": lambda n: {"text": "é" * n, "half": n / 2, "even": n % 2 == 0},
    "lists": lambda n: {"id": n, "tokens": list(range(n + 1))},
    "arrays": lambda n: {"flat": np.arange(n + 1), "square": np.full((2, 2), n, np.float32), "bytes": b"x" * (n + 1)},
    "jpeg": lambda n: {"id": n, "image": jpeg(n)},
}


@pytest.mark.parametrize("tested", [True, False], ids=["fast path", "another release"])
@pytest.mark.parametrize("level", [None, "chunk", "batch", "sample"])
@pytest.mark.parametrize("shape", SHAPES)
def test_row_shapes_and_compressions(shape, level, tested, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"compression": "zstd", "compression_level": level} if level else {}
    folder = write_litdata(tmp_path / "source", map(SHAPES[shape], range(25)), **options)
    # 0.2.76 itself needs torchvision for JPEGs that are compressed in batches.
    copy = write_litdata(tmp_path / "copy", map(SHAPES[shape], range(25)), **({} if shape == "jpeg" else options))
    expected = bag(map(owned, StreamingDataset(str(copy))))
    if not tested:
        monkeypatch.setattr(litdata, "__version__", "0.2.999")
        monkeypatch.setattr("resumable.sources.litdata.items.item_loader", SimpleNamespace(PyTreeLoader=PyTreeLoader))
    source = StreamingDataset(str(folder), shuffle=True)
    assert bag(flat(loader_over(source, dataset={"cache_dir": tmp_path / "cache"}, collate_fn=list))) == expected


def test_ci_covers_the_releases_that_get_the_fast_path():
    pins = "".join(path.read_text() for path in Path(__file__).parents[3].glob("requirements/chunked*.txt"))
    assert set(re.findall(r"litdata==(\S+)", pins)) == set(TESTED_RELEASES)


def test_a_chunk_with_other_rows_of_the_same_size_is_refused(tmp_path):
    folder = write_litdata(tmp_path, 40)
    state = advanced(loader_over(StreamingDataset(str(folder), shuffle=True)), 2).state_dict()
    for chunk in folder.glob("chunk*"):
        chunk.write_bytes(chunk.read_bytes().replace(b"row", b"sow"))
    with pytest.raises(ResumableError, match="shard 'chunk-0-"):
        next(iter(resumed(loader_over(StreamingDataset(str(folder), shuffle=True)), state)))


def test_chunks_can_be_added_in_mid_epoch(tmp_path):
    def make(rows, lanes):
        source = StreamingDataset(str(write_litdata(tmp_path / str(rows), rows)), shuffle=True)
        return loader_over(source, dataset={"on_change": "continue"}, lanes=lanes)

    given = flat(ids(islice(loader := make(200, 2), 9)))
    assert sorted(given + flat(ids(resumed(make(243, 3), loader.state_dict())))) == list(range(243))


def test_a_dataset_on_the_hub(tmp_path, monkeypatch):
    # The Hub's library pauses for 23 s in its own retries.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    folder = write_litdata(tmp_path / "data", 25)

    def loader(endpoint, cache):
        source = StreamingDataset(str(folder), storage_options={"endpoint": endpoint})
        source.input_dir.url = "hf://datasets/owner/name"  # as if its index had come from there
        return loader_over(source, dataset={"cache_dir": tmp_path / cache, "retry_timeout": 1})

    with hub("owner/name", folder) as endpoint:
        assert flat(ids(loader(endpoint, "cache"))) == list(range(25))
    with serving(tmp_path, fault=lambda _: 503) as store, pytest.raises(ResumableError) as caught:
        list(loader(store.url, "empty cache"))
    assert "retry_timeout" in "".join(caught.value.__cause__.__notes__)
