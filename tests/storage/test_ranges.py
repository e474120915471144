"""A remote file, against the bytes that the store holds."""

import io
import multiprocessing
import random
import time
from contextlib import suppress
from threading import BrokenBarrierError

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.store import serving
from resumable import ResumableDataset
from resumable.storage import remote
from resumable.storage.remote import RemoteFile
from resumable.storage.retry import Retrier
from tests.support import data

SIZE = 200_000
places = st.integers(0, SIZE + 10)
moves = st.one_of(
    st.tuples(st.sampled_from(["seek", "read"]), places),
    st.tuples(st.just("read"), st.integers(0, 3000)),
    st.tuples(st.just("readline")),
    st.tuples(st.just("fetch"), places, places, places),
)


def stored(folder, size):
    (folder / "file").write_bytes(contents := random.Random(0).randbytes(size))
    return contents


@pytest.mark.parametrize("fault", [None, "short", "short and says so", "no ranges"])
def test_any_reads_give_the_stored_bytes(fault, tmp_path, monkeypatch, quick_retries):
    sizes = {"SMALLEST_BLOCK": 100, "FIRST_BLOCK": 2000, "LARGEST_BLOCK": 40_000, "LEAST_LEAD": 3000, "KEPT_BEHIND": 50}
    for name, size in sizes.items():
        monkeypatch.setattr(remote, name, size)
    monkeypatch.setattr("resumable.storage.download.SMALLEST_PART", 1)
    monkeypatch.setattr("resumable.storage.download.LARGEST_PART", 700)
    contents, chance = stored(tmp_path, SIZE), random.Random(0)

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(st.lists(moves, max_size=12), places, st.booleans())
    def check(chosen, limit, from_start):
        expected = io.BytesIO(contents)
        with RemoteFile(f"{store.url}/file", None, Retrier(), from_start) as file:
            file.limit = limit
            for method, *arguments in [*chosen, ("read",)]:
                found = getattr(file, method)(*arguments)
                assert method == "fetch" or found == getattr(expected, method)(*arguments)

    with serving(tmp_path, fault=lambda _: fault if chance.random() < 0.3 else None) as store:
        check()


@pytest.mark.parametrize("size", [0, 1, remote.FIRST_BLOCK - 1, remote.FIRST_BLOCK, remote.FIRST_BLOCK + 1])
@pytest.mark.parametrize("fault", [None, "short", "short and says so", "no ranges", 503])
def test_a_block_that_is_asked_for_before_the_size_is_known(size, fault, tmp_path, quick_retries):
    contents, faults = stored(tmp_path, size), [fault]

    def first_download(request):
        return faults.pop() if faults and request.command == "GET" else None

    with serving(tmp_path, fault=first_download) as store:
        file = RemoteFile(f"{store.url}/file", None, Retrier(), from_start=True)
        assert (file.size, file.read(10) + file.read()) == (size, contents)


def test_the_first_rows_are_asked_for_together_with_the_size(tmp_path):
    """The store answers neither request until it has both."""
    data.write_jsonl(tmp_path, [50])
    fork = multiprocessing.get_context("fork")
    holding, both = fork.Event(), fork.Barrier(2, timeout=10)  # before a request is made again

    def hold(_):
        if holding.is_set():
            with suppress(BrokenBarrierError):
                both.wait()
            holding.clear()

    with serving(tmp_path, fault=hold) as store:
        source = data.stream("json", [f"{store.url}/{file.name}" for file in tmp_path.iterdir()])
        dataset = ResumableDataset(source)
        holding.set()
        assert len(list(dataset)) == 50
    assert not both.broken


def test_the_next_range_is_asked_for_before_the_last_is_used_up(tmp_path):
    stored(tmp_path, 20 << 20)
    with serving(tmp_path) as store, RemoteFile(f"{store.url}/file", None, Retrier()) as file:
        file.read(10)
        sent, deadline = 0, time.monotonic() + 30
        while (sent := sent + store.traffic()[1]) < 5 * remote.FIRST_BLOCK and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.2)
        assert sent + store.traffic()[1] == 5 * remote.FIRST_BLOCK + 1  # one byte tells the size


def test_a_range_is_read_as_it_arrives_and_goes_on_where_it_broke_off(tmp_path, monkeypatch, quick_retries):
    monkeypatch.setattr("resumable.storage.stores.LONGEST_FIRST_WAIT", 1)
    contents, stalling = stored(tmp_path, 1 << 20), multiprocessing.get_context("fork").Event()
    with serving(tmp_path, fault=lambda _: "stall" if stalling.is_set() else None) as store:
        file = RemoteFile(f"{store.url}/file", None, Retrier(timeout=30))
        store.traffic()
        stalling.set()
        assert file.read(1000) == contents[:1000]
        stalling.clear()
        assert file.read() == contents[1000:]
        requests, sent = store.traffic()
    assert requests == 2
    assert sent < 1.15 * len(contents)
