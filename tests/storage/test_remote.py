"""Reading from a store: ahead, from the middle, in parts, and through outages."""

import gc
import gzip
import io
import json
import multiprocessing
import random
import socket
import tarfile
import threading
import time
import urllib.error
import urllib.request
import warnings

import datasets
import pytest
from botocore.exceptions import ClientError, EndpointConnectionError

from benchmarks.store import serving
from resumable.storage.retry import Retrier, is_transient
from tests.support import data
from tests.support.data import exactly, flat, ids, loader_over, resumed
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


def wide(number):
    return {"id": number, "text": f"{number} é " + random.Random(number).randbytes(500).hex()}


def as_tar(rows):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for row in rows:
            for suffix, content in (("cls", str(row["id"])), ("txt", row["text"])):
                member = tarfile.TarInfo(f"{'long name ' * 11 * (row['id'] % 2)}{row['id']}.{suffix}")
                member.size = len(content.encode())
                tar.addfile(member, io.BytesIO(content.encode()))
    return file.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows):
    """Some cells hold line breaks, and a column's type differs between chunks."""
    cells = [
        f'{row["id"]},"{row["text"]}{chr(10) * (row["id"] % 3)}",{"" if row["id"] % 700 == 1 else 1}' for row in rows
    ]
    return "\r\n".join(["id,text,score", *cells, ""]).encode("utf-8-sig")


FORMATS = {
    "jsonl": ("json", as_lines, {"chunksize": 100_000}),
    "txt": ("text", lambda rows: "\r\n".join(row["text"] for row in rows).encode(), {"chunksize": 100_000}),
    "csv": ("csv", as_csv, {"chunksize": 100}),
    "tar": ("webdataset", as_tar, {}),
    "jsonl.gz": ("json", lambda rows: gzip.compress(as_lines(rows), 1), {"chunksize": 100_000}),
}


def stored(folder, where, suffix, sizes):
    builder, encode, options = FORMATS[suffix]
    for number, size in enumerate(sizes):
        (folder / f"{number}.{suffix}").write_bytes(encode([wide(sum(sizes[:number]) + row) for row in range(size)]))
    return data.stream(builder, [f"{where}/{number}.{suffix}" for number in range(len(sizes))], **options)


def oracle(folder, source, suffix):
    """`datasets` itself cannot read text over HTTP."""
    return data.stream("text", [folder / "0.txt"]) if suffix == "txt" else source


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_resume_seeks_and_gives_the_values_of_datasets(suffix, tmp_path):
    with serving(tmp_path) as store:
        source = stored(tmp_path, store.url, suffix, [6000])
        expected = list(map(exactly, oracle(tmp_path, source, suffix)))
        store.traffic()
        loader = loader_over(source, 100, collate_fn=list)
        batches = iter(loader)
        assert [exactly(row) for _ in range(55) for row in next(batches)] == expected[:5500]
        state = loader.state_dict()
        list(batches)
        _, whole = store.traffic()
        assert list(map(exactly, flat(resumed(loader, state)))) == expected[5500:]
        assert whole < 1.1 * (tmp_path / f"0.{suffix}").stat().st_size
        assert store.traffic()[1] < (1.1 if suffix.endswith("gz") else 0.35) * whole


infers_features = pytest.mark.skipif(datasets.__version__ < "4", reason="without features, JSON is not split by bytes")


@pytest.mark.parametrize("suffix", [pytest.param("jsonl", marks=infers_features), "txt"])
def test_lanes_read_one_large_file_about_once(suffix, tmp_path, recwarn):
    with serving(tmp_path) as store:
        source = stored(tmp_path, store.url, suffix, [5000])
        expected, content = data.bag(oracle(tmp_path, source, suffix)), (tmp_path / f"0.{suffix}").read_bytes()
        store.traffic()
        loader, rows = loader_over(source.shuffle(seed=0, buffer_size=50), 50, lanes=4, collate_fn=list), []
        for batch in loader:
            rows += batch
            for row, (origin,) in zip(batch, loader.origins(), strict=True):
                line = content[origin.offset : origin.offset + 2000].splitlines()[0].decode()
                assert (origin.row, row) == (None, json.loads(line) if suffix == "jsonl" else {"text": line})
        assert data.bag(rows) == expected
        assert store.traffic()[1] < 1.2 * len(content)
        assert not [each for each in recwarn if "strides" in str(each.message)]


