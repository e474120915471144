"""A filter keeps other rows than when the state was saved. The resume is exact, or is refused."""

import random
from collections import Counter

import datasets
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import Pipeline, ResumableDataset, ResumableWarning, StateMismatchError, batch_by_length, mix, pack
from tests.support import data
from tests.support.data import advanced, flat, loader_over, resumed
from tests.support.pipelines import TOKENS_AN_ID, document, id_of, tokens_in, tokens_of
from tests.support.ranks import run_ranks

SIZE = 200
OTHER_ROWS = "yields other rows at the saved position"
CONTINUE = {"on_change": "continue"}
pytestmark = pytest.mark.filterwarnings("error::resumable.ResumableWarning")


def documents(size=SIZE, first=0):
    return datasets.Dataset.from_list(list(map(document, range(first, first + size)))).to_iterable_dataset(4)


def shuffled(source, buffer=50):
    return source.shuffle(seed=0, buffer_size=buffer)


def each_of(keep):
    return lambda batch: [keep({"input_ids": tokens}) for tokens in batch["input_ids"]]


SHAPES = {
    "before a shuffle": lambda keep: shuffled(documents().filter(keep)),
    "batched": lambda keep: shuffled(documents().filter(each_of(keep), batched=True, batch_size=10)),
    "before a batched map": lambda keep: shuffled(documents().filter(keep).map(dict, batched=True, batch_size=9)),
    "beneath pack": lambda keep: pack(documents().filter(keep), 16),
    "before a shuffle beneath pack": lambda keep: pack(shuffled(documents().filter(keep)), 16, method="fit"),
    "after a shuffle beneath pack": lambda keep: pack(shuffled(documents()).filter(keep), 16),
    "our own beneath pack": lambda keep: pack(Pipeline(shuffled(documents())).filter(keep), 16),
    "beneath lists": lambda keep: batch_by_length(shuffled(documents()).filter(keep), 40),
    "beneath a mixture by cost": lambda keep: mix(
        {"a": shuffled(documents(100)).filter(keep), "b": documents(100, 100).filter(keep)},
        until="all",
        by="input_ids",
        max_passes=1,
    ),
}


def make(shape, blocked, lanes=1, **options):
    source = SHAPES[shape](lambda row: id_of(row) not in blocked)
    return loader_over(source, None if "lists" in shape else 4, options, lanes=lanes, collate_fn=tokens_in)


