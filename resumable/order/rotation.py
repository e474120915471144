"""Each epoch starts a shuffled piece at another place, so that epochs which end early still reach all its rows.

The piece's *tail*, from that place on, is read first. Its *head* follows. All of this is part of the state format.
"""

from collections.abc import Sequence

from resumable.order.assignment import Piece
from resumable.order.rng import Key, entropy
from resumable.order.row_groups import group_start_before

TURN_STEPS = 1 << 16  # a starting point in rows or bytes is measured in this many parts of its piece
GOLDEN_TURN = 40503  # the golden ratio of those, which puts each epoch's place into the widest gap so far
MOST_GENERATED_ROWS_PASSED = 100_000  # a generator may have no end, and has to make the rows that it passes


def turn_in(epoch: int, key: Key) -> int:
    """Return where a seekable piece starts in this epoch, in `TURN_STEPS`. The first epoch starts at the beginning."""
    return (entropy(key) + epoch * GOLDEN_TURN) % TURN_STEPS if epoch else 0


def rotated(piece: Piece, turn: int) -> Piece:
    """Return the piece's tail, followed by its head. `turn` counts rows for strides, and `TURN_STEPS` otherwise."""
    if not turn:
        return piece
    tail = piece._replace(turn=turn)
    head = piece._replace(turn=turn, is_head=True)
    if piece.stop is not None:
        tail = half_of(tail)
        head = half_of(head)
    return tail._replace(then=head)


def half_of(piece: Piece, rows: int = 0, group_starts: Sequence[int] = ()) -> Piece:
    """Return the tail or the head of a piece whose bounds are known.

    For strides, `rows` are the shard's, counted at least as far as past `turn`.
    """
    half = piece._replace(turn=0, is_head=False)
    if piece.stop_byte is not None:
        place = piece.first_byte + (piece.stop_byte - piece.first_byte) * piece.turn // TURN_STEPS
        return half._replace(stop_byte=place) if piece.is_head else half._replace(first_byte=place)
    passed = piece.turn % max(1, rows) if piece.stop is None else (piece.stop - piece.start) * piece.turn // TURN_STEPS
    place = piece.start + passed - passed % piece.multiple
    if piece.turns_at_group:
        place = group_start_before(place, piece, group_starts)
    return half._replace(stop=place) if piece.is_head else half._replace(start=place)
