"""How far workers run ahead of the loop, and how their batches reach it."""

import gc
import os
import pickle
import sys
import time
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from resumable.engine.allowance import BYTES_A_WORKER, LEAST_ROUNDS, MOST_ROUNDS, REPLIES_A_QUEUE, Room, allowance
from resumable.engine.host import Round
from resumable.engine.parcels import Packer
from resumable.engine.receiver import Receiver, Reply, Requests
from tests.support import data
from tests.support.data import loader_over


@given(st.integers(1, 1 << 27), st.lists(st.integers(1, 64), min_size=1, max_size=12))
def test_a_queue_holds_as_many_rounds_as_fit_its_bytes(size, replies):
    room = Room()
    for rounds in replies:
        room.note_reply(rounds, rounds * size)
    assert room.rounds == sorted([LEAST_ROUNDS, BYTES_A_WORKER // size, MOST_ROUNDS])[1]
    assert 1 <= room.rounds_a_reply <= room.rounds
    assert allowance(room.rounds, taken=0) == LEAST_ROUNDS
    assert allowance(room.rounds, taken=MOST_ROUNDS) == room.rounds


@pytest.mark.parametrize(
    ("round_bytes", "rounds_a_second", "rounds"),
    [
        (128 << 10, 0, 256),
        (128 << 10, 500, 256),
        (128 << 10, 1000, 500),
        (128 << 10, 100_000, 1024),
        (8 << 10, 300, 2048),
        (100, 100_000, 8192),
        (1 << 20, 100_000, 32),
        (1 << 30, 100_000, 2),
    ],
)
def test_only_a_fast_loop_with_small_batches_gets_a_deeper_queue(round_bytes, rounds_a_second, rounds):
    room = Room()
    room.note_reply(1, round_bytes)
    assert room.deepened(rounds_a_second) == rounds


def test_a_worker_fills_the_deeper_queue_and_then_stops(monkeypatch):
    monkeypatch.setattr("resumable.engine.allowance.MOST_ROUNDS", 40)
    monkeypatch.setattr("resumable.engine.allowance.SECONDS_IN_HAND", 1e6)  # so that any loop is a fast one
    made = torch.zeros((), dtype=torch.int64).share_memory_()
    batches = iter(loader_over(data.table(1000), 1, collate_fn=lambda _: int(made.add_(1)), num_workers=1))
    taken, deadline = 0, time.monotonic() + 60
    while made - taken <= 120 and time.monotonic() < deadline:
        taken = next(batches)
        time.sleep(0.01)
    time.sleep(0.2)
    assert 120 < made - taken <= 160


def test_one_large_reply_does_not_empty_the_queue():
    room, full_reply = Room(), MOST_ROUNDS // REPLIES_A_QUEUE
    for _ in range(REPLIES_A_QUEUE):
        room.note_reply(full_reply, 1000 * full_reply)
    room.note_reply(1, BYTES_A_WORKER)
    assert room.rounds > MOST_ROUNDS / 2


def test_a_box_is_sent_once_and_used_again_only_after_it_is_opened():
    packer = Packer()
    first, second = packer.pack(["a"]), packer.pack(["b"])
    assert first.open() == ["a"]
    third = packer.pack(["c", "d"])
    assert third.label == first.label != second.label
    assert len(pickle.dumps(third)) < 1000
    assert (second.open(), third.open(), first.open()) == (["b"], ["c", "d"], ["a"])


def test_a_parcel_leaves_the_values_that_would_overfill_its_box():
    values = [bytes([number]) * 300_000 for number in range(5)]
    packer, left = Packer(), iter(values)
    assert [packer.pack(left).open() for _ in range(2)] == [values[:3], values[3:]]


def receiver_of(workers, replies):
    """Each reply is the slots of some rounds, one a round, and whether its worker has finished."""
    requests, packer = Requests(), Packer()
    requests.assignments = [None] * workers
    parcels = [packer.pack([Round([slot], []) for slot in slots]) if slots else None for slots, _ in replies]
    made = [Reply(parcel, MOST_ROUNDS, finished) for parcel, (_, finished) in zip(parcels, replies, strict=True)]
    return Receiver(iter(made), requests)


def test_rounds_are_joined_across_workers_and_are_empty_after_the_last():
    receiver = receiver_of(2, [("ab", True), ("A", False), ("", True), ("BCD", True)])
    assert ["".join(receiver.next_round(10).slots) for _ in range(6)] == ["aA", "bB", "C", "D", "", ""]
    assert receiver.stop(10)


def test_rounds_that_came_before_an_error_are_given_first():
    def replies():
        yield Reply(Packer().pack([Round(["a"], [])]), MOST_ROUNDS, False)
        raise OSError("gone")

    requests = Requests()
    requests.assignments = [None]
    receiver = Receiver(replies(), requests)
    assert receiver.next_round(10).slots == ["a"]
    for _ in range(2):
        with pytest.raises(OSError, match="gone"):
            receiver.next_round(10)


def test_a_look_at_one_batch_makes_few(tmp_path):
    def collate(rows):
        (tmp_path / str(rows[0]["id"])).touch()

    batches = iter(loader_over(data.table(400), 1, collate_fn=collate, num_workers=1))
    next(batches)
    time.sleep(0.2)
    assert 1 <= len(list(tmp_path.iterdir())) <= 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this policy")
@pytest.mark.parametrize("undone", [False, True])
def test_workers_do_not_take_the_core_from_the_loop_unless_the_user_says_so(undone):
    def undo(_):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

    own = os.sched_getscheduler(0)
    options = {"collate_fn": lambda _: os.sched_getscheduler(0), "worker_init_fn": undo if undone else None}
    assert set(loader_over(data.table(8), num_workers=1, **options)) == {os.SCHED_OTHER if undone else os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == own


def test_a_worker_collects_its_own_garbage_without_walking_what_it_inherited():
    class Node:
        pass

    inherited = Node()

    def collate(_):
        cycle = Node()
        cycle.itself, own = cycle, weakref.ref(cycle)
        del cycle
        gc.collect()
        return {"freed": own() is None, "walked": any(each is inherited for each in gc.get_objects())}

    assert list(loader_over(data.table(4), collate_fn=collate, num_workers=1)) == [{"freed": True, "walked": False}]
    assert collate(None) == {"freed": True, "walked": True}
