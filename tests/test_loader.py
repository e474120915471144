import gc
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataLoader, ResumableDataset, ResumableError, StateMismatchError
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed

SOURCE = data.numbers(100, shards=5).shuffle(seed=1, buffer_size=12)


def make(**options):
    return loader_over(SOURCE, **{"lanes": 3, **options})


@pytest.mark.slow
@given(
    sizes=st.lists(st.integers(0, 25), min_size=1, max_size=5).filter(sum),
    buffer=st.integers(0, 40),
    lanes=st.integers(1, 5),
    batch_size=st.integers(1, 6),
    snapshot=st.sampled_from(["positions", "rows"]),
)
@settings(max_examples=25)
@pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")
def test_every_cut_resumes(sizes, buffer, lanes, batch_size, snapshot):
    source = data.generated(sizes).map(lambda row: row)
    options = {"shuffle_buffer": buffer, "open_shards": 2, "snapshot": snapshot}
    assert sorted(flat(ids(loader_over(source, batch_size, options, lanes=lanes)))) == list(range(sum(sizes)))
    data.assert_resumes_at_every_step(lambda: loader_over(source, batch_size, options, lanes=lanes))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "workers",
    [
        {"num_workers": 1},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 3, "in_order": False, "prefetch_factor": 1},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_workers_do_not_change_the_batches(workers):
    plain, loader = make(), make(**workers)
    first, second = ids(plain), ids(plain)
    state = advanced(loader, 7).state_dict()
    assert ids(loader) == first[7:]
    assert ids(loader) == second != first
    assert ids(resumed(loader, state)) == first[7:]


def test_a_state_after_the_last_batch_and_after_the_loop():
    loader = make()
    last = [loader.state_dict() for _ in loader][-1]
    after, second = loader.state_dict(), ids(loader)
    again = resumed(make(), last)
    assert (ids(again), ids(again)) == ([], second)
    assert ids(resumed(make(), after)) == second


@pytest.mark.parametrize("owner", [lambda loader: loader, lambda loader: loader.dataset])
def test_set_epoch_rewinds_except_right_after_a_load(owner):
    loader = make()
    epochs = [ids(loader) for _ in range(3)]
    owner(loader).set_epoch(1)
    state = advanced(loader, 5).state_dict()
    assert (loader.epoch, loader.step) == (1, 5)
    owner(loader).set_epoch(1)
    assert ids(loader) == epochs[1]
    for epoch, expected in ((1, epochs[1][5:]), (2, epochs[2])):
        owner(resumed(loader, state)).set_epoch(epoch)
        assert ids(loader) == expected


def test_a_loaded_lane_count_holds_to_the_end_of_its_epoch():
    loader = make()
    state = advanced(loader, 5).state_dict()
    rest, second = ids(loader), ids(loader)
    inherits, overrides, two = resumed(make(lanes=None), state), resumed(make(lanes=2), state), make(lanes=2)
    two.set_epoch(1)
    assert (ids(inherits), ids(inherits)) == (rest, second)
    assert (ids(overrides), ids(overrides)) == (rest, ids(two))


def test_another_batch_size_gives_every_remaining_row_once():
    loader = make()
    batches = iter(loader)
    given = flat(ids(next(batches) for _ in range(8)))
    assert sorted(given + flat(ids(resumed(make(batch_size=7), loader.state_dict())))) == list(range(100))


@pytest.mark.parametrize("drop_last", [False, True])
def test_len_counts_the_steps(drop_last, tmp_path):
    for source in (SOURCE, SOURCE.map(lambda row: row).repeat(4), data.numbers(90).skip(7)):
        loader = loader_over(source, 7, lanes=3, drop_last=drop_last)
        assert len(loader) == len(ids(loader)) == len(ids(loader))
    for loader in (
        loader_over(SOURCE.filter(bool)),
        loader_over(data.jsonl(tmp_path, [4])),
        make(dataset={"max_bad_rows": 1}),
    ):
        with pytest.raises(TypeError, match="no length"):
            len(loader)


def test_the_state_is_small_and_keeps_its_keys(tmp_path):
    source = data.parquet(tmp_path, [1500] * 12).map(lambda batch: batch, batched=True).filter(bool)
    loader = loader_over(source.shuffle(seed=0, buffer_size=10_000), 100)
    fresh, state = loader.state_dict(), advanced(loader, 110).state_dict()
    assert list(fresh) == list(state)
    assert len(repr(state)) <= 1024


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda: make(dataset={"seed": 2}), "seed is 1 in the state and 2 here"),
        (lambda: make(dataset={"shuffle_buffer": 13}), "shuffle_buffer is 12 in the state and 13 here"),
        (lambda: make(dataset={"open_shards": 2}), "open_shards is 'about 10'"),
        (lambda: loader_over(data.numbers(100, 5, first=1).shuffle(seed=1, buffer_size=12)), "No field agrees"),
        (lambda: loader_over(SOURCE.batch(2)), "stages is"),
    ],
)
def test_a_state_of_another_dataset_is_refused(other, named):
    with pytest.raises(StateMismatchError, match=named):
        other().load_state_dict(advanced(make(), 2).state_dict())


