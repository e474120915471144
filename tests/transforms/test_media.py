"""Batches by cost and by key, and packing that keeps a document's other values."""

import json
from collections import Counter

import datasets
import numpy as np
import pytest
import torch

from resumable import Pipeline, ResumableError, batch_by_length, bucket, mix, pack
from tests.support.data import advanced, assert_resumes_at_every_step, flat, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore:.*lanes")

CLIPS = [{"id": number, "seconds": 0.5 + number % 13 * 0.75} for number in range(300)]


@pytest.mark.parametrize("measure", [{"column": "seconds"}, {"cost": lambda clip: clip["seconds"]}])
def test_a_budget_of_seconds(measure):
    batches = list(loader_over(batch_by_length(CLIPS, 30.5, **measure), None, lanes=2))
    assert sorted(clip["id"] for clip in flat(batches)) == list(range(300))
    assert all(len(batch) * max(clip["seconds"] for clip in batch) <= 30.5 for batch in batches)
    assert len(batches) < 1.3 * sum(clip["seconds"] for clip in CLIPS) / 30.5


@pytest.mark.parametrize("by", ["seconds", lambda clip: clip["seconds"]])
def test_shares_by_seconds(by):
    source = mix({"short": [{"seconds": 0.25}] * 900, "long": [{"seconds": 2.5}] * 900}, by=by)
    counts = Counter(clip["seconds"] for clip in source.head(550))
    assert counts[2.5] == pytest.approx(50, abs=1)


def test_channels_are_not_counted_in_silence():
    clips = [{"audio": np.zeros((2, 100))}] * 8
    with pytest.raises(ResumableError, match="cost="):
        list(loader_over(batch_by_length(clips, 400, column="audio"), None))


def test_buckets_are_full_but_for_each_lanes_last():
    def make():
        return loader_over(bucket(range(400), lambda row: row % 7 // 2, 8), None, {"shuffle_buffer": 30}, lanes=2)

    batches = list(make())
    assert sorted(flat(batches)) == list(range(400))
    assert all(len({row % 7 // 2 for row in batch}) == 1 for batch in batches)
    assert sum(len(batch) < 8 for batch in batches) <= 4 * 2
    assert_resumes_at_every_step(make)


def test_a_rare_key_waits_for_a_bounded_time():
    read = []
    source = bucket(Pipeline(range(20_000)).map(lambda row: read.append(row) or row), lambda row: row == 5, 16)
    loader = loader_over(source, None)
    sizes, place = [], None
    for step, batch in enumerate(loader):
        sizes.append(len(json.dumps(loader.state_dict())))
        place = step if batch == [5] else place
    assert 4000 <= place * 16 <= 4096 + 256
    assert max(sizes) < 1500
    state = advanced(loader_over(source, None), 1000).state_dict()
    read.clear()
    next(iter(resumed(loader_over(source, None), state)))
    assert len(read) <= 4096 + 256


CAPTIONS = [{"input_ids": [n] * (1 + n % 5), "pixel_values": np.full((n % 3 + 1, 2), n)} for n in range(1, 40)]


@pytest.mark.parametrize("method", ["split", "fit"])
def test_kept_values_come_with_their_whole_documents(method):
    def make():
        return loader_over(pack(CAPTIONS, 8, method=method, keep=["pixel_values"]), 2)

    given = []
    for batch in make():
        for tokens, images in zip(batch["input_ids"].tolist(), batch["pixel_values"], strict=True):
            numbers = [int(image[0][0]) for image in images]
            assert [token for token in tokens if token] == flat([number] * (1 + number % 5) for number in numbers)
            given += numbers
    assert sorted(given) == list(range(1, 40))
    assert_resumes_at_every_step(make)


def test_a_kept_document_is_never_cut():
    with pytest.raises(ResumableError, match="overlong"):
        list(loader_over(pack(CAPTIONS, 4, keep=["pixel_values"])))


def with_column(value, first=0):
    rows = [{"input_ids": [1] * 5, "extra": value if row >= first else None, "title": "text"} for row in range(300)]
    plain = value.tolist() if hasattr(value, "tolist") else value
    return rows, datasets.Dataset.from_list([{**row, "extra": plain} if row["extra"] is value else row for row in rows])


@pytest.mark.parametrize("value", [np.zeros((3, 2, 2)), b"\x89PNG", torch.zeros(1, 3, 3)], ids=type)
def test_media_are_refused_at_the_start_and_reported_later(value):
    for source in with_column(value):
        with pytest.raises(ResumableError, match=r"extra.*keep="):
            next(iter(loader_over(pack(source, 8), lanes=2)))
        assert list(loader_over(pack(source, 8, keep=["extra"])))
    for source in with_column(value, first=200):
        with pytest.warns(UserWarning, match=r"extra.*keep="):
            assert len(list(loader_over(pack(source, 5), 1))) == 300


def test_a_matrix_of_floats_is_refused():
    rows, _ = with_column(np.zeros((2, 2), np.float32))
    features = datasets.Features(input_ids=[datasets.Value("int64")], extra=datasets.Array2D((2, 2), "float32"))
    for source in rows, datasets.Dataset.from_list(rows).remove_columns("title").cast(features):
        with pytest.raises(ResumableError, match=r"extra.*keep="):
            next(iter(loader_over(pack(source, 8))))


METADATA = {
    "digest": b"\x01" * 32,
    "quality spans": [[0.0, 4.0, 0.5], [4.0, 9.0, 0.1]],
    "minhash": list(range(128)),
    "nested strings": [["a", "b"], ["c"]],
    "word_ids": [None, 0, 1, 1, None],
    "scores": [0.5] * 17,
}


@pytest.mark.parametrize("first", [0, 200])
@pytest.mark.parametrize("name", METADATA)
def test_metadata_is_dropped_and_logged_once(name, first, caplog):
    for source in with_column(METADATA[name], first):
        batches = list(loader_over(pack(source, 5), 1, lanes=2))
        assert len(batches) == 300 and "extra" not in batches[0]
    assert caplog.text.count("pack drops the column 'extra'") == 1


@pytest.mark.parametrize("method", ["split", "fit"])
@pytest.mark.parametrize(("overlong", "kept", "left_out"), [("truncate", 4, 3), ("drop", 0, 7)])
def test_overlong_documents_are_counted(method, overlong, kept, left_out):
    documents = [{"input_ids": [1, 1]}, {"input_ids": [2] * 7}, {"input_ids": [3] * 3}] * 100
    loader = loader_over(pack(documents, 4, method=method, overlong=overlong))
    tokens = Counter(flat(batch["input_ids"].flatten().tolist() for batch in loader))
    assert (tokens[1], tokens[2], tokens[3]) == (200, 100 * kept, 300)
    assert loader.progress()["overlong"] == {"rows": 100, "tokens": 100 * left_out}
