"""Our file in a Trainer's checkpoint folder."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from resumable.errors import DamagedStateError
from resumable.state.saved import KEY, TRAINER_FILE

TRAINER_STATE = "trainer_state.json"  # the last file that a Trainer writes, so it marks the folder as complete


class Start(NamedTuple):
    """Where a run begins."""

    state: dict[str, Any] | None = None  # None also for a checkpoint from before this library was used
    global_step: int = 0
    estimated_steps: int = 0  # of an epoch, where a schedule was made from an estimate
    repeats_done: int = 0  # how often the next batch has been given, where each is given several times


def save(folder: Path, state: dict[str, Any], trainer_state: Any, figures: dict[str, int]) -> None:
    """Call it before the Trainer's own save, whose state then names this file and holds the `figures` of a `Start`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / TRAINER_STATE).unlink(missing_ok=True)  # of an earlier run that came to the same step
    with (folder / TRAINER_FILE).open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    trainer_state.stateful_callbacks[KEY] = {"args": {}, "attributes": {"checksum": state["checksum"], **figures}}


def load(folder: Path) -> Start:
    trainer_state = json.loads((folder / TRAINER_STATE).read_text())
    mark, path = (trainer_state.get("stateful_callbacks") or {}).get(KEY), folder / TRAINER_FILE
    if not mark and not path.exists():
        return Start(None, trainer_state["global_step"])
    try:
        state = torch.load(path, weights_only=True)
        if mark and state["checksum"] != mark["attributes"]["checksum"]:
            raise ValueError("it belongs to another checkpoint")
    except Exception as error:
        cause = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({type(error).__name__})"
        raise DamagedStateError(
            f"{path}, which holds the position of the data, is {cause}. Copy the whole folder again, or use an "
            "earlier checkpoint."
        ) from error
    figures = mark["attributes"] if mark else {}
    return Start(state, trainer_state["global_step"], figures.get("estimated_steps", 0), figures.get("repeats_done", 0))


def last_complete(output_dir: str) -> str | None:
    """The Trainer's own choice would be a folder that a killed run left unfinished."""
    folders = (re.fullmatch(r"checkpoint-(\d+)", name) for name in os.listdir(output_dir))
    for folder in sorted(filter(None, folders), key=lambda match: -int(match[1])):
        with suppress(OSError, ValueError):
            json.loads(Path(output_dir, folder[0], TRAINER_STATE).read_text())
            return os.path.join(output_dir, folder[0])
    return None
