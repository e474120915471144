"""How many shards feed a window, and the order in which it yields its rows."""

from typing import NamedTuple

import numpy as np

from resumable.order.rng import Key, permutation

# Both are part of the state format. `benchmarks/defaults.py` measures the alternatives.
USUAL_OPEN_SHARDS = 10
STRATA = 32


class Shuffle(NamedTuple):
    """The settings of a shuffle. The order of these fields is hashed into states."""

    buffer: int
    seed: int
    open_shards: int
    strict: bool  # whether the user chose `open_shards`

    def width(self, pieces: int, shard_rows: int, seekable: bool) -> int:
        """Return how many of a lane's pieces to open at once: unless strict, up to twice `open_shards`.

        A window keeps no row for the next one, so shards that end within a few windows would mix too little. The extra
        shards contain about two buffers of rows in all. A few more may be added, where those would otherwise be read
        alone at the end. `shard_rows` is 0 while it is unknown.
        """
        if self.strict:
            return min(pieces, self.open_shards)
        if not seekable and pieces <= 2 * self.open_shards:  # their size would show too late to be of use
            return pieces
        extra = round(2 * self.buffer / shard_rows) if shard_rows else 0
        wanted = self.open_shards + min(self.open_shards, extra)
        even = -(-pieces // max(1, pieces // wanted))
        return even if even <= min(2 * self.open_shards, 1.5 * wanted) else wanted


def window_order(size: int, key: Key) -> np.ndarray:
    """Return a random order that takes one row from each 32nd of the window, then a second from each, and so on.

    A window is filled in runs from its shards, so each batch gets nearly the window's share of every shard.
    """
    shuffled = permutation(size, key)
    if size <= STRATA:
        return shuffled
    strata = (shuffled * STRATA // size).astype(np.uint8)
    by_stratum = np.argsort(strata, kind="stable")
    counts = np.bincount(strata)
    ranks = np.arange(size) - np.repeat(np.cumsum(counts) - counts, counts)
    return shuffled[by_stratum[np.argsort(ranks * size + permutation(size, (*key, "turns")))]]
