"""With `auto_ack=False`, a state resumes with exactly the batches that were not acknowledged."""

import json
import random
import threading
from itertools import islice

import pytest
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
