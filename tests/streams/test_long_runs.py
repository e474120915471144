"""Saved buffers, repeatable draws and skipped steps."""

import datetime
import decimal
import itertools
import pickle
import random
import re
import zlib

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset, ResumableError, StateMismatchError, mix
from resumable.streams.rows import snapshot
from resumable.testing import assert_resumes_exactly
from tests.support import data
from tests.support.data import advanced, exactly, flat, ids, loader_over, resumed, steps
from tests.support.ranks import run_ranks

ROWS = {"snapshot": "rows"}
SOURCE = data.numbers(200).shuffle(seed=1, buffer_size=30)


@pytest.mark.parametrize(
    "kind", [loader_over, lambda s, n, options: StatefulDataLoader(ResumableDataset(s, **options), n)]
)
def test_saved_rows_are_not_mapped_again(kind):
    calls, counter = [], itertools.count()

    def unrepeatable(row):
        calls.append(row["id"])
        return {"serial": next(counter)}

    source = data.numbers(600, 2).map(unrepeatable).shuffle(seed=0, buffer_size=200)
    loader = advanced(kind(source, 10, ROWS), 3)
    state = loader.state_dict()
    counter = itertools.count()
    expected = list(map(exactly, kind(source, 10, ROWS)))
    calls.clear()
    rest = list(resumed(kind(source, 10, ROWS), state))
    assert list(map(exactly, rest[:17])) == expected[3:20]
    assert not set(calls) & set(flat(ids(rest[:17])))
    assert len(calls) == len(set(calls)) < 400
    assert len(set(flat(ids(rest)))) == 570


def test_a_filter_that_is_not_repeatable_repeats_no_row():
    source = data.numbers(600).filter(lambda row: random.SystemRandom().random() < 0.7).shuffle(seed=0, buffer_size=50)
    source = source.map(lambda row: row)  # its slices span windows
    loader = loader_over(source, dataset=ROWS)
    batches = iter(loader)
    given = ids(next(batches) for _ in range(20))
    rows = flat(given + ids(resumed(loader_over(source, dataset=ROWS), loader.state_dict())))
    assert len(rows) == len(set(rows)) > 300


def test_rows_are_encoded_once_a_window(monkeypatch):
    calls, encode = [], snapshot.encode
    monkeypatch.setattr(snapshot, "encode", lambda held: calls.append(1) or encode(held))
    loader = loader_over(SOURCE, dataset=ROWS)
    assert len([loader.state_dict() for _ in loader]) == 50
    assert len(calls) == 7


@pytest.mark.slow
def test_saved_values_keep_their_types():
    values = {
        "tensors": [torch.ones(2, 2, dtype=torch.bfloat16).T, torch.empty(0), torch.tensor(3)],
        "arrays": (np.arange(3, dtype=np.uint8), np.float32(1), np.empty((0, 2)), np.str_("a")),
        "others": {
            "bytes": b"",
            "when": datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
            "price": decimal.Decimal("1.50"),
        },
    }
    nested = SOURCE.map(lambda row: values).shuffle(seed=2, buffer_size=7).map(lambda row: row)
    assert_resumes_exactly(lambda: loader_over(mix({"saved": nested, "b": SOURCE}), 16, ROWS, collate_fn=list))


def test_a_value_that_cannot_be_saved_names_its_column():
    source = data.numbers(20).map(lambda row: {"handle": [object()]}).shuffle(seed=0)
    with pytest.raises(ResumableError, match="column 'handle'"):
        list(loader_over(source, dataset=ROWS))


def test_saved_rows_run_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    state = {**advanced(loader_over(SOURCE, dataset=ROWS), 2).state_dict(), "buffers": ((pickle.dumps(Trap()),),)}
    with pytest.raises(StateMismatchError, match="checksum of its saved rows"):
        resumed(loader_over(SOURCE, dataset=ROWS), state)
    text = re.sub(
        r"\[\[0,\d+\]\]", f"[[0,{zlib.crc32(state['buffers'][0][0])}]]", state["resumable"].rpartition("\n")[0]
    )
    text += f"\n{zlib.crc32(text.encode())}"
    state |= {"resumable": text, "checksum": zlib.crc32(text.encode())}
    with pytest.raises(StateMismatchError, match="not plain data"):
        list(resumed(loader_over(SOURCE, dataset=ROWS), state))
    assert not (tmp_path / "sprung").exists()


