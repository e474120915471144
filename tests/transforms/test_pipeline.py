"""The user's own stages."""

import random
import threading
import time

import pytest

from resumable import Origin, Pipeline, ResumableError, StateMismatchError, batch_by_length, bucket, mix, pack
from tests.support import data
from tests.support.data import advanced, assert_resumes_at_every_step, flat, loader_over, resumed

pytestmark = pytest.mark.filterwarnings("ignore:.*(lanes|Skipp)")
SHUFFLED = {"shuffle_buffer": 16}


def as_lists(source, batch_size=4, dataset=None, **options):
    return loader_over(source, batch_size, dataset, collate_fn=list, **options)


class Distinct:
    def __init__(self):
        self.seen = set()

    def __call__(self, row):
        is_new = row not in self.seen
        self.seen.add(row)
        return [row] * is_new

    def flush(self):
        return [-len(self.seen)]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def holding(value):
    return type("Holding", (Distinct,), {"state_dict": lambda _: value})


@pytest.mark.parametrize("workers", [0, 2])
def test_draws_repeat_after_a_resume(workers):
    source = Pipeline(range(40)).filter(lambda _: random.random() < 0.7).map(lambda row: (row, random.random()))
    assert_resumes_at_every_step(lambda: as_lists(source, 8, SHUFFLED, lanes=2, num_workers=workers))
    assert len({draw for _, draw in flat(as_lists(source))}) > 15


@pytest.mark.parametrize("threads", [1, 4])
def test_bad_rows_are_skipped_and_origins_stay_true(threads):
    source = Pipeline(range(10)).map(lambda row: 60 // (row - 3) and row, threads=threads)
    loader = as_lists(source, dataset={"max_bad_rows": 1})
    given = flat(zip(batch, loader.origins(), strict=True) for batch in loader)
    assert given == [(row, (Origin(None, "dataset", row),)) for row in range(10) if row != 3]
    assert loader.progress()["skipped_rows"] == 1
    with pytest.raises(ZeroDivisionError):
        list(as_lists(source))


def test_a_stage_after_a_batcher_gets_whole_lists():
    source = bucket(range(6), lambda row: row % 2, 3).map(sum)
    assert list(loader_over(source, None)) == [6, 9]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_trailing_map_loads_nothing_that_was_trained_on(threads):
    def noting_in(loaded):
        batches = batch_by_length(mix({"a": range(1, 200), "b": range(200, 400)}), 900, cost=float)
        return loader_over(batches.map(lambda rows: loaded.extend(rows) or rows, threads=threads), None, SHUFFLED)

    earlier, loaded = [], []  # two lists, since calls that are under way outlast their pass
    loader = noting_in(earlier)
    batches = iter(loader)
    trained = flat(next(batches) for _ in range(9))
    assert len(earlier) < 150
    state = loader.state_dict()
    batches.close()
    rest = flat(resumed(noting_in(loaded), state))
    assert sorted(loaded) == sorted(rest)
    assert not set(rest) & set(trained)


def test_threads_run_together_and_keep_the_order():
    together = threading.Barrier(16, timeout=20)

    def load(row):
        together.wait()
        time.sleep(random.random() / 500)
        return row

    assert flat(as_lists(Pipeline(range(64)).map(load, threads=16), 2)) == list(range(64))


def test_a_filter_for_duplicates_lets_none_through_after_a_resume():
    source = Pipeline([number % 300 for number in range(900)]).stateful(Distinct)
    assert_resumes_at_every_step(lambda: as_lists(source, 32, SHUFFLED))
    loader = as_lists(source, dataset=SHUFFLED)
    assert [sorted(flat(loader)) for _ in range(2)] == [[-300, *range(300)]] * 2


def test_each_lane_has_its_own_stage():
    assert sorted(flat(as_lists(Pipeline([7] * 40).stateful(Distinct), lanes=2))) == [-1, -1, 7, 7]


@pytest.mark.parametrize(
    ("state", "message"), [(object(), "not plain data"), (bytes(5 << 20), "the limit is")], ids=[0, 1]
)
def test_a_state_that_cannot_be_saved_names_the_stage(state, message):
    with pytest.raises(ResumableError, match=f"Holding .*{message}"):
        list(as_lists(Pipeline(range(4)).stateful(holding(state))))


def test_a_state_of_a_megabyte_is_saved():
    source = Pipeline(range(600)).stateful(holding({"seen": set(), "filter": random.Random(0).randbytes(1 << 20)}))
    loader = advanced(as_lists(source, 300), 1)
    assert flat(resumed(as_lists(source, 300), loader.state_dict()))[:300] == list(range(300, 600))


def test_other_lanes_are_refused_by_the_stages_name():
    source, options = Pipeline(range(900)).stateful(Distinct), {"on_change": "continue"}
    state = advanced(as_lists(source, 4, options, lanes=2), 3).state_dict()
    with pytest.raises(StateMismatchError, match="stateful stage Distinct"):
        list(resumed(as_lists(source, 4, options, lanes=3), state))


def test_head_moves_nothing_and_repr_is_a_tree():
    source = pack(mix({"web": data.numbers(9), "code": Pipeline(data.numbers(9)).filter(bool)}), 4, column="tokens")
    loader = advanced(loader_over(source, 1), 1)
    state = loader.state_dict()
    assert data.exactly(source.head(2)) == data.exactly(source.head(2))
    assert loader.state_dict() == state
    assert repr(source).splitlines() == [
        "pack(4, method='split')",
        "  mix(until='first')",
        "    web (1): IterableDataset",
        "    code (1): filter(bool)",
        "      IterableDataset",
    ]


def test_messages_name_the_remedy():
    with pytest.raises(ResumableError, match="Swap the two"):
        pack(loader_over(range(3)).dataset, 4)
    with pytest.raises(ResumableError, match="shuffle_buffer="):
        loader_over(data.numbers(8), shuffle=True)
    state = advanced(loader_over(data.numbers(40).shuffle(seed=0, buffer_size=4)), 1).state_dict()
    with pytest.raises(StateMismatchError) as refusal:
        resumed(loader_over(data.numbers(40).shuffle(seed=0, buffer_size=5)), state)
    assert '"continue"' not in str(refusal.value)
