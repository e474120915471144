"""What stores and file systems do that could splice a file, stall a job or end it."""

import gzip
import http.server
import json
import os
import random
import re
import resource
import socket
import subprocess
import sys
from pathlib import Path

import datasets
import fsspec
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard

from benchmarks import store
from resumable import ResumableError, mix, open_tokens
from resumable.storage.retry import is_transient
from tests.support import data, servers
from tests.support.data import advanced, flat, ids, loader_over
from tests.support.hub import hub
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


def lines(first, count, width=1000):
    rows = (
        {"id": number, "text": random.Random(number).randbytes(width // 2).hex()}
        for number in range(first, first + count)
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.mark.parametrize("protocol", ["http", "s3", "memory"])
def test_a_file_that_is_replaced_in_mid_read_is_refused(protocol, tmp_path):
    def publish(first):
        (tmp_path / "bucket" / "a.jsonl").write_bytes(contents := lines(first, 30_000))
        fsspec.filesystem("memory").pipe("bucket/a.jsonl", contents)

    (tmp_path / "bucket").mkdir()
    publish(100_000)
    with store.serving(tmp_path) as server:
        url = f"{server.url}/bucket/a.jsonl" if protocol == "http" else f"{protocol}://bucket/a.jsonl"
        options = {"storage_options": {"s3": {"endpoint_url": server.url}}} if protocol == "s3" else {}
        if protocol == "s3":
            pytest.importorskip("s3fs")
        batches = iter(loader_over(data.stream("json", [url], **options), 100))
        given = ids([next(batches)])
        publish(200_000)
        with pytest.raises(ResumableError, match=r"a\.jsonl was replaced"):
            given += (batch["id"].tolist() for batch in batches)
    assert max(flat(given)) < 200_000


def test_a_server_that_compresses_for_those_who_accept_it(tmp_path):
    plain = lines(0, 3000)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            compresses = "gzip" in self.headers.get("Accept-Encoding", "")
            body = gzip.compress(plain, 1) if compresses else plain
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            body = body[int(wanted[1]) : int(wanted[2]) + 1] if wanted else body
            self.send_response(206 if wanted else 200)
            for header in {"Content-Length": len(body), **({"Content-Encoding": "gzip"} if compresses else {})}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    features = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string"))
    with servers.serving(Handler) as server:
        source = data.stream("json", [f"{server.url}/a.jsonl"], features=features)
        assert flat(ids(loader_over(source, 100, {"retry_timeout": 0}))) == list(range(3000))


@pytest.mark.parametrize(("builder", "suffix"), [("json", "jsonl"), ("text", "txt"), ("csv", "csv")])
def test_zstd_files_with_only_zstandard(builder, suffix, tmp_path, monkeypatch):
    monkeypatch.setitem(
        fsspec.compression.compr, "zstd", lambda file, mode: zstandard.ZstdDecompressor().stream_reader(file)
    )
    text = lines(0, 300, 10) if builder == "json" else b"".join(b"row%d\n" % number for number in range(300))
    middle = len(text) // 2
    (tmp_path / f"a.{suffix}.zst").write_bytes(zstandard.compress(text[:middle]) + zstandard.compress(text[middle:]))
    (tmp_path / f"a.{suffix}").write_bytes(text)
    plain = data.stream(builder, [tmp_path / f"a.{suffix}"])
    source = data.stream(builder, [tmp_path / f"a.{suffix}.zst"], features=plain.features, chunksize=100)
    assert flat(loader_over(source, collate_fn=list)) == list(plain)
    data.assert_resumes_at_every_step(lambda: loader_over(source, 70, collate_fn=list))


def test_an_error_is_retried_by_where_it_arose():
    class HttpError(Exception):  # as gcsfs has it
        def __init__(self, code):
            self.code = code

    assert [code for code in (403, 404, 408, 429, 500, 503) if is_transient(HttpError(code))] == [408, 429, 500, 503]
    assert not is_transient(huggingface_hub.errors.OfflineModeIsEnabled())
    one, other = socket.socketpair()
    with one, other, pytest.raises(TimeoutError) as caught:
        one.settimeout(0.001)
        one.makefile().read(1)
    assert is_transient(caught.value)


def test_a_time_limit_of_the_users_own_makes_a_bad_row():
    def slow(row):
        if row["id"] == 3:
            raise TimeoutError("the decoder took too long")
        return row

    assert flat(ids(loader_over(data.numbers(6, 1).map(slow), dataset={"max_bad_rows": 1}))) == [0, 1, 2, 4, 5]


def with_few_descriptors(work):
    def limited(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit := len(os.listdir("/dev/fd")) + 1024, limit))
        return work()

    return run_ranks(1, limited, join=False)[0]


def test_many_token_files_need_few_descriptors(tmp_path):
    for number in range(1500):
        np.arange(4 * number, 4 * number + 4, dtype=np.uint16).tofile(tmp_path / f"{number % 5}-{number}.bin")
    sources = {name: open_tokens(tmp_path / f"{name}-*", 2, dtype="uint16", shuffle=True) for name in "01234"}
    tokens = with_few_descriptors(
        lambda: flat(batch["input_ids"].flatten().tolist() for batch in loader_over(mix(sources), 50))
    )
    assert sorted(tokens) == list(range(6000))


def test_many_open_shards_need_few_descriptors(tmp_path):
    source = data.parquet(tmp_path, [40] * 40).shuffle(seed=0, buffer_size=20)
    loader = loader_over(mix(dict.fromkeys(map(str, range(30)), source)), 60, lanes=4)
    assert with_few_descriptors(lambda: advanced(loader, 12).progress()["shards"]["open"]) == 1200


@pytest.mark.parametrize("size", [8, 1 << 20])
def test_full_shared_memory_is_named(size):
    def full(*_, **__):
        raise RuntimeError("unable to allocate shared memory(shm) for file: No space left on device (28)")

    def fill(_):
        torch.UntypedStorage._new_shared = full

    rows = [{"x": torch.zeros(size)}] * 4
    with pytest.raises(RuntimeError, match="/dev/shm") as caught:
        list(loader_over(rows, num_workers=1, worker_init_fn=fill))
    assert "stacked" not in f"{caught.value} {getattr(caught.value, '__notes__', '')}"


@pytest.mark.parametrize("name", ["tokens.bin", "rows.parquet"])
def test_the_hub_sends_no_more_than_is_needed(name, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    tokens, sent = np.random.default_rng(0).integers(0, 50_000, 12 << 20, np.uint16), []
    if name == "tokens.bin":
        tokens.tofile(folder / name)
    else:
        pq.write_table(pa.table({"text": tokens.view("S4096")}), folder / name, row_group_size=500)

    source = {
        "tokens.bin": "open_tokens(url, 2048, dtype='uint16')",
        "rows.parquet": "datasets.load_dataset('parquet', data_files=url, features=features, streaming=True)['train']",
    }[name]
    program = f"import datasets; from resumable import *; url = 'hf://datasets/owner/name/{name}'\n"
    program += "features = datasets.Features(text=datasets.Value('binary'))\n"
    program += f"assert sum(1 for _ in ResumableDataset({source})) == 6144"
    with hub("owner/name", folder, sent) as endpoint:
        # The Hub's library reads its endpoint when it is imported, so only a new process stays on loopback.
        environment = {
            **os.environ,
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        subprocess.run(
            [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[2], check=True, timeout=100
        )
    assert sum(sent) <= 1.1 * (folder / name).stat().st_size