def test_gathering_every_ranks_rows():
    def work(rank):
        loader = advanced(loader_over(SOURCE, dataset=ROWS, num_workers=1), 4)
        with pytest.raises(ResumableError, match="max_bytes=10"):
            loader.gather_state_dict(max_bytes=10)
        return loader.state_dict(), loader.gather_state_dict()

    (own, gathered), (_, other) = run_ranks(2, work)
    expected = ids(loader_over(SOURCE, lanes=2))[8:]
    assert gathered == other
    assert ids(resumed(loader_over(SOURCE, dataset=ROWS), gathered)) == expected
    with pytest.raises(StateMismatchError, match=r'lane\(s\) \[1\].*snapshot="positions"'):
        resumed(loader_over(SOURCE, dataset=ROWS), own)
    assert ids(resumed(loader_over(SOURCE), own)) == expected


def draw():
    return [random.random(), np.random.randn(), torch.rand(()).item()]


def collate(rows):
    return rows, draw()


DRAWING = (
    data.generated([40, 30, 20])
    .map(lambda row: {"before": draw()})
    .filter(lambda row: random.random() < 0.9)
    .shuffle(seed=0, buffer_size=10)
    .map(lambda row: {"after": draw()})
)


def test_draws_repeat_on_any_topology_and_differ_between_lanes_and_epochs():
    def make(**options):
        return loader_over(DRAWING, lanes=3, collate_fn=collate, last_step="uneven", **options)

    loader = make()
    first, second = list(loader), list(loader)
    draws = flat(flat([own, *(row["before"] + row["after"] for row in rows)]) for rows, own in first + second)
    assert len(draws) == len(set(draws))
    assert list(make(num_workers=2)) == first
    assert sorted(map(exactly, flat(run_ranks(2, lambda rank: list(make()))))) == sorted(map(exactly, first))
    data.assert_resumes_at_every_step(make)
    data.assert_resumes_at_every_step(lambda: StatefulDataLoader(ResumableDataset(DRAWING), 4))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_training_generators_are_never_moved(workers):
    def draws(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [draw() for _ in between]

    seen = draws(loader_over(DRAWING, collate_fn=collate, num_workers=workers))
    assert seen == draws(range(len(seen)))


@pytest.mark.parametrize("every", [1, 3])
def test_numpys_spare_normal_draw_is_kept_and_not_given_twice(every):
    def draws(between):
        np.random.seed(0)
        return [np.random.standard_normal() for step, _ in enumerate(between) if not step % every]

    steps = len(list(loader_over(DRAWING, collate_fn=collate)))
    assert draws(loader_over(DRAWING, collate_fn=collate)) == draws(range(steps))


def test_skipped_steps_are_remembered():
    loader = loader_over(SOURCE, lanes=3)
    expected, second = ids(loader), ids(loader)
    loader.set_epoch(0)
    given = []
    for batch in loader:
        given.append(batch["id"].tolist())
        if loader.step == 5:
            loader.skip_steps(10)
            state = loader.state_dict()
            assert loader.step == 15
    assert given == expected[:5] + expected[15:]
    assert ids(resumed(loader, state)) == expected[15:]
    resumed(loader, state).skip_steps(10**9)
    assert (ids(loader), ids(loader)) == ([], second)


def test_skipping_moves_the_whole_job():
    def work(rank):
        loader = advanced(loader_over(SOURCE), 2)
        loader.skip_steps(3)
        return loader.state_dict(), ids(loader), ids(loader_over(SOURCE))

    states, given, expected = zip(*run_ranks(2, work), strict=True)
    assert steps(given) == steps(expected)[5:]
    assert ids(resumed(loader_over(SOURCE), states[0])) == ids(loader_over(SOURCE, lanes=2))[10:]
