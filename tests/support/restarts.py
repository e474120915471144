"""A job for `torchrun`. Rank 1 of the first attempt dies, and each rank of the last writes the rows that it got.

With "early" it dies before it iterates, and else after some steps.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from resumable.runtime.distributed import meeting
from tests.support import data

if __name__ == "__main__":
    folder, when = Path(sys.argv[1]), sys.argv[2]
    is_first = not (folder / "died").exists()
    store, rank, size = next(dist.rendezvous("env://"))
    # torch's own keys would be taken from the earlier attempt too, so only ours are left in the shared store.
    dist.init_process_group("gloo", store=dist.PrefixStore(str(is_first), store), rank=rank, world_size=size)
    meeting.default_store = lambda: store
    loader = data.loader_over(data.numbers(200).shuffle(seed=0, buffer_size=20), sync_timeout=40)
    given = []
    if (folder / "state.pt").exists():
        state, given = torch.load(folder / "state.pt")
        loader.load_state_dict(state)

    def die():
        (folder / "died").touch()
        if when != "early":
            os.kill(os.getppid(), signal.SIGKILL)  # its whole node
        os.kill(os.getpid(), signal.SIGKILL)

    if is_first and rank == 1 and when == "early":
        time.sleep(1)  # rank 0 has begun to wait by now
        die()
    for batch in loader:
        dist.all_gather_object(step := [None] * size, batch["id"].tolist())
        given += data.flat(step)
        if rank == 0 and loader.step % 5 == 0:
            torch.save((loader.state_dict(), given), folder / "new.pt")
            os.replace(folder / "new.pt", folder / "state.pt")
        if is_first and rank == 1 and loader.step == 12:
            die()
    (folder / f"{rank}.json").write_text(json.dumps(given))
    dist.barrier()
    dist.destroy_process_group()
