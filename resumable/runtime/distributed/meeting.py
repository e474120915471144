"""How ranks find each other through the job's store.

`torchrun` keeps one store over all its restarts, so a key in it may come from an attempt that has died. Each rank
therefore brings a fresh random token, and the ranks continue under a prefix that is made from all their tokens.
"""

import secrets
import time
from concurrent.futures import wait
from typing import Any

import torch.distributed as dist

from resumable.order.rng import digest
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.support.threads import on_daemon_thread
from resumable.support.torch_internals import default_store

FIRST_PAUSE = 0.001
LONGEST_PAUSE = 0.1  # seconds between two looks at the store
SECONDS_TO_FIND_ABSENT = 5.0


def meet(group: DataParallelGroup, purpose: str, timeout: float) -> tuple[Any, list[int]]:
    """Wait for all members to call this. Returns their own part of the store, and the ranks that did not come.

    A request to the store has no time limit of its own, and never returns if the network fails. So the requests run on
    a daemon thread, which is left behind in that case.
    """
    outcome = on_daemon_thread(lambda: _meet(group, purpose, timeout), "resumable-meeting")
    wait([outcome], timeout + SECONDS_TO_FIND_ABSENT)
    if not outcome.done():
        raise TimeoutError(f"it has not answered within {timeout:g} s (sync_timeout).")
    return outcome.result()


def _meet(group: DataParallelGroup, purpose: str, timeout: float) -> tuple[Any, list[int]]:
    store = dist.PrefixStore(f"resumable/{purpose}/{digest(group.members)}", default_store())
    token = secrets.token_hex(8)
    store.set(f"token/{group.rank}", token)
    deadline = time.monotonic() + timeout
    pause = FIRST_PAUSE
    meeting = None
    ranks = range(group.world_size)
    while not (meeting and store.check([f"{meeting}/agreed"])):
        if time.monotonic() > deadline:
            return None, _absent(store, group, meeting)
        if group.rank == 0 and store.check(keys := [f"token/{rank}" for rank in ranks]):
            store.set("invited", b" ".join(store.multi_get(keys)).decode())
        invited = store.get("invited").decode() if store.check(["invited"]) else ""
        if token in invited:
            meeting = digest(invited)
            store.set(f"{meeting}/accepted/{group.rank}", "")
        if group.rank == 0 and meeting and store.check([f"{meeting}/accepted/{rank}" for rank in ranks]):
            store.set(f"{meeting}/agreed", "")
            break
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
    return dist.PrefixStore(meeting, store), []


def _absent(store: Any, group: DataParallelGroup, meeting: str | None) -> list[int]:
    signs = f"{meeting}/accepted" if meeting else "token"
    others = [rank for rank in range(group.world_size) if rank != group.rank]
    absent = [rank for rank in others if not store.check([f"{signs}/{rank}"])]
    return [group.members[rank] for rank in absent or others[:1]]
