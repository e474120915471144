import errno
import json
import os
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

import pytest
from litdata import StreamingDataset

from resumable import ResumableDataset, ResumableError
from resumable.storage.cache import Cache
from tests.support.chunks import cached_bytes, contents, item, write_litdata
from tests.support.data import advanced, flat, ids, loader_over
from tests.support.ranks import Job, run_ranks
from tests.support.stress import stress
from tests.support.training import Data, ddp, fit, trained

pytestmark = pytest.mark.filterwarnings("ignore")
ZSTD = {"compression": "zstd", "compression_level": "chunk"}


def remote(tmp_path, s3, rows=200, **options):
    local = write_litdata(tmp_path / "data", rows, **ZSTD)
    chunk = max(each["chunk_bytes"] for each in json.loads((local / "index.json").read_text())["chunks"])
    options = {name: value(chunk) if callable(value) else value for name, value in options.items()}
    url = s3.upload(local, tmp_path.name)
    return StreamingDataset(url, cache_dir=str(tmp_path / "cache"), storage_options=s3.options, **options), chunk


def test_a_chunk_is_fetched_once_a_node(tmp_path, s3):
    source, _ = remote(tmp_path, s3, shuffle=True)

    def work(_):
        loader = loader_over(source, num_workers=2, last_step="uneven")
        return flat(ids(loader) + ids(loader))

    assert sorted(flat(run_ranks(2, work))) == sorted([*range(200)] * 2)
    assert Counter(s3.downloads().values()) == {1: 20}


def test_ranks_share_a_small_cache_of_a_dataset_built_in_init(tmp_path, s3):
    source, chunk = remote(tmp_path, s3, max_cache_size=lambda chunk: 3 * chunk)
    datamodule = Data(lambda _: loader_over(source, 5, num_workers=2))
    by_rank = run_ranks(2, lambda _: flat(trained(fit(datamodule, max_epochs=1, **ddp(2))[0])))
    assert sorted(flat(by_rank)) == list(range(200))
    assert Counter(s3.downloads().values()) == {1: 20}
    assert 0 < cached_bytes(tmp_path / "cache") <= 3 * chunk


def test_chunks_are_fetched_ahead_and_the_cache_keeps_its_size(tmp_path, s3):
    source, chunk = remote(tmp_path, s3, max_cache_size=lambda chunk: 4 * chunk)
    threads = set(threading.enumerate())
    batches = iter(loader_over(source, 5))
    next(batches)
    deadline = time.monotonic() + 30
    while cached_bytes(tmp_path / "cache") <= chunk:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="resumable")
        for _ in batches:
            assert cached_bytes(tmp_path / "cache") <= 4 * chunk
    assert set(threading.enumerate()) <= threads


def test_chunks_in_use_go_over_the_size_with_one_warning(tmp_path, s3):
    source, _ = remote(tmp_path, s3, shuffle=True)
    with pytest.warns(UserWarning, match="goes over") as caught:
        assert sorted(flat(ids(loader_over(source, dataset={"cache_size": "1KB"}, num_workers=2)))) == list(range(200))
    assert sum("goes over" in str(each.message) for each in caught) == 1
    assert Counter(s3.downloads().values()) == {1: 20}
    assert cached_bytes(tmp_path / "cache") == 0


def test_damaged_chunks_are_fetched_again(tmp_path, s3):
    source, _ = remote(tmp_path, s3, rows=50)
    expected = ids(loader_over(source))
    s3.downloads()
    missing, short, flipped, *_ = (tmp_path / "cache").rglob("data")
    missing.unlink()
    short.write_bytes(short.read_bytes()[:50])
    flipped.write_bytes(flipped.read_bytes().replace(b"row", b"ROW"))
    assert ids(loader_over(source)) == expected
    assert s3.downloads().total() == 3


def test_two_sources_with_equal_chunk_names_do_not_collide(tmp_path):
    for first in (100, 200):
        folder = write_litdata(tmp_path / str(first), map(item, range(first, first + 20)), **ZSTD)
        before = contents(folder)
        loader = loader_over(StreamingDataset(str(folder)), dataset={"cache_dir": tmp_path / "cache"})
        assert flat(ids(loader)) == list(range(first, first + 20))
        assert contents(folder) == before
    with pytest.raises(ResumableError, match="inside the source"):
        ResumableDataset(StreamingDataset(str(folder)), cache_dir=folder)


def test_a_lease_or_download_of_a_killed_process_blocks_nobody(tmp_path):
    cache = Cache(tmp_path, size=10)

    def stall(scratch):
        (scratch / "partial").write_bytes(b"ha")
        (tmp_path / "stalled").touch()
        time.sleep(100)

    def work(_):
        cache.acquire("held", 5, lambda _: b"first")
        cache.acquire("wanted", 5, stall)

    with Job(1, work, join=False):
        deadline = time.monotonic() + 30
        while not (tmp_path / "stalled").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not Cache(tmp_path, size=1).trim()
        assert cached_bytes(tmp_path) == 5
    assert cache.acquire("wanted", 5, lambda _: b"whole").path.read_bytes() == b"whole"
    assert Cache(tmp_path, size=5).trim()
    assert not list(tmp_path.rglob("partial"))


def test_failed_downloads_are_retried_and_then_named(tmp_path, s3, quick_retries):
    source, _ = remote(tmp_path, s3, rows=60)
    s3.fail(0.3)
    assert flat(ids(loader_over(source))) == list(range(60))
    s3.fail(1)
    with pytest.raises(ResumableError, match=r"chunk-0-0\.zstd\.bin.*502"):
        advanced(
            loader_over(source, dataset={"cache_dir": tmp_path / "empty", "max_bad_rows": 9, "retry_timeout": 0.5}), 1
        )


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = StreamingDataset(str(write_litdata(tmp_path / "data", 20, **ZSTD)), cache_dir=str(tmp_path / "cache"))
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(ResumableError, match=r"chunk-0-0\.zstd\.bin.*No space left"):
        list(loader_over(source))


@pytest.mark.slow
def test_ten_kills(tmp_path, s3):
    steps, epochs = stress(tmp_path, s3, kills=10)
    assert steps == 40 * epochs >= 80


def test_an_object_rewritten_at_the_same_size_is_not_served_from_the_cache(tmp_path, s3):
    folder = write_litdata(tmp_path / "data", 20)
    source = StreamingDataset(
        s3.upload(folder, tmp_path.name), cache_dir=str(tmp_path / "cache"), storage_options=s3.options
    )
    assert next(iter(loader_over(source)))["text"][0] == "row 0"
    for chunk in folder.glob("chunk*"):
        chunk.write_bytes(chunk.read_bytes().replace(b"row", b"sow"))
    s3.upload(folder, tmp_path.name)
    assert next(iter(loader_over(source)))["text"][0] == "sow 0"
