"""Verifying a resume: the rebuilt rows must be the rows that were buffered when the state was saved."""

import json
from dataclasses import dataclass

import numpy as np

from resumable.errors import DataChangedError, OptionError, OtherRowsError
from resumable.order.rng import entropy
from resumable.state.fingerprints import bytes_digest
from resumable.streams.context import Context
from resumable.streams.rows.generated_rows import digests_of, require_same_fields
from resumable.streams.rows.origins import DIGEST, FIELDS, ROW, SHARD
from resumable.streams.rows.verdicts import Verdicts, packed_if_few
from resumable.support import diagnostics
from resumable.support.records import Record

MOST_NAMED_SHARDS = 12
_ID_BYTES = 3


FirstChunks = dict[int, tuple[int, int]]  # by a hash of the piece: its first chunk's digest, and its shard


@dataclass
class Check(Record, tag="check", writes_tag=False):
    """Digests of the rows in a window, block or pool. The rebuilt rows must match them."""

    raw: int  # digest of the chunks that the rows were read from
    kept: int  # digest of the rows' origins
    shards: bytes = b""  # digests of the first chunk of some shards, to name one that differs
    verdicts: bytes = b""  # see `rows.verdicts`; empty if no filter lies beneath, or if it dropped too many
    fields: tuple[int, ...] = ()  # digest of each field, for rows from a generator


def found_other_rows(context: Context) -> None:
    """Report that the user's functions kept different rows than before. It only warns under `verify=False`."""
    if context.verifies:
        raise OtherRowsError
    diagnostics.warn(
        "A filter, a batched map or a generator yields other rows at the saved position than when the state was "
        "saved. The rows are not verified, so the resume continues by counting them. Up to one buffer of them in each "
        "lane may be repeated or lost, once."
    )


def found_other_data(shards: list[int], context: Context) -> None:
    """Raise because the raw data of these shards has changed."""
    names = context.services.names
    if context.verifies or not names.without_files.issuperset(shards):
        raise DataChangedError(" or ".join(map(names.describe_shard, shards[:MOST_NAMED_SHARDS])))
    found_other_rows(context)


def refuse_doubtful(message: str, context: Context) -> None:
    """Raise for rows that a stage would get wrong. It only warns if the run's rules keep such batches."""
    if context.rules.refuses_doubtful_rows:
        raise OptionError(message)
    diagnostics.warn(message)


def short_hash(*values: object) -> int:
    return entropy((json.dumps(values, default=int),)) % (1 << 8 * _ID_BYTES)


def packed_digests(digests: dict[int, int]) -> bytes:
    return b"".join(
        (key << 16 | digests[key] & 0xFFFF).to_bytes(_ID_BYTES + 2) for key in sorted(digests)[:MOST_NAMED_SHARDS]
    )


def differs(packed: bytes, key: int, digest: int) -> bool:
    """Whether the packed digests contain a different digest under this key."""
    entries = (packed[start : start + _ID_BYTES + 2] for start in range(0, len(packed), _ID_BYTES + 2))
    return any(int.from_bytes(entry[:-2]) == key and int.from_bytes(entry[-2:]) != digest & 0xFFFF for entry in entries)


def contains(packed: bytes, key: int) -> bool:
    return differs(packed, key, 0) or differs(packed, key, 1)


def check_of(
    origins: np.ndarray, first_chunks: FirstChunks, shape: object = None, verdicts: Verdicts | None = None
) -> Check:
    """Compute the check of these rows. `shape` is other data that must not change, such as the rows' lengths."""
    digests = origins[:, DIGEST]
    kept = np.concatenate([origins[:, ROW], digests >> 32, np.asarray(() if shape is None else shape, np.int64)])
    named = packed_digests({piece: digest for piece, (digest, _) in first_chunks.items()})
    raw = bytes_digest(digests.astype(np.uint32))
    return Check(raw, bytes_digest(kept), named, packed_if_few(verdicts or {}), digests_of(origins[:, FIELDS]))


def verify(saved: Check | None, found: Check, origins: np.ndarray, first_chunks: FirstChunks, context: Context) -> None:
    """Raise if the raw data has changed, or if different rows of it were kept."""
    if saved is None:
        return
    for piece, (digest, shard) in first_chunks.items():
        if differs(saved.shards, piece, digest):
            found_other_data([shard], context)
    if saved.kept != found.kept:
        found_other_rows(context)
    elif saved.raw != found.raw:
        found_other_data(np.unique(origins[:, SHARD]).tolist(), context)
    else:
        require_same_fields(saved.fields, found.fields, context)
