"""Batches between processes.

torch sends each tensor through shared memory of its own, which costs more than making a small batch.
A parcel holds many batches in one piece of shared memory, which is used again once they are copied out.
"""

import io
import pickle
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory

_WORTH_OWN_MEMORY = 1 << 20
_SMALLEST_BOX = 1 << 16
_LARGEST_BOX_KEPT = 1 << 24
_FULL = 0  # the place of a box's flag: the worker sets it, and the loader clears it


def pinned(batch: Any) -> Any:
    return pin_memory(batch)


def _shared_bytes(size: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage._new_shared(size, device="cpu"))


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


class _Pickler(pickle.Pickler):
    """Pickles a tensor as its bytes alone, even if it is a view of a larger one."""

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self.shared: dict[int, torch.Tensor] = {}  # by the id of their PickleBuffer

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
    """Values on their way to the loader: small ones in a box, and large buffers beside it."""

    def __init__(self, box: torch.Tensor, bounds: list[int], large: list[torch.Tensor]) -> None:
        self._box, self._bounds, self._large = box, bounds, large
        self.size = bounds[-1] + sum(map(len, large))
        self._contents: list[Any] | None = None

    def open(self) -> list[Any]:
        if self._contents is None:
            box, large = self._box.numpy().data, (each.numpy() for each in self._large)
            self._contents = [pickle.loads(box[start:stop], buffers=large) for start, stop in pairwise(self._bounds)]
            box[_FULL] = False
        return self._contents


class Packer:
    """A worker's boxes. Touching fresh memory would cost it more than reading the rows."""

    def __init__(self) -> None:
        self._boxes: list[torch.Tensor] = []

    def pack(self, values: Iterable[Any]) -> Parcel | None:
        """Each value is packed as it is made, so its memory serves the next and an error is not lost in a queue."""
        empty = next((place for place, box in enumerate(self._boxes) if not box.numpy()[_FULL]), None)
        writer = _BoxWriter(_shared_bytes(_SMALLEST_BOX) if empty is None else self._boxes.pop(empty))
        bounds = [writer.end, *map(writer.add, values)]
        writer.box[_FULL] = filled = len(bounds) > 1
        if len(writer.box) <= _LARGEST_BOX_KEPT:
            self._boxes.append(writer.box)
        return Parcel(writer.box, bounds, writer.large) if filled else None


class _BoxWriter:
    def __init__(self, box: torch.Tensor) -> None:
        self.box, self._memory, self.end = box, box.numpy().data, _FULL + 1
        self.large: list[torch.Tensor] = []
        self._shared: dict[int, torch.Tensor] = {}

    def add(self, value: Any) -> int:
        """Returns where the value ends."""
        pickler = _Pickler(self, buffer_callback=self._goes_in_the_box)
        self._shared = pickler.shared
        pickler.dump(value)
        return self.end

    def write(self, data: Any) -> None:
        data = pickle.PickleBuffer(data).raw()
        start, self.end = self.end, self.end + len(data)
        if self.end > len(self._memory):
            before, self.box = self._memory, _shared_bytes(max(self.end + _SMALLEST_BOX, 2 * len(self._memory)))
            self._memory = self.box.numpy().data
            self._memory[:start] = before[:start]
        self._memory[start : self.end] = data

    def _goes_in_the_box(self, buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if len(data) < _WORTH_OWN_MEMORY:
            return True
        if (own := self._shared.get(id(buffer))) is None:
            own = _shared_bytes(len(data))
            own.numpy()[:] = np.frombuffer(data, np.uint8)
        self.large.append(own)
        return False
