"""Pieces that follow row groups cover every row once, and share no group where there are enough."""

from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from resumable.order.row_groups import assign_groups, part_bounds

quick = settings(derandomize=True, deadline=None, max_examples=300)


def ranges_by_lane(files, lanes, multiple=1):
    """`files` has the sizes of each file's groups."""

    def bounds(piece):
        *starts, rows = accumulate(files[piece.shard], initial=0)
        return piece.shard, *part_bounds(piece._replace(multiple=multiple), starts, rows)

    return [list(map(bounds, pieces)) for pieces in assign_groups(range(len(files)), lanes)]


@quick
@given(st.lists(st.lists(st.integers(0, 9), max_size=7), min_size=1, max_size=9), st.integers(1, 9), st.integers(1, 4))
def test_each_row_is_in_one_piece_and_no_batch_is_divided(files, lanes, multiple):
    ranges = [bounds for own in ranges_by_lane(files, lanes, multiple) for bounds in own]
    found = sorted((file, row) for file, start, stop in ranges for row in range(start, stop))
    assert found == [(file, row) for file, groups in enumerate(files) for row in range(sum(groups))]
    assert all(start % multiple == 0 for _, start, stop in ranges if start < stop)


@quick
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 12))
def test_no_lane_is_empty_and_enough_groups_stay_whole(files, groups, lanes):
    by_lane = ranges_by_lane([[100] * groups] * files, lanes)
    assert all(any(start < stop for _, start, stop in own) for own in by_lane)
    if files * groups >= lanes:
        assert all(start % 100 == stop % 100 == 0 for own in by_lane for _, start, stop in own)


def test_a_lane_reads_from_every_file_where_each_has_enough_groups():
    for own in ranges_by_lane([[10] * 8] * 4, 4):
        assert sorted(file for file, _, _ in own) == [0, 1, 2, 3]
