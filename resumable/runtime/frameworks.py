"""Detects frameworks that would silently read the data incorrectly.

They offer no hook to a dataset, and `resumable` patches nothing. The only evidence is therefore the call stack, which a
forked worker inherits.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, cast

from resumable.errors import ResumableError

_ACCELERATE = (
    "Use resumable.accelerate.prepare(accelerator, loader) in place of accelerator.prepare(loader), or "
    "resumable.transformers.ResumableTrainer in place of Trainer."
)


def refusal_of_callers(world_size: int) -> str | None:
    """Return an error message if Accelerate's or Lightning's own loader is on the call stack."""
    # Without this function's own frame, which would form a cycle and keep its callers' variables alive.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if any(_module(frame) == "accelerate.data_loader" for frame in frames):
        if world_size > 1:
            return (
                f"Accelerate would divide this data among the ranks, but a ResumableDataset already does. {_ACCELERATE}"
            )
        return f"Accelerate would resume by skipping batches, and on the wrong ones. {_ACCELERATE}"
    loops = [name.rpartition(".")[2] for name in map(_module, frames) if "lightning" in name and ".loops." in name]
    # A Trainer's own fetcher is reading train data. Its counters would lose batches at a resume.
    if "fetchers" in loops and "fit_loop" in loops and "evaluation_loop" not in loops:
        return (
            "This Trainer would not resume the data exactly. Add ResumableDataModuleMixin to the datamodule, or "
            "ResumeCallback to the Trainer's callbacks (both in resumable.lightning), and give the "
            "ResumableDataset straight to the loader."
        )
    return None


def refusing(message: str) -> Iterator[Any]:
    """Return an iterator that raises at the first batch. Lightning would hide an error from `iter()` behind its own."""
    raise ResumableError(message)
    yield


def offer_members_to_fabric(loader: object, epoch_of_next_pass: Callable[[], int]) -> None:
    """Make Fabric's wrapper pass on the loader's methods and properties, and follow the loader's epoch.

    The wrapper copies the loader's `__dict__`, and Fabric has no hook for a loader. The wrapper also passes its own
    count of passes to the sampler's `set_epoch`, and that count would start from 0 after a resume.
    """
    frame = sys._getframe(2)
    wrapper = frame.f_locals.get("self") if _module(frame).endswith("fabric.wrappers") else None
    if wrapper is not None and frame.f_code.co_name == "__init__":
        members = {
            "__getattr__": lambda _, name: getattr(loader, name),
            "_num_iter_calls": property(lambda _: epoch_of_next_pass(), lambda *_: None),
        }
        wrapper.__class__ = type(type(wrapper).__name__, (type(wrapper),), members)


def refuse_sharded_fabric_save() -> None:
    """Raise if Fabric is saving a sharded checkpoint, since its `load` would never call `load_state_dict`.

    Fabric has no hook for that, so this inspects the caller of `state_dict`.
    """
    frame = sys._getframe(2)
    if ".strategies." not in _module(frame) or "fabric" not in _module(frame):
        return
    names = frame.f_locals
    if names.get("full_state_dict") is False or getattr(names.get("self"), "_state_dict_type", None) == "sharded":
        raise ResumableError(
            "fabric.load does not restore a loader from a sharded checkpoint, so each resume would start the data "
            'again. Save state["loader"] = loader.state_dict(), and call loader.load_state_dict(state["loader"]) after '
            "fabric.load."
        )


def _module(frame: FrameType) -> str:
    return cast(str, frame.f_globals.get("__name__", ""))
