"""Every format against the same stores. The rows are those of the local files, or there is an error."""

import multiprocessing
import random
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from litdata import StreamingDataset

from benchmarks.store import serving
from resumable import ResumableError, open_documents, open_mds, open_tokens
from resumable.storage import remote
from tests.storage.test_remote import FORMATS, wide
from tests.support import data
from tests.support.chunks import write_litdata, write_mds
from tests.support.data import advanced, exactly, flat, loader_over, resumed
from tests.support.token_files import write_megatron

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = 300
FAULTS = [429, 503, 403, "reset", "short", "short and says so", "stall", "no ranges", "less", "more", "another range"]


def write(kind, folder, first=0):
    """Returns a function from the folder's path or URL to the source. Other rows give files of the same size."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rows = [wide(number) for number in range(1000 + first, 1000 + first + ROWS)]
    tokens = np.arange(first, first + 60_000).reshape(ROWS, -1)
    if kind in FORMATS:
        builder, encode, options = FORMATS[kind]
        (folder / f"a.{kind}").write_bytes(encode(rows))
        features = data.stream(builder, [folder / f"a.{kind}"], **options).features
        return lambda where: data.stream(builder, [f"{where}/a.{kind}"], features=features, **options)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=50, compression="none")
        return lambda where: data.stream("parquet", [f"{where}/a.parquet"])
    if kind == "mds":
        write_mds(folder, 25, 1000 + first)
        return open_mds
    if kind == "litdata":
        write_litdata(folder, rows, 50)
        return lambda where: litdata_at(where, folder.parent)
    write_megatron(folder / "a.bin", tokens)
    return lambda where: open_tokens(f"{where}/a.bin", 200) if kind == "tokens" else open_documents(f"{where}/a.bin")


def litdata_at(where, scratch):
    if not where.startswith("http"):
        return StreamingDataset(where)
    options = {"endpoint_url": where.removesuffix("/bucket")}
    return StreamingDataset("s3://bucket", cache_dir=str(scratch / "cache"), storage_options=options)


KINDS = [*FORMATS, "parquet", "tokens", "documents", "mds", "litdata"]


@pytest.fixture(autouse=True)
def small_requests(monkeypatch, quick_retries):
    for name, size in {
        "SMALLEST_BLOCK": 4000,
        "FIRST_BLOCK": 20_000,
        "LARGEST_BLOCK": 40_000,
        "LEAST_LEAD": 9000,
    }.items():
        monkeypatch.setattr(remote, name, size)
    monkeypatch.setattr("resumable.storage.stores.LONGEST_FIRST_WAIT", 1)
    monkeypatch.setattr("resumable.sources.litdata.chunks.DOWNLOAD_TIMEOUT", 1)
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")


def rows_of(source, **options):
    return comparable(loader_over(source, 50, options, collate_fn=list))


def comparable(batches):
    return [exactly({**row, "__url__": None}) for row in flat(batches)]


def whole_and_resumed(source, **options):
    def make():
        return loader_over(source, 10, {"shuffle_buffer": 20, "retry_timeout": 20, **options}, collate_fn=list)

    return comparable(make()), comparable(resumed(make(), advanced(make(), 2).state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_store_that_misbehaves_changes_no_row(kind, tmp_path):
    source_at = write(kind, tmp_path / "bucket")
    chosen, seen = (multiprocessing.get_context("fork").Value("i", -1, lock=False) for _ in range(2))
    faults, chance = [*FAULTS, "empty head"], random.Random(0)

    def fault(_):
        seen.value += 1
        name = faults[chosen.value] if chosen.value >= 0 else None
        is_due = {"stall": seen.value == 2, 403: seen.value in (2, 3)}.get(name, chance.random() < 0.4)
        return name if is_due or name in ("less", "empty head") else None

    with serving(tmp_path, fault=fault) as store:
        source = source_at(f"{store.url}/bucket")
        expected = whole_and_resumed(source)
        assert Counter(expected[0]) == Counter(rows_of(source_at(str(tmp_path / "bucket"))))
        for place, name in enumerate(faults):
            chosen.value, seen.value = place, 0
            assert whole_and_resumed(source, cache_dir=tmp_path / f"cache {name}") == expected, name


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("kind", KINDS)
def test_files_that_are_written_anew_are_never_mixed_with_the_old(kind, tmp_path):
    source_at = write(kind, tmp_path / "bucket")
    with serving(tmp_path) as store:
        loader = loader_over(source_at(f"{store.url}/bucket"), 50, collate_fn=list)
        old = comparable(loader)
        write(kind, tmp_path / "bucket", first=1000)
        new = rows_of(source_at(str(tmp_path / "bucket")))
        assert rows_of(source_at(f"{store.url}/bucket")) == new != old
        if kind not in ("mds", "litdata"):  # their chunks are fetched whole
            with pytest.raises(ResumableError, match="was replaced"):
                list(loader)


@pytest.mark.parametrize("kind", ["jsonl", "tokens"])
@pytest.mark.parametrize(
    ("fault", "cause"), [("another range", "asked .* and got .* from byte"), (403, "answered 403")]
)
def test_a_store_that_goes_on_misbehaving_is_named(kind, fault, cause, tmp_path):
    source_at, is_on = write(kind, tmp_path / "bucket"), multiprocessing.get_context("fork").Event()
    with serving(tmp_path, fault=lambda _: fault if is_on.is_set() else None) as store:
        source = source_at(f"{store.url}/bucket")
        is_on.set()
        with pytest.raises(OSError, match=cause):
            rows_of(source, retry_timeout=0.3)