def test_what_is_no_state_is_refused_and_nothing_is_lost():
    loader = advanced(make(), 2)
    state = loader.state_dict()
    for wrong, named in [
        (None, "no state"),
        ({}, "no state"),
        (StatefulDataLoader([1]).state_dict(), "state of a plain StatefulDataLoader"),
        ({**state, "format_version": state["format_version"] + 1}, "upgrade resumable"),
        ({**state, "resumable": state["resumable"].replace('["w",0,4', '["w",0,5')}, "damaged"),
        (ResumableDataset(SOURCE).state_dict(), "only lane 0 of 1"),
    ]:
        with pytest.raises(StateMismatchError, match=named):
            loader.load_state_dict(wrong)
    assert ids(loader) == ids(make())[2:]


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: ResumableDataset(iter([1, 2])), "from_shards"),
        (lambda: ResumableDataset(ResumableDataset(SOURCE)), "Swap the two"),
        (lambda: ResumableDataset(datasets.DatasetDict()), "one split"),
        (lambda: ResumableDataset(SOURCE, on_change="ignore"), '"refuse", "continue" or "restart"'),
        (lambda: ResumableDataset(SOURCE, retry_timeout=-1), "seconds"),
        (lambda: ResumableDataset(SOURCE, shuffle_buffer=-1), "at least 0"),
        (lambda: ResumableDataset(SOURCE, seed=1.5), "integer"),
        (lambda: ResumableDataset(SOURCE, snapshot="all"), '"positions" or "rows"'),
        (lambda: ResumableDataset(SOURCE, rank=1), "together"),
        (lambda: ResumableDataset(SOURCE, rank=2, world_size=2), "smaller"),
        (lambda: ResumableDataset(SOURCE, group="dp"), "process group"),
        (lambda: ResumableDataset(SOURCE, cache_size="lots"), "20GB"),
        (lambda: ResumableDataLoader(SOURCE, shuffle=True), "shuffle_buffer="),
        (lambda: ResumableDataLoader(type("Own", (ResumableDataset,), {"__iter__": iter})(SOURCE)), "overrides"),
        (lambda: make(lanes=0), "at least 1"),
        (lambda: make(lanes=10**9), "at most"),
        (lambda: make(last_step="wait"), '"pad"'),
        (lambda: make(sync_timeout=0), "seconds"),
    ],
)
def test_bad_options_raise_at_once(build, remedy):
    with pytest.raises(ResumableError, match=remedy):
        build()


@pytest.mark.parametrize(
    ("options", "remedy"), [({"lanes": 1, "num_workers": 2}, "idle.*lanes=2"), ({"lanes": 9}, "memory.*lanes=1")]
)
def test_a_poor_lane_count_is_said_once(options, remedy):
    loader = make(**options)
    with pytest.warns(UserWarning, match=remedy) as caught:
        assert len(flat(ids(loader) + ids(loader))) == 200
    assert sum("lanes=" in str(each.message) for each in caught) == 1


def test_a_resume_logs_one_line(caplog):
    loader = resumed(make(), advanced(make(), 5).state_dict())
    with caplog.at_level(logging.INFO):
        ids(loader), ids(loader)
    (line,) = caplog.messages
    assert "epoch 0, step 5, with 20 rows done: 5 shards over 3 lanes on 1 ranks" in line


def test_a_replaced_iterator_refuses_to_go_on():
    loader = make()
    old = iter(loader)
    iter(loader)
    with pytest.raises(ResumableError, match="iter"):
        next(old)


@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_outlives_its_loader(persistent):
    threads, children = set(threading.enumerate()), set(multiprocessing.active_children())
    loader = advanced(make(num_workers=2, persistent_workers=persistent), 1)
    assert len(set(multiprocessing.active_children()) - children) == 2 * persistent
    del loader
    gc.collect()
    deadline = time.monotonic() + 20
    while set(threading.enumerate()) - threads and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not set(multiprocessing.active_children()) - children
    assert not set(threading.enumerate()) - threads


def test_a_stuck_worker_ends_the_wait():
    with pytest.raises(ResumableError, match=r"Waited 0\.5 s for the workers"):
        list(make(num_workers=1, timeout=0.5, collate_fn=lambda rows: time.sleep(1000)))


def test_a_dead_worker_or_an_unpicklable_batch_is_an_error():
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        ids(make(num_workers=1, collate_fn=lambda rows: os._exit(1)))
    with pytest.raises(TypeError, match="pickle"):
        list(make(num_workers=1, collate_fn=lambda rows: threading.Lock()))


@pytest.mark.slow
def test_a_program_with_live_workers_exits_and_imports_no_training_stack():
    program = """
import sys, datasets, resumable
dataset = resumable.ResumableDataset(datasets.Dataset.from_dict({"x": range(9999)}))
batches = iter(resumable.ResumableDataLoader(dataset, num_workers=2, persistent_workers=True))
stacks = ("lightning", "pytorch_lightning", "litdata", "transformers", "accelerate")
print(next(batches)["x"].item(), [name for name in stacks if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 []\n", "")


def test_a_stock_state_is_named_and_may_restart_its_epoch():
    source = data.numbers(40)
    source.set_epoch(2)
    next(iter(source))
    for target in make(), ResumableDataset(SOURCE):
        with pytest.raises(StateMismatchError, match=r"state of a datasets IterableDataset.*To adopt resumable"):
            target.load_state_dict(source.state_dict())
    loader = loader_over(SOURCE, dataset={"on_change": "restart"})
    with pytest.warns(UserWarning, match="restarts"):
        loader.load_state_dict(source.state_dict())
    assert (loader.epoch, loader.step) == (source.state_dict().get("epoch", 0), 0)
