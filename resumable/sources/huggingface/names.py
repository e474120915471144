"""The objects of `datasets` as plain values, for the names of shards."""

from typing import Any

import numpy as np
import xxhash
from datasets import Dataset
from datasets.formatting import query_table

from resumable.sources import names


def plain(value: Any) -> Any:
    if type(value).__module__.startswith("datasets.") and hasattr(value, "args"):
        return value.args[0]  # a lazy listing of files, or of an archive's members
    return describe_table(value) if isinstance(value, Dataset) else value


def location(value: Any) -> str | None:
    """The path or URL in one of a builder's lists."""
    return None if isinstance(value, Dataset) else names.location(plain(value))


def describe(value: Any) -> str:
    return names.describe(value, plain)


def describe_table(dataset: Dataset) -> str:
    """By a sample of its rows: a Dataset's own fingerprint changes with the functions that made it."""
    sample = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), 5), dtype=int)).tolist()
    rows = query_table(dataset._data, sample, dataset._indices).to_pylist() if sample else []
    return f"{len(dataset)} rows, {xxhash.xxh32_hexdigest(repr(rows).encode())}"
