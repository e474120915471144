import logging
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import warnings
from collections import Counter
from functools import partial

import datasets
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

from resumable import ResumableDataLoader, ResumableError
from resumable.runtime.distributed import meeting
from resumable.support.torch_internals import default_store
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed, steps
from tests.support.ranks import DIED, free_port, run_ranks

SOURCE = data.numbers(200, shards=5).shuffle(seed=1, buffer_size=12)
pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


def with_collectives(loader):
    batches = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        batches.append(batch["id"].tolist())
    return batches


def in_steps(sequence, world_size):
    return [sorted(sequence[start : start + world_size]) for start in range(0, len(sequence), world_size)]


def test_the_reported_shape(tmp_path):
    train = data.jsonl(tmp_path, [3000, 90, 140, 400]).shuffle(seed=0, buffer_size=100)

    def work(rank):
        loader, validation = loader_over(train, 50, num_workers=2), loader_over(data.numbers(37))
        first = with_collectives(loader)
        dist.barrier()
        return first, with_collectives(validation), with_collectives(loader)

    results = run_ranks(2, work)
    for part, size in enumerate((3630, 37, 3630)):
        one, other = (result[part] for result in results)
        assert len(one) == len(other)
        assert set(flat(one + other)) == set(range(size))
        assert len(one + other) - len(set(map(tuple, one + other))) <= 1


