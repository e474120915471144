"""What stores and file systems do that could splice a file, stall a job or end it."""

import gzip
import http.server
import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import tomllib
from importlib import metadata

import datasets
import fsspec
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard
from fsspec.asyn import AsyncFileSystem
from packaging.requirements import Requirement

from benchmarks import store
from benchmarks.hub import hub
from resumable import ResumableError, mix, open_tokens
from resumable.storage.retry import is_transient
from tests.support import data, servers
from tests.support.data import advanced, flat, ids, loader_over
from tests.support.pages import ROOT
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


def lines(first, count, width=1000):
    rows = (
        {"id": number, "text": random.Random(number).randbytes(width // 2).hex()}
        for number in range(first, first + count)
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.mark.quick_cases(1)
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


@pytest.mark.slow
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


@pytest.mark.slow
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
    run_on_hub(program, folder, sent)
    assert sum(sent) <= 1.1 * (folder / name).stat().st_size


def run_on_hub(program, folder, sent=None):
    """The Hub's library reads its endpoint when it is imported, so only a new process stays on loopback."""
    with hub("owner/name", folder, sent) as endpoint:
        environment = {**os.environ, "HF_ENDPOINT": endpoint, "HF_HOME": str(folder.parent)}
        subprocess.run([sys.executable, "-c", program, folder], env=environment, cwd=ROOT, check=True, timeout=100)


MOVING_BRANCH = """
import json, sys
from pathlib import Path
import datasets, numpy as np, pytest
from resumable import *

folder = Path(sys.argv[1])

def publish(first, rows):
    np.arange(first, first + 4 * rows, dtype=np.uint16).tofile(folder / "a.bin")
    for name in "ab":
        (folder / f"{name}.jsonl").write_text("".join(f'{{"id": {first * (name == "b") + n}}}\\n' for n in range(rows)))

def tokens():
    return open_tokens("hf://datasets/owner/name/a.bin", 4, dtype="uint16")

def lines():
    files = [f"hf://datasets/owner/name/{name}.jsonl" for name in "ab"]
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True)

for make in (tokens, lines):
    def loader(**options):
        return ResumableDataLoader(ResumableDataset(make(), **options), 2, collate_fn=repr)

    publish(100, 20)
    running = loader()
    next(iter(running))
    state, rest, whole = running.state_dict(), list(running), list(running)
    (folder / "notes.txt").write_text(make.__name__)
    resumed = loader()
    resumed.load_state_dict(state)
    assert list(resumed) == rest
    publish(900, 20)
    assert list(running) == whole != list(loader())
    with pytest.raises(StateMismatchError, match="owner/name/.* on the Hub contains other data"):
        loader().load_state_dict(state)
"""


@pytest.mark.slow
def test_a_run_reads_one_commit_and_a_resume_notices_a_changed_file(tmp_path):
    (tmp_path / "repository").mkdir()
    run_on_hub(MOVING_BRANCH, tmp_path / "repository")


class CachingStore(AsyncFileSystem):
    """As adlfs and gcsfs do, it answers `info` from a cached listing. It refuses what it cannot find, as gcsfs does."""

    protocol, files = "caching", {}

    async def _ls(self, path, detail=True, **_):
        entries = [
            {"name": name, "size": len(contents), "type": "file", "etag": str(hash(contents))}
            for name, contents in self.files.items()
        ]
        return self.dircache.setdefault(path, entries)

    async def _info(self, path, **_):
        if found := [entry for entry in await self._ls(self._parent(path)) if entry["name"] == path]:
            return found[0]
        raise OSError(f"Forbidden: b/{path}\nNo storage.objects.list access.")

    async def _cat_file(self, path, start=None, end=None, **_):
        return self.files[path][start:end]

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)


def test_a_cached_listing_hides_no_new_version_and_a_forbidden_index_is_absent():
    fsspec.register_implementation("caching", CachingStore, clobber=True)
    CachingStore.files["bucket/a.bin"] = np.full(4 << 20, 7, np.uint16).tobytes()
    batches = iter(loader_over(open_tokens("caching://bucket/a.bin", 1024, dtype="uint16"), 64))
    given = [next(batches)]
    CachingStore.files["bucket/a.bin"] = np.full(4 << 20, 8, np.uint16).tobytes()
    with pytest.raises(ResumableError, match=r"a\.bin was replaced"):
        given += batches
    assert torch.cat([batch["input_ids"] for batch in given]).unique().tolist() == [7]


def test_a_host_that_never_answers_is_given_up_soon(monkeypatch, quick_retries):
    for module in ("retry", "stores"):
        monkeypatch.setattr(f"resumable.storage.{module}.QUICK_TIMEOUT", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError, match="has never answered"):
        open_tokens(f"http://127.0.0.1:{silent.getsockname()[1]}/a.bin", 4, dtype="uint16")


def test_json_lines_need_no_room_on_a_disk(tmp_path):
    source = data.jsonl(tmp_path, [9])

    def work(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        loader, limits = loader_over(source), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            return flat(ids(loader))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert run_ranks(1, work, join=False) == [list(range(9))]


def declared_distributions():
    """Those that an install of the package with no extra brings."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    waiting, seen = list(map(Requirement, project["dependencies"])), set()
    while waiting:
        wanted = waiting.pop()
        for extra in {"", *wanted.extras}:
            if (wanted.name, extra) not in seen:
                seen.add((wanted.name, extra))
                needs = map(Requirement, metadata.requires(wanted.name) or ())
                waiting += (each for each in needs if not each.marker or each.marker.evaluate({"extra": extra}))
    return [metadata.distribution(name) for name in {name for name, _ in seen}]


@pytest.mark.slow
def test_http_works_with_only_the_declared_packages(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for distribution in declared_distributions():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    assert not (packages / "pytest").exists()
    (tmp_path / "a.jsonl").write_bytes(lines(0, 9))
    program = "import sys, datasets, resumable\n"
    program += "rows = datasets.load_dataset('json', data_files=sys.argv[1], split='train', streaming=True)\n"
    program += "assert len(list(resumable.ResumableDataset(rows))) == 9"
    with store.serving(tmp_path) as server:
        command = [sys.executable, "-S", "-c", program, f"{server.url}/a.jsonl"]
        environment = {**os.environ, "PYTHONPATH": f"{packages}:{ROOT}", "HF_HOME": str(tmp_path)}
        subprocess.run(command, env=environment, check=True, timeout=100)
