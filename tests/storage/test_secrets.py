"""No message, log, origin or state holds a URL's password or signature."""

import json
import multiprocessing
import stat
import traceback

import numpy as np
import pytest
import requests

from benchmarks.store import serving
from resumable import Origin, ResumableDataset, StateMismatchError, from_shards, open_mds, open_tokens
from resumable.support.text import without_secrets
from tests.support import data
from tests.support.chunks import write_mds
from tests.support.data import advanced, flat, loader_over, resumed

SECRET = "hunter" + "2" * 3


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("at https://me:p@ss@host/a.bin?sig=x%2F&se=1. Copy it", "at https://host/a.bin. Copy it"),
        ("url='http://token@host/a?X-Amz-Signature=0a')", "url='http://host/a')"),
        ("sftp://me:word@host/a and abfs://container@account/a", "sftp://host/a and abfs://container@account/a"),
        ("[a.jsonl?sig=abc, 3]", "[a.jsonl, 3]"),
        ("https://host/a?page=2&api_key=k&X-Amz-Date=1", "https://host/a?page=2"),
        *(
            (text, text)
            for text in ("See https://host/a?page=2&q=b. What?internationalization", "x?a=b https://h,me@h")
        ),
        ("hf://datasets/a/b@main/c. Why? Ask me@example.org", "hf://datasets/a/b@main/c. Why? Ask me@example.org"),
    ],
)
def test_what_is_taken_out(text, plain):
    assert without_secrets(text) == plain


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("fault", [403, 404, 500, "reset", "another range"])
@pytest.mark.parametrize("workers", [0, 1])
def test_errors_and_warnings_of_a_store(fault, workers, tmp_path, quick_retries, recwarn, caplog):
    np.arange(1_000_000, dtype=np.uint16).tofile(tmp_path / "a.bin")
    write_mds(tmp_path / "mds", 9)
    data.write_jsonl(tmp_path / "lines", [9])
    is_on, shown = multiprocessing.get_context("fork").Event(), []
    with serving(tmp_path, fault=lambda _: fault if is_on.is_set() else None) as store:
        root = store.url.replace("://", f"://me:{SECRET}@")
        sources = [open_tokens(f"{root}/a.bin?sig={SECRET}", 8, dtype="uint16")]
        if fault != "another range":
            (lines,) = (tmp_path / "lines").iterdir()
            sources += [open_mds(f"{root}/mds?sig={SECRET}"), data.stream("json", [f"{root}/lines/{lines.name}"])]
        is_on.set()
        for source in sources:
            loader = loader_over(source, dataset={"retry_timeout": 0.05}, num_workers=workers)
            for reader in (loader, loader.dataset)[: 2 - workers]:
                with pytest.raises(Exception) as caught:
                    list(reader)
                shown += [*traceback.format_exception(caught.value), repr(source)]
    assert SECRET not in "".join([*shown, caplog.text, *(str(each.message) for each in recwarn)])


def signed_shards(signature, padding=""):
    return [(f"https://me:{SECRET}@host/data/{name}.jsonl?sig={signature}{padding}", 3) for name in "ab"]


def read(shard, start):
    return [f"{shard[0].partition('?')[0][-7]}{row}" for row in range(start, shard[1])]


def test_a_shard_that_holds_a_signed_url(recwarn):
    def failing(row):
        if row == "a1":
            raise requests.HTTPError(f"400 for url: {signed_shards(SECRET)[0][0]}")
        return row

    def make(signature, **options):
        return loader_over(from_shards(signed_shards(signature), read).map(failing), 2, options)

    loader = advanced(make(SECRET, max_bad_rows=1), 1)
    assert loader.origins()[0] == (Origin(None, "[a.jsonl, 3]", 0),)
    state = loader.state_dict()
    assert flat(resumed(make("renewed/", max_bad_rows=1), state)) == ["b0", "b1", "b2"]
    with pytest.raises(requests.HTTPError) as caught:
        list(make(SECRET))
    shown = [json.dumps(state), str(loader.progress()), *traceback.format_exception(caught.value), *map(str, recwarn)]
    assert len(recwarn) == 1
    assert SECRET not in "".join(shown)


