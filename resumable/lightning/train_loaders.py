"""Taking over the train loaders each time that Lightning sets them up."""

import math
from collections.abc import Callable
from typing import Any

from resumable.diagnostics import Announcer
from resumable.lightning.fetcher import Fetcher
from resumable.lightning.internals import Internals
from resumable.lightning.loaders import Parked
from resumable.loader import ResumableDataLoader


class TrainLoaders:
    def __init__(self, lightning: Internals, make_fetcher: Callable[[], Fetcher], announcer: Announcer) -> None:
        self._lightning, self._make_fetcher, self._announcer = lightning, make_fetcher, announcer
        self.fetcher: Fetcher | None = None  # None unless a train loader is ours
        self.length = math.inf  # as Lightning computed it
        self._found_ours = False
        self._saved_states: list[Any] = []
        lightning.wrap("set_up_data", self._set_up)

    def park(self, loader: ResumableDataLoader) -> Parked:
        self._saved_states += self._lightning.take_loader_states()
        self._found_ours = True
        return Parked(loader)

    def set_up(self, anew: bool = False) -> Fetcher | None:
        if anew:
            self._lightning.drop_loaders()
            self.fetcher = None
        self._lightning.call("set_up_data")
        return self.fetcher

    def _set_up(self, original: Callable[[], None]) -> None:
        before, self._found_ours = self.fetcher, False
        original()
        if before and self._lightning.fetcher is before:
            return
        self.fetcher = self._adopt() if self._found_ours else None
        if before:
            before.teardown()
            if self.fetcher:
                self.fetcher.go_on_from(before)

    def _adopt(self) -> Fetcher:
        fetcher = self._make_fetcher()
        fetcher.nest, fetcher.mode = self._lightning.adopt(
            lambda loaders: fetcher.hold([each.loader if isinstance(each, Parked) else each for each in loaders]),
            fetcher,
        )
        self.length, limit = self._lightning.length, self._lightning.trainer.limit_train_batches
        fetcher.limit = limit if isinstance(limit, int) else math.inf if limit == 1.0 else self.length
        stateful = [each for each in fetcher.loaders if hasattr(each, "load_state_dict")]
        states, self._saved_states = self._saved_states, []
        if {} in states:  # ours are blank in a checkpoint of ours, and then the others line up
            for loader, state in zip(stateful, states, strict=False):
                if not isinstance(loader, ResumableDataLoader):
                    loader.load_state_dict(state)
        if not all(isinstance(each, ResumableDataLoader) for each in fetcher.loaders):
            self._announcer.warn(
                "A train loader is not over a ResumableDataset, so a resume will not be exact for it. Wrap its dataset."
            )
        return fetcher
