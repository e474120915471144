"""Nested batches reduced to digests, so that a long run can be compared without being kept."""

import pickle
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import xxhash


class Leaf(NamedTuple):
    digest: bytes
    sketch: str


class Summary(NamedTuple):
    leaves: dict[str, Leaf]  # by their path in the batch
    rows: list[bytes]


def summarise(batch: Any) -> Summary:
    leaves = {path: Leaf(_digest(value), _sketch(value)) for path, value in _leaves(batch, "batch")}
    return Summary(leaves, _row_digests(batch))


def row_digest(row: Any) -> Leaf:
    return Leaf(_digest(row), _sketch(row))


def first_difference(expected: Summary | None, found: Summary | None) -> str | None:
    if not expected or not found:
        return "it is missing" if expected else "the epoch should have ended"
    for path in {**expected.leaves, **found.leaves}:
        wanted, got = (summary.leaves.get(path, Leaf(b"", "nothing")) for summary in (expected, found))
        if wanted.digest != got.digest:
            return f"field {path} is {got.sketch}, and should be {wanted.sketch}"
    return None


def _members(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return list(enumerate(value.reshape(-1)))
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, pa.Table):
        return list(value.to_pydict().items())
    if type(value).__eq__ is object.__eq__ and hasattr(value, "__dict__"):  # such as a batch class  # type: ignore[comparison-overlap]
        return list(vars(value).items())
    return None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    members = _members(value)
    if not members or (isinstance(value, list | tuple) and all(map(_is_scalar, value))):
        yield path, value
        return
    yield f"type({path})", type(value).__name__
    for key, member in members:
        yield from _leaves(member, f"{path}[{key!r}]")


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (str, bytes, int, float, bool)


def _digest(value: Any) -> bytes:
    kind: object
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().reshape(-1).clone(memory_format=torch.contiguous_format)
        kind = (value.dtype, value.shape)
        data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    elif (members := _members(value)) is not None:
        kind = [key for key, _ in members]
        data = b"".join(_digest(member) for _, member in members)
    elif hasattr(value, "__array_interface__"):  # arrays, their scalars, and PIL images
        array = np.asarray(value)
        kind = (array.dtype, array.shape, getattr(value, "mode", None))
        data = array.tobytes()
    else:
        kind = None
        data = repr(value).encode("utf-8", "backslashreplace") if _is_scalar(value) else pickle.dumps(value)
    return xxhash.xxh3_64_digest(f"{type(value).__name__} {kind}".encode() + data)


def _sketch(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype} {list(value.shape)} {reprlib.repr(value.reshape(-1)[:7].tolist())}"
    if hasattr(value, "__array_interface__") and hasattr(value, "mode"):
        return f"an image of {_sketch(np.asarray(value))}"
    return reprlib.repr(value)


def _row_digests(batch: Any) -> list[bytes]:
    """Return a digest for each row, if the batch is a list of rows or has equal columns.

    Otherwise return one digest.
    """
    if isinstance(batch, list) and batch and all(isinstance(row, Mapping) for row in batch):
        return [_digest(row) for row in batch]
    columns = [value for path, value in _leaves(batch, "") if not path.startswith("type(")]
    sizes = {
        len(column) if isinstance(column, list | tuple) or getattr(column, "ndim", None) else None for column in columns
    }
    if len(sizes) != 1 or None in sizes:
        return [_digest(batch)]
    plain = [column.tolist() if getattr(column, "ndim", 0) == 1 else column for column in columns]
    return [_digest(row) for row in zip(*plain, strict=True)]