@pytest.mark.parametrize("signature", ["old", "renewed"])
@pytest.mark.parametrize(
    ("padding", "noted"),
    [("", "[a.jsonl?sig=old, 3]"), ("0" * 200, "[a.jsonl?sig=old0000000000000000000000000... 0123abcd, 3]")],
)
def test_origins_that_were_noted_with_a_signature_still_match(signature, padding, noted):
    source = from_shards(signed_shards(signature, padding), read)
    assert list(ResumableDataset(source, exclude=[Origin(None, noted, 1)])) == ["a0", "a2", "b0", "b1", "b2"]


def test_only_the_default_cache_is_made_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    (tmp_path / "default" / "resumable-chunks").mkdir(0o755, parents=True)
    source = open_mds(write_mds(tmp_path / "data", 9, compression="zstd"))
    for folder in (None, tmp_path / "named"):
        assert len(list(ResumableDataset(source, cache_dir=folder))) == 9
    modes = [stat.S_IMODE((tmp_path / name / "resumable-chunks").stat().st_mode) for name in ("default", "named")]
    assert modes == [0o700, stat.S_IMODE((tmp_path / "named").stat().st_mode)]


CREDENTIALS = {
    "headers": lambda name, secret: {"url": f"https://host/{name}", "headers": {"Authorization": f"Bearer {secret}"}},
    "token": lambda name, secret: {"table": name, "hf_token": secret},
    "URL": lambda name, secret: f"postgresql://me:{secret}@host/{name}",
    "DSN": lambda name, secret: f"host=h password={secret} dbname={name}",
    "ODBC": lambda name, secret: (f"Server=h;Pwd={secret};Uid=me", name),
}


@pytest.mark.parametrize("kind", CREDENTIALS)
def test_a_shards_credentials_stay_private_and_may_be_renewed(kind, recwarn):
    def make(secret):
        source = from_shards([CREDENTIALS[kind](name, secret) for name in "ab"], lambda _, start: range(start, 6))
        return loader_over(source.map(lambda row: 6 // row), 2, {"max_bad_rows": 2})

    loader = advanced(make(SECRET), 1)
    state = loader.state_dict()
    assert loader.progress()["skipped_rows"] == len(recwarn) == 1
    assert SECRET not in str([state, loader.origins(), loader.progress(), recwarn[0].message])
    assert flat(resumed(make("renewed"), state)) == flat(loader)


@pytest.mark.parametrize("shard_of", [str, lambda url: {"url": url}])
def test_shards_that_differ_only_in_their_query_are_told_apart(shard_of):
    def make(pages, token="old", **options):
        shards = [shard_of(f"https://host/rows?page={page}&token={token}") for page in pages]
        source = from_shards(shards, lambda shard, start: [int(str(shard).partition("=")[2][0])] * (4 - start))
        return loader_over(source, 4, options)

    loader = advanced(make([1, 2]), 1)
    assert "page=1" in loader.origins()[0][0].shard
    assert flat(resumed(make([1, 2], "renewed"), loader.state_dict())) == [2] * 4
    with pytest.raises(StateMismatchError):
        resumed(make([3, 4]), loader.state_dict())
    assert sorted(flat(resumed(make([3, 2, 1], on_change="continue"), loader.state_dict()))) == [2] * 4 + [3] * 4


@pytest.mark.parametrize("query", ["page=2", f"token={SECRET}"])
def test_an_error_that_names_a_url_keeps_its_type(query):
    class PageError(Exception):
        def __init__(self, url):
            self.request = {"url": url}

        def __str__(self):
            return f"No rows at {self.request['url']}"

    def failing(_):
        raise PageError(f"https://host/rows?{query}")

    for workers in (0, 1):
        with pytest.raises(PageError, match=r"No rows at https://host/rows(\?page=2)?(\n|$)"):
            list(loader_over(from_shards([0], lambda *_: [0]).map(failing), num_workers=workers))
