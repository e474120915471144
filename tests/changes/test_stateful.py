"""A stateful stage, whose state passes from the rows in hand at one change to those in hand at the next."""

from collections import Counter
from itertools import islice, product

import pytest
from datasets import Dataset, interleave_datasets

from resumable import Pipeline, mix, pack
from tests.support.data import flat, loader_over, resumed
from tests.support.pipelines import Delay, document, id_of, tokens_in, tokens_of

pytestmark = pytest.mark.filterwarnings("error:.*other rows")

DOCUMENTS = 3000


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("by", [None, "input_ids"])
@pytest.mark.parametrize("steps_between", [3, 30])
def test_a_resume_soon_after_two_changes_loses_and_repeats_no_token(steps_between, by):
    """The second change finds rows that were given from beyond those in hand at the first."""

    def make(method):
        delayed = Pipeline(list(map(document, range(DOCUMENTS)))).stateful(Delay)
        packed = pack(mix({"delayed": delayed}, by=by), 32, method=method)
        return loader_over(packed, 8, {"shuffle_buffer": 40, "on_change": "continue"}, collate_fn=tokens_in)

    loader, trained = make("split"), []
    for steps, method in [(2, "fit"), (steps_between, "split"), (12, "split"), (12, "split")]:
        trained += islice(loader, steps)
        state, loader = loader.state_dict(), make(method)
        loader.load_state_dict(state)
    assert Counter(flat([*trained, *loader])) == Counter(tokens_of(range(DOCUMENTS)))


ABOVE = {
    "stateful": lambda a, b, share: mix({"a": a, "b": b}, {"a": share, "b": 1 - share}).stateful(Delay),
    "shuffle": lambda a, b, share: interleave_datasets([a, b], [share, 1 - share]).shuffle(seed=0, buffer_size=9),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sizes", [(5, 3), (3, 5), (20, 9)])
@pytest.mark.parametrize("above", ABOVE)
def test_a_change_beneath_held_rows_does_not_end_the_epoch_before_a_source_is_whole(above, sizes):
    numbers = range(sizes[0]), range(50, 50 + sizes[1])
    sources = [Dataset.from_list(list(map(document, each))).to_iterable_dataset() for each in numbers]
    sources = [source.shuffle(seed=0, buffer_size=3) for source in sources]
    for seed, cut, shares in product(range(3), (1, 2), [(0.5, 0.75), (0.5, 0.25), (0.5, 0.75, 0.25)]):
        given, state = [], None
        for count, share in enumerate(shares, 1):
            options = {"on_change": "continue", "seed": seed}
            loader = loader_over(ABOVE[above](*sources, share), None, options, lanes=3, collate_fn=id_of)
            given += islice(resumed(loader, state) if state else loader, cut if count < len(shares) else None)
            state = loader.state_dict()
        assert len(set(given)) == len(given)
        assert any(set(given) >= set(each) for each in numbers)
