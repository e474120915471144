import tracemalloc
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, ResumableError, batch_by_length, mix, pack
from resumable.order.packing import best_fit, length_batches
from tests.support import data
from tests.support.data import advanced, flat, loader_over, resumed, steps
from tests.support.ranks import run_ranks

EOS = 7
METHODS = ["split", "fit"]
sizes = st.lists(st.integers(0, 25), min_size=1, max_size=30).filter(sum)


def documents(lengths, first=10):
    starts = np.cumsum([first, *lengths])
    return [{"input_ids": list(range(start, start + size))} for start, size in zip(starts, lengths, strict=False)]


def streamed(rows, shards=3):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(min(shards, len(rows)))


def lognormal(count):
    lengths = np.clip(np.random.default_rng(0).lognormal(np.log(400), 1, count), 1, 2048).astype(int)
    return [{"input_ids": np.ones(size, np.int32)} for size in lengths]


def pieces(row):
    """A row's documents, told apart by their positions, without the padding."""
    starts = np.flatnonzero(row["position_ids"] == 0)[1:]
    return [piece.tolist() for piece in np.split(row["input_ids"].numpy(), starts) if piece.any()]


@given(sizes, st.integers(1, 12), st.sampled_from(METHODS), st.integers(1, 3), st.sampled_from([None, EOS]))
@settings(max_examples=30)
def test_every_token_comes_once_and_every_cut_resumes(lengths, length, method, lanes, eos):
    source = documents(lengths)
    packed = pack(streamed(source).shuffle(seed=1, buffer_size=5), length, method=method, eos=eos)
    rows = flat(loader_over(packed, 2, lanes=lanes, collate_fn=list))
    whole = [row["input_ids"] + [eos] * bool(eos) for row in source if row["input_ids"]]
    assert Counter(flat(flat(map(pieces, rows)))) == Counter(flat(whole))
    for row in rows:
        assert {(column.dtype, len(column)) for column in row.values()} == {(torch.int64, length)}
        ignored = (row["position_ids"] == 0) | (row["input_ids"] == 0)
        assert row["labels"].tolist() == row["input_ids"].masked_fill(ignored, -100).tolist()
    if method == "split":
        assert sum(not row["input_ids"].all() for row in rows) <= lanes
    else:
        cut = [each[start : start + length] for each in whole for start in range(0, len(each), length)]
        assert sorted(flat(map(pieces, rows))) == sorted(cut)
    data.assert_resumes_at_every_step(lambda: loader_over(packed, 2, lanes=lanes))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", [*METHODS, "length"])
def test_cuts_across_pools_and_batch_sizes(method):
    source = streamed(documents([1 + number % 9 for number in range(2500)])).shuffle(seed=0, buffer_size=100)
    packed = batch_by_length(source, 256) if method == "length" else pack(source, 64, method=method)
    data.assert_resumes_at_every_step(lambda: loader_over(packed, 9, collate_fn=list))
    rows = list(map(data.exactly, flat(loader_over(packed, 9, collate_fn=list))))
    assert rows == list(map(data.exactly, ResumableDataset(packed)))
    data.assert_resumes_at_every_step(lambda: StatefulDataLoader(ResumableDataset(packed), 70, collate_fn=list))


@given(st.lists(st.integers(0, 40), max_size=40), st.integers(1, 16))
def test_best_fit_fills_no_row_over(lengths, length):
    rows = best_fit(lengths, length)
    assert all(0 < sum(stop - start for _, start, stop in row) <= length for row in rows)
    tokens = [(document, token) for row in rows for document, start, stop in row for token in range(start, stop)]
    assert sorted(tokens, key=lambda each: each[0]) == [(d, t) for d, size in enumerate(lengths) for t in range(size)]


@given(st.lists(st.integers(0, 40), max_size=40), st.integers(1, 64))
def test_length_batches_keep_the_budget(lengths, budget):
    batches = [[lengths[row] for row in batch] for batch in length_batches(lengths, budget)]
    assert sorted(flat(batches)) == sorted(filter(None, lengths))
    assert all(len(batch) == 1 or 0.9 * len(batch) * max(batch) <= sum(batch) <= budget for batch in batches)
    assert all(len(batch) == 1 or len(batch) * max(batch) <= budget for batch in batches)


