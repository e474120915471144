"""Joining and splitting unread pieces, so that each of the lanes that are to read them gets some."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from resumable.order.assignment import Piece, Split, cut, is_empty, parts_for
from resumable.streams.context import Context
from resumable.streams.shards.shard_list import ShardList


def prepared(shards: ShardList, context: Context, pieces: Iterable[Piece], lanes: int) -> list[Piece]:
    """Regroup the unread pieces for this number of lanes. Pieces of absent files come last, unchanged."""
    pieces = (piece for piece in pieces if not is_empty(piece))
    pieces = sorted(pieces, key=lambda piece: (piece.shard, piece.first_byte, piece.start, piece.part))
    if shards.counted:
        return _joined_ranges(pieces)
    pieces = _joined_parts(pieces)
    present = set(shards.present)
    live = [piece for piece in pieces if piece.shard in present]
    split: list[Piece] = []
    for place, piece in enumerate(live):
        wanted = parts_for(place, len(live), lanes, seekable=True)
        needed = parts_for(place, len(live), lanes, seekable=False)
        split += _split_piece(shards, context, piece, wanted, needed)
    return [*split, *(piece for piece in pieces if piece.shard not in present)]


def _joined_ranges(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for shard, start, stop, *_ in pieces:
        if joined and joined[-1].shard == shard and joined[-1].stop == start:
            start = joined.pop().start
        joined.append(Piece(shard, start, stop))
    return joined


def _joined_parts(pieces: list[Piece]) -> list[Piece]:
    """Join the parts of a shard again if no lane has begun any of them."""
    unread = [
        piece for piece in pieces if piece == Piece(piece.shard, 0, None, *piece[3:7], least_parts=piece.least_parts)
    ]
    whole = {
        shard
        for (shard, parts), count in Counter((piece.shard, piece.parts) for piece in unread).items()
        if count == parts
    }
    return list(dict.fromkeys(Piece(piece.shard) if piece.shard in whole else piece for piece in pieces))


def _split_piece(shards: ShardList, context: Context, piece: Piece, wanted: int, needed: int) -> list[Piece]:
    """Split a piece into `wanted` parts if that is free. Each stride reads the whole shard, so strides use `needed`."""
    by_bytes = shards.splits_by_bytes(context)
    parts = wanted if shards.seekable or by_bytes else needed
    multiple = shards.multiple(context, not shards.seekable)
    if parts == 1 or piece.turn:
        return [piece]
    if piece == Piece(piece.shard):
        split: Split = "rows" if shards.seekable else "bytes" if by_bytes else "strides"
        parts = needed if by_bytes and multiple > 1 else parts  # a small file would fall back to strides
        return [Piece(piece.shard, 0, None, part, parts, split, multiple) for part in range(parts)]
    retrier = context.services.retrier
    with shards.entries[piece.shard].shard.opened(retrier) as shard:
        piece = shard.resolve(piece)
        if shards.seekable:
            rows = (shard.count() if piece.stop is None else piece.stop) - piece.start
            bounds = pairwise(piece.start + cut(max(0, rows), part, parts, multiple) for part in range(parts + 1))
            return [Piece(piece.shard, start, stop) for start, stop in bounds if start < stop]
        if by_bytes and (ranges := shard.split_bytes(piece, parts)):
            return ranges
    multiple = piece.multiple if piece.parts > 1 else multiple
    return [
        piece._replace(
            part=piece.part + part * piece.parts, parts=piece.parts * needed, split="strides", multiple=multiple
        )
        for part in range(needed)
    ]
