"""Running the user's code once, outside a pass, as for an estimate.

If the loader has workers, that happens in a worker too. A dataset may open a file on first use, and workers that were
forked after that would share its position.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset

from resumable.runtime.workers.portable import portable
from resumable.runtime.workers.process import WorkerInit, init_user_code, release_flag, start_worker, unchanged
from resumable.support.diagnostics import Collector, Notice
from resumable.support.failures import Failure

Result = TypeVar("Result")


def run_jobs(datasets: Sequence[Any], options: Mapping[str, Any], jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run the jobs, and return their results. `options` are the loader's `WORKER_OPTIONS`."""
    if not options["num_workers"] or not jobs:
        return [job() for job in jobs]
    worker = _Jobs(jobs, datasets, options["worker_init_fn"])
    loader: Any = DataLoader(
        worker,
        batch_size=None,
        num_workers=1,
        collate_fn=unchanged,
        worker_init_fn=worker.start,
        multiprocessing_context=options["multiprocessing_context"],
        generator=torch.Generator(torch.get_default_device()),
    )
    try:
        ((results, notices),) = iter(loader)
    finally:
        worker.released.fill_(1)
    for notice in notices:
        notice.show()
    if isinstance(results, Failure):
        raise results.error
    return cast(list[Result], results)


class _Jobs(Dataset[Any]):
    def __init__(self, jobs: Sequence[Callable[[], Any]], datasets: Sequence[Any], init: WorkerInit | None) -> None:
        self._jobs = jobs
        self._datasets = datasets
        self._user_init = init
        self.released = release_flag()

    def __getstate__(self) -> Any:
        return portable(vars(self))

    def __len__(self) -> int:
        return 1

    def start(self, worker_id: int) -> None:
        start_worker(self.released)
        init_user_code(self._datasets, self._user_init)

    def __getitem__(self, _: int) -> tuple[list[Any] | Failure, list[Notice]]:
        results: list[Any] | Failure
        with (collector := Collector()):
            try:
                results = [job() for job in self._jobs]
            except Exception as error:
                results = Failure(error)
        return results, collector.drain()