@pytest.mark.parametrize(("source", "length"), [(lognormal(6000), 2048), (lognormal(6000), 65536)], ids=["2k", "64k"])
def test_fit_pads_little(source, length):
    rows = torch.cat([batch["input_ids"] for batch in loader_over(pack(source, length, method="fit"))])
    assert 1 - rows.float().mean(dim=1).sort().values[1:].mean() < 0.01  # but for the lane's last


@pytest.mark.parametrize("wrap", [list, streamed])
@pytest.mark.parametrize("method", METHODS)
def test_labels_and_other_columns_follow_their_tokens(method, wrap):
    def row(tokens, labels, weights):
        others = {"attention_mask": [1] * len(tokens), "text": "dropped", "tags": [1] * 9, "score": 0.5}
        return {"tokens": tokens, "labels": labels, "weights": weights, **others}

    source = wrap([row([1, 2, 3], [-100, -100, 3], [0.0, 0.5, 1.0]), row([4, 5], [4, 5], [2.0, 3.0])])
    (packed,) = ResumableDataset(pack(source, 8, method=method, column="tokens", eos=EOS, pad=9))
    assert {name: column.tolist() for name, column in packed.items()} == {
        "input_ids": [1, 2, 3, EOS, 4, 5, EOS, 9],
        "labels": [-100, -100, 3, EOS, -100, 5, EOS, -100],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0],
        "weights": [0, 0.5, 1, 1, 2, 3, 3, 0],
    }


@pytest.mark.parametrize("wrap", [list, streamed])
def test_a_list_column_that_is_not_packed_is_dropped(wrap):
    (packed,) = ResumableDataset(pack(wrap([{"input_ids": [1, 2, 3], "embedding": [0.5] * 8}]), 3))
    assert list(packed) == ["input_ids", "labels", "position_ids"]


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"text": "words"}, "Column 'input_ids' is missing"),
        ({"input_ids": None}, "Column 'input_ids' is null"),
        ({"input_ids": "words"}, "Column 'input_ids' contains a str.*Tokenize"),
        ({"input_ids": [1.5]}, "Column 'input_ids' contains values of type float"),
        ({"input_ids": [1, None]}, "Column 'input_ids' contains null tokens"),
        ({"input_ids": [1, 2], "labels": [1]}, "unequal lengths: 'labels' has 1 values and 'input_ids' has 2"),
    ],
)
def test_bad_input_is_named_and_can_be_skipped(bad, named):
    source = pack([*documents([3, 2]), bad, *documents([4], 50)], 4)
    with pytest.raises(ResumableError, match=f"{named}.*row 2 of shard 'dataset'"):
        list(loader_over(source))
    with pytest.warns(UserWarning, match="Skipped bad row 1"):
        (batch,) = loader_over(source, dataset={"max_bad_rows": 1})
    assert batch["input_ids"].flatten().tolist() == [10, 11, 12, 13, 14, 50, 51, 52, 53, 0, 0, 0]


def test_bad_arrow_columns_are_named():
    for rows, named in (([[1], [2, None]], "null tokens"), ([[1], None], "is null"), (["a", "b"], "contains a str")):
        with pytest.raises(ResumableError, match=f"{named}.*of shard 'part 0'"):
            list(loader_over(pack(streamed([{"input_ids": each} for each in rows], 1), 4)))
    uneven = [{"input_ids": [1, 2], "mask": [1] * size} for size in (2, 2, 3)]
    with pytest.raises(ResumableError, match=r"'mask' has 3 values.*row 2"):
        list(loader_over(pack(streamed(uneven, 1), 4)))


