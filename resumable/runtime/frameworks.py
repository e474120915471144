"""Noticing a framework that reads our data in a way that would be wrong without any error.

They offer no hook to a dataset, and we patch nothing. So the only sign of them is the stack of the call that
reaches us, which a forked worker inherits.
"""

import sys
import traceback
from types import FrameType

from resumable.errors import ResumableError

_ACCELERATE = (
    "Use resumable.accelerate.prepare(accelerator, loader) in place of accelerator.prepare(loader), or "
    "resumable.transformers.ResumableTrainer in place of Trainer."
)


def inspect_callers(world_size: int) -> str | None:
    """Raises if rows would be lost. Returns a warning if only a resume would be wrong."""
    # Without this function's own frame, which would form a cycle and keep its callers' variables alive.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if loaders := [frame.f_locals.get("self") for frame in frames if _module(frame) == "accelerate.data_loader"]:
        if world_size > 1:
            raise ResumableError(
                f"Accelerate would divide this data among the ranks, but a ResumableDataset already does. {_ACCELERATE}"
            )
        if any(vars(loader).get("skip_batches") for loader in loaders if hasattr(loader, "__dict__")):
            raise ResumableError(f"Accelerate would resume by skipping batches, and on the wrong ones. {_ACCELERATE}")
        return f"This loader will not resume the data exactly. {_ACCELERATE}"
    loops = [name.rpartition(".")[2] for name in map(_module, frames) if "lightning" in name and ".loops." in name]
    # A Trainer's own fetcher is reading train data. Its counters would lose batches at a resume.
    if "fetchers" in loops and "fit_loop" in loops and "evaluation_loop" not in loops:
        return (
            "This Trainer will not resume the data exactly. Add ResumableDataModuleMixin to the datamodule, or "
            "ResumeCallback to the Trainer's callbacks (both in resumable.lightning), and give the "
            "ResumableDataset straight to the loader."
        )
    return None


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
