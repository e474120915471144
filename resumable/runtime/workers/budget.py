"""How far a worker may run ahead of the loop. Nothing here affects the order."""

from collections import deque

BYTES_A_PREFETCH = 16 << 20  # a worker's queue may store this much for each unit of `prefetch_factor`
LEAST_ROUND_BYTES = 16 << 10  # what a tiny batch costs as Python objects
REPLIES_A_QUEUE = 8
LEAST_ROUNDS = 2


def allowed(rounds: int, taken: int) -> int:
    """Return how many rounds may be queued after the loop has taken `taken`.

    The number grows, so that looking at one batch stays cheap.
    """
    return min(rounds, LEAST_ROUNDS + REPLIES_A_QUEUE * taken)


class PrefetchBudget:
    """Computes how many rounds fit into a worker's queue.

    It averages over several replies, so that one large reply with saved rows does not shrink the queue.
    """

    def __init__(self, prefetch_factor: int) -> None:
        self._bytes = BYTES_A_PREFETCH * prefetch_factor
        self._replies: deque[tuple[int, int]] = deque(maxlen=REPLIES_A_QUEUE)
        self.rounds = LEAST_ROUNDS

    @property
    def rounds_a_reply(self) -> int:
        return max(1, self.rounds // REPLIES_A_QUEUE)

    def note_reply(self, rounds: int, size: int) -> None:
        self._replies.append((rounds, size))
        rounds, size = map(sum, zip(*self._replies, strict=True))
        self.rounds = max(LEAST_ROUNDS, rounds * self._bytes // max(size, rounds * LEAST_ROUND_BYTES))
