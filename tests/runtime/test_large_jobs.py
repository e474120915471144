"""What keeps the cost of long skips, wide batches and many ranks low. The oracle is the slower way."""

from itertools import islice

import datasets
import pytest
import torch
from torch.utils.data import default_collate

from resumable import mix
from resumable.order.steps import LaneBatch
from resumable.runtime import running_totals
from resumable.runtime.distributed.channel import Channel
from resumable.runtime.distributed.cursor_deltas import CursorDeltas
from resumable.runtime.distributed.group import whole_job
from resumable.runtime.lane_group import Round
from tests.support import data
from tests.support import torch_programs as programs
from tests.support.data import loader_over
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_skip_loads_no_skipped_row(workers):
    def make():
        return loader_over(programs.Augmenting(2000), 4, {"shuffle_buffer": 9}, num_workers=workers)

    expected = [batch["noise"].tolist() for batch in islice(make(), 303)]
    loader = make()
    batches = iter(loader)
    next(batches)
    loader.skip_steps(300)
    assert [batch["noise"].tolist() for batch in islice(batches, 2)] == expected[301:]
    assert len(loader.dataset.loaded) < 100


@pytest.mark.parametrize("format", [None, "torch", "numpy"])
def test_a_batch_from_several_tables_is_what_default_collate_makes(format):
    def table(first):
        numbers = range(first, first + 150)
        columns = {"id": numbers, "text": list(map(str, numbers)), "pair": [[number, 0.5] for number in numbers]}
        columns |= {"nested": [{"a": number, "b": [str(number), "x"]} for number in numbers]}
        return datasets.Dataset.from_dict(columns).to_iterable_dataset(3).with_format(format)

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value

    columns = ["id", "pair"] if format == "numpy" else ["id", "text", "pair", "nested"]
    a, b = (table(first).select_columns(columns) for first in (0, 1000))
    for source in a, mix({"a": a.shuffle(seed=0, buffer_size=40), "b": b}):
        slow = loader_over(source, 64, collate_fn=lambda rows: default_collate(rows))
        assert list(map(plain, loader_over(source, 64))) == list(map(plain, slow))


def test_long_cursors_travel_as_short_deltas():
    loader = loader_over(mix({str(number): data.numbers(400, 2) for number in range(20)}, until="all"), 8)
    cursors = [loader.state_dict()["resumable"].splitlines()[2] for _ in islice(loader, 20)][10:]
    sender, receiver = CursorDeltas(), CursorDeltas()
    for cursor in cursors:
        packed = sender.packed(Round([LaneBatch(0, 8, cursor)], []))
        assert packed.batches[0].cursor == ""
        assert receiver.unpacked(packed).batches[0].cursor == cursor
    assert len(packed.cursor_deltas[0]) < len(cursor) / 4


def test_every_rank_gets_the_union_of_the_flags():
    assert run_ranks(5, lambda rank: Channel(whole_job(), 60, "test").union(1 << rank, "the flags")) == [31] * 5


@pytest.mark.parametrize("lanes", [2, 24])
def test_metrics_agree_with_progress_and_large_jobs_parse_no_cursor(lanes, monkeypatch):
    sources = {"a": data.numbers(300), "b": data.generated([4] * 24), "c": list(map(data.row, range(9)))}

    def make():
        mixture = mix(sources, {"a": 3, "b": 1, "c": 1}, by="tokens", until="all")
        return loader_over(mixture, 2, lanes=lanes, collate_fn=len)

    def expected(loader):
        progress = loader.progress()
        names = ("share", "passes", "tokens")
        by_source = {f"data/{name}/{key}": own[key] for name, own in progress["sources"].items() for key in names}
        return pytest.approx({"data/fraction": progress["fraction"], "data/skipped_rows": 0, **by_source})

    def metrics(loader):
        return {name: value for name, value in loader.metrics().items() if name != "data/waiting"}

    parsed = []
    lane_views = running_totals.lane_views
    monkeypatch.setattr(
        running_totals, "lane_views", lambda layout, texts: parsed.extend(texts) or lane_views(layout, texts)
    )
    loader = make()
    assert all(metrics(loader) == expected(loader) for _ in islice(loader, 60))
    assert any(parsed) == (lanes == 2)
    loader = data.resumed(make(), loader.state_dict())
    assert metrics(loader) == expected(loader)
    assert all(metrics(loader) == expected(loader) for _ in islice(loader, 30))
    list(loader)
    assert metrics(loader) == expected(loader)


def test_every_rank_has_the_totals_of_all_lanes():
    def work(_):
        mixture = mix({str(number): data.numbers(200).shuffle(seed=0, buffer_size=9) for number in range(12)})
        loader = data.advanced(loader_over(mixture, lanes=6), 10)
        return loader.metrics()["data/fraction"], loader.progress()["fraction"]

    first, second = run_ranks(2, work)
    assert first == second == pytest.approx((first[1], first[1]))
    assert first[0] > 0
