"""Data that is not what the state or an index says is refused, and is never read as if it were."""

import gzip
import io
import json
import struct
from itertools import islice

import datasets
import litdata
import numpy as np
import pytest

from resumable import (
    ResumableError,
    ResumableWarning,
    StateMismatchError,
    from_shards,
    open_mds,
    open_tokens,
)
from resumable.formats.reading import parse_state
from resumable.streams.shards import file_tables
from tests.support import data
from tests.support.chunks import import_mosaic, write_litdata, write_mds
from tests.support.data import advanced, flat, ids, loader_over, resumed

CONTINUE = {"on_change": "continue"}


def test_files_whose_short_ids_collide_are_all_read(tmp_path):
    names = ["part-900000.jsonl", "part-900001.jsonl", "part-025968.jsonl", "part-055039.jsonl"]
    for number, name in enumerate(names):
        (tmp_path / name).write_text("".join(json.dumps({"id": 10 * number + row}) + "\n" for row in range(10)))
    loader = loader_over(data.stream("json", [tmp_path / name for name in names[:2]]))
    given = flat(ids(islice(loader, 1)))
    grown = loader_over(data.stream("json", sorted(tmp_path.iterdir())), dataset=CONTINUE)
    assert sorted(given + flat(ids(resumed(grown, loader.state_dict())))) == list(range(40))


@pytest.mark.slow
def test_a_table_of_two_files_grows_to_a_hundred_thousand():
    def make(numbers):
        shards = from_shards([f"part-{number:06}" for number in numbers], lambda name, start: [int(name[5:])][start:])
        return loader_over(shards, 1, CONTINUE)

    state = advanced(make([900_000, 900_001]), 1).state_dict()
    loader = advanced(resumed(make([*range(100_000), 900_000, 900_001]), state), 1)
    (table,) = parse_state(loader.state_dict()).position.layout.value.sources[""].tables
    assert len(set(file_tables.ids_in(table))) == 100_002


def languages(kind, shards):
    def read(shard, start):
        return [{"id": len(str(shard)), "text": "same"}] * (8 - start)

    def generate(shards):
        yield from flat(read(shard, 0) for shard in shards)

    if kind == "generator":
        return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": shards})
    return from_shards(shards, read)


@pytest.mark.parametrize("kind", ["generator", "from_shards"])
@pytest.mark.parametrize(
    "shape", [lambda path: (path, 0), lambda path: {"path": path, "first": 0}], ids=["tuple", "dict"]
)
def test_paths_inside_a_shards_value_keep_their_folders_and_may_move(kind, shape):
    def make(root, names):
        return loader_over(languages(kind, [shape(f"{root}/{name}/train.jsonl") for name in names]))

    state = advanced(make("/old", ["de", "en", "fr"]), 1).state_dict()
    with pytest.raises(StateMismatchError, match="source is"):
        resumed(make("/old", ["fr", "en", "de"]), state)
    assert len(list(resumed(make("/new", ["de", "en", "fr"]), state))) == 5


def pages(kind, word):
    rows = [{"text": f"<html>{'filler ' * 99}{word} {number}</html>"} for number in range(200)]
    if kind == "generator":
        return datasets.IterableDataset.from_generator(lambda: (yield from rows))
    return rows if kind == "list" else from_shards(["pages"], lambda _, start: rows[start:])


@pytest.mark.filterwarnings("error::resumable.ResumableWarning")
@pytest.mark.parametrize("kind", ["generator", "list", "from_shards"])
def test_other_pages_with_the_same_ends_are_noticed(kind):
    state = advanced(loader_over(pages(kind, "old")), 3).state_dict()
    assert len(list(resumed(loader_over(pages(kind, "old")), state))) == 47
    with pytest.raises((StateMismatchError, ResumableWarning), match=r"other rows|other data|does not fit"):
        list(resumed(loader_over(pages(kind, "new")), state))


@pytest.mark.filterwarnings("ignore:Because of")
@pytest.mark.parametrize("mapped", [False, True])
def test_one_stream_over_a_file_that_has_lost_rows_is_refused(mapped, tmp_path):
    def make():
        source = data.stream("json", [file]).filter(bool)
        return loader_over((source.map(dict) if mapped else source).skip(3))

    (file,) = data.write_jsonl(tmp_path, [300])
    state = advanced(make(), 10).state_dict()
    assert ids(resumed(make(), state))[0] == [43, 44, 45, 46]
    file.write_text("".join(file.read_text().splitlines(keepends=True)[20:]))
    with pytest.raises(StateMismatchError, match="contains other data"):
        list(resumed(make(), state))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_token_file_that_was_rewritten_after_its_start_is_refused(shuffle, tmp_path):
    def make():
        return loader_over(open_tokens(tmp_path / "a.bin", 16, dtype="uint16", shuffle=shuffle))

    tokens = np.arange(60_000, dtype=np.uint16)
    tokens.tofile(tmp_path / "a.bin")
    state = advanced(make(), 300).state_dict()
    tokens[19_000:20_000] += 1
    tokens.tofile(tmp_path / "a.bin")
    with pytest.raises(StateMismatchError, match="contains other data"):
        list(resumed(make(), state))


