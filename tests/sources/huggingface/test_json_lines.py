"""Odd lines in a large JSON Lines file. A row's value and origin must not depend on lanes or chunks."""

import gzip
import io
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resumable import Origin
from resumable.sources.huggingface.json_objects import first_object_line, rest_of_object
from tests.support import data
from tests.support.data import advanced, flat, loader_over, resumed

SIZE = 3000
FEATURES = datasets.Features(id=datasets.Value("int64"), text=datasets.Value("string"))
pytestmark = pytest.mark.filterwarnings("ignore:There are fewer shards")
datasets_reads_it = pytest.mark.skipif(datasets.__version__ < "5", reason="older versions raise on such a file too")


def rows():
    return [{"id": number, "text": f"{number} " + "x" * 900} for number in range(SIZE)]


def source_of(path, lines):
    text = "".join(lines).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return data.stream("json", [path], features=FEATURES)


def make(source, lanes, **options):
    return loader_over(source, 100, options, lanes=lanes, collate_fn=list)


def read(source, lanes, **options):
    return sorted(flat(make(source, lanes, **options)), key=lambda row: row["id"])


def origin_of(source, lanes, number):
    loader = make(source, lanes)
    pairs = (pair for batch in loader for pair in zip(batch, loader.origins(), strict=True))
    return next(origins for row, origins in pairs if row["id"] == number)


@pytest.mark.parametrize("blank_line", [False, True])
def test_an_exclusion_beside_two_objects_on_a_line_leaves_out_that_row_alone(blank_line, tmp_path):
    lines = [json.dumps(row) + "\n" for row in rows()]
    lines[1500] = lines[1500].strip()
    lines[1400] += "\n" * blank_line
    source = source_of(tmp_path / "a.jsonl", lines)
    for number, noted_on in (1450, 8), (1501, 3), (1501, 1), (2000, 1):
        exclude = origin_of(source, noted_on, number)
        for lanes in (1, 8):
            assert [row["id"] for row in read(source, lanes, exclude=exclude)] == sorted({*range(SIZE)} - {number})


@pytest.mark.parametrize(
    ("name", "odd"), [pytest.param("a.jsonl", 5, marks=datasets_reads_it), ("a.jsonl", 1500), ("a.jsonl.gz", 1500)]
)
def test_one_number_among_strings_changes_no_other_row(name, odd, tmp_path):
    written = rows()
    written[odd]["text"] = 7
    source = source_of(tmp_path / name, [json.dumps(row) + "\n" for row in written])
    written[odd]["text"] = "7"
    for lanes in (1, 8):
        assert read(source, lanes) == written


@datasets_reads_it
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("indent", [0, 2])
def test_objects_may_begin_to_span_lines_late_in_a_file(indent, name, tmp_path):
    lines = [json.dumps(row, indent=indent if row["id"] > 1000 else None) + "\n" for row in rows()]
    source = source_of(tmp_path / name, lines)
    assert list(source) == rows()
    for lanes in (1, 8):
        assert read(source, lanes) == rows()
    assert flat(resumed(make(source, 3), advanced(make(source, 3), 20).state_dict())) == flat(make(source, 3))[2000:]
    assert len(read(source, 8, exclude=[Origin(None, name, 2500)])) == SIZE - 1


objects = st.dictionaries(st.text("a{}", max_size=2), st.lists(st.just({"b": "}\n{"}) | st.integers(), max_size=2))


@pytest.mark.slow
@given(st.lists(st.tuples(objects, st.sampled_from([None, 0, 1]), st.sampled_from(["\n", "\n\n", "\r\n", ""]))))
def test_a_range_ends_where_the_next_one_starts_and_between_objects(written):
    text = "".join(json.dumps(value, indent=indent) + end for value, indent, end in written).encode()
    for byte in range(1, len(text), 3):
        file = io.BytesIO(text)
        head = file.read(byte - 1) + file.readline()
        head += rest_of_object(head, file)
        assert first_object_line(io.BytesIO(text), byte) == len(head)
        assert head.count(b"{") - head.count(b"}") == _in_strings(head)


def _in_strings(text):
    strings = b"".join(text.split(b'"')[1::2])
    return strings.count(b"{") - strings.count(b"}")