SHAPES = {
    "one huge shard": lambda folder: data.jsonl(folder, [150, 2, 5, 1]),
    "a single shard": lambda folder: data.parquet(folder, [50]),
    "fewer rows than ranks": lambda folder: data.jsonl(folder, [2]),
    "a filter empties a rank": lambda folder: data.numbers(90, 3).filter(lambda row: row["id"] >= 43),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_ranks_finish_together(shape, tmp_path):
    source = SHAPES[shape](tmp_path)
    sequence = ids(loader_over(source, lanes=3))
    assert sorted(flat(sequence)) == [row["id"] for row in source]

    def work(rank):
        pad, drop = (with_collectives(loader_over(source, last_step=how)) for how in ("pad", "drop"))
        return pad, drop, ids(loader_over(source, last_step="uneven"))

    pad, drop, uneven = zip(*run_ranks(3, work), strict=True)
    expected, whole = in_steps(sequence, 3), len(sequence) // 3
    assert steps(uneven) == expected
    assert steps(drop) == steps(pad)[:whole] == expected[:whole]
    assert [len(batches) for batches in pad] == [len(expected)] * 3
    assert set(map(tuple, steps(pad)[-1])) == set(map(tuple, expected[-1]))


def test_a_batch_may_hold_anything_and_len_is_exact():
    def collate(rows):
        return {"rows": rows, "large": torch.full((70_000,), rows[0]["id"]), "kind": Counter(a=1)}

    def work(rank):
        loader = loader_over(data.numbers(30), lanes=1, last_step="uneven", collate_fn=collate)
        return len(loader), list(map(data.exactly, loader))

    expected = list(map(data.exactly, loader_over(data.numbers(30), collate_fn=collate)))
    assert run_ranks(3, work) == [(len(expected[rank::3]), expected[rank::3]) for rank in range(3)]


def test_elastic_resume(tmp_path):
    source = data.parquet(tmp_path, [130, 9, 61]).filter(lambda row: row["id"] % 7).shuffle(seed=2, buffer_size=10)
    reference = loader_over(source, lanes=4)
    sequence, next_epoch = ids(reference), ids(reference)

    def leg(state, workers, count, rank):
        loader = loader_over(source, num_workers=workers)
        batches = iter(resumed(loader, state) if state else loader)
        return ids(next(batches) for _ in range(count)), loader.state_dict()

    given, states = zip(*run_ranks(2, partial(leg, None, 2, 5)), strict=True)
    assert steps(given) == in_steps(sequence[:10], 2)
    assert states[0] == states[1]
    given, states = zip(*run_ranks(3, partial(leg, states[0], 1, 7)), strict=True)
    assert steps(given) == in_steps(sequence[10:31], 3)
    alone = resumed(loader_over(source), states[2])
    assert (ids(alone), ids(alone)) == (sequence[31:], next_epoch)


def test_every_cut_resumes_on_every_rank(tmp_path):
    source = data.jsonl(tmp_path, [60, 5, 20]).shuffle(seed=0, buffer_size=7)
    assert (
        run_ranks(2, lambda rank: data.assert_resumes_at_every_step(lambda: loader_over(source, lanes=3))) == [None] * 2
    )


def test_tensor_parallel_peers_get_the_same_batches():
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        by_group = ids(loader_over(SOURCE, dataset={"group": mesh["dp"].get_group()}))
        dist.barrier()  # ranks 1 and 3 find each other through rank 0's store
        by_numbers = ids(loader_over(SOURCE, dataset={"rank": rank // 2, "world_size": 2}))
        alone = ids(loader_over(SOURCE, dataset={"rank": 0, "world_size": 1})) if rank == 3 else None
        assert by_group == by_numbers
        return by_group, alone

    results = run_ranks(4, work)
    assert results[0][0] == results[1][0]
    assert results[2][0] == results[3][0]
    assert steps([results[0][0], results[2][0]]) == in_steps(ids(loader_over(SOURCE, lanes=2)), 2)
    assert results[3][1] == ids(loader_over(SOURCE))


def test_breaks_and_other_loaders_leave_the_exchange_in_step():
    def work(rank):
        train, validation, given = loader_over(SOURCE, num_workers=1), loader_over(data.numbers(20)), []
        for count in (3, 1, 100):
            for number, batch in enumerate(train, 1):
                given.append(batch["id"].tolist())
                if number % 5 == 0:
                    assert len(with_collectives(validation)) == 3
                if rank == 0:
                    train.state_dict()
                if number == count:
                    break
        return given

    assert steps(run_ranks(2, work)) == in_steps(ids(loader_over(SOURCE, lanes=2)), 2)


def caught(action):
    try:
        action()
    except Exception as error:
        return type(error), f"{error} {error.__cause__}"


@pytest.mark.parametrize("fate", ["never iterates", "stalls", "dies"])
def test_no_endless_wait(fate, tmp_path):
    def work(rank):
        loader = loader_over(SOURCE, sync_timeout=2)
        if rank == 0:
            error = caught(lambda: list(loader))
            (tmp_path / "raised").touch()
            return error
        if fate != "never iterates":
            advanced(loader, 2)
        if fate == "dies":
            os._exit(1)
        while not (tmp_path / "raised").exists():
            time.sleep(0.05)

    (kind, message), other = run_ranks(2, work, limit=40)
    assert (kind, other) == (ResumableError, DIED if fate == "dies" else None)
    assert ("rank(s) [1] to start iterating" if fate == "never iterates" else "batches after step") in message
    assert "sync_timeout" in message


@pytest.mark.parametrize("kind", ["stream", "sampler"])
def test_a_killed_worker_is_an_error_on_every_rank_though_its_own_rank_lives_on(kind, tmp_path):
    def train(rank, batches):
        for step, _ in enumerate(batches):
            if (rank, step) == (1, 2):
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
                time.sleep(0.3)  # torch would raise here, in the training step

    def work(rank):
        options = {"num_workers": 1, "sync_timeout": 60}
        if kind == "stream":
            loader = loader_over(range(10**6), **options)
        else:
            loader = ResumableDataLoader(range(10**6), 4, shuffle=True, **options)
        batches = iter(loader)
        error = caught(partial(train, rank, batches))
        (tmp_path / str(rank)).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        return error

    for _, message in run_ranks(2, work, limit=30):
        assert re.search("DataLoader worker.*(killed by signal|exited unexpectedly)", message)


def test_a_rank_that_is_cut_off_from_the_store_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr(meeting, "SECONDS_TO_FIND_ABSENT", 0.5)

    def work(rank):
        if rank == 0:  # its store keeps the connection open, and never answers
            (tmp_path / "host").write_text(str(os.getpid()))
        dist.barrier()
        if rank == 0:
            while not (tmp_path / "raised").exists():
                time.sleep(0.05)
            return None
        host = int((tmp_path / "host").read_text())
        os.kill(host, signal.SIGSTOP)
        error = caught(lambda: list(loader_over(SOURCE, sync_timeout=1)))
        (tmp_path / "raised").touch()
        os.kill(host, signal.SIGCONT)
        return error

    kind, message = run_ranks(2, work, limit=20)[1]
    assert kind is ResumableError
    assert "has not answered within 1 s (sync_timeout)" in message


def wait_until_rank_0_is_gone():
    """It hosts the job's store."""
    with pytest.raises(dist.DistNetworkError):
        default_store().wait(["a key that nobody sets"])


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_rank_that_reads_by_itself_outlives_rank_0(world_size):
    def read():
        return ids(loader_over(SOURCE, dataset={"rank": 0, "world_size": world_size}))

    def work(rank):
        if rank == 1:
            wait_until_rank_0_is_gone()
            return read(), read()  # a first write to a closed connection may go unnoticed

    assert run_ranks(3, work) == [None, (read(), read()), None]


def test_a_group_that_starts_after_rank_0_has_gone_is_told_the_remedy():
    def work(rank):
        group = dist.new_group([1, 2])
        dist.barrier()
        if rank != 0:
            wait_until_rank_0_is_gone()
            return caught(lambda: iter(loader_over(SOURCE, dataset={"group": group})))

    for rank, (kind, message) in enumerate(run_ranks(3, work)[1:], 1):
        assert kind is ResumableError
        assert f"Rank {rank} cannot reach the job's store" in message
        assert "dist.barrier()" in message


class Odd(Exception):
    def __init__(self, left, right):
        super().__init__(f"{left} and {right}")


def test_an_error_on_one_rank_is_raised_on_all():
    def explode(row):
        if row["id"] == 150:
            raise Odd(1, 2)
        return row

    results = run_ranks(2, lambda rank: caught(lambda: list(loader_over(SOURCE.map(explode), num_workers=1))))
    for kind, message in results:
        assert kind is Odd
        assert "1 and 2 (in row 30 of shard 'part 3')" in message
        assert "in explode" in message


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda rank: loader_over(data.numbers(20 + rank)), "source is"),
        (lambda rank: loader_over(SOURCE, dataset={"seed": rank}), "seed is 0 on rank 0 and 1 on rank 1"),
        (lambda rank: loader_over(SOURCE, 2 + rank), "batch_size is 2"),
    ],
)
def test_ranks_that_disagree_are_told(build, named):
    for kind, message in run_ranks(2, lambda rank: caught(lambda: iter(build(rank)))):
        assert kind is ResumableError
        assert named in message


def test_each_warning_is_shown_once_by_rank_0(capfd):
    def noisy(row):
        warnings.warn("on every row", FutureWarning, stacklevel=1)
        datasets.logging.get_logger("datasets.somewhere").warning("from datasets")
        if row["id"] == 199:
            warnings.warn("on the last rank", stacklevel=1)
        return row

    def work(rank):
        records = []
        handler = logging.Handler()
        handler.emit = lambda record: records.append(record.getMessage())
        logging.getLogger("datasets").addHandler(handler)
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Python's, since these ranks fork
            for workers in (1, 0):
                loader = loader_over(data.numbers(200).map(noisy), num_workers=workers)
                ids(loader), ids(loader)
        return sorted((str(each.message), each.category) for each in shown), records

    expected = [("on every row", FutureWarning), ("on the last rank", UserWarning)], ["from datasets"]
    assert run_ranks(2, work) == [expected, ([], [])]
    assert capfd.readouterr().err.count("from datasets") <= 1


def test_distributed_checkpoint_loads_on_another_world_size(tmp_path):
    sequence = ids(loader_over(SOURCE, lanes=2))

    def load(rank):
        loader = loader_over(SOURCE, last_step="uneven")
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        return ids(loader)

    run_ranks(2, lambda rank: bool(dcp.save({"loader": advanced(loader_over(SOURCE), 4)}, checkpoint_id=tmp_path)))
    assert steps(run_ranks(3, load)) == in_steps(sequence[8:], 3)


PROGRAM = """
import pickle, sys, torch.distributed as dist
from tests.support import data
loader = data.loader_over(data.numbers(200, shards=5).shuffle(seed=1, buffer_size=12), lanes=3, last_step="uneven")
dist.init_process_group("gloo")
with open(f"{sys.argv[1]}/{dist.get_rank()}", "wb") as file:
    pickle.dump(data.ids(loader), file)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_nodes_of_two_ranks_under_torchrun(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**os.environ, "PYTHONPATH": os.getcwd()}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", tmp_path / "program.py", tmp_path], env=environment)
        for node in range(2)
    ]
    try:
        assert [node.wait(150) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    given = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(4)]
    assert steps(given) == in_steps(ids(loader_over(SOURCE, lanes=3)), 4)
