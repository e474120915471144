"""Emulates a worker of torch's DataLoader for a lane: its copy of the dataset, its worker info and its seeds."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from resumable.errors import ResumableError
from resumable.order.rng import seed_from
from resumable.sources.base import ShardedBy
from resumable.streams.context import Context
from resumable.streams.rows.randomness import RngStates, seed_all, seeded
from resumable.support.scopes import reads_for_all_ranks
from resumable.support.torch_internals import numpy_worker_seed, swap_worker_info, worker_info


def shards_by_rank(sharded_by: ShardedBy) -> bool:
    return sharded_by in ("ranks", "both")


def shards_by_worker(sharded_by: ShardedBy) -> bool:
    return sharded_by in ("workers", "both")


class Role(NamedTuple):
    """What one lane does in one epoch."""

    worker_id: int
    workers: int  # 0 means that `get_worker_info()` returns None
    base_seed: int
    reads_for_all_ranks: bool
    is_persistent: bool = False
    calls_init: bool = True  # False under another loader, which has called `worker_init_fn` itself
    # Under another loader, several lanes may run the same stream. Each then keeps one part of its rows.
    part: int = 0
    parts: int = 1


def role_of(context: Context, sharded_by: ShardedBy, named_seed: int | None) -> Role:
    layout = context.reading.layout
    if not (lanes := layout.class_lanes):
        return _role_under_another_loader(context, sharded_by)
    worker_id, rank = divmod(context.lane, lanes.ranks)
    seed = layout.seed_of_rank(rank) if named_seed is None else named_seed
    if context.epoch and not lanes.is_persistent:
        seed = seed_from((seed, context.epoch))
    return Role(worker_id, lanes.workers, seed, lanes.ranks == 1, lanes.is_persistent)


def _role_under_another_loader(context: Context, sharded_by: ShardedBy) -> Role:
    info = get_worker_info()
    workers = info.num_workers if info else 1
    ranks = context.lanes // workers
    worker_id, rank = divmod(context.lane, ranks)
    part, parts = (0, 1) if shards_by_rank(sharded_by) else (rank, ranks)
    if not shards_by_worker(sharded_by):
        part = part * workers + worker_id
        parts = parts * workers
        worker_id = 0
        workers = 1
    seed = seed_from((context.seed, context.epoch))
    return Role(worker_id, workers if info else 0, seed, not shards_by_rank(sharded_by), False, False, part, parts)


class LaneWorker:
    """A lane's dataset, set up as torch sets up a worker's."""

    def __init__(self, dataset: Any, role: Role, context: Context) -> None:
        is_shared = not context.services.is_only_lane or (role.workers and not get_worker_info())
        self.dataset = _copied(dataset) if is_shared else dataset
        self._role = role
        seed = role.base_seed + role.worker_id
        self._info = worker_info(role.worker_id, role.workers, seed, self.dataset) if role.workers else None
        with self.running(RngStates.current()):
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            np.random.seed(numpy_worker_seed(role.base_seed, role.worker_id))
            if role.workers and role.calls_init and context.services.worker_init_fn:
                context.services.worker_init_fn(role.worker_id)
            self._initial = RngStates.current()

    @contextmanager
    def running(self, rngs: RngStates) -> Iterator[None]:
        """The dataset's code runs only inside this block. It sees the lane's worker info and these RNG states."""
        outer = swap_worker_info(self._info)
        token = reads_for_all_ranks.set(self._role.reads_for_all_ranks)
        try:
            with seeded(rngs, shows_worker=True):
                yield
        finally:
            reads_for_all_ranks.reset(token)
            swap_worker_info(outer)

    def first_rngs(self, context: Context) -> RngStates:
        """Return the RNG states with which a pass over the dataset begins."""
        later = (context.epoch if self._role.is_persistent else 0, *context.repetitions)
        if not any(later):
            return self._initial
        # These follow from what `worker_init_fn` has left, so they agree between two lanes exactly if those did.
        with seeded(self._initial):
            seed_all((random.getrandbits(32), np.random.randint(1 << 31), int(torch.randint(1 << 31, ())), *later))
            return RngStates.current()


def _copied(dataset: Any) -> Any:
    try:
        return copy.deepcopy(dataset)
    except Exception as error:
        raise ResumableError(
            f"Several lanes share this process, and the {type(dataset).__name__} cannot be copied for each "
            f"({type(error).__name__}: {error}). Resume with as many workers as the state was saved with."
        ) from error
