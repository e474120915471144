"""Estimates how many rows a list of shards contains."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from resumable.estimate.expected import NoLengthError, Sampled
from resumable.order.assignment import Piece
from resumable.storage.files import listed_sizes
from resumable.streams.base import Stream, restored
from resumable.streams.context import Context
from resumable.streams.holding.blocks import through
from resumable.streams.rows.origins import EXCLUDED
from resumable.streams.rows.views import Rows
from resumable.streams.shards.chunks import bytes_in, read_piece
from resumable.streams.shards.piece import PieceStream
from resumable.streams.shards.shard import Request, Shard
from resumable.streams.shards.shard_list import ShardList

SHARDS_SAMPLED = 8
PLACES_SAMPLED = 32  # in those shards together
LEAST_BYTES_MEASURED = 4 << 20  # of each sampled file, for its rows a byte
MOST_ROWS_COUNTED = 200_000  # of the sampled shards together, where those have no size in bytes
LARGEST_SAMPLE = 256 << 20  # bytes
FOOTERS_AT_ONCE = 16


def sampled_shards(shards: ShardList) -> list[int]:
    """Return the indices of a few shards, spread over the list."""
    count = min(SHARDS_SAMPLED, len(shards.entries))
    return [(2 * place + 1) * len(shards.entries) // (2 * count) for place in range(count)]


def shard_sizes(shards: ShardList, context: Context, most_footers: float) -> tuple[list[float], bool]:
    """Return the number of raw rows in each shard, and whether those numbers are exact."""
    retrier = context.services.retrier
    if shards.counted or (shards.seekable and len(shards.entries) <= most_footers):
        with ThreadPoolExecutor(FOOTERS_AT_ONCE) as threads:
            apply = map if shards.counted else threads.map
            return list(apply(lambda entry: entry.shard.count(), shards.entries)), True
    found = {place: _measure(shards.entries[place].shard, context) for place in sampled_shards(shards)}
    rows = {place: size for place, (size, _) in found.items()}
    locations = [entry.shard.location for entry in shards.entries if entry.shard.location]
    stored = listed_sizes(locations, retrier) if len(locations) == len(shards.entries) else None
    weights = stored or [1] * len(shards.entries)
    rate = sum(rows.values()) / max(1, sum(weights[place] for place in rows))
    is_exact = len(found) == len(shards.entries) and all(is_whole for _, is_whole in found.values())
    return [rows.get(place, rate * weight) for place, weight in enumerate(weights)], is_exact


def _measure(shard: Shard, context: Context) -> tuple[float, bool]:
    """Return the number of rows in a shard, and whether it is exact."""
    if shard.seekable:
        return shard.count(), True
    chunks = read_piece(shard, Request(key=(context.seed, "estimate"), rules=context.rules), context.services.retrier)
    rows = size = 0
    with closing(chunks):
        for item in chunks:
            chunk = item[1]
            rows = chunk.row + len(chunk.data)
            size += bytes_in(item) if chunk.span else 0
            if chunk.span and size >= LEAST_BYTES_MEASURED and 0 < chunk.span[1] < 1:
                return rows / chunk.span[1], False
            if not chunk.span and rows > MOST_ROWS_COUNTED:
                raise NoLengthError(
                    f"The rows of shard {shard.name!r} cannot be estimated: it has no size in bytes, and has not ended "
                    f"after {MOST_ROWS_COUNTED:,} rows. Give the length of the run in steps."
                )
    return rows, True


def lane_rows(shards: ShardList, sizes: Sequence[float], context: Context) -> np.ndarray:
    """Return the number of raw rows in each lane's pieces, without the excluded rows."""
    rows = np.zeros(context.lanes)
    exclusions = context.services.exclusions
    for lane in range(context.lanes):
        for piece in shards.pieces_of(context._replace(lane=lane))[0]:
            entry = shards.entries[piece.shard]
            size = sizes[piece.shard]
            piece_rows = size / piece.parts
            if shards.seekable:
                piece = entry.shard.resolve(piece)
                piece_rows = (size if piece.stop is None else piece.stop) - piece.start
            skipped = 0 if entry.shard.skipped is None else np.count_nonzero(entry.shard.skipped >= 0)
            rows[lane] += (
                piece_rows * max(0, 1 - (skipped + exclusions.count(entry.number, size)) / size) if size else 0
            )
    return rows


def sample_of(shards: ShardList, sizes: Sequence[float], rows: int, context: Context) -> tuple[Rows, int]:
    """Run the stages on rows from several shards. Return the result, and the number of raw rows that were read."""
    made = []
    taken = 0
    pieces = _sampled_pieces(shards, sizes, rows)
    for piece in pieces:
        shard, stages, number = shards.entries[piece.shard]
        stream = PieceStream(shard, number, piece, (context.seed, context.epoch, "shard", piece.shard), 0)
        shares = len(pieces) if piece.parts > 1 else min(SHARDS_SAMPLED, len(shards.entries))
        raw = _bounded(stream.open(context, None), -(-rows // shares), LARGEST_SAMPLE // shares)
        taken += len(raw)
        made.append(take_all(through(stages, context, Sampled(raw.with_column(EXCLUDED, 0)).open)(None)))
    return Rows.join(made), taken


def _sampled_pieces(shards: ShardList, sizes: Sequence[float], rows: int) -> list[Piece]:
    """Choose the pieces to sample. A file may be sorted, so a seekable one is sampled at several offsets."""
    places = sampled_shards(shards)
    each_file = PLACES_SAMPLED // max(1, len(places))
    pieces = []
    for order, place in enumerate(places):
        shard, stages, _ = shards.entries[place]
        if sizes[place] * len(places) <= rows or not (shard.seekable or shard.splits_by_bytes):
            pieces.append(Piece(place))
            continue
        multiple = max((stage.batch_rows for stage in stages), default=1)
        whole = Piece(
            place, parts=each_file * len(places), split="rows" if shard.seekable else "bytes", multiple=multiple
        )
        pieces += [whole._replace(part=part) for part in range(order, whole.parts, len(places))]
    return pieces


def _bounded(stream: Stream, rows: int, most_bytes: int) -> Rows:
    taken: list[Rows] = []
    held: dict[int, int] = {}
    while rows > 0 and sum(held.values()) < most_bytes and len(more := stream.take(min(rows, 64), [])):
        taken.append(more)
        rows -= len(more)
        held |= {id(part.data): getattr(part.data, "nbytes", 0) for part in more.parts}
    return Rows.join(taken)


def take_all(stream: Stream) -> Rows:
    restored(stream)
    taken = [stream.take(1024, [])]
    while len(taken[-1]) == 1024:
        taken.append(stream.take(1024, []))
    return Rows.join(taken)
