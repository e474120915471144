"""The names of shards are part of the state format."""

from hypothesis import given, settings
from hypothesis import strategies as st

from resumable.formats.rules import BY_VERSION
from resumable.sources.names import describe, describe_all, describe_arguments

words = st.lists(st.sampled_from(["a", "b/", "::", "s3://", "?x", "long" * 20]), max_size=4).map("".join)
values = st.recursive(
    words | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(words, st.just([]) | st.lists(values, min_size=3, max_size=3), max_size=2),
    st.sampled_from(list(BY_VERSION.values())),
)
def test_a_generators_shards_are_named_by_their_own_arguments(lists, rules):
    order = [2, 0, 1]
    arguments = [{name: each[place : place + 1] for name, each in lists.items()} for place in order]
    expected = [name.recorded for name in describe_all(arguments, rules)]
    assert describe_arguments(lists, order, rules, lambda value: value) == expected


def test_the_name_of_a_dict():
    assert describe({"part": [3], "file": "/data/a.txt"}) == "[[file, a.txt], [part, [3]]]"
    assert describe({"zip::key": 1}) == "[[key, 1]]"
