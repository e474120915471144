"""Running a recipe as a job of several ranks on this machine's CPU."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from resumable.cli.recipes import LoaderFunction
from resumable.errors import ResumableError
from resumable.support import diagnostics

Work = Callable[[LoaderFunction], Iterator[Any]]


class _Ended(NamedTuple):
    failure: str | None = None


def results_of_ranks(work: Work, recipe: LoaderFunction, ranks: int) -> Iterator[Any]:
    """Yield whatever `work` yields on any rank, as it arrives. The first failure ends the job, and is raised here."""
    processes = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    started = []
    running = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = processes.Pipe(duplex=False)
                arguments = work, recipe, rank, ranks, Path(folder, "store").as_uri(), theirs
                process = processes.Process(target=_run_rank, args=arguments)  # type: ignore[attr-defined]
                process.start()
                theirs.close()
                started.append(process)
                running[ours] = process
            while running:
                yield from _receive(running)
        finally:
            for process in started:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers
                process.kill()
                process.join()


def tell(progress: str) -> None:
    """Print a progress message on rank 0."""
    if diagnostics.is_leader():
        print(f"{progress} ...", file=sys.stderr, flush=True)


def _receive(running: dict[Any, Any]) -> Iterator[Any]:
    # A dead rank's workers keep its pipe open for a moment, so the processes are looked at too.
    wait(list(running), timeout=0.2)
    for pipe, process in list(running.items()):
        message: Any = None
        with suppress(EOFError):
            message = pipe.recv() if pipe.poll() else None
        if message is None and not process.is_alive():
            raise ResumableError(f"A rank died with exit code {process.exitcode}. If memory ran out, lower --ranks.")
        if isinstance(message, _Ended):
            if message.failure:
                raise ResumableError(message.failure)
            del running[pipe]
        elif message is not None:
            yield message


def _run_rank(work: Work, recipe: LoaderFunction, rank: int, ranks: int, store: str, pipe: Connection) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_command, daemon=True).start()
    os.dup2(2, 1)  # what the recipe prints is not part of the command's output
    sys.stdout = sys.stderr
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    diagnostics.logger.setLevel(logging.WARNING)
    # The ranks of a real job share no random state, and a recipe must not depend on that.
    np.random.seed()
    torch.default_generator.seed()
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
        for result in work(recipe):
            pipe.send(result)
        pipe.send(_Ended())
    except BaseException as error:
        pipe.send(_Ended(recipe.describe(error)))
    signal.pause()  # if it left, the other ranks would fail of that, and hide the cause


def _end_with_command() -> None:
    command = multiprocessing.parent_process()
    assert command
    command.join()
    os.killpg(0, signal.SIGKILL)
