"""The base of the loaders over a sampler and over the user's `IterableDataset`. It chooses seeds as torch does."""

import torch

from resumable.runtime.control import LoaderControl, PassSettings
from resumable.state.saved import Position
from resumable.support import diagnostics


class TorchControl(LoaderControl):
    """A run's seed is the first random value that torch's DataLoader would take. Later epochs derive theirs from it."""

    def _script_seed(self) -> int:
        seed = self._random_seed()
        return 0 if self.runtime.builds.fresh.source.names_seed else seed

    def start(self, settings: PassSettings) -> None:
        # The script's RNG advances as under torch's DataLoader, so that its dropout stays the same.
        position = self.current_position()
        is_later_pass = position.layout.value.rank_seeds and not position.cursors
        if is_later_pass and not self.is_saved_by_trainer and not settings.worker_options["persistent_workers"]:
            self._random_seed()
        super().start(settings)

    def _skip_without_loading(self, settings: PassSettings) -> None:
        """Do nothing, so the skip loads its rows. A user's sampler or class must run only once a pass."""

    def _random_seed(self) -> int:
        device = self.options.generator.device if self.options.generator else "cpu"
        return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=self.options.generator))

    def _log_resume(self, position: Position) -> None:
        if self._loaded:
            diagnostics.log(
                f"Resuming at epoch {position.epoch}, step {position.step}, with {position.rows} rows done, on "
                f"{self.group.world_size} ranks."
            )
