"""Batches between processes.

torch sends each tensor through shared memory of its own, which costs more than making a small batch.
A message contains many batches in one piece of shared memory, which is used again once they are copied out.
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

from resumable.support.torch_internals import shared_bytes

_WORTH_OWN_MEMORY = 1 << 20
_SMALLEST_BUFFER = 1 << 20
_LARGEST_LOAD = 1 << 22
_LARGEST_BUFFER_KEPT = 1 << 24
_FULL = 0  # the place of a buffer's flag: the worker sets it, and the loader clears it

Label = tuple[int, int]  # a worker's process, and a buffer's place there

# Not a loader's own, as torch's pinning thread opens a message without access to the loader.
_arrived: WeakValueDictionary[Label, torch.Tensor] = WeakValueDictionary()


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).as_strided(shape, strides)


class _Pickler(pickle.Pickler):
    """Pickles a tensor as its bytes alone, even if it is a view of a larger one."""

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self.in_shared_memory: dict[int, torch.Tensor] = {}  # by the id of their PickleBuffer

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
            return NotImplemented
        if (
            value.requires_grad
            or value.is_quantized
            or value.is_nested
            or value.is_conj()
            or value.is_neg()
            or not value.numel()
        ):
            return NotImplemented
        if not value.is_contiguous():
            value = value.clone()  # it has no gaps then, and keeps a layout such as channels_last
        flat = value.as_strided((value.numel(),), (1,)).view(torch.uint8)
        buffer = pickle.PickleBuffer(flat.numpy().data)
        if len(flat) >= _WORTH_OWN_MEMORY and flat.is_shared():
            self.in_shared_memory[id(buffer)] = flat
        return _tensor, (buffer, value.dtype, tuple(value.shape), value.stride())


def to_bytes(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class BatchMessage:
    """Values sent from a worker to the loader. Small ones share one buffer, and large ones have their own.

    A buffer is sent only with its first message. Later messages find it by its label while the loader keeps it alive.
    """

    def __init__(self, label: Label, shared: torch.Tensor | None, bounds: list[int], large: list[torch.Tensor]) -> None:
        self.label = label
        self.shared = shared
        self._bounds = bounds
        self._large = large
        self.size = bounds[-1] + sum(map(len, large))
        self._contents: list[Any] | None = None

    def open(self) -> list[Any]:
        if self._contents is None:
            self.shared = _arrived[self.label] = _arrived[self.label] if self.shared is None else self.shared
            shared = self.shared.numpy().data
            large = (tensor.numpy() for tensor in self._large)
            self._contents = [pickle.loads(shared[start:stop], buffers=large) for start, stop in pairwise(self._bounds)]
            shared[_FULL] = False
        return self._contents


class MessageWriter:
    """Writes a worker's messages. It reuses its buffers, since fresh memory would cost more than reading the rows."""

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}  # those that the loader has been sent
        self._packed = 0

    def write(self, values: Iterable[Any]) -> BatchMessage:
        """Pack values into one message, until it is full.

        Each is packed as it is made, so its memory serves the next, and an error is not lost in a queue.
        """
        place = next(
            place for place in count() if place not in self._buffers or not self._buffers[place].numpy()[_FULL]
        )
        known = self._buffers.pop(place, None)
        writer = _SharedWriter(shared_bytes(_SMALLEST_BUFFER) if known is None else known)
        # Large loads cost less for each value, but the loop would wait for large buffers' fresh memory at the start.
        load = min(_LARGEST_LOAD, max(_SMALLEST_BUFFER, self._packed // 128))
        bounds = [writer.end]
        for end in map(writer.add, values):
            bounds.append(end)
            if end + (end - bounds[-2]) > load:
                break
        writer.shared[_FULL] = True
        self._packed += writer.end
        if len(writer.shared) <= _LARGEST_BUFFER_KEPT:
            self._buffers[place] = writer.shared
        return BatchMessage(
            (os.getpid(), place), None if writer.shared is known else writer.shared, bounds, writer.large
        )


class _SharedWriter:
    def __init__(self, shared: torch.Tensor) -> None:
        self.shared = shared
        self._memory = shared.numpy().data
        self.end = _FULL + 1
        self.large: list[torch.Tensor] = []
        self._shared: dict[int, torch.Tensor] = {}

    def add(self, value: Any) -> int:
        """Append a value. Returns where it ends."""
        pickler = _Pickler(self, buffer_callback=self._goes_inline)
        self._shared = pickler.in_shared_memory
        pickler.dump(value)
        return self.end

    def write(self, data: Any) -> None:
        data = pickle.PickleBuffer(data).raw()
        start = self.end
        self.end += len(data)
        if self.end > len(self._memory):
            before = self._memory
            self.shared = shared_bytes(max(self.end + _SMALLEST_BUFFER, 2 * len(self._memory)))
            self._memory = self.shared.numpy().data
            self._memory[:start] = before[:start]
        self._memory[start : self.end] = data

    def _goes_inline(self, buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if len(data) < _WORTH_OWN_MEMORY:
            return True
        if (memory := self._shared.get(id(buffer))) is None:
            memory = shared_bytes(len(data))
            memory.numpy()[:] = np.frombuffer(data, np.uint8)
        self.large.append(memory)
        return False
