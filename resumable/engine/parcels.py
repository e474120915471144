"""Batches between processes.

torch sends each tensor through shared memory of its own, which costs more than making a small batch.
A parcel holds many batches in one piece.
"""

import io
import pickle
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory

_ALIGNMENT = 64
_WORTH_OWN_MEMORY = 1 << 20


def pinned(batch: Any) -> Any:
    return pin_memory(batch)


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


class _Pickler(pickle.Pickler):
    """Pickles a tensor as its bytes alone, even if it is a view of a larger one."""

    def __init__(self, file: io.BytesIO, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self.shared: dict[int, torch.Tensor] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
            return NotImplemented
        if value.requires_grad or value.is_quantized or value.is_nested or value.is_conj() or not value.numel():
            return NotImplemented
        flat = value.contiguous().as_strided((value.numel(),), (1,)).view(torch.uint8)
        buffer = pickle.PickleBuffer(flat.numpy().data)
        if len(flat) >= _WORTH_OWN_MEMORY and flat.is_shared():
            self.shared[id(buffer)] = flat
        return _tensor, (buffer, value.dtype, tuple(value.shape))


def to_bytes(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class Parcel:
    """Packed at once, so that a value that cannot be pickled raises here and is not lost in a queue."""

    def __init__(self, contents: Any) -> None:
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(file, buffer_callback=buffers.append)
        pickler.dump(contents)
        self._own = {
            place: pickler.shared[id(each)] for place, each in enumerate(buffers) if id(each) in pickler.shared
        }
        views = [memoryview(b"") if place in self._own else each.raw() for place, each in enumerate(buffers)]
        views.append(file.getbuffer())
        sizes = [view.nbytes for view in views]
        starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
        self._spans = np.array([starts[:-1], sizes]).T
        storage = torch.UntypedStorage._new_shared(starts[-1], device="cpu")
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        memory = self._memory.numpy().data
        for start, view in zip(starts, views, strict=False):
            memory[start : start + view.nbytes] = view
        self.size = starts[-1] + sum(map(len, self._own.values()))
        self._contents: Any = None

    def open(self) -> Any:
        if self._contents is None:
            memory = self._memory.numpy()
            *buffers, data = (memory[start : start + size] for start, size in self._spans.tolist())
            for place, tensor in self._own.items():
                buffers[place] = tensor.numpy()
            self._contents = pickle.loads(data.data, buffers=buffers)
        return self._contents
