"""The sorting stage of architecture.md, which is all that a new kind of stage has to be."""

from collections import Counter
from itertools import islice

import pytest

from resumable import StateMismatchError, mix
from resumable.state.cursors import Cursor
from resumable.streams.base import PassingOn
from resumable.streams.shards.shard import Chunk
from tests.support import data
from tests.support.data import flat, ids, loader_over, resumed
from tests.support.pages import ROOT
from tests.support.sorting import sort_blocks


def by_id(row):
    return row["id"]


def source():
    return data.numbers(300, 6).shuffle(seed=0, buffer_size=40)


def test_it_sorts_each_block_of_its_input():
    rows = flat(ids(loader_over(source())))
    blocks = (sorted(rows[start : start + 50]) for start in range(0, 300, 50))
    assert flat(ids(loader_over(sort_blocks(source(), by_id, 50)))) == flat(blocks)


def test_it_resumes_at_every_step():
    data.assert_resumes_at_every_step(lambda: loader_over(sort_blocks(source(), by_id, 50), 16, lanes=2))


@pytest.mark.parametrize("step", [1, 9, 30])
def test_it_comes_and_goes_in_mid_epoch_above_a_mixture_that_ends_with_its_first_source(step):
    def make(is_sorted, weight):
        rows = mix({"a": source(), "b": data.numbers(170, 3, first=1000)}, {"a": weight, "b": 1})
        rows = sort_blocks(rows, by_id, 50) if is_sorted else rows
        return loader_over(rows, lanes=3, dataset={"on_change": "continue"})

    given, state = Counter(), None
    for is_sorted, weight, steps in [(False, 1, step), (True, 3, step), (False, 2, step), (True, 3, None)]:
        loader = resumed(make(is_sorted, weight), state) if state else make(is_sorted, weight)
        given.update(flat(ids(islice(loader, steps))))
        state = loader.state_dict()
    assert max(given.values()) == 1
    assert given.keys() >= set(range(300)) or given.keys() >= set(range(1000, 1170))


def test_the_manual_shows_this_stage():
    source = (ROOT / "tests" / "support" / "sorting.py").read_text()
    assert source[source.index("@dataclass") :] in (ROOT / "docs" / "internals" / "architecture.md").read_text()


def test_an_edited_sort_key_is_refused():
    state = data.advanced(loader_over(sort_blocks(source(), by_id, 50)), 5).state_dict()
    with pytest.raises(StateMismatchError):
        list(resumed(loader_over(sort_blocks(source(), lambda row: -row["id"], 50)), state))


def test_a_stage_that_passes_rows_on_must_say_that_it_is_stateless():
    with pytest.raises(TypeError, match="is_stateless=True"):
        type("DropsFirstRows", (PassingOn,), {})


def test_a_cursor_cannot_take_the_tag_of_another():
    with pytest.raises(TypeError, match="already names BlockCursor"):
        type("Own", (Cursor,), {}, tag="s")


def test_a_chunk_needs_a_digest():
    with pytest.raises(TypeError, match="digest"):
        Chunk([1], 0)
