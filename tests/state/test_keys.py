from hypothesis import given, settings
from hypothesis import strategies as st

from resumable.state.layout import grouped_by_outer_keys, is_within

keys = st.lists(st.sampled_from(["/a", "/ab", "/b", "/"]), max_size=3).map("".join)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(keys, unique=True, max_size=6), keys)
def test_keys_are_grouped_under_each_key_that_they_are_within(listed, outer):
    assert grouped_by_outer_keys(listed).get(outer, []) == [key for key in listed if is_within(key, outer)]
