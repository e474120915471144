"""Every private name of torch that is used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree
from torch.utils.data._utils import pin_memory, signal_handling, worker

from resumable.errors import ResumableError

NO_SHARED_MEMORY = (
    "A worker could not get shared memory for a batch. Enlarge /dev/shm (in Docker, --shm-size), check `ulimit -n`, or "
    "use fewer workers or a smaller prefetch_factor."
)


def can_pin() -> bool:
    """Whether memory can be pinned, as torch's DataLoader decides it. On MPS it cannot."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type != "mps"


def pinned(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


def shared_bytes(size: int) -> torch.Tensor:
    """Allocate a byte tensor in shared memory. The public `share_memory_` would allocate private memory and copy it."""
    try:
        storage = torch.UntypedStorage._new_shared(size, device="cpu")  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise ResumableError(f"{NO_SHARED_MEMORY} Cause: {error}") from error
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def unwatch_workers(iterator: Any) -> None:
    """Keep torch's SIGCHLD handler from raising for the workers of this DataLoader iterator.

    The handler raises wherever the main thread happens to be, so the other ranks would never learn of the error.
    """
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]


@contextmanager
def watching_workers(iterator: Any) -> Iterator[None]:
    """Inside this block, torch raises for a worker of the iterator that has died or that dies."""
    try:
        if not iterator._shutdown and not iterator._worker_pids_set:
            pids = tuple(process.pid for process in iterator._workers)
            signal_handling._set_worker_pids(id(iterator), pids)  # type: ignore[attr-defined]
            iterator._worker_pids_set = True
            signal_handling._error_if_any_worker_fails()  # type: ignore[attr-defined]
        yield
    finally:
        unwatch_workers(iterator)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def swap_worker_info(info: Any) -> Any:
    before = worker._worker_info
    worker._worker_info = info
    return before


def worker_info(worker_id: int, workers: int, seed: int, dataset: Any) -> Any:
    return worker.WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)


def numpy_worker_seed(base_seed: int, worker_id: int) -> Any:
    return worker._generate_state(base_seed, worker_id)  # type: ignore[no-untyped-call]


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves


def persistent_buffers(module: torch.nn.Module, recurse: bool = True) -> list[tuple[str, torch.Tensor]]:
    """Return the buffers in the module's `state_dict`, without calling that, since it may need all ranks."""
    return [
        (name, buffer)
        for path, inner in (module.named_modules() if recurse else [("", module)])
        for name, buffer in inner.named_buffers(path, recurse=False)
        if name.rpartition(".")[2] not in inner._non_persistent_buffers_set
    ]
