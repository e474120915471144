"""A faster equivalent of `default_collate` for the usual rows, which are dicts of arrays and tensors."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from resumable.support.torch_internals import NO_SHARED_MEMORY, swap_worker_info


class Uncollated(list[Any]):
    """A row's list of values that the default collation leaves as a list."""


def collate(rows: list[Any]) -> Any:
    first = rows[0]
    kind = type(first)
    if kind is dict:
        return {name: collate([row[name] for row in rows]) for name in first}
    if kind is tuple and _alike(rows) and len(set(map(len, rows))) == 1:
        return [collate(list(column)) for column in zip(*rows, strict=True)]
    if kind is float and _alike(rows):
        return torch.from_numpy(np.array(rows, np.float64))
    if kind is Uncollated:
        return [list(row) for row in rows]
    if kind is int and _alike(rows):
        return torch.from_numpy(np.array(rows, np.int64))
    if kind is torch.Tensor and first.layout == torch.strided and first.nbytes * len(rows) < 1 << 20:
        return torch.stack(rows)  # in a worker, `default_collate` would map shared memory for each
    if kind is np.ndarray and first.dtype.kind in "biuf" and len({(row.dtype, row.shape) for row in _alike(rows)}) == 1:
        return torch.from_numpy(np.array(rows))
    return default_collate(rows)


class UnlikeBatchesError(Exception):
    """The batches cannot be joined, so their rows must be collated together."""


def join_batches(batches: list[Any], order: np.ndarray) -> Any:
    """Join several collated batches into one. `order` has each output row's index among the input rows."""
    is_in_order = bool((order[1:] > order[:-1]).all())
    return _joined(batches, None if is_in_order else order)


def _joined(batches: list[Any], order: np.ndarray | None) -> Any:
    first = batches[0]
    if not _alike(batches):
        raise UnlikeBatchesError
    if type(first) is dict and all(batch.keys() == first.keys() for batch in batches):
        return {name: _joined([batch[name] for batch in batches], order) for name in first}
    if type(first) is torch.Tensor and len({(batch.dtype, batch.shape[1:]) for batch in batches}) == 1:
        joined = torch.cat(batches)
        return joined if order is None else joined.index_select(0, torch.from_numpy(order))
    if type(first) not in (list, tuple) or not all(batches):
        raise UnlikeBatchesError
    if all(isinstance(batch[0], str | bytes) for batch in batches):
        texts = [text for batch in batches for text in batch]
        return type(first)(texts if order is None else map(texts.__getitem__, order.tolist()))
    if len(set(map(len, batches))) > 1:
        raise UnlikeBatchesError
    return type(first)(_joined(list(column), order) for column in zip(*batches, strict=True))


def advice(rows: list[Any]) -> str:
    """Explain why `collate` refused these rows, and how to fix that."""
    worker = swap_worker_info(None)  # outside a worker, `default_collate` uses no shared memory
    try:
        collate(rows)
    except Exception:
        return _column_advice(rows)
    finally:
        swap_worker_info(worker)
    return NO_SHARED_MEMORY


def _column_advice(rows: list[Any]) -> str:
    names = list(rows[0]) if all(type(row) is dict for row in rows) else []
    for name in names:
        values = [row.get(name) for row in rows]
        try:
            collate(values)
        except Exception:
            if any(value is None for value in values):
                return f"Column {name!r} has empty values. Fill them in a map, remove the column, or pass a collate_fn."
            return (
                f"Column {name!r} has values of a kind, or of unequal lengths, that cannot be stacked. Convert or pad "
                "them in a map, remove the column, or pass a collate_fn."
            )
    return "Yield rows that default_collate can stack, or pass a collate_fn."


def _alike(rows: list[Any]) -> list[Any]:
    return rows if len(set(map(type, rows))) == 1 else []