def cut(loader, steps):
    batches = iter(loader)
    return flat(next(batches) for _ in range(steps)), loader.state_dict()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_longer_blocklist_is_refused(shape):
    before, state = cut(make(shape, {7}), 3)
    with pytest.raises(StateMismatchError, match=OTHER_ROWS):
        next(iter(resumed(make(shape, {7, before[0] // TOKENS_AN_ID}), state)))
    assert before + flat(resumed(make(shape, {7}), state)) == flat(make(shape, {7}))


@pytest.mark.parametrize(("steps", "lanes"), [(3, 1), (9, 2), (17, 1)])
@pytest.mark.parametrize("shape", SHAPES)
def test_continue_follows_an_edited_blocklist_exactly(shape, steps, lanes):
    old, new = {7, 90}, {7, *range(3, SIZE, 23)}
    before, state = cut(make(shape, old, lanes), steps)
    loader = resumed(make(shape, new, lanes, **CONTINUE), state)
    after, state = cut(loader, 2)
    rest = flat(loader)
    assert flat(resumed(make(shape, new, lanes), state)) == rest
    assert not new & {token // TOKENS_AN_ID for token in after + rest}
    given = Counter(before + after + rest)
    assert set(given.values()) == {1}
    assert set(tokens_of(set(range(SIZE)) - old - new)) <= set(given)


def test_an_edit_that_comes_with_another_change_is_exact_too():
    shape = "after a shuffle beneath pack"
    before, state = cut(make(shape, set(), 2), 9)
    blocked = before[0] // TOKENS_AN_ID
    after = flat(resumed(make(shape, {blocked}, 3, **CONTINUE), state))
    assert sorted(before + after) == tokens_of(range(SIZE))


def test_every_rank_follows_or_refuses_an_edit():
    def work(rank):
        _, state = cut(make("before a shuffle", set(), 2), 3)
        with pytest.raises(StateMismatchError, match=OTHER_ROWS):
            next(iter(resumed(make("before a shuffle", set(range(0, SIZE, 9)), 2), state)))
        before, state = cut(make("before a shuffle", set(), 2), 3)
        loader = resumed(make("before a shuffle", set(range(0, SIZE, 9)), 2, **CONTINUE), state)
        loader.last_step = "uneven"
        return before + flat(loader)

    given = Counter(flat(run_ranks(2, work)))
    assert set(given.values()) == {1} and set(tokens_of(n for n in range(SIZE) if n % 9)) <= set(given)


@pytest.mark.parametrize("packs", [False, True])
def test_continue_refuses_where_too_many_rows_were_dropped_to_note(packs):
    def make_loader(seed):
        source = documents(9000)
        source = shuffled(source) if packs else source
        source = source.filter(lambda row: random.Random(row["id"] + seed).random() < 0.3)
        source = pack(source, 64, method="fit") if packs else shuffled(source, 2000)
        return loader_over(source, 4, CONTINUE, collate_fn=tokens_in)

    _, state = cut(make_loader(0), 3)
    assert len(state["resumable"]) < 1500
    with pytest.raises(StateMismatchError, match=f"{OTHER_ROWS}.*cannot follow this edit"):
        next(iter(resumed(make_loader(1), state)))


def test_a_batched_map_that_gives_other_rows_is_refused_at_a_window_s_end():
    def make_loader(dropped):
        source = data.numbers(SIZE, 1).map(
            lambda batch: {name: values[dropped:] for name, values in batch.items()}, batched=True, batch_size=64
        )
        return loader_over(shuffled(source, 20))

    with pytest.raises(StateMismatchError, match=OTHER_ROWS):
        next(iter(resumed(make_loader(2), advanced(make_loader(1), 5).state_dict())))


def test_a_plain_loader_refuses_an_edit_too():
    def make_loader(blocked):
        return StatefulDataLoader(ResumableDataset(data.numbers(SIZE).filter(lambda row: row["id"] != blocked)), 4)

    with pytest.raises(StateMismatchError, match=OTHER_ROWS):
        next(iter(resumed(make_loader(2), advanced(make_loader(None), 3).state_dict())))


def test_restart_and_verify_are_the_ways_through():
    _, state = cut(make("before a shuffle", set()), 3)
    blocked = set(range(0, SIZE, 9))
    with pytest.warns(ResumableWarning, match="restarts"):
        again = flat(resumed(make("before a shuffle", blocked, on_change="restart"), state))
    assert again == flat(make("before a shuffle", blocked))
    with pytest.warns(ResumableWarning, match="continues by counting") as caught:
        assert flat(resumed(make("before a shuffle", blocked, verify=False), state))
    assert len(caught) == 1


def numbers_without(blocked, batched_filter, buffer, batch_size, **options):
    source = data.numbers(3000, 1)
    if batched_filter:
        source = source.filter(lambda batch: [row not in blocked for row in batch["id"]], batched=True).map(dict)
    else:
        source = source.filter(lambda row: row["id"] not in blocked).map(dict, batched=True, batch_size=64)
    return loader_over(shuffled(source, buffer), batch_size, options, collate_fn=lambda rows: [r["id"] for r in rows])


def assert_edit_is_followed(before, loader, blocked):
    after = flat(loader)
    assert not blocked & set(after)
    assert sorted(row for row in before + after if row not in blocked) == sorted(set(range(3000)) - blocked)


@pytest.mark.parametrize("steps", [99, 100, 101])
def test_an_edit_is_followed_at_a_buffers_end(steps):
    blocked = set(range(5, 3000, 97))
    before, state = cut(numbers_without(set(), False, 1000, 20), steps)
    assert_edit_is_followed(before, resumed(numbers_without(blocked, False, 1000, 20, **CONTINUE), state), blocked)


def test_an_edit_that_shifts_a_block_is_noticed_at_a_buffers_end():
    before, state = cut(numbers_without(set(), True, 10, 10), 4)
    with pytest.raises(StateMismatchError, match=OTHER_ROWS):
        next(iter(resumed(numbers_without({0}, True, 10, 10), state)))
    assert_edit_is_followed(before, resumed(numbers_without({0}, True, 10, 10, **CONTINUE), state), {0})


@pytest.mark.parametrize("steps", [30, 50])
def test_an_edit_also_removes_rows_from_a_saved_buffer(steps):
    blocked, options = set(range(5, 3000, 41)), {"snapshot": "rows", **CONTINUE}
    before, state = cut(numbers_without(set(), False, 1000, 20, **options), steps)
    assert_edit_is_followed(before, resumed(numbers_without(blocked, False, 1000, 20, **options), state), blocked)


def test_a_random_filter_over_a_saved_buffer_is_no_edit():
    def make_loader():
        source = shuffled(data.numbers(400, 1).filter(lambda _: random.Random().random() > 0.1), 200)
        return loader_over(source, 20, {"snapshot": "rows", **CONTINUE})

    batches = iter(loader := make_loader())
    next(batches)
    again = resumed(make_loader(), loader.state_dict())
    assert data.ids(again)[:9] == data.ids(batches)[:9]
