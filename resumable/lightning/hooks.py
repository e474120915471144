"""Follows the hooks inside which a checkpoint may be saved, so that a resume neither loses nor repeats one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from resumable.lightning.internals import Internals
from resumable.lightning.overrides import Overrides

Around = Callable[[str, Any, Callable[[], None]], None]  # gets an owner's name, the owner, and the call of its hook
_STOPPING_ARGUMENTS = ("min_delta", "patience", "stopping_threshold", "divergence_threshold", "check_finite")


class Hooks:
    def __init__(self, lightning: Internals) -> None:
        self._lightning = lightning
        self._trainer = lightning.trainer
        self.running: list[Any] = []  # the owners whose hooks are being called
        self.stopped_by = ""  # the `EarlyStopping` that has ended the run
        self._stoppers: dict[int, str] = {}  # by id
        self._own = lightning.trainer.callbacks[0]
        self._round: _Round | None = None
        self._has_logged = False
        lightning.wrap("log_step", self._log_step)

    def is_searching(self) -> bool:
        """Whether the learning rate or batch size finder is running the loop. It removes the callbacks meanwhile."""
        return all(callback is not self._own for callback in self._trainer.callbacks)

    def owners(self) -> dict[str, Any]:
        """Return the callbacks and the module, under names that are the same in a resumed job."""
        kinds: list[str] = []
        owners = {}
        for owner in (*self._trainer.callbacks, self._trainer.lightning_module):
            kinds.append(kind := getattr(owner, "state_key", "the module").partition("{")[0])
            owners[f"{kind} {kinds.count(kind)}"] = owner
        return owners

    @contextmanager
    def around_each(self, hook: str, around: Around) -> Iterator[None]:
        overrides = Overrides()

        def call(name: str, owner: Any, original: Callable[..., None], *args: Any) -> None:
            if self.is_searching():
                return original(*args)
            overrides.undo(owner)  # it may copy itself
            with self.calling(owner):
                return around(name, owner, partial(original, *args))

        for name, owner in self.owners().items():
            overrides.wrap(owner, hook, partial(call, name, owner))
        try:
            yield
        finally:
            overrides.undo()

    @contextmanager
    def calling(self, owner: Any) -> Iterator[None]:
        trainer = self._trainer
        was_stopping = self._trainer.should_stop
        self.running.append(owner)
        try:
            yield
        finally:
            self.running.pop()
        # Others stop a job so that it can be resumed, as when its time is up.
        if trainer.should_stop and not was_stopping and self._lightning.is_early_stopping(owner):
            self.stopped_by = self._stoppers.get(id(owner), owner.state_key)

    def note_stoppers(self) -> None:
        """Name each `EarlyStopping` by its arguments. Call it before a checkpoint replaces some of those."""
        for callback in filter(self._lightning.is_early_stopping, self._trainer.callbacks):
            arguments = [getattr(callback, name) for name in _STOPPING_ARGUMENTS]
            self._stoppers[id(callback)] = f"{callback.state_key} {arguments}"

    def has_stopper(self, name: str) -> bool:
        """Whether the Trainer still has this `EarlyStopping`. Earlier releases named one by its key alone."""
        return name in (*self._stoppers.values(), *(callback.state_key for callback in self._trainer.callbacks))

    def begin_round(self, hook: str, *args: Any) -> None:
        """Begin to follow the calls of one hook. Call it from the first callback.

        If a later callback saves a checkpoint, the remaining ones are called first.
        """
        self.end_round()
        self._round = _Round(self._trainer, hook, args, self.calling)
        self._has_logged = False

    def end_round(self) -> None:
        if self._round:
            self._round.close()
        self._round = None

    def finish_round(self) -> None:
        """Call the remaining hooks of this round now, since a resume would not have their batch or their results."""
        if current := self._round:
            current.finish(is_in_callback=bool(self.running))
            if current.hook == "on_train_batch_end" and not self._has_logged:
                self._lightning.call("end_logged_batch")
                self._lightning.call("log_step")

    def _log_step(self, original: Callable[[], None]) -> None:
        if not (self._round and self._has_logged):
            self._has_logged = True
            original()


class _Round:
    """The calls of one hook, on each later callback and then on the module."""

    def __init__(
        self, trainer: Any, hook: str, args: tuple[Any, ...], calling: Callable[[Any], AbstractContextManager[None]]
    ) -> None:
        self._trainer = trainer
        self.hook = hook
        self._args = args
        self._calling = calling
        self._overrides = Overrides()
        self._waiting = list(trainer.callbacks[1:])
        self._is_finished = False
        for callback in self._waiting:
            self._overrides.wrap(callback, hook, partial(self._call, callback))

    def finish(self, is_in_callback: bool) -> None:
        module = self._trainer.lightning_module
        while is_in_callback and self._waiting:
            getattr(self._waiting[0], self.hook)(self._trainer, module, *self._args)  # which takes it off the list
        if is_in_callback and not self._is_finished:
            self._is_finished = True
            getattr(module, self.hook)(*self._args)
            self._overrides.wrap(module, self.hook, lambda *_: None)

    def close(self) -> None:
        self._overrides.undo()

    def _call(self, callback: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._waiting and self._waiting[0] is callback:
            del self._waiting[0]
            with self._calling(callback):
                original(*args, **kwargs)
