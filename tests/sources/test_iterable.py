"""The user's own `IterableDataset`: who divides it, and what a resume does."""

import logging
import random
from itertools import islice

import pytest
from torch.utils.data import IterableDataset

from resumable import ResumableDataLoader, ResumableDataset, ResumableError, StateMismatchError
from tests.support import data
from tests.support import torch_programs as programs
from tests.support.data import flat, ids, resumed
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


class Whole(IterableDataset):
    def __iter__(self):
        return ({"id": number} for number in range(24))


class ByRank(IterableDataset):
    def __iter__(self):
        rank, ranks = programs.rank_and_size()
        return ({"id": number} for number in range(rank, 24, ranks))


def test_a_class_that_does_not_shard_is_refused_and_one_with_constant_rows_is_not():
    class Constant(IterableDataset):
        def __iter__(self):
            return iter([{"id": 7}] * 8)

    with pytest.raises(ResumableError, match=r"among the workers.*sharded_by"):
        list(ResumableDataLoader(Whole(), 4, num_workers=2))
    assert len(list(ResumableDataLoader(Constant(), 4, num_workers=2))) == 4


@pytest.mark.parametrize(
    ("make", "sharded_by"),
    [
        (lambda rank: Whole(), "none"),
        (lambda rank: ByRank(), "ranks"),
        (lambda rank: [{"id": number} for number in range(rank, 24, 2)], "ranks"),
    ],
    ids=["none", "ranks", "a part of another source"],
)
def test_sharded_by_says_what_is_left_to_divide(make, sharded_by):
    def work(rank):
        def loader():
            return ResumableDataLoader(ResumableDataset(make(rank), sharded_by=sharded_by), 2, num_workers=2)

        first = loader()
        return flat(ids(islice(first, 2)) + ids(resumed(loader(), first.state_dict())))

    assert sorted(flat(run_ranks(2, work))) == list(range(24))


@pytest.mark.parametrize("kind", [programs.HasABuffer, programs.StatefulAndRandom])
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_resume_on_other_workers_is_exact(kind, workers):
    loader = ResumableDataLoader(kind(40), 3, num_workers=2)
    batches = iter(loader)
    list(islice(batches, 5))
    again = resumed(ResumableDataLoader(kind(40), 3, num_workers=workers), loader.state_dict())
    assert [batch["noise"].tolist() for batch in again] == [batch["noise"].tolist() for batch in batches]


def test_other_ranks_are_refused_in_mid_epoch_unless_the_class_does_not_shard():
    def first_job(dataset):
        loader = ResumableDataLoader(dataset, 2)
        return flat(ids(islice(loader, 2))), loader.state_dict()

    (_, state), _ = run_ranks(2, lambda _: first_job(ByRank()))
    with pytest.raises(StateMismatchError, match="Resume on 2"):
        list(resumed(ResumableDataLoader(ByRank(), 2), state))
    first = run_ranks(2, lambda _: first_job(ResumableDataset(Whole(), sharded_by="none")))
    rest = ids(resumed(ResumableDataLoader(ResumableDataset(Whole(), sharded_by="none"), 2), first[0][1]))
    assert sorted(flat([*(rows for rows, _ in first), *rest])) == list(range(24))


def test_a_stateful_class_is_not_replayed_and_another_says_what_that_costs(caplog):
    class Counting(programs.Stateful):
        made = 0

        def row(self, number):
            self.made += 1
            return {"id": number}

    with caplog.at_level(logging.INFO, "resumable"):
        state = data.advanced(ResumableDataLoader(Counting(40), 4), 8).state_dict()
        again = resumed(ResumableDataLoader(Counting(40), 4), state)
        assert (flat(ids(again)), again.dataset.made) == (list(range(32, 40)), 8)
        assert "state_dict" not in caplog.text
        list(ResumableDataLoader(Whole(), 4))
    assert "Whole has no state_dict and load_state_dict" in caplog.text


def test_a_replay_that_yields_other_rows_is_refused():
    class Unseeded(IterableDataset):
        def __iter__(self):
            return ({"id": number} for number in random.SystemRandom().sample(range(10**6), 40))

    state = data.advanced(ResumableDataLoader(Unseeded(), 4), 3).state_dict()
    with pytest.raises(StateMismatchError, match="Unseeded yields other rows"):
        list(resumed(ResumableDataLoader(Unseeded(), 4), state))


@pytest.mark.parametrize("options", [{"on_change": "continue"}, {"snapshot": "rows"}], ids=str)
def test_options_that_need_a_known_source_are_refused(options):
    with pytest.raises(ResumableError, match=next(iter(options))):
        ResumableDataset(Whole(), **options)
