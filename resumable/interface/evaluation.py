"""A loader for evaluation under a training stack that fetches a batch ahead."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from resumable.dataset import undivided
from resumable.errors import ResumableError
from resumable.loader import ResumableDataLoader, control_of, has_chosen_last_step, iterate, worker_options
from resumable.order.steps import LastStep
from resumable.runtime.epoch_pass import Step
from resumable.streams.rows.origins import BatchOrigins


class EvaluationLoader:
    """Yields the same batches in every pass. The stack calls `begin_step` before it runs each of them."""

    def __init__(self, loader: ResumableDataLoader, predicts: bool) -> None:
        self.loader = loader
        self._predicts = predicts
        # Predictions are not reduced, so the ranks may take different numbers of steps.
        self.last_step: LastStep = "uneven" if predicts and not has_chosen_last_step(loader) else loader.last_step
        self._fetched: deque[Step | None] = deque()  # the steps that the stack has fetched and not yet run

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
        control = control_of(loader)
        control.set_epoch(0)
        batches = iterate(loader, self.last_step)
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
                batch, origins = _one_row_batch(loader)
                step = step._replace(origins=origins)
            self._fetched.append(step)
            yield batch

    def begin_step(self) -> bool:
        """Make the loader's `is_padding` and `origins` describe the oldest fetched batch. False if there is none."""
        if not self._fetched:
            return False
        control_of(self.loader).restore_last_step(self._fetched.popleft())
        return True

    def forget_fetched(self) -> None:
        """Drop the batches that an earlier pass fetched and did not run."""
        self._fetched.clear()


def _one_row_batch(loader: ResumableDataLoader) -> tuple[Any, BatchOrigins | None]:
    """Return a batch of the dataset's first row and its origins. No other rank is involved."""
    options = worker_options(loader)
    options |= {"num_workers": min(1, loader.num_workers), "persistent_workers": False, "generator": torch.Generator()}
    alone = ResumableDataLoader(undivided(loader.dataset), 1, collate_fn=loader.collate_fn, **options)
    control = control_of(alone)
    control.attach_to_trainer()
    with closing(control):
        batch = next(iter(alone))
    assert control.last
    return batch, control.last.origins
