import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

from resumable import ResumableDataset
from resumable.sources.huggingface import columns as views
from resumable.sources.huggingface.columns import LONG_LIST_BYTES
from tests.support import data
from tests.support.data import exactly, loader_over
from tests.support.ranks import run_ranks

text = st.text(st.sampled_from("aé\0 \n"), max_size=3)
SCALARS = [
    (pa.int8(), st.integers(-128, 127)),
    (pa.int32(), st.integers(-(2**31), 2**31 - 1)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint16(), st.integers(0, 2**16 - 1)),
    (pa.uint32(), st.integers(0, 2**32 - 1)),
    (pa.uint64(), st.integers(0, 2**63 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.bool_(), st.booleans()),
    (pa.string(), text),
    (pa.large_string(), text),
    (pa.binary(), st.binary(max_size=3)),
    (pa.decimal128(6, 2), st.decimals(-99, 99, places=2)),
    (pa.timestamp("us"), st.datetimes()),
    (pa.date32(), st.dates()),
]


@st.composite
def kinds(draw, depth=2):
    shape = (
        draw(st.sampled_from(["scalar", "scalar", "even", "ragged", "fixed", "large", "struct"])) if depth else "scalar"
    )
    kind, values = draw(st.sampled_from(SCALARS) if shape == "scalar" else kinds(depth - 1))
    if shape == "struct":
        kind, values = pa.struct({"inner": kind}), st.fixed_dictionaries({"inner": values})
    elif shape != "scalar":
        kind = {"fixed": pa.list_(kind, 2), "large": pa.large_list(kind)}.get(shape, pa.list_(kind))
        values = st.lists(values, min_size=0 if shape == "ragged" else 2, max_size=2)
    return kind, (st.none() | values if draw(st.integers(0, 4)) == 4 else values)


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 7))
    columns = draw(st.lists(kinds(), min_size=1, max_size=3))
    arrays = [pa.array(draw(st.lists(values, min_size=rows, max_size=rows)), kind) for kind, values in columns]
    return pa.table(arrays, names=list("abc"[: len(arrays)]))


def outcome(produce):
    try:
        return list(map(exactly, produce()))
    except Exception:
        return "raises"


@pytest.mark.slow
@given(tables(), st.sampled_from([None, "torch", "torch", "numpy", "arrow", "pandas"]), st.sampled_from([0, 4]))
@settings(max_examples=500)
@pytest.mark.filterwarnings("ignore")
def test_whole_columns_convert_as_rows_do(table, format, buffer):
    try:
        source = datasets.Dataset(table, fingerprint="fixed").to_iterable_dataset().with_format(format)
        rows = list(source)
    except Exception:
        return  # `datasets` cannot give this type in this format
    numbered = datasets.Dataset.from_dict({"id": range(len(table))}).to_iterable_dataset()
    rows = [rows[row["id"]] for row in ResumableDataset(numbered, shuffle_buffer=buffer)]
    assert list(map(exactly, ResumableDataset(source, shuffle_buffer=buffer))) == list(map(exactly, rows))
    expected = outcome(lambda: [default_collate(rows[start : start + 3]) for start in range(0, len(rows), 3)])
    assert outcome(lambda: loader_over(source, 3, {"shuffle_buffer": buffer})) == expected


LONG_LISTS = {
    "even": (pa.list_(pa.int32()), lambda row: [row] * 300),
    "wide": (pa.list_(pa.int64()), lambda row: [row] * 300),
    "fixed": (pa.list_(pa.float64(), 300), lambda row: [row / 7] * 300),
    "large": (pa.large_list(pa.uint16()), lambda row: [row] * 600),
    "ragged": (pa.list_(pa.float32()), lambda row: [row / 7] * (row % 3 * 400)),
    "null row": (pa.list_(pa.int64()), lambda row: None if row == 5 else [row] * 300),
    "null value": (pa.list_(pa.int64()), lambda row: [None if row == 5 else row] * 300),
}


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
@pytest.mark.parametrize("name", LONG_LISTS)
def test_long_lists_that_stay_in_pieces_convert_as_rows_do(name, format):
    kind, value = LONG_LISTS[name]
    table = pa.table({"id": range(24), "list": pa.array(map(value, range(24)), kind)})
    assert table["list"].nbytes >= LONG_LIST_BYTES * len(table)
    source = datasets.Dataset(table, fingerprint="fixed").to_iterable_dataset(3).with_format(format)
    stored = list(source)
    given = list(ResumableDataset(source, shuffle_buffer=10))
    rows = [stored[int(row["id"])] for row in given]
    assert len(given) == 24 and list(map(exactly, given)) == list(map(exactly, rows))
    expected = outcome(lambda: [default_collate(rows[start : start + 4]) for start in range(0, 24, 4)])
    assert outcome(lambda: loader_over(source, 4, {"shuffle_buffer": 10})) == expected


@pytest.mark.parametrize("name", ["wide", "ragged"])
def test_long_lists_may_be_changed_in_place(name):
    kind, value = LONG_LISTS[name]
    table = pa.table({"list": pa.array(map(value, range(24)), kind)})
    source = datasets.Dataset(table, fingerprint="fixed").to_iterable_dataset(3).with_format("torch")
    before = list(map(exactly, source))
    for row in ResumableDataset(source, shuffle_buffer=10):
        row["list"].fill_(-1)
    assert list(map(exactly, source)) == before


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_tensors_may_be_changed_in_place(batch_size, workers, tmp_path):
    data.table(40).save_to_disk(tmp_path / "saved")
    source = datasets.load_from_disk(tmp_path / "saved").to_iterable_dataset().with_format("torch").repeat(2)
    seen = []
    for batch in loader_over(source, batch_size, num_workers=workers):
        seen += batch["tokens"].reshape(-1, 3)[:, 0].tolist()
        batch["tokens"].zero_()
        batch["id"].zero_()
    assert sorted(seen) == sorted([*range(40)] * 2)


