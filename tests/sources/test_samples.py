"""Sources that are not the same in every process are refused. Those that only augment or cache are not."""

import io
import multiprocessing
import os
import random
import sqlite3
import time
import weakref
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, Subset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import Pipeline, ResumableDataset, ResumableError, StateMismatchError, from_shards, mix, open_tokens
from resumable.state.samples import Reading, compare, sample_of
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed
from tests.support.ranks import join_group, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:There are fewer shards")
UNVERIFIED = {"verify": False}


class Numbers:
    def __init__(self, numbers):
        self.numbers, self.loads = list(numbers), 0

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        self.loads += 1
        return {"id": self.numbers[index]}


def generator_of(rows):
    return datasets.IterableDataset.from_generator(lambda: (yield from rows()))


OWN_SHARE = {
    "subset": lambda rank: Subset(Numbers(range(40)), range(rank, 40, 2)),
    "generator": lambda rank: generator_of(lambda: map(data.row, range(rank, 40, 2))),
    "from_shards": lambda rank: from_shards([0, 20], lambda at, start: map(data.row, range(at + rank, at + 20, 2))),
    "member": lambda rank: mix({"a": Numbers(range(20)), "b": Numbers(range(rank, 40, 2))}),
    "list": lambda rank: [{"id": number} for number in range(rank, 40, 2)],
}


@pytest.mark.parametrize("kind", OWN_SHARE)
def test_ranks_that_wrap_their_own_rows_are_refused(kind):
    def work(rank):
        with pytest.raises(ResumableError, match="disagree"):
            next(iter(loader_over(OWN_SHARE[kind](rank))))
        assert ids(loader_over(OWN_SHARE[kind](rank), dataset=UNVERIFIED))
        return flat(ids(loader_over(OWN_SHARE[kind](rank), dataset={"rank": 0, "world_size": 1})))

    assert set(flat(run_ranks(2, work))) == set(range(40))


def in_any_order(make_random, size=200):
    return generator_of(lambda: map(data.row, make_random().sample(range(size), size)))


@pytest.mark.parametrize("size", [200, 20_000])
def test_a_generator_whose_order_varies_is_refused_where_its_order_matters(size):
    """One lane needs no second start until a resume, and a second start would consume the rows of a pipe."""
    source = in_any_order(random.Random, size)
    state = advanced(loader_over(source), 9).state_dict()
    shared = [loader_over(source, num_workers=2), DataLoader(ResumableDataset(source), num_workers=2)]
    for loader in *shared, resumed(loader_over(source), state):
        with pytest.raises(ResumableError, match=r"started twice.*verify=False"):
            next(iter(loader))
    assert len(flat(ids(loader_over(source, 100, UNVERIFIED)))) == size


def test_a_generator_whose_order_follows_its_process_is_refused():
    with pytest.raises(ResumableError, match=r"lanes disagree.*verify=False"):
        next(iter(loader_over(in_any_order(lambda: random.Random(os.getpid())), num_workers=2)))


def test_a_generator_may_shuffle_with_the_global_generator():
    assert sorted(flat(ids(loader_over(in_any_order(lambda: random), num_workers=2)))) == list(range(200))


def test_a_query_resumes():
    def query():
        database = sqlite3.connect(":memory:")
        database.execute("create table rows (id)")
        database.executemany("insert into rows values (?)", [(number,) for number in range(100)])
        return ({"id": number} for (number,) in database.execute("select id from rows order by id"))

    data.assert_resumes_at_every_step(lambda: loader_over(generator_of(query), 30))


def split(seed):
    return random_split(Numbers(range(100)), [80, 20], torch.Generator().manual_seed(seed))[0]


@pytest.mark.parametrize("make_loader", [loader_over, lambda source: StatefulDataLoader(ResumableDataset(source), 4)])
def test_another_split_of_the_same_size_is_refused(make_loader):
    state = advanced(make_loader(split(0)), 5).state_dict()
    with pytest.raises(StateMismatchError, match=r"random_split.*verify=False"):
        next(iter(resumed(make_loader(split(1)), state)))
    assert ids(resumed(make_loader(split(0)), state)) == ids(make_loader(split(0)))[5:]


