"""`set_weights`, and what steering needs to see."""

import json
import random
from collections import Counter
from itertools import islice

import pytest
import torch

from resumable import Pipeline, ResumableError, Schedule, batch_by_length, mix, pack
from resumable.state.progress import bounded
from tests.support import data, late_weights
from tests.support.data import advanced, exactly, flat, loader_over, resumed
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def documents(first, count):
    return [{"id": n, "input_ids": [10 * n + place for place in range(1 + n % 4)]} for n in range(first, first + count)]


SOURCES = {"a": documents(1, 150), "b": documents(1000, 110), "c": documents(2000, 60)}
RAMP = Schedule({0: {"a": 3, "b": 1, "c": 1}, 200: {"a": 1, "b": 3, "c": 1}}, interpolate=True)
RECIPES = {
    "rows": lambda: mix(SOURCES),
    "each once": lambda: mix(SOURCES, max_passes=1),
    "all, by tokens": lambda: mix(SOURCES, until="all", by="input_ids"),
    "schedule": lambda: mix(SOURCES, RAMP).filter(lambda row: row["id"] % 5),
    "packed": lambda: pack(mix(SOURCES, by="input_ids", max_passes=1), 8),
    "fitted": lambda: pack(mix(SOURCES, max_passes=1), 8, method="fit"),
    "lists": lambda: batch_by_length(mix(SOURCES, max_passes=1), 16),
    "lists until all": lambda: batch_by_length(mix(SOURCES, until="all"), 16),
    "packed until all": lambda: pack(mix(SOURCES, until="all"), 8, method="fit"),
    "nested": lambda: mix(
        {"a": mix({"x": SOURCES["a"], "y": documents(3000, 99)}), "b": SOURCES["b"], "c": SOURCES["c"]}
    ),
}


def steered(name, seed, state=None, **options):
    """Each batch of two epochs, with the state after it. The weights change at steps that the seed picks."""
    size = None if "lists" in name else 6
    loader = loader_over(RECIPES[name](), size, {"shuffle_buffer": 20}, collate_fn=list, **options)
    loader, given = resumed(loader, state) if state else loader, []
    while loader.epoch < 2:
        for batch in loader:
            chance = random.Random(f"{seed} {loader.ticket}")
            if chance.random() < 0.3:
                loader.set_weights({name: chance.randint(1, 6) for name in SOURCES})
            given.append((loader.epoch, batch, loader.state_dict()))
    return given


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("lanes", [1, 3])
def test_steered_runs_resume_and_lose_and_repeat_no_row(name, lanes):
    whole = steered(name, lanes, lanes=lanes)
    batches = [exactly(batch) for _, batch, _ in whole]
    for cut in random.Random(name).sample(range(len(whole)), 3):
        assert [exactly(batch) for _, batch, _ in steered(name, lanes, whole[cut][2])] == batches[cut + 1 :]
    for epoch in (0, 1):
        rows = flat(batch for own, batch, _ in whole if own == epoch)
        tokens = Counter(int(token) for row in rows for token in row["input_ids"] if token)
        assert "all" in name or set(tokens.values()) == {1}
        if name in ("each once", "all, by tokens", "packed", "fitted", "lists", "lists until all", "packed until all"):
            assert sorted(tokens) == flat(row["input_ids"] for row in flat(SOURCES.values()))


def test_workers_and_ranks_do_not_change_the_batches():
    def batches(**options):
        return [exactly(batch) for _, batch, _ in steered("packed", 0, lanes=2, **options)]

    assert batches(num_workers=2, persistent_workers=True) == batches()
    assert run_ranks(2, lambda _: batches(num_workers=1)) == run_ranks(2, lambda _: batches())


def shares(batches):
    counts = Counter(flat(batches))
    return {name: counts[name] / counts.total() for name in counts}


def letters(count=100_000, **options):
    return mix({name: [name] * count for name in "abc"}, **options)


def test_they_hold_from_the_next_step_through_later_epochs_and_changes():
    loader = loader_over(letters(60), 10, lanes=2)
    next(batches := iter(loader))
    loader.set_weights({"a": torch.tensor(0.8), "b": 0.2, "c": 0})
    assert shares(islice(batches, 2)) == pytest.approx({"a": 0.8, "b": 0.2}, abs=0.051)
    state = loader.state_dict()
    list(batches)
    assert shares(islice(loader, 4)) == pytest.approx({"a": 0.8, "b": 0.2}, abs=0.03)
    assert loader.estimate()["sources"]["c"] == {"passes": 0}
    more_lanes = resumed(loader_over(letters(60), 10, {"on_change": "continue"}, lanes=3), state)
    assert "c" not in shares(more_lanes)
    edited = letters(60, weights={"a": 0, "b": 0, "c": 1})
    assert shares(resumed(loader_over(edited, 10, {"on_change": "continue"}), state)) == {"c": 1}


