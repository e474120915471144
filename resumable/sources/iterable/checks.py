"""Checks of the user's `IterableDataset`: that its lanes yield different rows, and that a replay yields the same."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from resumable.errors import OtherRowsError, UnsupportedSourceError
from resumable.state.fields import fields_of, hashes_of
from resumable.state.fingerprints import bytes_digest
from resumable.streams.context import Context
from resumable.streams.rows.generated_rows import example_in
from resumable.streams.rows.sampling import WAY_THROUGH, log_edited_fields
from resumable.support import diagnostics

CHECKED_ROWS = 3
MOST_FIRST_ROWS = 32


class LastRows(NamedTuple):
    """The rows just before a position."""

    count: int  # type: ignore[assignment]
    fields: tuple[int, ...]  # a digest of each field's values
    example: str


def last_rows(rows: Sequence[Any], count: int = CHECKED_ROWS) -> LastRows:
    rows = rows[-count:]
    by_field = zip(*map(hashes_of, rows), strict=False)
    return LastRows(len(rows), tuple(hash(values) & 0xFFFFF for values in by_field), example_in(rows[-1]))


def require_same_rows(saved: LastRows | None, rows: list[Any], is_complete: bool, name: str, context: Context) -> None:
    """Raise unless a field that tells the replayed `rows` apart has the saved values in the last of them."""
    if not is_complete:
        evidence = "it ends before that position"
    elif not saved or not rows or (found := last_rows(rows, saved.count)).fields == saved.fields:
        return
    else:
        by_field = zip(*map(hashes_of, rows), strict=False)
        telling = [place for place, values in enumerate(by_field) if len(set(values)) > 1 or len(rows) == 1]
        if not telling or any(found.fields[place] in saved.fields for place in telling):
            names = zip(fields_of(rows[-1]), found.fields, strict=False)
            return log_edited_fields(name, (str(field) for field, digest in names if digest not in saved.fields))
        evidence = f"no field agrees, and its last row has {saved.example} in the state and {found.example} here"
    cause = f"{name} yields other rows up to the saved position of lane {context.lane} than before: {evidence}."
    if context.verifies:
        raise OtherRowsError(
            f"{cause} A resume would lose some rows and repeat others.",
            "Seed its own RNGs from the epoch, or save them with state_dict and load_state_dict. Or wrap it in a "
            f'ResumableDataset with on_change="restart", which restarts the epoch. {WAY_THROUGH}',
        )
    return diagnostics.warn(f"{cause} The resume continues by counting rows.")


def digest_if_distinct(rows: Sequence[Any]) -> int:
    """Return a digest of all the values in these rows, or 0 if most of the rows are equal."""
    digests = [_exact_digest(row) for row in rows[:MOST_FIRST_ROWS]]
    return bytes_digest(np.array(digests)) if 2 * len(set(digests)) > len(digests) else 0


def _exact_digest(value: Any) -> int:
    """Return a digest of every value, unlike `hashes_of`. An opaque object gets a digest that equals no other."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return bytes_digest(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bytes_digest(repr([item if type(item) is int else _exact_digest(item) for item in value]).encode())
    if isinstance(value, np.ndarray) or (hasattr(value, "getpixel") and not getattr(value, "fp", None)):
        return bytes_digest(value.tobytes())
    if isinstance(value, str | bytes | int | float | np.generic | None):
        return bytes_digest(ascii(value).encode())
    fields = list(fields_of(value).values())
    return bytes_digest(os.urandom(8)) if len(fields) == 1 and fields[0] is value else _exact_digest(fields)


def require_different_rows(first_rows: Mapping[int, Sequence[int]], ranks: int) -> None:
    """Raise if two lanes began with the same rows. `first_rows` has each lane's digest for each of its classes."""
    lane_of: dict[tuple[int, int], int] = {}
    for lane, digests in sorted(first_rows.items()):
        for place, digest in enumerate(digests):
            if digest and (other := lane_of.setdefault((place, digest), lane)) != lane:
                readers = "workers" if lane % ranks == other % ranks else "ranks"
                raise UnsupportedSourceError(
                    f"Lanes {other} and {lane} yield the same first rows, so the IterableDataset does not divide its "
                    f"data among the {readers}, and each row would be trained on several times. Say what it does "
                    'divide, as in ResumableDataset(dataset, sharded_by="none"), or "ranks" or "workers": the rest is '
                    "then divided for you. If the ranks share a model, pass the data-parallel ranks as group=."
                )