TOKENS = np.random.RandomState(0).randint(50_000, size=1000).astype(np.uint16)


def megatron_index(tokens):
    return b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, tokens, 0, 0, 1)


def saved_with(save):
    save(file := io.BytesIO(), TOKENS)
    return file.getvalue()


CONTRADICTED = {
    "a short .bin": ({"a.bin": TOKENS[:300].tobytes(), "a.idx": megatron_index(1000)}, r"1,000 tokens .*a\.idx"),
    "a cut .idx": ({"a.bin": TOKENS.tobytes(), "a.idx": megatron_index(1000)[:-9]}, r"a\.idx is cut short"),
    "a stump of an .idx": ({"a.bin": TOKENS.tobytes(), "a.idx": b"MMID"}, r"a\.idx is cut short"),
    "gzip": ({"a.gz": gzip.compress(TOKENS.tobytes())}, "gzip"),
    "npz": ({"a.npz": saved_with(np.savez)}, "zip archive"),
    "git-lfs": ({"a.bin": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"}, "git lfs pull"),
    "a cut header": ({"a.npy": saved_with(np.save)[:40]}, r"header of .*a\.npy"),
    "another width": ({"a.ds": TOKENS.tobytes(), "a.ds.metadata": b"gpt2|4\n500\n500 T"}, "tokens are uint32"),
    "another count": ({"a.ds": TOKENS.tobytes(), "a.ds.metadata": b"gpt2|2\n1200\n1.2 kT"}, "1,200 tokens"),
    "another end": ({"a.ds": TOKENS.tobytes(), "a.ds.index": struct.pack("<2Q", 9, 500)}, r"500 tokens .*index"),
}


@pytest.mark.parametrize("case", CONTRADICTED)
def test_tokens_that_something_contradicts_are_refused(case, tmp_path):
    files, named = CONTRADICTED[case]
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(ResumableError, match=named):
        open_tokens(tmp_path / next(iter(files)), 4, dtype="uint16")


@pytest.mark.filterwarnings("error::resumable.ResumableWarning")
@pytest.mark.parametrize(("stored", "other"), [("uint16", "uint32"), ("uint32", "uint16")])
def test_tokens_of_another_width_are_warned_of(stored, other, tmp_path):
    TOKENS.astype(stored).tofile(tmp_path / "a.bin")
    open_tokens(tmp_path / "a.bin", 4, dtype=stored)
    with pytest.warns(ResumableWarning, match=r"a\.bin .*Check dtype="):
        open_tokens(tmp_path / "a.bin", 4, dtype=other)


@pytest.mark.parametrize(("kind", "count"), [("mds", 2), ("mds", 0), ("litdata", 2)])
def test_an_index_that_understates_a_chunks_rows_is_refused(kind, count, tmp_path):
    index = (write_mds if kind == "mds" else write_litdata)(tmp_path / "data", 30) / "index.json"
    contents = json.loads(index.read_text())
    contents["shards" if kind == "mds" else "chunks"][0]["samples" if kind == "mds" else "chunk_size"] = count
    index.write_text(json.dumps(contents))
    import_mosaic()
    with pytest.raises(ResumableError, match="index"):
        source = open_mds(index.parent) if kind == "mds" else litdata.StreamingDataset(str(index.parent))
        list(loader_over(source, collate_fn=list))


LINES = {
    "numbers as ids": lambda n: {"id": n, "s": 1.234567890123456e-08},
    "plain": lambda n: {"id": str(n), "s": n if n % 2 else 1.234567890123456e-08},
    "dates": lambda n: {"id": "2020-01-01", "s": n / 7},
    "dates later": lambda n: {"id": "2020-01-01" if n else "none", "s": n / 7},
    "a float in the end": lambda n: {"id": n + 0.5 * (n % 900 == 899), "s": None},
}


@pytest.mark.parametrize("rows", [900, 2500], ids=["small", "large"])
@pytest.mark.parametrize("case", LINES)
def test_json_values_are_those_of_datasets_on_any_lanes(case, rows, tmp_path):
    lines = (json.dumps({**LINES[case](number), "filler": "x" * 700}) + "\n" for number in range(rows))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    kinds = {"id": "string", "s": "float64", "filler": "string"}
    features = datasets.Features({name: datasets.Value(kind) for name, kind in kinds.items()})
    source = data.stream("json", [tmp_path / "a.jsonl"], features=features)
    expected = data.bag(source)
    for lanes in (1, 2, 7):
        assert data.bag(flat(loader_over(source, 100, lanes=lanes, collate_fn=list))) == expected