@pytest.mark.parametrize("lanes", [2, 7, 40])
@pytest.mark.parametrize(
    ("builder", "content"),
    [
        ("json", b'\xef\xbb\xbf{"a": "word"}\r\n\r\n{"a": "2020-01-02"}\r\n{"b": null}\n \n{"a": "2021-03-04"}'),
        ("json", b'{"a": 1.5, "b": [{"c": "x"}]}\n{"a": 2, "b": []}\n{"b": [{"c": "2020-01-02"}]}\n'),
        ("json", b'[\n{"a": 1},\n{"a": 2},\n{"a": 3}\n]'),
        ("json", b'{\n "a": 1\n}\n{\n "a": 2\n}\n{\n "a": 3\n}\n'),
        ("text", "\ufeffone\r\n\r\ntwo\rthree\n\u2028four\x0c\n\nfive".encode()),
    ],
)
def test_a_split_at_any_byte_gives_the_rows_of_datasets(builder, content, lanes, tmp_path):
    (tmp_path / f"train.{builder}").write_bytes(content)
    source = data.stream(builder, [tmp_path / f"train.{builder}"])
    assert data.bag(flat(loader_over(source, lanes=lanes, collate_fn=list))) == data.bag(source)


@pytest.mark.parametrize("write", [pytest.param(data.jsonl, marks=infers_features), data.parquet])
def test_one_huge_file_among_small_ones_leaves_no_lane_idle(write, tmp_path):
    loader = loader_over(write(tmp_path, [20] * 9 + [8000] + [20] * 10), 20, lanes=4)
    states = [(loader.progress(), batch["id"].tolist()) for batch in loader]
    assert sorted(flat(rows for _, rows in states)) == list(range(8380))
    assert max(lane["rows"] for lane in states[-1][0]["lanes"]) < 1.3 * 8380 / 4


def test_open_shards_are_fetched_together_and_functions_stay_on_the_lanes_thread(tmp_path):
    fork, threads = multiprocessing.get_context("fork"), set()
    watching, together, missed = fork.Event(), fork.Barrier(6), fork.Event()

    def wait_for_the_others(request):
        if watching.is_set() and request.command == "GET":
            try:
                together.wait(20)
            except threading.BrokenBarrierError:
                missed.set()

    with serving(tmp_path, fault=wait_for_the_others) as store:
        source = stored(tmp_path, store.url, "jsonl", [20] * 6).map(
            lambda row: threads.add(threading.get_ident()) or row
        )
        watching.set()
        assert len(flat(ids(loader_over(source.shuffle(seed=0, buffer_size=30))))) == 120
    assert (threads, missed.is_set()) == ({threading.get_ident()}, False)


def test_a_footer_is_read_once_and_the_next_shard_early(tmp_path):
    files = data.write_parquet(tmp_path, [40] * 3)
    with serving(tmp_path) as store:
        source = data.stream("parquet", [f"{store.url}/{file.name}" for file in files])
        store.traffic()
        batches, requests, deadline = iter(loader_over(source, 1)), 0, time.monotonic() + 30
        given = [next(batches) for _ in range(33)]  # into the first file's last row group
        for _ in range(5):
            time.sleep(0.1)
            given.append(next(batches))
        while (requests := requests + store.traffic()[0]) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert requests == 4
        assert len([*given, *batches]) == 120
        assert requests + store.traffic()[0] == 6  # for each small file, its size and its bytes


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("resumable")]


@pytest.mark.parametrize("how", ["break", "raise", "fork"])
def test_no_thread_is_left_behind(how, tmp_path):
    stalling = multiprocessing.get_context("fork").Event()
    with serving(tmp_path, fault=lambda _: "stall" if stalling.is_set() else None) as store:
        source = stored(tmp_path, store.url, "jsonl", [2500] * 3).shuffle(seed=0, buffer_size=30)
        loader = loader_over(source.map(lambda row: {"x": 1 / (how != "raise" or row["id"] % 2500 < 900)}))
        batches = iter(loader)
        next(batches)
        assert our_threads()
        if how == "raise":
            with pytest.raises(ZeroDivisionError):
                list(batches)
        elif how == "fork":
            assert len(flat(ids(loader_over(source, 500, num_workers=1)))) == 7500
        else:
            stalling.set()
            for _ in range(400):
                next(batches)
        del batches
        assert not our_threads()


