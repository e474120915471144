"""A resume on other data, or from a damaged state, yields no batch."""

import json
import shutil
import warnings
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.store import serving
from resumable import ResumableWarning, StateMismatchError, mix
from resumable.state.fingerprints import table_digest
from resumable.state.given import combine, divide, flags, given_from
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed
from tests.support.golden import LOADERS, VERSION_1

SIZES = [80, 80, 80]


def rows(count=80, first=0, word="row"):
    return [{"id": first + number, "text": f"{word} {number:03}"} for number in range(count)]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path, row_group_size=16, compression="none")
    elif path.suffix == ".csv":
        path.write_text("id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in content))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in content))


def one_value_changed():
    return [{**row, "text": "sow 003"} if row["id"] == 3 else row for row in rows()]


@pytest.mark.parametrize("change", [rows(70), rows(word="wor"), one_value_changed()], ids=["short", "other", "one"])
@pytest.mark.parametrize(("buffer", "stage", "cut"), [(0, False, 2), (0, True, 2), (200, False, 2), (200, True, 3)])
@pytest.mark.parametrize(("kind", "remote"), [("parquet", False), ("parquet", True), ("json", True), ("csv", False)])
def test_other_raw_data_is_refused_before_the_first_batch(kind, remote, buffer, stage, cut, change, tmp_path):
    paths = [tmp_path / f"{number}.{kind}" for number in range(3)]
    for number, path in enumerate(paths):
        write(path, rows(first=100 * number))
    with serving(tmp_path) as store:
        source = data.stream(kind, [f"{store.url}/{path.name}" if remote else path for path in paths])
        source = source.filter(lambda row: "r" in row["text"][:1]) if stage else source
        state = advanced(loader_over(source, 4, {"shuffle_buffer": buffer}), cut).state_dict()
        write(paths[0], change)
        with pytest.raises(StateMismatchError, match=rf"shard '0\.{kind}'"):
            next(iter(resumed(loader_over(source, 4, {"shuffle_buffer": buffer}), state)))


def test_the_same_bytes_resume_anywhere_and_another_language_does_not(tmp_path):
    for language in ("en", "de"):
        for number in range(3):
            write(tmp_path / language / f"train-{number}.json", rows(first=100 * number, word=language))
    shutil.copytree(tmp_path / "en", tmp_path / "mirror")

    def make(folder, **options):
        source = data.stream("json", [f"{folder}/train-{number}.json" for number in range(3)])
        return loader_over(source.shuffle(seed=0, buffer_size=30), dataset=options, lanes=2)

    with serving(tmp_path) as store:
        loader = advanced(make(f"{store.url}/en"), 21)
        state = loader.state_dict()
        assert ids(resumed(make(tmp_path / "mirror"), state)) == ids(loader)
        with pytest.raises(StateMismatchError, match="train-"):
            next(iter(resumed(make(f"{store.url}/de"), state)))
        with pytest.warns(UserWarning, match="restarts"):
            assert ids(resumed(make(tmp_path / "de", on_change="restart"), state)) == ids(make(tmp_path / "de"))


def test_a_file_that_was_not_opened_may_change(tmp_path):
    files = data.write_jsonl(tmp_path, SIZES)
    state = advanced(loader_over(data.stream("json", files)), 3).state_dict()
    files[2].write_text(json.dumps(data.row(999)))
    assert flat(ids(resumed(loader_over(data.stream("json", files)), state))) == [*range(12, 160), 999]


def test_no_lane_or_source_gives_a_batch_before_another_is_found_changed(tmp_path):
    def make():
        sources = {"common": data.numbers(2000, first=1000), "rare": data.stream("json", files)}
        return loader_over(mix(sources, {"common": 50, "rare": 1}), lanes=2)

    files = data.write_jsonl(tmp_path, [40, 40])
    state = advanced(make(), 40).state_dict()
    files[1].write_text(files[1].read_text().replace("row", "wor"))
    with pytest.raises(StateMismatchError, match=r"shard 'part-001\.jsonl' of source 'rare'"):
        next(iter(resumed(make(), state)))


def test_removed_parquet_filters_are_refused(tmp_path):
    files = data.write_parquet(tmp_path, SIZES)
    state = advanced(loader_over(data.stream("parquet", files, filters=[("id", ">", 9)])), 3).state_dict()
    with pytest.raises(StateMismatchError, match="filters is"):
        resumed(loader_over(data.stream("parquet", files)), state)


@pytest.mark.parametrize("cut", [2, 20])
def test_functions_that_keep_other_rows_are_refused_and_other_values_do_not(cut, tmp_path):
    def make(drop, value=0):
        source = data.parquet(tmp_path, SIZES).filter(lambda row: row["id"] % drop).map(lambda row: {"x": value})
        return loader_over(source.shuffle(seed=0, buffer_size=50), lanes=2)

    state = advanced(make(9), cut).state_dict()
    with pytest.raises(StateMismatchError, match="lose some rows and repeat others"):
        next(iter(resumed(make(4), state)))
    with warnings.catch_warnings(action="error", category=ResumableWarning):
        assert ids(resumed(make(9, value=1), state)) == ids(make(9))[cut:]


def test_one_flipped_bit_in_saved_rows_is_found():
    source = data.numbers(50).shuffle(seed=0, buffer_size=20)
    state = advanced(loader_over(source, dataset={"snapshot": "rows"}), 1).state_dict()
    ((saved,),) = state["buffers"]
    with pytest.raises(StateMismatchError, match="checksum of its saved rows"):
        resumed(
            loader_over(source, dataset={"snapshot": "rows"}),
            {**state, "buffers": ((saved.replace(b"row 1", b"sow 1"),),)},
        )


def edited(state, line, edit):
    lines = state["resumable"].split("\n")
    edit(value := json.loads(lines[line]))
    lines[line] = json.dumps(value)
    if state["format_version"] > 2:
        lines[-1] = str(zlib.crc32("\n".join(lines[:-1]).encode()))
    text = "\n".join(lines)
    return {**state, "resumable": text, "checksum": zlib.crc32(text.encode())}


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return [path]
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, member in members for leaf in leaves(member, (*path, key))]


