"""Checking at a resume that a generator yields the saved rows, although some of their fields may have changed."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from resumable.errors import OtherRowsError
from resumable.state.fields import fields_of, hashes_of, shown
from resumable.state.fingerprints import bytes_digest
from resumable.streams.context import Context
from resumable.streams.rows.sampling import EDIT_REMEDY, WAY_THROUGH, Sampler, log_edited_fields, warn_of_accepted_edit
from resumable.support import diagnostics

MARKED_FIELDS = 7  # one byte for each, in a row's `FIELDS`
_PADDING = [0] * (MARKED_FIELDS + 1)


def marks_of(rows: Sequence[Any]) -> np.ndarray:
    """Compute the `FIELDS` column of each row's origin."""
    hashes = np.array([(hashes_of(row) + _PADDING)[: MARKED_FIELDS + 1] for row in rows], np.uint16)
    hashes[:, MARKED_FIELDS] = 0
    return (hashes ^ hashes >> 8).astype(np.uint8).view("<i8").reshape(-1)


def digests_of(marks: np.ndarray) -> tuple[int, ...]:
    """Return a short digest of each field's values, from the rows' `FIELDS` column."""
    if not marks.any():
        return ()
    by_field = marks.astype("<i8").view(np.uint8).reshape(-1, MARKED_FIELDS + 1).T
    used = np.flatnonzero(by_field.any(axis=1))[-1] + 1
    return tuple(bytes_digest(field.tobytes()) % (1 << 20) for field in by_field[:used])


def example_in(row: Any) -> str:
    """Format one field of a row, such as "id=7", for a later error message."""
    fields = fields_of(row)
    name = next((name for kind in (int, str, object) for name in fields if isinstance(fields[name], kind)), None)
    return "" if name is None else f"{name!s:.16}={shown(name, fields[name])}"


def require_same_fields(
    saved: Sequence[int],
    found: Sequence[int],
    context: Context,
    samplers: Iterable[Sampler] | None = None,
    evidence: str = "the rows in a buffer differ",
) -> None:
    """Raise unless a field that identifies rows has the saved hash. A sample is only read on a mismatch."""
    if not saved or tuple(saved) == tuple(found):
        return
    if not context.verifies:
        diagnostics.warn("A generator yields other values than when the state was saved. The resume counts its rows.")
        return
    samples = context.services.sampling.of_generators(samplers)
    telling = [
        [place for place, field in enumerate(sample.fields[: len(found)]) if field.tells_apart] for sample in samples
    ]
    if not all(telling) or any(found[place] in saved for places in telling for place in places):
        fields = (pair for sample in samples[:1] for pair in zip(sample.fields, found, strict=False))
        log_edited_fields(
            "a generator", (field.name for field, hash in fields if hash not in saved and not field.varies)
        )
    elif context.services.follows_edits:
        warn_of_accepted_edit("a generator", evidence)
    else:
        raise OtherRowsError(
            f"A generator yields other rows at the saved position than when the state was saved, and no field agrees: "
            f"{evidence}. A resume would lose some rows and repeat others.",
            f"Restore the generator and its data, and make its order fixed. {EDIT_REMEDY} {WAY_THROUGH}",
        )