def test_another_split_is_refused_across_a_change_and_accepted_by_name():
    state = advanced(loader_over(split(0)), 5).state_dict()
    for source in split(1), mix({"old": split(1), "new": data.numbers(50)}):
        with pytest.raises(StateMismatchError, match="random_split"):
            next(iter(resumed(loader_over(source, dataset={"on_change": "continue"}, lanes=2), state)))
    assert len(ids(resumed(loader_over(split(1), dataset=UNVERIFIED), state))) == 15
    with pytest.warns(UserWarning, match="restarts"):
        assert len(ids(resumed(loader_over(split(1), dataset={"on_change": "restart"}), state))) == 20


def test_verify_lets_a_list_differ_and_still_checks_files(tmp_path):
    state = advanced(loader_over(list(range(40))), 5).state_dict()
    assert flat(resumed(loader_over(list(range(100, 140)), dataset=UNVERIFIED), state)) == list(range(120, 140))
    state = advanced(loader_over(data.jsonl(tmp_path, [40])), 5).state_dict()
    with pytest.raises(StateMismatchError, match="other data"):
        next(iter(resumed(loader_over(data.jsonl(tmp_path, [40], first=1), dataset=UNVERIFIED), state)))


class Augmenting(Numbers):
    def __init__(self, numbers, seed=None):
        super().__init__(numbers)
        self.draws, self.cache = np.random.default_rng(seed), {}

    def __getitem__(self, index):
        was_cached = index in self.cache
        row = self.cache.setdefault(index, super().__getitem__(index))
        return {**row, "noise": self.draws.random(3), "was_cached": was_cached}


def augmented(numbers):
    draws = random.Random()
    return ({"id": number, "noise": draws.random()} for number in numbers)


AUGMENTING = {
    "map-style": lambda: Augmenting(range(200)),
    "seeded once": lambda: Augmenting(range(200), seed=0),
    "generator": lambda: generator_of(lambda: augmented(range(200))),
    "from_shards": lambda: from_shards([0, 100], lambda at, start: augmented(range(at + start, at + 100))),
    "one stream": lambda: generator_of(lambda: augmented(range(200))).take(200_000),
}


@pytest.mark.filterwarnings("error:.*other rows", "ignore:Because of")
@pytest.mark.parametrize("kind", AUGMENTING)
def test_a_source_that_augments_with_its_own_generator_is_accepted(kind):
    def make(workers):
        return loader_over(AUGMENTING[kind](), dataset={"shuffle_buffer": 30}, lanes=2, num_workers=workers)

    whole = ids(make(2))
    assert sorted(flat(whole)) == list(range(200))
    assert ids(resumed(make(0), advanced(make(0), 21).state_dict())) == whole[21:]


def test_an_augmenting_generator_that_skips_one_more_row_is_refused():
    def make(blocked):
        return loader_over(generator_of(lambda: augmented(n for n in range(200) if n != blocked)))

    with pytest.raises(StateMismatchError, match="generator yields other rows"):
        next(iter(resumed(make(70), advanced(make(None), 25).state_dict())))


def test_a_check_loads_a_few_dozen_rows_and_only_where_the_lanes_run():
    source = Numbers(range(1000))
    assert len(ids(loader_over(source, 100, num_workers=1))) == 10 and source.loads == 0
    assert len(ids(loader_over(source, 100, lanes=4))) == 10 and source.loads == 1016


