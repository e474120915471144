"""Batches between processes.

torch sends each tensor through shared memory of its own, which costs more than making a small batch.
A parcel holds many batches in one piece of shared memory, which is used again once they are copied out.
"""

import io
import os
import pickle
from collections.abc import Iterable
from itertools import count, pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory

_WORTH_OWN_MEMORY = 1 << 20
_SMALLEST_BOX = 1 << 20
_LARGEST_LOAD = 1 << 22
_LARGEST_BOX_KEPT = 1 << 24
_FULL = 0  # the place of a box's flag: the worker sets it, and the loader clears it

Label = tuple[int, int]  # a worker's process, and a box's place there

# Not a loader's own, as torch's pinning thread opens a parcel with nothing else in hand.
_arrived: WeakValueDictionary[Label, torch.Tensor] = WeakValueDictionary()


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
    """Values on their way to the loader: small ones in a box, and large buffers beside it.

    A box comes only with its first parcel, and is then found by its label for as long as the loader holds it.
    """

    def __init__(self, label: Label, box: torch.Tensor | None, bounds: list[int], large: list[torch.Tensor]) -> None:
        self.label, self.box, self._bounds, self._large = label, box, bounds, large
        self.size = bounds[-1] + sum(map(len, large))
        self._contents: list[Any] | None = None

    def open(self) -> list[Any]:
        if self._contents is None:
            self.box = _arrived[self.label] = _arrived[self.label] if self.box is None else self.box
            box, large = self.box.numpy().data, (each.numpy() for each in self._large)
            self._contents = [pickle.loads(box[start:stop], buffers=large) for start, stop in pairwise(self._bounds)]
            box[_FULL] = False
        return self._contents


class Packer:
    """A worker's boxes. Touching fresh memory, or sending it, would cost more than reading the rows."""

    def __init__(self) -> None:
        self._boxes: dict[int, torch.Tensor] = {}  # those that the loader has been sent
        self._packed = 0

    def pack(self, values: Iterable[Any]) -> Parcel:
        """Each value is packed as it is made, so its memory serves the next and an error is not lost in a queue.

        It takes no more once another like the last would be too much.
        """
        place = next(place for place in count() if place not in self._boxes or not self._boxes[place].numpy()[_FULL])
        known = self._boxes.pop(place, None)
        writer = _BoxWriter(_shared_bytes(_SMALLEST_BOX) if known is None else known)
        # Large loads cost less for each value, but the loop would wait for large boxes' fresh memory at the start.
        load = min(_LARGEST_LOAD, max(_SMALLEST_BOX, self._packed // 128))
        bounds = [writer.end]
        for end in map(writer.add, values):
            bounds.append(end)
            if end + (end - bounds[-2]) > load:
                break
        writer.box[_FULL] = True
        self._packed += writer.end
        if len(writer.box) <= _LARGEST_BOX_KEPT:
            self._boxes[place] = writer.box
        return Parcel((os.getpid(), place), None if writer.box is known else writer.box, bounds, writer.large)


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
