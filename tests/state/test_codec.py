"""Records as text, against what `json` makes of their fields."""

import json
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resumable import ResumableError
from resumable.state import codec
from resumable.streams.shards.piece import PieceCursor


class Sample(NamedTuple):
    count: int = 0
    text: str = ""
    at: PieceCursor | None = None
    flag: bool = True
    shares: dict[str, float] | None = None


def without_trailing(values, defaults):
    while values and values[-1] == defaults[len(values) - 1]:
        values = values[:-1]
    return values


counts = st.sampled_from([0, 1, codec.LARGEST_COUNT - 1])
texts = st.text("a\"'{}\\\né", max_size=4)


@given(
    counts,
    texts,
    st.none() | st.lists(counts, min_size=4, max_size=4),
    st.booleans(),
    st.none() | st.dictionaries(texts, st.floats(0, 1), max_size=2),
)
def test_a_record_is_the_json_of_its_fields_without_trailing_defaults(count, text, piece, flag, shares):
    sample = Sample(count, text, piece and PieceCursor(*piece), flag, shares)
    at = piece and ["p", *without_trailing(piece, [None, 0, 0, 0])]
    plain = without_trailing([count, text, at, flag, shares], Sample())
    assert codec.write(sample) == json.dumps(plain, separators=(",", ":"))
    assert codec.read(Sample, codec.write(sample)) == sample


def test_a_record_with_an_extra_field_is_damaged():
    assert codec.read(Sample, '[1,"a",null,false,{}]') == Sample(1, "a", None, False, {})
    with pytest.raises(ResumableError, match="too many fields"):
        codec.read(Sample, '[1,"a",null,false,{},2]')