def test_a_sampled_row_that_raised_may_be_mended():
    class Broken(Numbers):
        def __getitem__(self, index):
            return {"id": index // (index != 39)}

    state = advanced(loader_over(Broken(range(40))), 5).state_dict()
    assert flat(ids(resumed(loader_over(Numbers(range(40))), state))) == list(range(20, 40))


class Pool:
    def __init__(self, kind=set):
        self.kind, self.rows = kind, kind()

    def __call__(self, row):
        (self.rows.add if self.kind is set else self.rows.append)(row * 7919 % 10_007)
        return [self.rows.pop()] if len(self.rows) > 50 else []

    def flush(self):
        return list(self.rows)

    def state_dict(self):
        return self.rows

    def load_state_dict(self, state):
        self.rows = state


def test_a_stage_that_pops_from_a_set_is_refused_at_the_start_and_at_a_resume():
    source = Pipeline(range(1009)).stateful(Pool)
    with pytest.raises(ResumableError, match=r"restored set.*verify=False"):
        list(loader_over(source))
    state = advanced(loader_over(source, dataset=UNVERIFIED), 150).state_dict()
    with pytest.raises(StateMismatchError, match="restored set"):
        next(iter(resumed(loader_over(source), state)))
    data.assert_resumes_at_every_step(lambda: loader_over(Pipeline(range(1009)).stateful(lambda: Pool(list)), 90))


def test_a_stage_may_draw_from_a_generator_of_its_own():
    class Noisy(Pool):
        def __call__(self, row):
            return [{"id": row, "noise": random.Random().random()}]

    source = Pipeline(range(900)).stateful(Noisy)
    assert flat(ids(resumed(loader_over(source), advanced(loader_over(source), 150).state_dict()))) == [
        *range(600, 900)
    ]


values = st.recursive(
    st.one_of(st.integers(), st.floats(), st.text(), st.binary(), st.none()),
    lambda inner: st.one_of(st.lists(inner), st.tuples(inner, inner), st.dictionaries(st.text(), inner)),
    max_leaves=6,
)


@given(st.lists(values, min_size=1, max_size=4))
def test_only_a_field_that_differs_between_reads_varies(rows):
    one, other = (Reading({"draw": draw, "value": value} for value in rows) for draw in (1, 2))
    assert [field.name for field in sample_of(one, other).fields if field.varies] == ["draw"]


@given(st.lists(values, min_size=2, max_size=20), st.lists(values, min_size=20, max_size=20))
def test_rows_with_the_same_ids_are_the_same_whatever_else_they_contain(old, new):
    def sample(contents):
        return sample_of(Reading({"id": number, "value": contents[number]} for number in range(len(old))))

    assert compare(sample(old), sample(new)).is_same


class Graph:
    def __init__(self, number):
        self.nodes, self.edges = torch.full((2, 2), float(number)), torch.tensor([[0], [1]])


def test_objects_are_looked_into_and_a_subsets_indices_are_compared():
    class Graphs(Numbers):
        def __getitem__(self, index):
            return Graph(self.numbers[index])

    def make(source):
        return loader_over(source, collate_fn=len)

    others = [Subset(Graphs(range(200)), [*range(50), 51, 50, *range(52, 200)]), Graphs(range(199, -1, -1))]
    for first, other in zip([Subset(Graphs(range(200)), range(200)), Graphs(range(200))], others, strict=True):
        state = advanced(make(first), 3).state_dict()
        assert len(list(resumed(make(first), state))) == 47
        with pytest.raises(StateMismatchError, match=r"'indices of the Subset'|'nodes' has"):
            next(iter(resumed(make(other), state)))


@pytest.mark.parametrize("on_change", ["refuse", "continue"])
def test_a_list_is_compared_whole(on_change):
    rows = [{"id": number} for number in range(100)]
    state = advanced(loader_over(rows), 3).state_dict()
    rows[10], rows[70] = rows[70], rows[10]
    with pytest.raises(StateMismatchError, match="differs later"):
        resumed(loader_over(rows, dataset={"on_change": on_change}), state)


@pytest.mark.parametrize("kind", [list, Numbers, lambda rows: generator_of(lambda: ({"id": row} for row in rows))])
def test_an_edit_of_the_only_field_needs_continue(kind):
    def make(prompt, **options):
        return loader_over(kind([f"{prompt} {row}" for row in range(40)]), 4, options, collate_fn=str)

    state = advanced(make("old"), 3).state_dict()
    with pytest.raises(StateMismatchError, match=r'old \d.* in the state.*new \d.* here.*on_change="continue"'):
        next(iter(resumed(make("new"), state)))
    with pytest.warns(UserWarning, match="takes that for an edit"):
        assert list(resumed(make("new", on_change="continue"), state)) == list(make("new"))[3:]


def test_a_generator_that_keeps_its_ranks_files_is_refused():
    def work(rank):
        def generate(files):
            for first in files[rank::2]:
                yield from map(data.row, range(first, first + 20))

        files = list(range(0, 160, 20))
        by_arguments = datasets.IterableDataset.from_generator(generate, gen_kwargs={"files": files})
        by_shards = from_shards(files, lambda first, start: islice(generate([first]), start, None))
        for source in by_arguments, by_shards:
            with pytest.raises(ResumableError, match=r"lanes disagree.*sampled rows"):
                next(iter(loader_over(source)))

    run_ranks(2, work)


def test_random_values_repeat_in_a_reader_that_skips_rows():
    def read(first):
        return ({"id": first + number, "value": random.random()} for number in range(200))

    source = from_shards([0, 200], lambda first, start: islice(read(first), start, None))
    data.assert_resumes_at_every_step(lambda: loader_over(source, 37))


def test_a_dataset_is_sampled_once_in_a_job():
    class Counted(Numbers):
        def __getitem__(self, index):
            with loads.get_lock():
                loads.value += 1
            return super().__getitem__(index)

    for persistent in (True, False):
        loads = multiprocessing.Value("i", 0)
        loader = loader_over(Counted(range(20)), num_workers=4, persistent_workers=persistent)
        assert [len(list(loader)) and loads.value for _ in range(3)] == [36, 56, 76]


@pytest.mark.parametrize("workers", [0, 1])
def test_no_row_of_a_pipe_is_lost(workers):
    reading, writing = os.pipe()
    os.write(writing, bytes(range(200)))
    os.close(writing)
    source = from_shards(["pipe"], lambda *_: iter(lambda: os.read(reading, 1), b""))
    context = "fork" if workers else None  # only a forked worker inherits the pipe
    loader = loader_over(source, collate_fn=b"".join, num_workers=workers, multiprocessing_context=context)
    assert b"".join(loader) == bytes(range(200))
    os.close(reading)


def test_a_truncated_image_among_the_sampled_rows_is_one_bad_row():
    class Images(Numbers):
        def __getitem__(self, index):
            Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "JPEG")
            return Image.open(io.BytesIO(file.getvalue()[: None if index else 900]))

    source = Pipeline(Images(range(20))).map(np.array)
    with pytest.warns(UserWarning, match="truncated"):
        assert sum(map(len, loader_over(source, dataset={"max_bad_rows": 1}))) == 19


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_with_workers_no_code_of_the_users_runs_in_the_training_process(context):
    parent = os.getpid()

    def in_a_worker(row):
        assert os.getpid() != parent
        return True

    def make(**options):
        source = data.generated([30, 30]).filter(in_a_worker).shuffle(seed=0, buffer_size=9)
        return loader_over(
            source, 4, {"on_change": "continue"}, num_workers=1, multiprocessing_context=context, **options
        )

    loader = make()
    assert loader.estimate()["steps"] == 15
    before = flat(ids(islice(loader, 3)))
    assert sorted(before + flat(ids(resumed(make(lanes=2), loader.state_dict())))) == list(range(60))


