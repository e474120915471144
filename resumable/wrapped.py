"""What a dataset shares with its loaders and their workers: the adapted source, the ranks and the chosen epoch."""

import os
import sys
import traceback
from typing import Any

import torch
from torch.utils.data import get_worker_info

from resumable.distributed.team import Team, stated_team, whole_job
from resumable.notices import Announcer
from resumable.order.steps import Position
from resumable.sources.base import Source
from resumable.state import State, settings_text
from resumable.streams.lane import Recipe

# Slots of the shared memory through which persistent workers see the main process's choices.
_EPOCH, _CHOICES, _CHOICES_USED, _WARNED = range(4)


class Wrapped:
    def __init__(
        self, source: Source, snapshot: str, max_bad_rows: int, group: Team | None, stated: tuple[int, int] | None
    ) -> None:
        self.recipe = Recipe(source.plan, source.seed, max_bad_rows, snapshot == "rows")
        self.settings, self.snapshot = settings_text(source.settings), snapshot
        self.announcer = Announcer()
        self._source, self._group, self._stated = source, group, stated or source.stated_ranks
        self._job_at_pickling = Team()
        self._shared = torch.zeros(4, dtype=torch.int64, device="cpu").share_memory_()
        self._slots = self._shared.numpy().data

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it is told what its parent found.
        if _called_by_plain_trainer():
            self.check_surroundings()
        return {**vars(self), "_job_at_pickling": whole_job(), "_slots": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._slots = self._shared.share_memory_().numpy().data

    @property
    def epoch(self) -> int:
        return self._slots[_EPOCH]

    @property
    def choices(self) -> int:
        """How often an epoch was chosen."""
        return self._slots[_CHOICES]

    def choose_epoch(self, epoch: int) -> None:
        self._slots[_EPOCH] = epoch
        self._slots[_CHOICES] += 1

    def suggest_epoch(self, epoch: int) -> None:
        """It gives way to a choice that no pass has used yet."""
        if self._slots[_CHOICES] == self._slots[_CHOICES_USED]:
            self._slots[_EPOCH] = epoch

    def use_choice(self) -> None:
        self._slots[_CHOICES_USED] = self._slots[_CHOICES]

    def team(self, default: Team | None = None) -> Team:
        if self._group:
            return self._group
        default = default or whole_job()
        if get_worker_info() and not default.members:
            default = self._job_at_pickling
        return stated_team(*self._stated, default) if self._stated else default

    def state(self, lanes: int, lane: int | None, position: Position) -> State:
        return State(self.settings, self._source.shards, lanes, lane, self.snapshot, position)

    def position_in(self, state: State) -> Position:
        return state.position_for(self._source.settings, self.snapshot)

    def check_surroundings(self) -> None:
        """Warn of a set-up that would be wrong without any error."""
        worker = get_worker_info()
        if self._slots[_WARNED] or (worker and worker.id):
            return
        if _called_by_plain_trainer():
            self._slots[_WARNED] = 1
            self.announcer.warn(
                "This Trainer will not resume the data exactly. Add ResumableDataModuleMixin to the datamodule, or "
                "ResumeCallback to the Trainer's callbacks (both in resumable.lightning), and give the "
                "ResumableDataset straight to the loader."
            )
        launched = os.environ.get("RANK") == "0" and os.environ.get("WORLD_SIZE", "1") != "1"
        if launched and not self._stated and not self.team().members:
            self._slots[_WARNED] = 1
            self.announcer.warn(
                "WORLD_SIZE is set but there is no process group yet, so every process reads all the data. Start "
                "the group before iterating, or pass rank= and world_size=."
            )


def _called_by_plain_trainer() -> bool:
    """Whether a Trainer's own fetcher is reading train data. Its counters would lose batches at a resume."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    loops = [module.rpartition(".")[2] for module in modules if "lightning" in module and ".loops." in module]
    return "fetchers" in loops and "fit_loop" in loops and "evaluation_loop" not in loops
