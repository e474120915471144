"""With `auto_ack=False`, a state resumes with exactly the batches that were not acknowledged."""

import json
import random
import threading
import time
from collections import deque
from itertools import islice
from queue import Queue

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from resumable import ResumableDataset, ResumableError, mix, pack
from resumable.runtime.acknowledgements import Acknowledgements
from resumable.state.ahead import DoneSteps
from tests.support import data
from tests.support.data import flat, loader_over, resumed, through_file
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")

SOURCE = data.numbers(46, 3).filter(lambda row: row["id"] % 9).shuffle(seed=0, buffer_size=8)


def make(source=SOURCE, **options):
    return loader_over(source, **{"auto_ack": False, **options})


def passes(loader, epochs=2):
    """Each ticket with its batch, in the loop that users write."""
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            yield loader.ticket, batch["id"].tolist()


def play(seed, **options):
    """Fetch, acknowledge, skip and steer at random, and resume from a state at each turn."""
    chance, mixture = random.Random(seed), mix({"a": SOURCE, "b": data.numbers(20, 2, first=100)}, max_passes=1)
    loader, waiting, acknowledged, states = make(mixture, **options), [], set(), []
    given_batches = {}
    for ticket, batch in passes(loader):
        given_batches[ticket] = batch
        waiting.append(ticket)
        while waiting and chance.random() < 0.45:
            acknowledged.add(done := waiting.pop(chance.randrange(len(waiting))))
            loader.ack(done)
        if chance.random() < 0.15:
            loader.set_weights({"a": chance.randint(1, 5), "b": chance.randint(1, 5)})
        if chance.random() < 0.05:
            loader.skip_steps(2)
        states.append((loader.state_dict(), [(each, given_batches[each]) for each in waiting], ticket))
    for state, expected, last in chance.sample(states, 6):
        again = list(passes(resumed(make(mixture, lanes=None), state)))
        assert [each for each in again if each[0] <= last] == expected
        assert len(json.dumps(state)) < 6000
    return len(states)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_acknowledgements_resumes_with_the_rest(seed):
    assert play(seed, lanes=1 + seed % 3, num_workers=seed // 7) > 20


@pytest.mark.slow
def test_the_ranks_have_one_state():
    assert run_ranks(2, lambda _: play(0)) == run_ranks(2, lambda _: play(0, num_workers=1, lanes=2))


def test_the_rest_follows_the_waiting_batches_through_an_epochs_end():
    whole = list(passes(make()))
    loader = make()
    tickets = [ticket for ticket, _ in islice(passes(loader), 13)]
    for place in (0, 1, 2, 4, 9, 10, 12):
        loader.ack(list(tickets[place]))
    again = resumed(make(num_workers=1), loader.state_dict())
    assert list(passes(again)) == [each for place, each in enumerate(whole) if place not in (0, 1, 2, 4, 9, 10, 12)]


def test_after_a_break_the_waiting_batches_come_again():
    loader, whole = make(), data.ids(make())
    tickets = [loader.ticket for _ in islice(loader, 5)]
    loader.ack(), loader.ack(tickets[2])
    assert data.ids(loader) == [whole[1], *whole[3:]]


def test_batches_that_wait_in_order_resume_on_other_ranks_and_with_a_change():
    def first(_):
        loader = make(lanes=2, last_step="drop")
        batches = data.ids(islice(loader, 4))
        loader.ack()
        in_order = loader.state_dict()
        loader.ack(loader.ticket)
        return batches[0], in_order, loader.state_dict()

    (one, in_order, out_of_order), (other, _, _) = run_ranks(2, first)
    for options in ({}, {"lanes": 3, "dataset": {"on_change": "continue"}}):
        rest = flat(data.ids(resumed(make(**options), in_order)))
        assert sorted(one + other + rest) == sorted(row["id"] for row in SOURCE)
    with pytest.raises(ResumableError, match=r"resume on 2 rank\(s\), with batch_size=4"):
        resumed(make(), out_of_order)


def test_a_state_is_right_while_another_thread_fetches():
    loader, batches = make(range(4000), batch_size=1), []
    thread = threading.Thread(target=lambda: batches.extend(loader))
    thread.start()
    states = []
    while thread.is_alive() or len(states) < 5:
        if len(batches) > len(states):
            loader.ack()
            states.append(loader.state_dict())
    for done, state in list(enumerate(states, 1))[:: max(1, len(states) // 40)]:
        assert next(iter(resumed(make(range(4000), batch_size=1), state))).item() == done % 4000


def test_a_waiting_batchs_origins_survive_a_file_and_exclude_its_rows():
    loader = make()
    (ticket, batch), _ = islice(passes(loader), 2)
    origins = loader.origins(ticket)
    assert origins != loader.origins() == loader.origins(loader.ticket)
    plain = [[tuple(origin) for origin in row] for row in origins]
    for form in (json.loads(json.dumps(origins)), through_file(plain), [each._asdict() for each in flat(origins)]):
        left = {row["id"] for row in ResumableDataset(SOURCE, exclude=form)}
        assert left == {row["id"] for row in SOURCE} - set(batch)


@pytest.mark.slow
def test_misuse_is_an_error():
    loader = make(pack([{"input_ids": [1]}] * 10_001, 1), batch_size=1)
    with pytest.raises(ResumableError, match="No batch waits"):
        loader.ack()
    next(batches := iter(loader))
    loader.ack(ticket := loader.ticket)
    for wrong in (ticket, (0, 7), "x", [[0], 1]):
        with pytest.raises(ResumableError, match="No batch with the ticket"):
            loader.ack(wrong)
    assert len(list(batches)) == 10_000
    with pytest.raises(ResumableError, match=r"10,000 batches wait for loader\.ack"):
        next(iter(loader))
    with pytest.raises(ResumableError, match="auto_ack=False"):
        loader_over(SOURCE).ack()


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 12), st.integers(0, 3))))
def test_done_steps_are_joined(ranges):
    ledger, done = Acknowledgements(), set()
    for epoch, first, more in ranges:
        ledger.note_done(DoneSteps(epoch, first, first + more))
        done |= {(epoch, step) for step in range(first, first + more + 1)}
    for epoch in (0, 1):
        for step in range(17):
            expected = next(count for count in range(20) if (epoch, step + count + 1) not in done)
            assert ledger.done_after(epoch, step) == expected


