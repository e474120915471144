from collections import Counter
from itertools import zip_longest

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from resumable.order import dealing
from resumable.order.chance import permutation
from resumable.order.quota import next_picks
from resumable.order.steps import Position, Sequencer, Slot, assign, count_steps, host_of
from resumable.order.windows import STRATA, Shuffle, window_order

sizes = st.lists(st.integers(0, 60), max_size=8)
lane_counts = st.integers(1, 9)


@given(sizes, lane_counts, st.integers(1, 40), st.integers(1, 12))
@settings(max_examples=400)
def test_counted_shards_are_dealt_row_for_row(sizes, lanes, pieces, grain):
    ranges = dealing.split_ranges(sizes, pieces, grain)
    ranges = [ranges[place] for place in permutation(len(ranges), ("test",))]
    hands = dealing.deal_ranges(ranges, sum(sizes), lanes, grain)
    rows = [[(shard, row) for shard, start, stop in hand for row in range(start, stop)] for hand in hands]
    assert sorted(row for hand in rows for row in hand) == [(s, r) for s, size in enumerate(sizes) for r in range(size)]
    assert all(start % grain == 0 for hand in hands for _, start, _ in hand)
    for lane, hand in enumerate(rows):
        assert abs(len(hand) - dealing.share(sum(sizes), lane, lanes)) <= 2 * (grain - 1)


@given(st.integers(1, 40), lane_counts, st.booleans())
def test_uncounted_shards_reach_every_lane(shards, lanes, seekable):
    hands = dealing.deal_portions(range(shards), lanes, seekable)
    pieces = Counter(piece for hand in hands for piece in hand)
    parts = {shard: parts for shard, _, parts in pieces}
    assert pieces == Counter((shard, part, parts[shard]) for shard in range(shards) for part in range(parts[shard]))
    assert all(hands)
    if not seekable and shards >= lanes:
        assert set(parts.values()) == {1}


@given(st.integers(0, 200), lane_counts, st.integers(1, 30))
def test_cuts_cover_a_shard(total, parts, grain):
    cuts = [dealing.cut(total, part, parts, grain) for part in range(parts + 1)]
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
    live, sequencer = set(range(len(batches))), Sequencer(len(batches), position.turn)
    while True:
        while sequencer.batches < world_size and not sequencer.ended:
            rows = {lane: int(given[lane] < batches[lane]) for lane in live}
            for lane, count in rows.items():
                given[lane] += count
            sequencer.add_round([Slot(lane, count, str(given[lane])) for lane, count in rows.items()])
            live = {lane for lane in live if rows[lane]}
        if not sequencer.batches:
            return
        slots = sequencer.pop(world_size)
        position = sequencer.advance(position, slots)
        yield [(slot.lane, int(slot.cursor)) for slot in slots if slot.rows], position


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9), st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6))))
def test_the_sequence_survives_any_cuts_and_world_sizes(batches, legs):
    turns = zip_longest(*([(lane, n + 1) for n in range(count)] for lane, count in enumerate(batches)))
    sequence, position = [], Position()
    for world_size, count in [*legs, (2, 100)]:
        for _, (step, position) in zip(range(count), plan_steps(batches, position, world_size), strict=False):  # noqa: B007, B020
            sequence += step
    assert sequence == [batch for turn in turns for batch in turn if batch]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=9), st.integers(1, 6), st.sampled_from(["pad", "drop", "uneven"])
)
def test_ranks_keep_their_own_batches_and_take_the_counted_steps(batches, world_size, last_step):
    taken_steps = [0] * world_size
    for step, _ in plan_steps(batches, Position(), world_size):
        if last_step == "drop" and len(step) < world_size:
            continue
        lanes = [lane for lane, _ in step]
        taken = assign(lanes, world_size, last_step == "pad")
        assert set(taken) - {None} == set(range(len(step)))
        if last_step != "pad":
            assert taken.count(None) == world_size - len(step)
        for rank, batch in enumerate(taken):
            taken_steps[rank] += batch is not None
            if rank in (host_of(lane, world_size) for lane in lanes):
                assert host_of(lanes[batch], world_size) == rank
    assert taken_steps == [count_steps(batches, world_size, rank, last_step) for rank in range(world_size)]
    assert last_step == "uneven" or len(set(taken_steps)) == 1
