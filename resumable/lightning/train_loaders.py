"""Taking over the train loaders each time that Lightning sets them up."""

import itertools
import math
import os
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from resumable.default_shuffle import shuffled_for_lightning
from resumable.errors import OptionError, UnsupportedSourceError
from resumable.interface import (
    DataParallelGroup,
    ResumableDataLoader,
    StackRules,
    StackSettings,
    can_take_over,
    is_wrapped,
    stack_loader,
)
from resumable.lightning.fetcher import Fetcher
from resumable.lightning.internals import Internals
from resumable.lightning.lengths import needs_length, stepping_batches
from resumable.lightning.loaders import LengthOnly, map_loaders, taken_over
from resumable.order.dealing import Division
from resumable.sources import is_stream


class TrainLoaders:
    def __init__(self, lightning: Internals, make_fetcher: Callable[[], Fetcher], group: DataParallelGroup) -> None:
        self._lightning = lightning
        self._make_fetcher = make_fetcher
        self._group = group
        self.left_alone: set[int] = set()  # the loaders whose states a checkpoint has left to Lightning, by number
        self.stock_epoch: int | None = None  # if a checkpoint has no position in this epoch, Lightning finishes it
        self.fetcher: Fetcher | None = None  # None unless a train loader is a resumable one
        self.length = math.inf  # as Lightning computed it
        self._found_resumable = False
        self._saved_states: list[Any] = []
        lightning.wrap("train_loaders", self._replace_loaders)
        lightning.wrap("set_up_data", self._set_up)
        lightning.overrides.wrap_property(lightning.trainer, "estimated_stepping_batches", self._stepping_batches)
        self._steps: dict[tuple[Any, ...], float] = {}

    def _replace_loaders(self, request: Callable[[], Any]) -> Any:
        numbers = itertools.count()

        def replace(loader: Any) -> Any:
            is_left = next(numbers) in self.left_alone or self.stock_epoch is not None
            if isinstance(loader, DataLoader) and (is_wrapped(loader) or (can_take_over(loader) and not is_left)):
                return self._stand_in(self._taken_over(loader))
            return loader

        return map_loaders(replace, request())

    def _taken_over(self, loader: Any) -> ResumableDataLoader:
        """Return a resumable loader that yields the same batches as this one would under Lightning."""
        lightning = self._lightning
        overfits = bool(lightning.trainer.overfit_batches)
        divides = lightning.divides(loader.sampler)
        changes: dict[str, Any] = {}
        if not is_stream(loader.dataset):
            if overfits and loader.batch_size is not None:
                changes["sampler"] = None
            elif divides and _needs_lightnings_sampler(loader):
                loader = lightning.with_distributed_sampler(loader)
                divides = False
        resumable = taken_over(loader, self._group, **changes)
        seed = None if overfits else int(os.environ.get("PL_GLOBAL_SEED", 0))
        if not is_wrapped(resumable):
            lightning.add_worker_seeding(resumable)
        settings = StackSettings(
            saves_state=True,
            rules=StackRules(Division("interleaved"), seed) if divides else None,
            shuffle=shuffled_for_lightning if is_wrapped(resumable) else None,
            records_seeds=True,  # so that the time of the first checkpoint does not matter
        )
        stack_loader(resumable).configure(settings)
        return resumable

    def _stand_in(self, loader: ResumableDataLoader) -> LengthOnly:
        if not loader.auto_ack:
            raise OptionError("The Trainer acknowledges each batch at its optimizer step. Leave out auto_ack=False.")
        self._saved_states += self._lightning.take_loader_states()
        self._found_resumable = True
        return LengthOnly(loader, needs_length(self._lightning.trainer))

    def take_over_after_stock_epoch(self) -> None:
        if self.stock_epoch is not None and self._lightning.epoch > self.stock_epoch and not self.fetcher:
            self.stock_epoch = None
            self._lightning.drop_loaders()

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
        before = self.fetcher
        self._found_resumable = False
        original()
        if before and self._lightning.fetcher is before:
            return
        self._steps.clear()
        self.fetcher = self._adopt() if self._found_resumable else None
        if before:
            before.teardown()
            if self.fetcher:
                self.fetcher.continue_from(before)

    def _adopt(self) -> Fetcher:
        fetcher = self._make_fetcher()
        fetcher.nest, fetcher.mode = self._lightning.adopt(
            lambda loaders: fetcher.set_loaders(
                [loader.loader if isinstance(loader, LengthOnly) else loader for loader in loaders]
            ),
            fetcher,
        )
        self.length = self._lightning.length
        limit = self._lightning.trainer.limit_train_batches
        fetcher.limit = limit if isinstance(limit, int) else math.inf if limit == 1.0 else self.length
        if not any(map(is_wrapped, fetcher.loaders)):  # as in stock, an epoch ends at the loaders' length
            fetcher.limit = min(fetcher.limit, self.length)
        if stateless := [type(loader).__name__ for loader in fetcher.loaders if not hasattr(loader, "load_state_dict")]:
            raise UnsupportedSourceError(
                f"A {stateless[0]} without a state is among the train loaders, so a resume would start its epoch "
                "again. Use a DataLoader that does not override __iter__, or add state_dict and load_state_dict."
            )
        states = self._saved_states
        self._saved_states = []
        if {} in states:  # an empty entry leaves that loader's state to Lightning
            for loader, state in zip(fetcher.loaders, states, strict=False):
                if state and not isinstance(loader, ResumableDataLoader):
                    loader.load_state_dict(state)
        return fetcher


def _needs_lightnings_sampler(loader: Any) -> bool:
    """Whether Lightning would do more than shuffle and divide the sampler's indices."""
    sampler = loader.sampler
    if isinstance(sampler, RandomSampler):
        return sampler.replacement or len(sampler) != len(loader.dataset)
    batcher = loader.batch_sampler
    return loader.batch_size is None and batcher is not None and type(batcher) is not BatchSampler
