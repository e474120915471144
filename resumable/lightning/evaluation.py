"""Validation, test and predict over resumable loaders. Each row counts once, though every rank takes as many steps."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from resumable.errors import ResumableError
from resumable.lightning import logs
from resumable.lightning.internals import Internals, combined_mode
from resumable.lightning.loaders import map_loaders, taken_over
from resumable.lightning.metrics import ModuleMetrics
from resumable.loader import ResumableDataLoader, control_of, has_chosen_last_step, is_wrapped, one_row_batch
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.epoch_pass import Step

_LOOPS = ("fit_validation", "validation", "test", "predict")


class FromTheStart:
    """An evaluation loader: every pass yields the same batches."""

    def __init__(self, loader: ResumableDataLoader, predicts: bool) -> None:
        self.loader = loader
        self._predicts = predicts
        # Predictions are not reduced, so their ranks need not take as many steps.
        self.last_step = "uneven" if predicts and not has_chosen_last_step(loader) else loader.last_step
        self.fetched: deque[Step | None] = deque()  # those that Lightning has taken and not yet run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("loader", "sampler"):  # Lightning would try to replace a sampler
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self.last_step == "uneven":  # a rank must read on to the end: the others wait for its report
            raise TypeError("With last_step='uneven', the ranks' lengths differ.")
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        control = control_of(self.loader)
        control.set_epoch(0)
        own = loader.last_step
        loader.last_step = self.last_step
        try:
            batches = iter(loader)
        finally:
            loader.last_step = own
        if self.last_step == "uneven" and not self._predicts and batches.has_next() and not control.has_whole_step():
            raise ResumableError(
                'With last_step="uneven", some rank gets no batch of this loader, and would not take part when the '
                "logged values are reduced. Leave out last_step: the padding is then not counted, and "
                "loader.is_padding tells it for sums of your own."
            )
        for batch in batches:
            step = control.last
            if step and loader.is_padding and (loader.batch_size or 1) > 1:
                # A module may collect its outputs, so the padding adds only one row to a rank, as in stock.
                batch, origins = one_row_batch(loader)
                step = step._replace(origins=origins)
            self.fetched.append(step)
            yield batch


class Evaluation:
    def __init__(self, lightning: Internals, group: DataParallelGroup) -> None:
        self._lightning = lightning
        self._group = group
        self._stand_ins: list[FromTheStart] = []
        self.is_even = False  # whether all ranks are known to take as many steps
        for loop in _LOOPS:
            lightning.wrap(f"{loop}_loaders", partial(self._loaders, loop == "predict"))
            lightning.wrap(f"{loop}_reset", self._reset)
            lightning.wrap(f"{loop}_step", partial(self._step, loop))

    def close(self) -> None:
        while self._stand_ins:
            control_of(self._stand_ins.pop().loader).close()

    def _loaders(self, predicts: bool, request: Callable[[], Any]) -> Any:
        self.close()

        def stand_in(loader: Any) -> Any:
            if not isinstance(loader, DataLoader) or not is_wrapped(loader):
                return loader
            self._stand_ins.append(FromTheStart(taken_over(loader, self._group), predicts))
            return self._stand_ins[-1]

        loaders = map_loaders(stand_in, request())
        every = loaders if isinstance(loaders, list) else [loaders]
        self.is_even = all(isinstance(loader, FromTheStart) and loader.last_step != "uneven" for loader in every)
        return loaders

    def _reset(self, original: Callable[[], None]) -> None:
        for stand_in in self._stand_ins:
            stand_in.fetched.clear()
        if self._stand_ins and self._group.world_size > 1:
            ModuleMetrics(self._lightning.trainer.lightning_module).allow_uneven_lists(self._lightning.overrides)
        original()

    def _step(
        self, loop: str, original: Callable[..., None], batch: Any, batch_idx: int, place: int, *more: Any
    ) -> None:
        combined = self._lightning.evaluated_loaders(loop)
        sources = (
            combined.flattened[place : place + 1] if combined_mode(combined) == "sequential" else combined.flattened
        )
        ours = [source for source in sources if isinstance(source, FromTheStart) and source.fetched]
        for stand_in in ours:  # Lightning may have fetched the next batch already
            control_of(stand_in.loader).last = stand_in.fetched.popleft()
        step = partial(original, batch, batch_idx, place, *more)
        if not ours or loop == "predict":
            return step()
        results = self._lightning.active_results
        if len(ours) == len(sources) and all(loader.is_padding for loader in ours):
            metrics = ModuleMetrics(self._lightning.trainer.lightning_module)
            sums = logs.sums_in(results)
            states = metrics.states()
            step()
            logs.take_back_step(results, sums)
            metrics.take_back_step(states)
        else:
            step()
        return logs.count_in_fractions(results)