@pytest.mark.parametrize("method", METHODS)
def test_a_huge_document_needs_memory_in_proportion_and_no_state(method):
    tokens = np.ones(20_000_000, np.uint8)
    tracemalloc.start()
    loader = advanced(loader_over(pack([{"input_ids": tokens}], 2048, method=method), 8), 600)
    rest = sum(int(batch["input_ids"].sum()) for batch in resumed(loader, loader.state_dict()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rest == len(tokens) - 600 * 8 * 2048
    assert peak < 4 * tokens.nbytes
    assert len(repr(loader.state_dict())) < 1024


@pytest.mark.parametrize("method", METHODS)
def test_a_resume_tokenizes_about_a_buffer_again(method, tmp_path):
    calls = []
    source = (
        data.parquet(tmp_path, [5000] * 4).map(lambda row: calls.append(1) or row).shuffle(seed=0, buffer_size=2000)
    )
    packed = pack(source, 30, method=method, column="tokens")
    state = advanced(loader_over(packed, 10), 150).state_dict()
    calls.clear()
    advanced(resumed(loader_over(packed, 10), state), 1)
    assert len(calls) < 3 * 2000
    assert len(repr(state)) < 1024


def test_ranks_and_workers_do_not_change_the_packed_batches():
    source = streamed(documents([1 + number % 9 for number in range(300)])).shuffle(seed=0, buffer_size=20)

    def batches(**options):
        loader = loader_over(pack(source, 16, method="fit"), lanes=4, last_step="uneven", **options)
        return [batch["input_ids"].tolist() for batch in loader]

    alone = batches()
    assert steps(run_ranks(2, lambda _: batches(num_workers=2))) == steps([alone[::2], alone[1::2]])


def test_batches_by_length_are_mostly_real_tokens_in_shuffled_order():
    source = [*lognormal(3000), *[{"input_ids": np.ones(9000, int)}] * 2]
    with pytest.warns(UserWarning, match="longer than max_tokens=8192") as caught:
        loader = loader_over(
            batch_by_length(source, 8192), None, collate_fn=lambda rows: [len(r["input_ids"]) for r in rows]
        )
        batches = list(loader)
    assert len(caught) == 1
    assert [batch for batch in batches if len(batch) * max(batch) > 8192] == [[9000], [9000]]
    assert sorted(flat(batches)) == sorted(len(row["input_ids"]) for row in source)
    assert sum(flat(batches)) > 0.9 * sum(len(batch) * max(batch) for batch in batches)
    assert sum(flat(batches)) > 0.7 * 8192 * len(batches)
    assert abs(np.corrcoef(list(map(max, batches[:60])), range(60))[0, 1]) < 0.4


@pytest.mark.parametrize("packs", [False, True])
def test_shares_can_be_counted_in_tokens(packs):
    sources = {
        "short": streamed(documents([3] * 4000, 10)),
        "long": documents([30] * 40, 100_000),
        "unused": documents([5], 500_000),
    }
    mixture = mix(sources, {"short": 3, "long": 1, "unused": 0}, "all", by="input_ids")
    loader = loader_over(pack(mixture, 50) if packs else mixture, 4 if packs else 40, lanes=2, collate_fn=list)
    batches = iter(loader)
    tokens = [int(token) for _ in range(60) for row in next(batches) for token in row["input_ids"]]
    long, shown = sum(token >= 100_000 for token in tokens), loader.progress()["sources"]
    assert long / len(tokens) == pytest.approx(0.25, abs=0.01)
    assert [shown[name]["tokens"] for name in sources] == [len(tokens) - long, long, 0]
    assert shown["long"]["share"] == long / len(tokens)
    assert (shown["short"]["repeats"], shown["long"]["repeats"]) == (0, pytest.approx(long // 1200, abs=1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: pack([], 0),
        lambda: pack([], 10**12),
        lambda: pack([], 8, method="best"),
        lambda: pack([], 8, eos="</s>"),
        lambda: pack([], 8, column=3),
        lambda: batch_by_length([], 0),
        lambda: mix({"a": []}, by=1),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(ResumableError, match="must be"):
        build()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("wrap", [list, streamed])
def test_the_padding_of_a_tokenizer_is_not_packed(wrap, side):
    def padded(values):
        padding = [0] * (7 - len(values))
        return padding + values if side == "left" else values + padding

    plain = [{"input_ids": [size] * size, "weight": [size] * size} for size in (1, 7, 2, 3, 3)]
    masked = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in plain]
    masked = [{name: padded(values) for name, values in row.items()} for row in masked]
    found, expected = (list(ResumableDataset(pack(wrap(rows), 8, eos=9))) for rows in (masked, plain))
    assert list(map(data.exactly, found)) == list(map(data.exactly, expected))
