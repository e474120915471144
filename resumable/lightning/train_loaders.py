"""Taking over the train loaders each time that Lightning sets them up."""

import math
from collections.abc import Callable
from typing import Any

from resumable.errors import OptionError, UnsupportedSourceError
from resumable.lightning.fetcher import Fetcher
from resumable.lightning.internals import Internals
from resumable.lightning.lengths import needs_length, stepping_batches
from resumable.lightning.loaders import LengthOnly
from resumable.loader import ResumableDataLoader


class TrainLoaders:
    def __init__(self, lightning: Internals, make_fetcher: Callable[[], Fetcher]) -> None:
        self._lightning, self._make_fetcher = lightning, make_fetcher
        self.fetcher: Fetcher | None = None  # None unless a train loader is ours
        self.length = math.inf  # as Lightning computed it
        self._found_ours = False
        self._saved_states: list[Any] = []
        lightning.wrap("set_up_data", self._set_up)
        lightning.overrides.wrap_property(lightning.trainer, "estimated_stepping_batches", self._stepping_batches)
        self._steps: dict[tuple[Any, ...], float] = {}

    def park(self, loader: ResumableDataLoader) -> LengthOnly:
        if not loader.auto_ack:
            raise OptionError("The Trainer acknowledges each batch at its optimizer step. Leave out auto_ack=False.")
        self._saved_states += self._lightning.take_loader_states()
        self._found_ours = True
        return LengthOnly(loader, needs_length(self._lightning.trainer))

    def set_up(self, anew: bool = False) -> Fetcher | None:
        if anew:
            self._lightning.drop_loaders()
            self.fetcher = None
        self._lightning.call("set_up_data")
        return self.fetcher

    def _stepping_batches(self, stock: Callable[[], float]) -> float:
        trainer = self._lightning.trainer
        if trainer.max_epochs != -1 and trainer.train_dataloader is None:
            self.set_up()
        if not (fetcher := self.fetcher):
            return stock()
        key = trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches  # a step may ask for it
        if key not in self._steps:
            self._steps[key] = stepping_batches(trainer, stock, fetcher.loaders, fetcher.mode, fetcher.limit)
        return self._steps[key]

    def _set_up(self, original: Callable[[], None]) -> None:
        before, self._found_ours = self.fetcher, False
        original()
        if before and self._lightning.fetcher is before:
            return
        self._steps.clear()
        self.fetcher = self._adopt() if self._found_ours else None
        if before:
            before.teardown()
            if self.fetcher:
                self.fetcher.go_on_from(before)

    def _adopt(self) -> Fetcher:
        fetcher = self._make_fetcher()
        fetcher.nest, fetcher.mode = self._lightning.adopt(
            lambda loaders: fetcher.hold([each.loader if isinstance(each, LengthOnly) else each for each in loaders]),
            fetcher,
        )
        self.length, limit = self._lightning.length, self._lightning.trainer.limit_train_batches
        fetcher.limit = limit if isinstance(limit, int) else math.inf if limit == 1.0 else self.length
        if stateless := [type(each).__name__ for each in fetcher.loaders if not hasattr(each, "load_state_dict")]:
            raise UnsupportedSourceError(
                f"A {stateless[0]} without a state is among the train loaders, so a resume would start its epoch "
                "again. Wrap its dataset in a ResumableDataset, or use a StatefulDataLoader."
            )
        states, self._saved_states = self._saved_states, []
        if {} in states:  # an empty entry leaves that loader's state to Lightning
            for loader, state in zip(fetcher.loaders, states, strict=False):
                if state and not isinstance(loader, ResumableDataLoader):
                    loader.load_state_dict(state)
        return fetcher
