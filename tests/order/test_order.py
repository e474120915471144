from collections import Counter
from itertools import zip_longest

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from resumable.order import assignment
from resumable.order.assignment import Piece
from resumable.order.quota import next_picks
from resumable.order.rng import permutation, permute
from resumable.order.steps import LaneBatch, Sequencer, assign_batches, count_steps, rank_of
from resumable.order.windows import STRATA, Shuffle, window_order
from resumable.state.saved import Position

sizes = st.lists(st.integers(0, 60), max_size=8)
lane_counts = st.integers(1, 9)


@given(sizes, lane_counts, st.integers(1, 40), st.integers(1, 12))
@settings(max_examples=400)
def test_counted_shards_are_assigned_row_for_row(sizes, lanes, pieces, multiple):
    ranges = assignment.split_ranges([Piece(shard, 0, size) for shard, size in enumerate(sizes)], pieces, multiple)
    ranges = [ranges[place] for place in permutation(len(ranges), ("test",))]
    assigned = assignment.assign_ranges(ranges, sum(sizes), lanes, multiple)
    rows = [[(shard, row) for shard, start, stop, *_ in own for row in range(start, stop)] for own in assigned]
    assert sorted(row for own in rows for row in own) == [(s, r) for s, size in enumerate(sizes) for r in range(size)]
    assert all(start % multiple == 0 for own in assigned for _, start, *_ in own)
    for lane, own in enumerate(rows):
        assert abs(len(own) - assignment.share(sum(sizes), lane, lanes)) <= 2 * (multiple - 1)


@given(st.integers(1, 40), lane_counts, st.booleans())
def test_uncounted_shards_reach_every_lane(shards, lanes, seekable):
    assigned = assignment.assign_in_order(range(shards), lanes, seekable)
    pieces = Counter((piece.shard, piece.part, piece.parts) for own in assigned for piece in own)
    parts = {shard: parts for shard, _, parts in pieces}
    assert pieces == Counter((shard, part, parts[shard]) for shard in range(shards) for part in range(parts[shard]))
    assert all(assigned)
    if not seekable and shards >= lanes:
        assert set(parts.values()) == {1}


@given(st.integers(0, 200), lane_counts, st.integers(1, 30))
def test_cuts_cover_a_shard(total, parts, multiple):
    cuts = [assignment.cut(total, part, parts, multiple) for part in range(parts + 1)]
    assert cuts == sorted(cuts)
    assert (cuts[0], cuts[-1]) == (0, total)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=7), st.integers(0, 150))
def test_a_mixture_is_always_within_a_row_of_its_weights(weights, cut):
    picks = next_picks(weights, [0] * len(weights), 150)
    counts = [0] * len(weights)
    for total, pick in enumerate(picks, 1):
        counts[pick] += 1
        assert all(abs(n - total * weight / sum(weights)) < 1 for n, weight in zip(counts, weights, strict=True))
    so_far = [picks[:cut].count(source) for source in range(len(weights))]
    assert next_picks(weights, so_far, 150 - cut) == picks[cut:]


