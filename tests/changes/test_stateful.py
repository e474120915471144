"""A stateful stage, whose state passes from the rows in hand at one change to those in hand at the next."""

from collections import Counter
from itertools import islice

import pytest

from resumable import Pipeline, mix, pack
from tests.support.data import flat, loader_over
from tests.support.pipelines import Delay, document, tokens_in, tokens_of

pytestmark = pytest.mark.filterwarnings("error:.*other rows")

DOCUMENTS = 3000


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