def prefetched(batches, ahead=3):
    waiting = deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > ahead:
            yield waiting.popleft()
    yield from waiting


def on_a_thread(batches, ahead=2):
    queue = Queue(ahead)
    threading.Thread(target=lambda: [*map(queue.put, batches), queue.put(None)], daemon=True).start()
    return iter(lambda: queue.get(timeout=30), None)


def test_batches_that_wait_at_an_epochs_end_survive_set_epoch_of_the_next():
    whole = [batch for _, batch in passes(make(), 3)]
    loader = make()
    first = data.ids(loader)
    for _ in first[3:]:
        loader.ack()
    again = resumed(make(), loader.state_dict())
    rest = []
    for epoch in (1, 2):
        again.set_epoch(epoch)
        for batch in again:
            rest.append(batch["id"].tolist())
            again.ack()
            if len(rest) == 1:
                state = again.state_dict()
    assert rest == whole[len(first) - 3 :]
    again = resumed(make(), state)
    again.set_epoch(1)
    assert data.ids(again) == rest[1 : 3 + len(first)]


@pytest.mark.parametrize(("wrapper", "every"), [(prefetched, 1), (on_a_thread, 1), (iter, 3)])
def test_dropout_repeats_while_batches_wait(wrapper, every):
    def train(loader):
        dropout, states = [], {}
        for step, _ in enumerate(wrapper(iter(loader)), 1):
            dropout.append(torch.rand(()).item())
            if step % every == 0:
                for _ in range(every):
                    loader.ack()
                states[step] = loader.state_dict()
        return dropout, states

    whole, states = train(make(range(44), seed_steps=True))
    assert len(set(whole)) == 11
    for step, state in list(states.items())[:-1]:
        assert train(resumed(make(range(44), seed_steps=True), state))[0] == whole[step:]


def test_seed_steps_refuses_a_thread_that_shares_the_rngs():
    loader = make(seed_steps=True)
    next(on_a_thread(iter(loader), 99))
    with pytest.raises(ResumableError, match="num_workers=1"):
        loader.ack()
    loader = make(seed_steps=True, num_workers=1)
    assert len([loader.ack() for _ in on_a_thread(iter(loader))]) == 10


def letters(function=str, **options):
    source = mix({"a": ["a"] * 400, "b": ["b"] * 400}).map(function)
    return make(source, collate_fn="".join, **options)


class Gate:
    """A function that stops in its first call, until the test lets it go on."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, row):
        self.reached.set()
        assert self.opened.wait(30)
        return row


def test_set_weights_applies_while_another_thread_is_inside_next():
    loader = letters(gate := Gate())
    batches = on_a_thread(iter(loader))
    assert gate.reached.wait(30)
    loader.set_weights({"a": 0, "b": 1})
    state = loader.state_dict()
    gate.opened.set()
    assert list(batches)[:4] == ["abab", "bbbb", "bbbb", "bbbb"]
    assert list(resumed(letters(), state))[1:4] == ["bbbb"] * 3


def test_the_fetching_threads_of_all_ranks_change_the_weights_at_one_step():
    def work(rank):
        loader, batches = letters(), []
        for batch in on_a_thread(iter(loader), 1 + 2 * rank):
            batches.append(batch)
            if len(batches) == 5:
                time.sleep(0.1 * rank)
                loader.set_weights({"a": 0, "b": 1})
            loader.ack()
        return batches.index("bbbb"), set(batches[15:40])

    (first, later), other = run_ranks(2, work)
    assert (first, later) == other and first >= 5 and later == {"bbbb"}


def test_a_new_pass_waits_for_a_thread_that_is_inside_next():
    loader = letters(gate := Gate())
    thread = threading.Thread(target=next, args=[iter(loader)])
    thread.start()
    assert gate.reached.wait(30)
    threading.Timer(0.1, gate.opened.set).start()
    assert list(loader) == list(letters())
    thread.join()
