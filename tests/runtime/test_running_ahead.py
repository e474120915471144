"""How far workers run ahead of the loop, and how their batches reach it."""

import gc
import pickle
import time
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from resumable.runtime.lane_group import Round
from resumable.runtime.workers.budget import BYTES_A_PREFETCH, LEAST_ROUNDS, REPLIES_A_QUEUE, PrefetchBudget, allowed
from resumable.runtime.workers.messages import MessageWriter
from resumable.runtime.workers.receiver import Receiver, Reply, Requests
from tests.support import data
from tests.support.data import loader_over

MOST_ROUNDS = 2048


@given(st.integers(1, 1 << 27), st.lists(st.integers(1, 64), min_size=1, max_size=12), st.integers(1, 4))
def test_a_queue_holds_as_many_rounds_as_fit_its_bytes(size, replies, prefetch_factor):
    budget = PrefetchBudget(prefetch_factor)
    for rounds in replies:
        budget.note_reply(rounds, rounds * size)
    fitting = prefetch_factor * BYTES_A_PREFETCH // size
    assert budget.rounds == sorted([LEAST_ROUNDS, fitting, prefetch_factor * 1024])[1]
    assert 1 <= budget.rounds_a_reply <= budget.rounds
    assert allowed(budget.rounds, taken=0) == LEAST_ROUNDS
    assert allowed(budget.rounds, taken=MOST_ROUNDS) == budget.rounds


@pytest.mark.parametrize("prefetch_factor", [1, 3])
def test_a_worker_fills_its_budget_and_then_stops(prefetch_factor, monkeypatch):
    monkeypatch.setattr("resumable.runtime.workers.budget.BYTES_A_PREFETCH", 40 << 14)
    made, rounds = torch.zeros((), dtype=torch.int64).share_memory_(), 40 * prefetch_factor
    options = {"collate_fn": lambda _: int(made.add_(1)), "num_workers": 1, "prefetch_factor": prefetch_factor}
    batches = iter(loader_over(data.table(1000), 1, **options))
    taken, deadline = 0, time.monotonic() + 60
    while made - taken <= 0.75 * rounds and time.monotonic() < deadline:
        taken = next(batches)
        time.sleep(0.01)
    time.sleep(0.2)
    assert 0.75 * rounds < made - taken <= rounds


def test_one_large_reply_does_not_empty_the_queue():
    budget, full_reply = PrefetchBudget(2), MOST_ROUNDS // REPLIES_A_QUEUE
    for _ in range(REPLIES_A_QUEUE):
        budget.note_reply(full_reply, 1000 * full_reply)
    budget.note_reply(1, 2 * BYTES_A_PREFETCH)
    assert budget.rounds > MOST_ROUNDS / 2


def test_a_shared_buffer_is_sent_once_and_used_again_only_after_it_is_opened():
    writer = MessageWriter()
    first, second = writer.write(["a"]), writer.write(["b"])
    assert first.open() == ["a"]
    third = writer.write(["c", "d"])
    assert third.label == first.label != second.label
    assert len(pickle.dumps(third)) < 1000
    assert (second.open(), third.open(), first.open()) == (["b"], ["c", "d"], ["a"])


def test_a_message_leaves_the_values_that_would_overfill_its_buffer():
    values = [bytes([number]) * 300_000 for number in range(5)]
    writer, left = MessageWriter(), iter(values)
    assert [writer.write(left).open() for _ in range(2)] == [values[:3], values[3:]]


def receiver_of(workers, replies):
    """Each reply is the batches of some rounds, one a round, and whether its worker has finished."""
    requests, writer = Requests(), MessageWriter()
    requests.tasks = [None] * workers
    messages = [writer.write([Round([batch], []) for batch in batches]) if batches else None for batches, _ in replies]
    made = [Reply(message, MOST_ROUNDS, finished) for message, (_, finished) in zip(messages, replies, strict=True)]
    return Receiver(iter(made), requests)


def test_rounds_are_joined_across_workers_and_are_empty_after_the_last():
    receiver = receiver_of(2, [("ab", True), ("A", False), ("", True), ("BCD", True)])
    assert ["".join(receiver.next_round(10).batches) for _ in range(6)] == ["aA", "bB", "C", "D", "", ""]
    assert receiver.stop(10)


def test_rounds_that_came_before_an_error_are_given_first():
    def replies():
        yield Reply(MessageWriter().write([Round(["a"], [])]), MOST_ROUNDS, False)
        raise OSError("gone")

    requests = Requests()
    requests.tasks = [None]
    receiver = Receiver(replies(), requests)
    assert receiver.next_round(10).batches == ["a"]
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
