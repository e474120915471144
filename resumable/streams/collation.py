"""What `default_collate` gives, faster for the usual rows: dicts of arrays and tensors."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate


def collate(rows: list[Any]) -> Any:
    first = rows[0]
    kind = type(first)
    if kind is dict:
        return {name: collate([row[name] for row in rows]) for name in first}
    if kind in (np.ndarray, torch.Tensor) and len({(row.dtype, row.shape) for row in _alike(rows)}) == 1:
        if kind is torch.Tensor and first.layout == torch.strided and first.nbytes * len(rows) < 1 << 20:
            return torch.stack(rows)  # in a worker, `default_collate` would map shared memory for each
        if kind is np.ndarray and first.dtype.kind in "biuf":
            return torch.from_numpy(np.array(rows))
    return default_collate(rows)


def _alike(rows: list[Any]) -> list[Any]:
    return rows if len(set(map(type, rows))) == 1 else []
