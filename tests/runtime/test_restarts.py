"""Jobs that lose a rank or a node, and checkpoints that not all ranks take part in alike."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from resumable import ResumableError
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over
from tests.support.ranks import Job, free_port, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCE = data.numbers(200).shuffle(seed=0, buffer_size=20)


def torchrun(folder, when, *options):
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options]
    command += ["-m", "tests.support.restarts", str(folder), when]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2])


def exit_codes(*launchers):
    try:
        return [launcher.wait(120) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()


@pytest.mark.slow
def test_torchrun_restarts_after_a_rank_died_before_its_first_batch(tmp_path):
    job = torchrun(tmp_path, "early", "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}")
    assert exit_codes(job) == [0]
    assert (tmp_path / "died").exists()
    assert sorted(json.loads((tmp_path / "1.json").read_text())) == list(range(200))


@pytest.mark.slow
def test_two_torchrun_nodes_resume_after_one_was_killed(tmp_path):
    def launch():
        options = ("--nnodes=2", f"--master-port={free_port()}")
        return exit_codes(*(torchrun(tmp_path, "late", *options, f"--node-rank={node}") for node in range(2)))

    assert launch() == [1, -signal.SIGKILL]
    assert launch() == [0, 0]
    given = json.loads((tmp_path / "0.json").read_text())
    assert given == flat(ids(loader_over(SOURCE, lanes=2)))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("form", ["loader", "state", "in the background"])
@pytest.mark.parametrize("idle", [0, 1])
def test_a_pipeline_stage_that_never_reads_does_not_spoil_the_checkpoint(idle, form, tmp_path):
    def make():
        return loader_over(SOURCE, dataset={"rank": 0, "world_size": 1})

    def work(rank):
        loader, firsts = make(), []
        for steps in (0, 3):
            advanced(loader, steps) if steps and rank != idle else None
            dist.barrier()
            state, folder = {"data": loader.state_dict() if form == "state" else loader}, tmp_path / str(steps)
            dcp.async_save(state, checkpoint_id=folder).result() if " " in form else dcp.save(
                state, checkpoint_id=folder
            )
            dcp.load({"data": (fresh := make())}, checkpoint_id=folder)
            firsts.append(fresh.step)
        assert data.through_file(loader.state_dict()) == loader.state_dict()
        return firsts, ids(fresh)

    assert run_ranks(3, work) == [([0, 3], ids(make())[3:])] * 3


def test_saved_rows_go_through_a_distributed_checkpoint(tmp_path):
    def work(_):
        loader, fresh = (loader_over(SOURCE, dataset={"snapshot": "rows"}) for _ in range(2))
        dcp.save({"data": advanced(loader, 3)}, checkpoint_id=tmp_path)
        dcp.load({"data": fresh}, checkpoint_id=tmp_path)
        return ids(fresh) == ids(loader)

    assert run_ranks(2, work) == [True, True]


@pytest.mark.slow
def test_workers_of_a_fork_server_end_with_their_rank(tmp_path):
    def work(_):
        batches = iter(loader_over(range(10**6), num_workers=1, multiprocessing_context="forkserver"))
        next(batches)
        (tmp_path / "worker").write_text(str(multiprocessing.active_children()[0].pid))
        os.kill(os.getpid(), signal.SIGKILL)

    def is_running(status):
        with suppress(FileNotFoundError, ProcessLookupError):
            return "zombie" not in status.read_text()

    with Job(1, work, join=False) as job:
        job.results(120)
        status, deadline = Path("/proc", (tmp_path / "worker").read_text(), "status"), time.monotonic() + 20
        while is_running(status):
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_an_interface_that_gloo_cannot_use_is_named():
    def work(_):
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        with pytest.raises(ResumableError, match="GLOO_SOCKET_IFNAME") as caught:
            iter(loader_over(SOURCE, sync_timeout=20))
        dist.barrier()
        return "Another rank" in str(caught.value)

    assert run_ranks(2, work) == [False, False]
