"""Which source of a mixture yields the next row, so that the shares apply over all lanes together.

The sources are the leaves of a balanced binary tree. Each fork decides between its two sides by what one of them is
owed. A side goes next once it is owed more than the lane's *phase* times the cost of its next row. The lanes' phases
are spread evenly over [0, 1), so a rare and costly source is opened by one lane after another, and not by all at once.

All of this is part of the state format.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

from resumable.order.rng import Key, entropy, permutation

# The phases at one depth of the tree step through the lanes by this share of their number. Numbers that are far from
# any simple fraction keep the phases of different depths unrelated.
_STRIDES = (0.0, 0.618034, 0.414214, 0.267949, 0.162278, 0.302776, 0.123106, 0.358899, 0.204168, 0.385165, 0.432236)


@lru_cache(256)
def _stride(depth: int, lanes: int) -> int:
    """Return a stride that is coprime with `lanes`, so that stepping by it visits every lane once."""
    stride = max(1, round(_STRIDES[depth % len(_STRIDES)] * lanes))
    while math.gcd(stride, lanes) > 1:
        stride += 1
    return stride


class ShareTree:
    """Chooses the next source in one lane. Node 1 is the root, and the children of node `n` are `2n` and `2n + 1`."""

    def __init__(self, sources: int, lane: int, lanes: int, key: Key, offset_in_step: float = 0.5) -> None:
        self._first_leaf = size = 1 << (sources - 1).bit_length()
        shifts = permutation(size, key).tolist()
        offset = entropy(key) % lanes
        places = (
            (lane * _stride(node.bit_length() - 1, lanes) + shifts[node] + offset) % lanes for node in range(size)
        )
        self._phases = [(place + offset_in_step) / lanes for place in places]
        self._weights: list[float] = []
        self._given: list[float] = []
        self._left_shares = [0.0] * size
        self._offsets = [0.0] * size
        self._costs: list[float] = [1.0] * (2 * size)  # of the row that each node would yield next
        self._sources = [*[0] * size, *range(size)]  # the source of that row

    def start(self, weights: Sequence[float], dues: Sequence[float], given: Sequence[float]) -> None:
        """Continue with these weights. `given` is what each source has yielded, and `dues` is what it should have."""
        self._weights = self._sums(weights, weights)
        self._given = self._sums(given, weights)
        due = self._sums(dues, weights)
        for node in reversed(range(1, self._first_leaf)):
            share = self._weights[2 * node] / self._weights[node] if self._weights[node] else 0.0
            self._left_shares[node] = share
            self._offsets[node] = due[2 * node] - share * due[node]
            self._decide(node)

    @property
    def next_source(self) -> int:
        return self._sources[1]

    def update(self, source: int, given: float, next_cost: float) -> None:
        """Record that a source has yielded `given` more, and that its next row costs `next_cost`."""
        node = self._first_leaf + source
        self._costs[node] = next_cost
        self._given[node] += given
        while node := node // 2:
            self._given[node] += given
            self._decide(node)

    def _sums(self, values: Sequence[float], weights: Sequence[float]) -> list[float]:
        """Return, for every node, the sum over the sources beneath it that have any weight."""
        size = self._first_leaf
        sums = [*[0] * size, *(value if weight else 0 for value, weight in zip(values, weights, strict=True))]
        sums += [0] * (2 * size - len(sums))
        for node in reversed(range(1, size)):
            sums[node] = sums[2 * node] + sums[2 * node + 1]
        return sums

    def _decide(self, node: int) -> None:
        left = 2 * node
        right = 2 * node + 1
        left_cost = self._costs[left]
        right_cost = self._costs[right]
        if not self._weights[left] or not self._weights[right]:
            goes_left = not self._weights[right]
        elif not left_cost or not right_cost:  # a row that costs nothing need not wait
            goes_left = not left_cost
        else:
            share = self._left_shares[node]
            given = self._given[node]
            phase = self._phases[node]
            owed = share * given - self._given[left] + self._offsets[node]
            # The costlier row decides. Counting what is owed at the end of its slot makes lanes start such rows in
            # waves, of which each is the right share of the lanes.
            if left_cost >= right_cost:
                margin = owed + share * (left_cost - given % left_cost) - phase * left_cost
            else:
                margin = owed - (1 - share) * (right_cost - given % right_cost) + (1 - phase) * right_cost
            goes_left = margin > 0 or (margin == 0 and share >= 0.5)
        side = left if goes_left else right
        self._costs[node] = self._costs[side]
        self._sources[node] = self._sources[side]
