"""How far a worker may run ahead of the loop. Nothing here affects the order.

It is far enough to hide a window's turn or a slow block, but it grows only as batches are taken, so that a look
at one batch costs little.
"""

from collections import deque

LEAST_ROUNDS = 2
MOST_ROUNDS = 2048
BYTES_A_WORKER = 32 << 20
REPLIES_A_QUEUE = 8
GROWTH = 8
SECONDS_IN_HAND = 0.5
MOST_DEEPENING = 4
LARGE_ROUND_BYTES = 1 << 20


def allowance(room: int, taken: int) -> int:
    """The rounds that may wait for a loop that has had so many."""
    return min(room, LEAST_ROUNDS + GROWTH * taken)


class Room:
    """The rounds that a full queue holds. It goes by several replies, so that one with a snapshot does not empty it."""

    def __init__(self) -> None:
        self.rounds = LEAST_ROUNDS
        self._replies: deque[tuple[int, int]] = deque(maxlen=REPLIES_A_QUEUE)

    @property
    def rounds_a_reply(self) -> int:
        return max(1, self.rounds // REPLIES_A_QUEUE)

    def deepened(self, rounds_a_second: float) -> int:
        """The rounds for a loop of this speed. A very fast one needs more, to outlast a busy moment of the machine.

        Large rounds get no more, as each may hold a file descriptor and shared memory while it waits.
        """
        if self.rounds <= BYTES_A_WORKER // LARGE_ROUND_BYTES:
            return self.rounds
        return max(self.rounds, min(MOST_DEEPENING * self.rounds, int(rounds_a_second * SECONDS_IN_HAND)))

    def note_reply(self, rounds: int, size: int) -> None:
        self._replies.append((rounds, size))
        rounds, size = map(sum, zip(*self._replies, strict=True))
        self.rounds = max(LEAST_ROUNDS, min(MOST_ROUNDS, rounds * BYTES_A_WORKER // size))