def test_a_look_at_the_first_row_needs_no_process_group_and_training_does():
    def work(rank):
        dataset = ResumableDataset(range(5000))
        assert next(iter(dataset)) == 2500 * rank
        for reader in dataset, ResumableDataset(range(9)), DataLoader(dataset), loader_over(range(9)):
            with pytest.raises(ResumableError, match="no process group yet"):
                list(reader)
        join_group()
        return len(list(dataset))

    assert run_ranks(2, work, join=False) == [2500, 2500]


def test_tokens_that_are_read_at_half_their_width_are_refused(tmp_path):
    np.arange(100, 900, dtype=np.uint32).tofile(path := tmp_path / "a.bin")
    with pytest.warns(UserWarning, match="Check dtype"):
        source = open_tokens(path, 8, dtype="uint16")
    with pytest.raises(ResumableError, match='dtype="uint32"'):
        list(loader_over(source))
    assert len(list(loader_over(source, dataset=UNVERIFIED))) == 50
    assert len(list(loader_over(open_tokens(path, 8, dtype="uint32")))) == 25


@pytest.mark.parametrize("kind", ["generator", "from_shards"])
def test_about_a_buffer_of_large_rows_is_in_memory(kind):
    made, alive = [], weakref.WeakSet()

    def clips(first):
        for number in range(first, first + 100):
            time.sleep(0.003)
            alive.add(clip := Graph(number))
            made.append(len(alive))
            yield {"id": number, "clip": clip}

    firsts = list(range(0, 800, 100))
    source = from_shards(firsts, lambda first, start: islice(clips(first), start, None))
    if kind == "generator":
        source = datasets.IterableDataset.from_generator(
            lambda firsts: (yield from clips(*firsts)), gen_kwargs={"firsts": firsts}
        )
    batches = iter(loader_over(source, 2, {"shuffle_buffer": 8}, collate_fn=len))
    next(batches)
    assert len(made) == 8
    list(islice(batches, 50))
    assert max(made) <= 26
