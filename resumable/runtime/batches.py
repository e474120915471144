"""The iterator that `iter(loader)` returns."""

from collections.abc import Iterator
from typing import Any

from resumable.errors import ResumableError
from resumable.runtime.control import LoaderControl
from resumable.support.torch_internals import pinned


class Batches(Iterator[Any]):
    """One pass of a loader. Dropping the iterator, as `break` does, stops the workers."""

    def __init__(self, control: LoaderControl, pins: bool) -> None:
        self._control = control
        self._pins = pins
        self._pass = control.open_pass
        self._ended = False

    @property
    def is_open(self) -> bool:
        return self._control.open_pass is self._pass

    def has_next(self) -> bool:
        """Whether the epoch has another batch. This does not advance the position."""
        with self._control.moving:
            return not self._ended and self._open_control().has_next()

    def __next__(self) -> Any:
        with self._control.moving:
            step = None if self._ended else self._open_control().next_step()
        if step is None:
            self._ended = True
            raise StopIteration
        return pinned(step.batch) if self._pins else step.batch

    def close(self) -> None:
        if self.is_open and self._control.is_in_own_process:
            with self._control.moving:
                if self.is_open:
                    self._control.end_pass()

    __del__ = close

    def _open_control(self) -> LoaderControl:
        if not self.is_open:
            raise ResumableError(
                "This iterator is spent: the loader has since failed, been iterated again, or been moved by "
                "set_epoch or load_state_dict. Call iter(loader) for a new one."
            )
        return self._control
