"""The files and entries that `resumable` adds to a Trainer's checkpoint folder."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from resumable.errors import DamagedStateError
from resumable.formats.rules import Rules
from resumable.interface import (
    order_rules_of,
)
from resumable.state.saved import KEY, TRAINER_FILE

TRAINER_STATE = "trainer_state.json"  # the last file that a Trainer writes, so it marks the folder as complete


class RunProgress(NamedTuple):
    """What a resume needs beside the loader's state. It is stored in `trainer_state.json`."""

    estimated_steps: int = 0  # of an epoch, where a schedule was made from an estimate
    repeats_done: int = 0  # how often the next batch has been yielded, where each is yielded several times
    losses: tuple[float, ...] = ()  # each rank's sum since the step that was logged last
    logged_step: int = 0
    logged_loss: float = 0  # the sum of those before
    first_step: int = 0  # from which that sum counts
    own: dict[str, Any] | None = None  # what a subclass of the Trainer keeps


class Start(NamedTuple):
    """The checkpoint from which a run starts. The default is a fresh run."""

    folder: Path | None = None
    state: dict[str, Any] | None = None  # None also for a checkpoint from before this library was used
    trainer_state: dict[str, Any] | None = None
    progress: RunProgress = RunProgress()

    @property
    def global_step(self) -> int:
        return self.trainer_state["global_step"] if self.trainer_state else 0

    @property
    def rules(self) -> Rules:
        return order_rules_of(self.state)

    def stock_epoch(self, saves_by_epoch: bool) -> tuple[int, bool]:
        """For a checkpoint saved without `resumable`, return the epoch to start and whether it had begun."""
        assert self.trainer_state
        state = self.trainer_state
        step = self.global_step
        epoch = state["epoch"] or 0
        if state.get("num_train_epochs") != sys.maxsize:
            return int(epoch), bool(epoch % 1)
        # Without a length, a Trainer's epochs are `max_steps` long, and only the kind of save shows an epoch's end.
        is_at_end = saves_by_epoch and step < state["max_steps"] and step % state["save_steps"]
        return (int(epoch) + 1, False) if is_at_end else (max(0, int(-(-epoch // 1)) - 1), bool(step))


def save(folder: Path, state: dict[str, Any], trainer_state: Any, progress: RunProgress) -> None:
    """Write the loader's state.

    Call it before the Trainer's own save, which then includes its checksum and `progress`.
    """
    (folder / TRAINER_STATE).unlink(missing_ok=True)  # of an earlier run that came to the same step
    write(folder / TRAINER_FILE, state)
    attributes = {"checksum": state["checksum"], **progress._asdict()}
    trainer_state.stateful_callbacks[KEY] = {"args": {}, "attributes": attributes}


def load(folder: Path) -> Start:
    trainer_state = json.loads((folder / TRAINER_STATE).read_text())
    mark = (trainer_state.get("stateful_callbacks") or {}).get(KEY)
    path = folder / TRAINER_FILE
    if not mark and not path.exists():
        return Start(folder, None, trainer_state)
    state = read(path, "the position of the data")
    progress = dict(mark["attributes"] if mark else {})
    if mark and (not isinstance(state, dict) or state.get("checksum") != progress.pop("checksum")):
        raise _damaged(path, "the position of the data", "damaged (it belongs to another checkpoint)")
    return Start(folder, state, trainer_state, RunProgress(**progress))


def write(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path, contents: str, device: torch.device | str = "cpu") -> Any:
    try:
        return torch.load(path, device, weights_only=True)
    except Exception as error:
        cause = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({type(error).__name__})"
        raise _damaged(path, contents, cause) from error


def last_complete(output_dir: str) -> str | None:
    """Return the latest complete checkpoint. The Trainer might pick one that a killed run left unfinished."""
    folders = (re.fullmatch(r"checkpoint-(\d+)", name) for name in os.listdir(output_dir))
    for folder in sorted(filter(None, folders), key=lambda match: -int(match[1])):
        with suppress(OSError, ValueError):
            json.loads(Path(output_dir, folder[0], TRAINER_STATE).read_text())
            return os.path.join(output_dir, folder[0])
    return None


def _damaged(path: Path, contents: str, cause: str) -> DamagedStateError:
    return DamagedStateError(
        f"{path}, which contains {contents}, is {cause}. Copy the whole folder again, or use an earlier checkpoint."
    )