def test_a_forked_child_leaves_the_parents_connections_usable(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr("resumable.storage.stores.LONGEST_FIRST_WAIT", 2)
    with serving(tmp_path) as store:
        source = stored(tmp_path, store.url, "jsonl", [20] * 3)
        before = ids(loader_over(source))
        run_ranks(1, lambda _: (ids(loader_over(source)), gc.collect()), join=False)
        assert ids(loader_over(source)) == before
    assert not [each for each in recwarn if "Waiting for the store" in str(each.message)]


def test_an_error_comes_at_the_same_step_as_without_reading_ahead(tmp_path):
    def steps_before_the_error(source):
        given = []
        with pytest.raises(Exception, match=r"while reading shard '2\.jsonl'"):
            given.extend(loader_over(source, 10))
        return len(given)

    with serving(tmp_path) as store:
        sources = [stored(tmp_path, where, "jsonl", [40] * 4) for where in (tmp_path, store.url)]
        (tmp_path / "2.jsonl").write_text('{"id": 5, "text"\n{{')
        assert list(map(steps_before_the_error, sources)) == [8, 8]


def test_an_outage_is_waited_out_with_one_warning_and_as_the_store_asks(tmp_path):
    until = multiprocessing.get_context("fork").Value("d", 0)
    with serving(tmp_path, fault=lambda _: 429 if time.time() < until.value else None, retry_after=1) as store:
        source = stored(tmp_path, store.url, "jsonl", [20] * 2)
        store.traffic()

        def work(_):
            loader = loader_over(source, num_workers=1)
            first = ids(loader)
            until.value = time.time() + 2
            with pytest.warns() as caught:
                warnings.warn("so that rank 1 has one too", stacklevel=1)
                return len(first + ids(loader)), sum("Waiting for the store at 127" in str(w.message) for w in caught)

        assert run_ranks(2, work) == [(10, 1), (10, 0)]
        assert store.traffic()[0] < 30


@pytest.mark.parametrize(("status", "named"), [(404, "0.jsonl"), (403, "0.jsonl"), (503, "after 1 s .retry_timeout")])
def test_every_wait_for_a_store_ends(status, named, tmp_path):
    failing = multiprocessing.get_context("fork").Event()
    with serving(tmp_path, fault=lambda _: status if failing.is_set() else None) as store:
        loader = loader_over(
            stored(tmp_path, store.url, "jsonl", [5]), dataset={"retry_timeout": 1} if status > 500 else {}
        )
        failing.set()
        with pytest.raises(Exception, match=named):
            list(loader)


def test_a_host_that_never_answered_fails_early(monkeypatch):
    monkeypatch.setattr("resumable.storage.retry.QUICK_TIMEOUT", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # bound, and never listening
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/file"
        with pytest.raises(urllib.error.URLError, match="never answered"):
            Retrier().call(lambda: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url), url)


def test_errors_are_classified_by_what_they_are():
    import aiohttp
    import requests

    def s3_error(status):
        return ClientError({"Error": {}, "ResponseMetadata": {"HTTPStatusCode": status}}, "GetObject")

    passing = [s3_error(503), EndpointConnectionError(endpoint_url="x"), aiohttp.ClientPayloadError(), TimeoutError()]
    lasting = [s3_error(403), aiohttp.InvalidURL("x"), requests.exceptions.MissingSchema(), urllib.error.URLError("x")]
    assert list(map(is_transient, [*passing, requests.ConnectionError(), *lasting])) == [True] * 5 + [False] * 4


def test_a_row_with_a_malformed_url_is_skipped():
    import requests

    source = data.numbers(8).map(lambda row: row if row["id"] != 3 else requests.Request("GET", "no url").prepare())
    assert flat(ids(loader_over(source, dataset={"max_bad_rows": 1}))) == [0, 1, 2, 4, 5, 6, 7]


@infers_features
def test_a_small_chunksize_costs_no_request_for_each_chunk(tmp_path):
    (tmp_path / "0.jsonl").write_bytes(as_lines(map(wide, range(300))))
    with serving(tmp_path) as store:
        source = data.stream("json", [f"{store.url}/0.jsonl"], chunksize=2000)  # 150 chunks
        store.traffic()
        assert sorted(flat(ids(loader_over(source, 50, lanes=2)))) == list(range(300))
        assert store.traffic()[0] < 20
