"""Validation, test and predict over resumable loaders. Each row counts once, though every rank takes as many steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from resumable.interface import DataParallelGroup, EvaluationLoader, is_wrapped, stack_loader
from resumable.lightning import logs
from resumable.lightning.internals import Internals, combined_mode
from resumable.lightning.loaders import map_loaders, taken_over
from resumable.lightning.metrics import ModuleMetrics

_LOOPS = ("fit_validation", "validation", "test", "predict")


class Evaluation:
    def __init__(self, lightning: Internals, group: DataParallelGroup) -> None:
        self._lightning = lightning
        self._group = group
        self._stand_ins: list[EvaluationLoader] = []
        self.is_even = False  # whether all ranks are known to take as many steps
        for loop in _LOOPS:
            lightning.wrap(f"{loop}_loaders", partial(self._loaders, loop == "predict"))
            lightning.wrap(f"{loop}_reset", self._reset)
            lightning.wrap(f"{loop}_step", partial(self._step, loop))

    def close(self) -> None:
        while self._stand_ins:
            stack_loader(self._stand_ins.pop().loader).close()

    def _loaders(self, predicts: bool, request: Callable[[], Any]) -> Any:
        self.close()

        def stand_in(loader: Any) -> Any:
            if not isinstance(loader, DataLoader) or not is_wrapped(loader):
                return loader
            self._stand_ins.append(EvaluationLoader(taken_over(loader, self._group), predicts))
            return self._stand_ins[-1]

        loaders = map_loaders(stand_in, request())
        every = loaders if isinstance(loaders, list) else [loaders]
        self.is_even = all(isinstance(loader, EvaluationLoader) and loader.last_step != "uneven" for loader in every)
        return loaders

    def _reset(self, original: Callable[[], None]) -> None:
        for stand_in in self._stand_ins:
            stand_in.forget_fetched()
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
        resumable = [source for source in sources if isinstance(source, EvaluationLoader) and source.begin_step()]
        step = partial(original, batch, batch_idx, place, *more)
        if not resumable or loop == "predict":
            return step()
        results = self._lightning.active_results
        if len(resumable) == len(sources) and all(loader.is_padding for loader in resumable):
            metrics = ModuleMetrics(self._lightning.trainer.lightning_module)
            sums = logs.sums_in(results)
            states = metrics.states()
            step()
            logs.take_back_step(results, sums)
            metrics.take_back_step(states)
        else:
            step()
        return logs.count_in_fractions(results)