@pytest.mark.slow
def test_after_a_thousand_calls_the_shares_are_true_and_the_state_has_not_grown():
    loader, chance, wanted, given, sizes = loader_over(letters(), 8, lanes=2), random.Random(0), Counter(), [], []
    for batch in islice(loader, 1000):
        given += batch
        weights = {name: chance.uniform(0.1, 1) * scale for name, scale in zip("abc", (1, 2, 5), strict=True)}
        wanted.update({name: 8 * weight / sum(weights.values()) for name, weight in weights.items()})
        loader.set_weights(weights)
        sizes.append(len(json.dumps(loader.state_dict())))
    assert dict(Counter(given)) == pytest.approx(dict(wanted), abs=10)
    assert max(sizes[800:]) <= 1.05 * max(sizes[100:200])


def test_a_call_reads_no_more_than_a_resume():
    read = []

    def make():
        sources = {name: data.numbers(2000, 2).map(lambda row: read.append(1) or row) for name in "ab"}
        return loader_over(mix({name: each.shuffle(seed=0, buffer_size=100) for name, each in sources.items()}), 10)

    loader = make()
    batches = iter(loader)
    list(islice(batches, 30))
    again = resumed(make(), loader.state_dict())
    read.clear()
    next(iter(again))
    at_a_resume = len(read)
    loader.set_weights({"a": 1, "b": 1.1})
    next(batches)
    assert len(read) - at_a_resume <= at_a_resume


@pytest.mark.parametrize("fault", ["other weights", "no call"])
def test_ranks_that_disagree_all_get_an_error(fault):
    def work(rank):
        loader = loader_over(letters(99), sync_timeout=20)
        with pytest.raises(ResumableError, match=r"ranks disagree.*set_weights"):
            for _ in loader:
                if loader.step == 2 and (rank or fault == "other weights"):
                    loader.set_weights({"a": 1, "b": 1, "c": 1 + rank})
        return loader.step < 5

    assert run_ranks(2, work) == [True, True]


def test_what_cannot_be_followed_is_refused_and_changes_nothing():
    class Stage:
        __call__, state_dict, load_state_dict = (lambda _, row: [row]), (lambda _: {}), (lambda *_: None)

    for source, weights, cause in (
        (range(9), {"a": 1}, "needs a mixture"),
        (Pipeline(letters(9)).stateful(Stage), {"a": 1, "b": 1, "c": 1}, "needs a mixture"),
        (letters(9), {"a": 1, "x": 1}, "exactly the sources"),
        (letters(9), {"a": 1, "b": -1, "c": 1}, "at least 0"),
        (letters(9), {"a": 1, "b": float("nan"), "c": 1}, "at least 0"),
        (letters(9, weights={"a": 1, "b": 1, "c": 0}), {"a": 1, "b": 1, "c": 1}, "never opened"),
    ):
        loader = advanced(loader_over(source), 1)
        before = loader.state_dict()
        with pytest.raises(ResumableError, match=cause):
            loader.set_weights(weights)
        assert loader.state_dict() == before


def test_a_source_keeps_its_index_through_changes():
    def make(*names):
        source = mix({name: SOURCES[name] for name in names}) if names[1:] else SOURCES[names[0]]
        return loader_over(pack(source, 8, eos=0, source_ids=True), 2, {"on_change": "continue"})

    def owners(loader):
        pairs = (torch.stack([each["input_ids"], each["source_ids"]]).flatten(1).T.tolist() for each in loader)
        return {("abc"[token // 10_000], loader.source_names[index]) for token, index in flat(pairs) if token}

    loader = advanced(make("b", "c"), 3)
    later = resumed(make("a", "c"), loader.state_dict())
    assert (loader.source_names, later.source_names) == (["b", "c"], ["b", "c", "a"])
    assert owners(later) == owners(later) == {("a", "a"), ("c", "c")}
    assert later.source_names == ["b", "c", "a"]
    *_, last = make("c")
    assert (make("c").source_names, last["source_ids"].unique().tolist()) == (["dataset"], [-1, 0])


def test_metrics_are_flat_numbers_and_trainers_log_a_bounded_part():
    loader = advanced(loader_over(pack(mix(SOURCES, by="input_ids"), 8)), 5)
    metrics = loader.metrics()
    of_sources = {f"data/{name}/{figure}" for name in SOURCES for figure in ("share", "passes", "tokens")}
    assert set(metrics) == {"data/fraction", "data/skipped_rows", "data/waiting", *of_sources}
    assert {type(value) for value in metrics.values()} == {float}
    assert sum(metrics[f"data/{name}/tokens"] for name in SOURCES) == 5 * 4 * 8
    assert 0 < metrics["data/waiting"] <= 1
    many = advanced(loader_over(mix({f"s{n}": range(99) for n in range(100)}), 200), 1).metrics()
    assert (len(many), len(bounded(many))) == (203, 67)


@pytest.mark.parametrize("on_change", ["refuse", "continue"])
@pytest.mark.parametrize("packer", late_weights.PACKERS)
def test_weights_that_come_after_a_packer_has_read_everything_change_nothing(packer, on_change):
    expected = list(late_weights.make(packer))[6:]
    loader, batches = late_weights.steered(packer)
    assert list(resumed(late_weights.make(packer, on_change=on_change), loader.state_dict())) == expected
    loader.set_weights({"a": 9, "b": 1})
    assert list(batches) == expected
    released, after = torch.load(late_weights.FROZEN)[packer]
    assert list(resumed(late_weights.make(packer, on_change=on_change), released)) == json.loads(after)