@given(st.integers(1, 700), st.integers(0, 99))
def test_a_window_gives_each_row_once_and_draws_evenly(size, seed):
    order = window_order(size, (seed,))
    assert sorted(order) == list(range(size))
    for start in range(0, size - STRATA + 1, STRATA):
        assert sorted(order[start : start + STRATA] * STRATA // size) == list(range(STRATA))


def test_a_row_may_come_anywhere_in_its_window():
    places = np.array([np.argsort(window_order(128, (seed,))) for seed in range(400)])
    assert abs(places.mean(axis=0) - 63.5).max() < 8
    assert (places.min(axis=0) < 8).all() and (places.max(axis=0) >= 120).all()


@given(st.integers(1, 10**6), st.integers(1, 12), st.integers(0, 200), st.integers(0, 10**6), st.booleans())
def test_the_open_shards_are_bounded(buffer, open_shards, pieces, shard_rows, seekable):
    least = min(pieces, open_shards)
    assert Shuffle(buffer, 0, open_shards, strict=True).width(pieces, shard_rows, seekable) == least
    width = Shuffle(buffer, 0, open_shards, strict=False).width(pieces, shard_rows, seekable)
    assert least <= width <= min(pieces, 2 * open_shards)


def plan_steps(batches, position, world_size):
    """Each step's (lane, batch) pairs and the position after it. A lane's cursor is its count of batches."""
    given = [int(cursor or 0) for cursor in position.cursors] or [0] * len(batches)
    live, sequencer = set(range(len(batches))), Sequencer(len(batches), position.next_lane)
    while True:
        while sequencer.batches < world_size and not sequencer.ended:
            rows = {lane: int(given[lane] < batches[lane]) for lane in live}
            for lane, count in rows.items():
                given[lane] += count
            sequencer.add_round([LaneBatch(lane, count, str(given[lane])) for lane, count in rows.items()])
            live = {lane for lane in live if rows[lane]}
        if not sequencer.batches:
            return
        made = sequencer.pop(world_size)
        position = position.after(made, len(batches))
        yield [(batch.lane, int(batch.cursor)) for batch in made if batch.rows], position


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9), st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6))))
def test_the_sequence_survives_any_cuts_and_world_sizes(batches, legs):
    turns = zip_longest(*([(lane, n + 1) for n in range(count)] for lane, count in enumerate(batches)))
    sequence, position = [], Position(layout=None)
    for world_size, count in [*legs, (2, 100)]:
        for _, (step, position) in zip(range(count), plan_steps(batches, position, world_size), strict=False):  # noqa: B007, B020
            sequence += step
    assert sequence == [batch for turn in turns for batch in turn if batch]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=9), st.integers(1, 6), st.sampled_from(["pad", "drop", "uneven"])
)
def test_ranks_keep_their_own_batches_and_take_the_counted_steps(batches, world_size, last_step):
    taken_steps = [0] * world_size
    for step, _ in plan_steps(batches, Position(layout=None), world_size):
        if last_step == "drop" and len(step) < world_size:
            continue
        lanes = [lane for lane, _ in step]
        taken = assign_batches(lanes, world_size, last_step == "pad")
        assert set(taken) - {None} == set(range(len(step)))
        if last_step != "pad":
            assert taken.count(None) == world_size - len(step)
        for rank, batch in enumerate(taken):
            taken_steps[rank] += batch is not None
            if rank in (rank_of(lane, world_size) for lane in lanes):
                assert rank_of(lanes[batch], world_size) == rank
    assert taken_steps == [count_steps(batches, world_size, rank, last_step) for rank in range(world_size)]
    assert last_step == "uneven" or len(set(taken_steps)) == 1


@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_permutation_without_memory_gives_each_value_once(size, seed):
    whole = permute(np.arange(size), size, (seed,))
    assert sorted(whole) == list(range(size))
    assert permute(np.arange(size)[::7], size, (seed,)).tolist() == whole[::7].tolist()


def test_a_permutation_spreads_neighbours_over_the_whole_range():
    values = permute(np.arange(20_000), 10**9, (0,)) / 10**9
    assert abs(np.histogram(values, 10, (0, 1))[0] - 2000).max() < 200
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.03


@given(st.lists(st.integers(1, 10**10), min_size=1, max_size=30), lane_counts)
def test_files_that_can_be_split_are_spread_evenly_by_size(sizes, lanes):
    classes = list(map(assignment.size_class, sizes))
    assigned = assignment.assign_by_size(range(len(sizes)), classes, lanes, splittable=True)
    pieces = sorted(piece for own in assigned for piece in own)
    parts = {piece.shard: piece.parts for piece in pieces}
    assert [piece[::3] for piece in pieces] == [
        Piece(shard, part=part)[::3] for shard in range(len(sizes)) for part in range(parts[shard])
    ]
    assert max(sum(sizes[piece.shard] / piece.parts for piece in own) for own in assigned) < 1.5 * sum(sizes) / lanes
