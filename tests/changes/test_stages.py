"""Stages after the shuffle that change beneath something that reads ahead of the batch."""

import pytest

from resumable import mix, pack
from tests.support import data
from tests.support.data import flat, loader_over, resumed
from tests.support.pipelines import TOKENS_AN_ID, document, tokens_in, tokens_of

SOURCE = data.numbers(3000).map(lambda row: document(row["id"])).shuffle(seed=0, buffer_size=50)
ABOVE = {
    "split": lambda source: pack(source, 16),
    "fit": lambda source: pack(source, 16, method="fit"),
    "tokens": lambda source: mix({"a": source}, by="input_ids"),
}


def without(step, source=SOURCE):
    return source.filter(lambda row: row["id"] % step)


def before_and_after(above, old, new):
    first, second = (
        loader_over(ABOVE[above](source), dataset={"on_change": "continue"}, collate_fn=tokens_in)
        for source in (old, new)
    )
    batches = iter(first)
    given = flat(next(batches) for _ in range(30))
    return given, flat(resumed(second, first.state_dict()))


@pytest.mark.filterwarnings("error::resumable.ResumableWarning")
@pytest.mark.parametrize("above", ABOVE)
def test_an_added_filter_applies_from_the_next_row(above):
    given, rest = before_and_after(above, without(2), without(3, without(2)))
    assert sorted(rest) == sorted(set(tokens_of(row for row in range(3000) if row % 2 and row % 3)) - set(given))
    assert any(not token // TOKENS_AN_ID % 3 for token in given)


@pytest.mark.parametrize("above", ABOVE)
def test_another_filter_applies_from_the_next_row_that_is_read(above):
    given, rest = before_and_after(above, without(50), without(3))
    assert len({*given, *rest}) == len(given) + len(rest)
    assert all(token // TOKENS_AN_ID % 3 for token in rest)
    assert {*given, *rest} >= set(tokens_of(row for row in range(3000) if row % 50 and row % 3))