def setter(path, new):
    def edit(value):
        for key in path[:-1]:
            value = value[key]
        value[path[-1]] = new

    return edit


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["stages", "mix"])
def test_a_field_of_the_wrong_type_is_refused_at_load(name, version):
    loader = LOADERS[name]()
    state = torch.load(VERSION_1 / f"{name}.pt") if version == 1 else advanced(loader, 17).state_dict()
    for path in leaves(json.loads(state["resumable"].split("\n")[version])):
        for wrong in (-1, 1.5, [[]]):
            with pytest.raises(StateMismatchError, match="damaged"):
                loader.load_state_dict(edited(state, version, setter(path, wrong)))


@pytest.mark.parametrize(
    "path", [("given",), *(("from", name) for name in ("run", "turn", "next", "shards", "rounds"))]
)
def test_a_field_out_of_range_is_refused_at_load(path):
    state = edited(torch.load(VERSION_1 / "parquet.pt"), 1, setter(("at", *path), 10**9))
    with pytest.raises(StateMismatchError, match="damaged"):
        LOADERS["parquet"]().load_state_dict(state)


def test_a_digest_follows_values_and_not_their_layout():
    values = [{"n": n, "s": "é" * n, "l": [n] * n, "b": n % 2 == 0, "d": {"x": n or None}} for n in range(20)]
    table = pa.Table.from_pylist(values)
    assert table_digest(table[3:]) == table_digest(pa.concat_tables([table[3:9], pa.Table.from_pylist(values[9:])]))
    others = [pa.Table.from_pylist([*values[:-1], {**values[-1], name: values[2][name]}]) for name in values[0]]
    assert len({table_digest(each) for each in (table, *others)}) == 6


@given(st.lists(st.booleans(), max_size=30), st.lists(st.booleans(), max_size=30), st.integers(0, 40))
def test_given_rows_combine_and_divide(first, then, cut):
    def given_rows(given):
        return flags(given).nonzero()[0].tolist()

    one, other = (given_from(torch.tensor(each, dtype=torch.bool).numpy(), {}) for each in (first, then))
    left = [row for row in range(70) if row not in given_rows(one)]
    assert given_rows(combine(one, other)) == sorted([*given_rows(one), *(left[row] for row in given_rows(other))])
    head, tail = divide(one, cut)
    assert given_rows(head) + [cut + row for row in given_rows(tail)] == given_rows(one)
