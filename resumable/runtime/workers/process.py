"""Setting up a worker process, whatever it then runs."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import get_worker_info

from resumable.support.torch_internals import swap_worker_info, worker_info

WorkerInit = Callable[[int], None]


def release_flag() -> torch.Tensor:
    """The loader sets this flag to make its workers exit."""
    return cast(torch.Tensor, torch.zeros(1, dtype=torch.int8, device="cpu").share_memory_())  # type: ignore[no-untyped-call]


def start_worker(released: torch.Tensor) -> None:
    # A scheduler signals every process of a job, and the ranks need their workers to finish the step.
    # A handler, since a program that the user's code starts would inherit an ignored signal.
    _handle_signals(lambda *_: None)
    os.register_at_fork(after_in_child=partial(_handle_signals, signal.SIG_DFL))
    # A full collection would else walk all that is imported: a pause of 0.2 s, and a copy of each forked page.
    gc.freeze()
    threading.Thread(target=_exit_with_owner, args=(os.getppid(), released.numpy()), daemon=True).start()


def init_user_code(datasets: Sequence[Any], worker_init_fn: WorkerInit | None) -> None:
    """Make `get_worker_info().dataset` the user's dataset, as torch does, and call the user's function."""
    info = get_worker_info()
    assert info
    if len(datasets) == 1:
        swap_worker_info(worker_info(info.id, info.num_workers, info.seed, datasets[0]))
    if worker_init_fn:
        worker_init_fn(info.id)


def _handle_signals(handler: Any) -> None:
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, handler)
        signal.siginterrupt(signum, False)


def _exit_with_owner(parent: int, released: Any) -> None:
    owner = multiprocessing.parent_process()  # under forkserver that is not the parent, which outlives it
    while os.getppid() == parent and (not owner or owner.is_alive()) and not released[0]:
        time.sleep(0.2)
    time.sleep(0.3)  # for the DataLoader's own, orderly stop
    os._exit(0)


def unchanged(reply: Any) -> Any:
    """The `collate_fn` of the DataLoader that runs the workers."""
    return reply
