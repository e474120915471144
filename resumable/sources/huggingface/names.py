"""The objects of `datasets` as plain values, for the names of shards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset
from datasets.formatting import query_table

from resumable.sources import names
from resumable.state.fingerprints import bytes_digest
from resumable.state.samples import MOST_ROWS_LISTED, Reading, Sample, sample_of, spread


def plain(value: Any) -> Any:
    if type(value).__module__.startswith("datasets.") and hasattr(value, "args"):
        return value.args[0]  # a lazy listing of files, or of an archive's members
    return describe_table(value) if isinstance(value, Dataset) else value


def location(value: Any) -> str | None:
    """Return the path or URL in one of a builder's lists."""
    return None if isinstance(value, Dataset) else names.location(plain(value))


def describe(value: Any) -> str:
    return names.describe(value, plain)


def describe_table(dataset: Dataset) -> str:
    """Describe a Dataset by a sample of its rows. Its own fingerprint changes with the functions that made it."""
    sample = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), 5), dtype=int)).tolist()
    rows = query_table(dataset._data, sample, dataset._indices).to_pylist() if sample else []
    return f"{len(dataset)} rows, {xxhash.xxh32_hexdigest(repr(rows).encode())}"


def sample_of_tables(tables: Sequence[Dataset]) -> Sample:
    """Sample stored rows from all over these consecutive tables, without running the user's transforms."""
    bounds = np.cumsum([0, *map(len, tables)])
    rows = spread(int(bounds[-1]), MOST_ROWS_LISTED)
    owners = np.searchsorted(bounds, rows, side="right") - 1
    reading = Reading()
    for owner in np.unique(owners).tolist():
        table = tables[owner]
        for row in query_table(
            table._data, (rows[owners == owner] - bounds[owner]).tolist(), table._indices
        ).to_pylist():
            reading.add(row)
    return sample_of(reading)._replace(counts=(bytes_digest(bounds),))
