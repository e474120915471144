"""Saving through `torch.distributed.checkpoint`, which takes each key from any one of the ranks that offer it.

A rank that never reads, such as a middle stage of a pipeline, must offer nothing to a save. Yet a load fills only the
keys that it is offered, and both call `state_dict()` in the same way. Only the caller's stack tells them apart.
"""

import os
import traceback
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from resumable.support.torch_internals import default_store

_PACKAGE = "torch.distributed.checkpoint"


class IdleState(dict[str, Any]):
    """The state of a loader that has not been iterated in this process. It is stored as a plain mapping."""

    def __init__(self, state: dict[str, Any], name: str) -> None:
        super().__init__(state)
        self._name = name

    def items(self) -> Any:
        # If no rank has begun, one of them has to save the start.
        abstains = _is_saving() and (dist.get_rank() != 0 or default_store().check([_sign(self._name)]))
        return {}.items() if abstains else super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def note_iterating(name: str) -> None:
    """Record in the job's store that some rank iterates the loader with this name."""
    with suppress(dist.DistNetworkError):  # the store went with rank 0, which alone reads the sign
        default_store().set(_sign(name), "")


def _sign(name: str) -> str:
    return f"resumable/iterating/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def _is_saving() -> bool:
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
    return bool(modules & {f"{_PACKAGE}.state_dict_saver", f"{_PACKAGE}.staging"})
