"""Names for shards. They make up the fingerprint, so they must survive a moved folder."""

import os
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset
from datasets.formatting import query_table

LONGEST_NAME = 120


def location(value: Any) -> str | None:
    """The path or URL in one of a builder's lists."""
    if type(value).__module__.startswith("datasets.") and hasattr(value, "args"):
        value = value.args[0]  # a lazy listing of files, or of an archive's members
    return os.fspath(value).rpartition("::")[2] if isinstance(value, str | os.PathLike) else None


def relative(locations: list[str]) -> list[str]:
    """Without the folder that all share, and without the query, which in a signed URL changes."""
    paths = [path.partition("?")[0] if "://" in path else path for path in locations]
    folder = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (commonpath mangles URLs)
    return [path[folder:] for path in paths]


def describe(value: Any) -> str:
    """A value in a generator's arguments, in words that are the same in every process."""
    if path := location(value):
        text = os.path.basename(path.rstrip("/"))
    elif value is None or isinstance(value, str | int | float | range | np.generic):
        text = str(value)
    elif isinstance(value, list | tuple):
        text = f"[{', '.join(map(describe, value))}]"
    elif isinstance(value, dict):
        text = describe(sorted((str(key), describe(each)) for key, each in value.items()))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        text = f"array {xxhash.xxh32_hexdigest(value.tobytes())}"
    elif isinstance(value, Dataset):
        text = describe_table(value)
    else:
        text = type(value).__name__
    return text if len(text) <= LONGEST_NAME else f"{text[:40]}... {xxhash.xxh32_hexdigest(text.encode())}"


def describe_table(dataset: Dataset) -> str:
    """By a sample of its rows: a Dataset's own fingerprint changes with the functions that made it."""
    sample = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), 5), dtype=int)).tolist()
    rows = query_table(dataset._data, sample, dataset._indices).to_pylist() if sample else []
    return f"{len(dataset)} rows, {xxhash.xxh32_hexdigest(repr(rows).encode())}"
