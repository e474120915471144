"""A resume checks itself: the rows that it rebuilds must be those that the state was saved over."""

import json

import numpy as np

from resumable import diagnostics
from resumable.errors import StateMismatchError
from resumable.order.rng import entropy
from resumable.state.cursors import Check
from resumable.state.fingerprints import bytes_digest
from resumable.streams.origins import DIGEST, ROW, SHARD, ShardNames

MOST_NAMED_SHARDS = 12
_ID_BYTES = 3

FirstChunks = dict[int, tuple[int, int]]  # by a hash of the piece: its first chunk's digest, and its shard


def other_data(where: str) -> StateMismatchError:
    return StateMismatchError(
        f"The source differs: {where} holds other data than when the state was saved. Restore it, or pass "
        'on_change="restart" to start the data afresh.'
    )


def warn_of_other_rows() -> None:
    diagnostics.warn(
        "A filter, a batched map or a generator gives other rows at the saved position than when the state was "
        "saved. The resume goes on by counting rows, so up to one buffer of them in each lane is repeated or lost, "
        'once. If that function is random on purpose, snapshot="rows" saves the buffer itself.'
    )


def short_hash(*values: object) -> int:
    return entropy((json.dumps(values, default=int),)) % (1 << 8 * _ID_BYTES)


def packed_digests(digests: dict[int, int]) -> bytes:
    return b"".join(
        (key << 16 | digests[key] & 0xFFFF).to_bytes(_ID_BYTES + 2) for key in sorted(digests)[:MOST_NAMED_SHARDS]
    )


def differs(packed: bytes, key: int, digest: int) -> bool:
    """Whether the packed digests hold another one under this key."""
    entries = (packed[start : start + _ID_BYTES + 2] for start in range(0, len(packed), _ID_BYTES + 2))
    return any(int.from_bytes(each[:-2]) == key and int.from_bytes(each[-2:]) != digest & 0xFFFF for each in entries)


def holds(packed: bytes, key: int) -> bool:
    return differs(packed, key, 0) or differs(packed, key, 1)


def check_of(origins: np.ndarray, first_chunks: FirstChunks, shape: object = None) -> Check:
    """`shape` is whatever else must be the same for a count of rows to mean the same."""
    digests = origins[:, DIGEST]
    kept = np.concatenate([origins[:, ROW], digests >> 32, np.asarray(() if shape is None else shape, np.int64)])
    named = packed_digests({key: digest for key, (digest, _) in first_chunks.items()})
    return Check(bytes_digest(digests.astype(np.uint32)), bytes_digest(kept), named)


def verify(
    saved: Check | None, found: Check, origins: np.ndarray, first_chunks: FirstChunks, names: ShardNames
) -> None:
    if saved is None:
        return
    for key, (digest, shard) in first_chunks.items():
        if differs(saved.shards, key, digest):
            raise other_data(names.describe_shard(shard))
    if saved.kept != found.kept:
        warn_of_other_rows()
    elif saved.raw != found.raw:
        shards = np.unique(origins[:, SHARD]).tolist()
        raise other_data(" or ".join(map(names.describe_shard, shards[:MOST_NAMED_SHARDS])))
