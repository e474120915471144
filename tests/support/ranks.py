"""Real processes over gloo, forked so that they need not import anything again."""

import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import random
import signal
import socket
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

DIED = "died"


def free_port():
    """Below the ephemeral range, where no other connection takes it before rank 0 listens."""
    for port in random.SystemRandom().sample(range(10_000, 30_000), 50):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port")


def join_group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    dist.barrier()  # rank 0 may be connected, and exit with its store, while others still look for each other there


def _rank(work, rank, world_size, port, join, folder):
    os.setpgid(0, 0)
    multiprocessing.forkserver._forkserver.__init__()  # that of the test's process is no child of this one
    size, number = str(world_size), str(rank)
    os.environ.update(MASTER_PORT=str(port), RANK=number, LOCAL_RANK=number, WORLD_SIZE=size)
    os.environ.update(LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    try:
        if join:
            join_group()
        outcome = "returned", work(rank)
    except BaseException:
        outcome = "raised", traceback.format_exc()
    (folder / f"{rank}.part").write_bytes(pickle.dumps(outcome))
    (folder / f"{rank}.part").rename(folder / str(rank))


class Job:
    """Ranks that run `work(rank)`. Leaving the `with` kills what is left of them and their workers."""

    def __init__(self, world_size, work, join=True):
        self._folder = tempfile.TemporaryDirectory()
        arguments = (world_size, free_port(), join, Path(self._folder.name))
        fork = multiprocessing.get_context("fork")
        self.processes = [fork.Process(target=_rank, args=(work, rank, *arguments)) for rank in range(world_size)]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def kill(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def running(self):
        return any(process.is_alive() for process in self.processes)

    def results(self, limit):
        deadline = time.monotonic() + limit
        while self.running():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The ranks did not finish in {limit} s: {self._outcomes()}")
            time.sleep(0.01)
        outcomes = self._outcomes()
        errors = [f"rank {rank}: {value}" for rank, (how, value) in enumerate(outcomes) if how == "raised"]
        assert not errors, "\n".join(errors)
        return [value for _, value in outcomes]

    def _outcomes(self):
        files = [Path(self._folder.name, str(rank)) for rank in range(len(self.processes))]
        return [pickle.loads(file.read_bytes()) if file.exists() else (DIED, DIED) for file in files]


def run_ranks(world_size, work, limit=90, join=True):
    with Job(world_size, work, join) as job:
        return job.results(limit)