def test_files_with_other_types_keep_them(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n2\n")
    (tmp_path / "b.csv").write_text("x\n0.5\n1.5\n")
    source = data.stream("csv", sorted(tmp_path.glob("*.csv")))
    assert data.bag(ResumableDataset(source, shuffle_buffer=4)) == data.bag(source)


def test_a_window_too_large_for_one_table(monkeypatch):
    source = data.numbers(90).shuffle(seed=0, buffer_size=40)
    expected = list(map(exactly, loader_over(source)))
    monkeypatch.setattr("resumable.streams.rows.views.LARGEST_TABLE", 300)
    assert list(map(exactly, loader_over(source))) == expected


def awkward(rows):
    wide = torch.arange(600_000.0).reshape(2, -1) + rows[0]["id"]
    return {
        "shared": default_collate([wide, wide]),
        "view": wide[:, :3].T,
        "half": wide[0, :2].bfloat16(),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(True),
        "array": np.asfortranarray(np.eye(2, 3)),
        "no array": np.empty(0),
    }


def test_any_tensor_arrives_from_a_worker_unchanged():
    batches = [list(map(exactly, loader_over(data.table(8), collate_fn=awkward, num_workers=n))) for n in (0, 1)]
    assert batches[0] == batches[1]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("size", [10, 50_000, 100_000, 200_000])
def test_kept_batches_are_not_overwritten_by_later_ones(size):
    """Sizes that share a worker's first box, fill it, outgrow it, and travel beside it."""

    def filled(rows):
        return np.full(size, rows[0]["id"]), torch.full((size,), rows[0]["id"])

    loader = loader_over(data.table(120), 1, collate_fn=filled, num_workers=1, persistent_workers=True)
    data.advanced(loader, 20).set_epoch(0)  # leaves parcels unopened
    kept = [[set(np.unique(each).tolist()) for each in batch] for batch in list(loader)]
    assert kept == [[{number}] * 2 for number in range(120)]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.lists(st.text("aé", max_size=30), max_size=5), st.integers(0, 2)), min_size=1, max_size=4),
    st.sampled_from([pa.string(), pa.large_string()]),
    st.data(),
)
def test_any_picks_from_pieces_of_strings_are_those_strings(pieces, kind, drawn):
    arrays = [pa.array(["sliced off" * 3] * cut + texts, kind)[cut:] for texts, cut in [*pieces, (["last"], 0)]]
    column = pa.chunked_array(arrays)
    texts, view = column.to_pylist(), views.view(column, "python")
    picks = drawn.draw(st.lists(st.lists(st.integers(0, len(texts) - 1), min_size=1, max_size=20), max_size=4))
    assert [view.rows(np.array(pick)) for pick in picks] == [[texts[row] for row in pick] for pick in picks]


@pytest.mark.parametrize("format", [None, "torch"])
def test_strings_too_large_for_views_are_still_read(format, monkeypatch):
    monkeypatch.setattr(views, "_MOST_VIEWED_BYTES", 10)
    source = datasets.Dataset.from_dict({"text": ["a long text"] * 3 + ["b"]}).to_iterable_dataset().with_format(format)
    assert list(ResumableDataset(source)) == list(source)


def test_a_late_slice_of_many_strings_costs_only_its_own_rows():
    column = pa.chunked_array([pa.array(["a text of some length"] * 200_000)[-10:]])
    pool = pa.proxy_memory_pool(pa.default_memory_pool())

    def work(_):
        pa.set_memory_pool(pool)
        assert views.view(column, "python").rows(np.arange(10)) == column.to_pylist()
        return pool.max_memory()

    assert 0 < run_ranks(1, work, join=False)[0] < 10_000


@pytest.mark.parametrize("stated", [None, {"tag": datasets.ClassLabel(num_classes=3), "x": datasets.Value("float32")}])
def test_parquet_files_of_other_types_give_the_rows_and_types_that_datasets_gives(stated, tmp_path):
    pq.write_table(pa.table({"x": [0.1, 0.2], "tag": [0, 1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"tag": pa.array([2], pa.int8()), "x": [3]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"tag": [1], "x": pa.array([0.4], pa.float32())}), tmp_path / "2.parquet")

    def with_schema(table):
        return table.append_column("schema", [[str(table.schema.remove_metadata())] * len(table)])

    files = sorted(map(str, tmp_path.glob("*.parquet")))
    source = data.stream("parquet", files, features=stated and datasets.Features(stated))
    source = source.with_format("arrow").map(with_schema, batched=True, batch_size=1).with_format(None)
    assert exactly(list(ResumableDataset(source))) == exactly(list(source))


def test_a_cast_column_starts_from_the_features_that_the_parquet_files_were_loaded_with(tmp_path):
    pq.write_table(pa.table({"x": [0.1]}), tmp_path / "0.parquet")
    narrow = datasets.Features({"x": datasets.Value("float32")})
    source = data.stream("parquet", [str(tmp_path / "0.parquet")], features=narrow)
    source = source.cast_column("x", datasets.Value("float64"))
    assert list(ResumableDataset(source)) == list(source) == [{"x": float(np.float32(0.1))}]
