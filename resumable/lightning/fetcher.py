"""Replaces Lightning's fetcher. It detects an epoch's last batch without prefetching the next one."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, cast

from resumable.errors import StateMismatchError
from resumable.interface import (
    ResumableDataLoader,
    StackLoader,
    is_wrapped,
    stack_loader,
)
from resumable.lightning.internals import FetcherBase

_NOTHING = object()


class _Feed:
    """One train loader, which may or may not be a resumable one."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.spent = False
        self.is_resumable = isinstance(loader, ResumableDataLoader)
        # As in torch, each pass over a dataset that is not wrapped starts at its beginning.
        self.is_unwrapped = self.is_resumable and not is_wrapped(loader)
        self.loaded_skip = self.later_skip = 0
        self._batches: Any = None
        self._peeked: Any = _NOTHING
        # These two are states of a loader that is not a resumable one.
        self._before_peek: Any = None
        self._left_pass: Any = None

    @cached_property
    def control(self) -> StackLoader:
        return stack_loader(self.loader)

    @property
    def may_continue(self) -> bool:
        """Whether the loader may be endless, and therefore continues in the Trainer's next epoch."""
        return self.is_resumable and not self.is_unwrapped and self.control.info().may_be_endless

    def has_next(self) -> bool:
        if self.is_resumable:
            self.control.position()  # a `set_epoch` on the dataset takes effect here
            if not (self._batches and self._batches.is_open):
                self._batches = iter(self.loader)
            return cast(bool, self._batches.has_next())
        if self._before_peek is None:
            self._batches = iter(self.loader) if self._batches is None else self._batches
            self._before_peek = copy.deepcopy(self.loader.state_dict())
            self._peeked = next(self._batches, _NOTHING)
        return self._peeked is not _NOTHING

    def next(self) -> Any:
        batch = next(self._batches) if self.is_resumable else self._peeked
        self._peeked = _NOTHING
        self._before_peek = None
        return batch

    def foreign_state(self) -> tuple[Any, bool] | None:
        """Return the state of a loader of another library, and whether its pass has been left."""
        if self.is_resumable or self._batches is None:
            return self._left_pass and (self._left_pass, True)
        return self._before_peek or copy.deepcopy(self.loader.state_dict()), False

    def load_foreign(self, state: Any, is_left: bool) -> None:
        self.loader.load_state_dict(state)
        self._batches = self._before_peek = None
        self.has_next()
        if is_left:  # its sampler's RNG continues from there
            self.start_again()

    def continue_from(self, previous: Any, is_limited: bool) -> None:
        """Continue from the loader that a reload has replaced, or from its state."""
        asked = self.control.position().batches_to_skip
        self.control.continue_from(previous, is_limited=is_limited)
        self.loaded_skip = self.control.position().batches_to_skip - asked

    def load(self, state: Any, strict: bool) -> None:
        """Load a state. Unless `strict`, a state of other data is ignored, and the loader stays at its beginning."""
        asked = self.control.position().batches_to_skip
        try:
            self.loader.load_state_dict(state)
        except StateMismatchError:
            if strict:
                raise
            return
        self.loaded_skip = self.control.position().batches_to_skip
        self.skip(asked)

    def skip(self, batches: int) -> None:
        self.loader.skip_steps(batches // self.control.info().world_size)

    def start_again(self) -> None:
        if self.is_resumable:
            epoch = self.loader.epoch
            if not self.is_unwrapped:
                self.drain()
            self.control.start_epoch(epoch + 1)
        elif state := self.foreign_state():
            self._left_pass = state[0]
        self._batches = None
        self._peeked = _NOTHING
        self._before_peek = None

    def drain(self) -> None:
        """Read to the end, so that bad rows after the last batch are counted."""
        if self._batches and self._batches.is_open and not self._batches.has_next():
            next(self._batches, None)


class Fetcher(FetcherBase, Iterator[Any]):
    """Combines the train loaders as Lightning's CombinedLoader does."""

    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before = before
        self._after = after
        self._feeds: list[_Feed] = []
        self.nest: Callable[[list[Any]], Any] = list
        self.mode = "max_size_cycle"
        self.limit = math.inf

    def set_loaders(self, loaders: list[Any]) -> list[Any]:
        self._feeds = [_Feed(loader) for loader in loaders]
        return loaders

    @property
    def loaders(self) -> list[Any]:
        return [feed.loader for feed in self._feeds]

    @property
    def controls(self) -> list[StackLoader]:
        return [feed.control for feed in self._feeds if feed.is_resumable]

    @property
    def spent(self) -> list[bool]:
        """Whether each loader has run out once in this Trainer epoch."""
        return [feed.spent for feed in self._feeds]

    def hold_positions(self) -> None:
        """Keep the batches from here on out of the loaders' states, until `release_positions`."""
        for control in self.controls:
            control.release()
            control.hold()

    def release_positions(self) -> None:
        for control in self.controls:
            control.release()

    def states(self, gather: bool) -> list[Any]:
        return [feed.control.state_dict(gather=gather) if feed.is_resumable else None for feed in self._feeds]

    def load(self, states: list[Any], strict: bool, is_between_epochs: bool) -> None:
        for feed, state in zip(self._feeds, states, strict=False):
            if feed.is_resumable and state:
                feed.load(state, strict and not (is_between_epochs and feed.is_unwrapped))

    def load_after_reload(self, states: list[Any]) -> None:
        for feed, state in zip(self._feeds, states, strict=False):
            if feed.is_resumable and state and not feed.is_unwrapped:
                feed.continue_from(state, self.limit < math.inf)

    def foreign_states(self) -> list[Any]:
        return [feed.foreign_state() for feed in self._feeds]

    def load_foreign(self, states: list[Any], prepare: Callable[[Any], None]) -> None:
        for feed, state in zip(self._feeds, states, strict=False):
            if not feed.is_resumable and state is not None:
                prepare(feed.loader)
                feed.load_foreign(*state)

    def continue_from(self, before: "Fetcher") -> None:
        """Continue from the fetcher that a reload has replaced."""
        for feed, old in zip(self._feeds, before._feeds, strict=False):
            if feed.is_resumable and old.is_resumable and not feed.is_unwrapped:
                feed.control.continue_from(old.control, is_limited=self.limit < math.inf)
                feed.later_skip = old.later_skip

    def pass_ends(self) -> None:
        """Move each loader whose data ended exactly at the epoch's limit to its next epoch.

        Otherwise a reload would treat that loader as endless.
        """
        for feed in self._feeds:
            if feed.may_continue and not feed.has_next():
                feed.drain()

    def finish_classes(self) -> None:
        """After an epoch's last batch, run each exhausted class to its end, where it may reset its own state."""
        for feed in self._feeds:
            is_stateful = feed.is_unwrapped and feed.control.info().is_stateful_class
            if is_stateful and feed.control.position().has_begun and not feed.has_next():
                feed.drain()

    def put_off_new_skips(self) -> None:
        """Defer to the next epoch any skip that the script requested while resuming at an epoch's end."""
        for feed in self._feeds:
            if feed.is_resumable:
                position = feed.control.position()
                feed.later_skip = max(0, position.batches_to_skip - feed.loaded_skip)
                feed.control.move_to(position._replace(batches_to_skip=position.batches_to_skip - feed.later_skip))

    def mark_spent(self, spent: list[bool]) -> None:
        for feed, flag in zip(self._feeds, spent, strict=True):
            feed.spent = flag

    def begin_epoch(self, epoch: int, limited: bool, overfits: bool) -> None:
        for feed in self._feeds:
            feed.spent = False
            if not feed.is_resumable:
                feed.start_again()
                continue
            position = feed.control.position()
            if overfits:  # the same batches in every epoch
                feed.control.start_epoch(0, keeps_loaded=False)
            elif not position.has_begun:
                if position.epoch < epoch:
                    feed.control.move_to(position._replace(epoch=epoch))
            # A stream that may never end continues: from its start it would yield the same rows again.
            elif not (limited and feed.may_continue and feed.has_next()):
                feed.start_again()
                feed.control.start_epoch(max(epoch, position.epoch + 1))
            feed.skip(feed.later_skip)
            feed.later_skip = 0

    def has_next(self) -> bool:
        if self.mode == "min_size":
            return all([feed.has_next() for feed in self._feeds])
        return any([not feed.spent and feed.has_next() for feed in self._feeds])

    def __next__(self) -> Any:
        self._before()
        with self.profiled():
            if not self.has_next():
                raise StopIteration
            batches = [self._next_batch_of(feed) for feed in self._feeds]
            self._after()
        return self.nest(batches), 0, 0

    def _next_batch_of(self, feed: _Feed) -> Any:
        cycles = self.mode == "max_size_cycle"
        if (feed.spent and not cycles) or not feed.has_next():
            feed.spent = True
            if cycles:
                feed.start_again()
            if not cycles or not feed.has_next():
                return None
        return feed.next()

    def teardown(self) -> None:
        for feed in self._feeds:
            if feed.is_resumable:
                feed.control.close()
        self._feeds = [_Feed(feed.loader) if not feed.is_resumable else feed for feed in self._feeds]
