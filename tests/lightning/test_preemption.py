import os
import signal

import datasets
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataset
from resumable.lightning import ResumableDataModuleMixin
from tests.support import data
from tests.support.ranks import DIED, run_ranks
from tests.support.training import Data, Model, ddp, fit, trained, trainer

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCE = data.numbers(80).shuffle(seed=0, buffer_size=6)


def with_workers():
    return Data(lambda _: DataLoader(ResumableDataset(SOURCE), 4, num_workers=1))


@pytest.fixture(scope="module")
def uninterrupted():
    return run_ranks(2, lambda _: fit(with_workers(), **ddp(2)))


def interrupted(folder, fault, make=with_workers, **options):
    def work(rank):
        model = Model(fault=lambda model, place: fault(rank, model.global_step, place))
        try:
            fit(make(), model, callbacks=[OnExceptionCheckpoint(folder)], **ddp(2), **options)
        except BaseException as error:
            return type(error).__name__, model.global_step

    return run_ranks(2, work)


def assert_goes_on(path, step, uninterrupted, make=with_workers, **options):
    resumed = run_ranks(2, lambda _: fit(make(), checkpoint=path, **ddp(2), **options))
    for (events, *end), (whole, *expected_end) in zip(resumed, uninterrupted, strict=True):
        assert (trained(events), end) == (trained(whole)[step:], expected_end)
        assert events == whole[-len(events) :]
    return resumed[0][0]


SIGNALS = {
    "rank 0": lambda rank, step: (rank, step) == (0, 3) and os.kill(os.getpid(), signal.SIGTERM),
    "rank 1": lambda rank, step: (rank, step) == (1, 3) and os.kill(os.getpid(), signal.SIGTERM),
    "a step apart": lambda rank, step: step == 3 + rank and os.kill(os.getpid(), signal.SIGTERM),
    "the workers too": lambda rank, step: step == 3 and os.killpg(0, signal.SIGTERM),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("reach", SIGNALS)
def test_sigterm_ends_the_step_and_saves(reach, uninterrupted, tmp_path):
    outcome = interrupted(tmp_path, lambda rank, step, place: place == "step" and SIGNALS[reach](rank, step))
    assert outcome == [("SIGTERMException", 4)] * 2
    assert_goes_on(tmp_path / "on_exception.ckpt", 4, uninterrupted)


def test_sigterm_during_validation(uninterrupted, tmp_path):
    def fault(rank, step, place):
        if (rank, place) == (1, "validation"):
            os.kill(os.getpid(), signal.SIGTERM)

    assert interrupted(tmp_path, fault) == [("SIGTERMException", 10)] * 2
    assert assert_goes_on(tmp_path / "on_exception.ckpt", 10, uninterrupted)[0][0] == "validated"


def test_slurms_requeue_signal_on_one_rank(uninterrupted, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/called\n')
    scontrol.chmod(0o755)

    def work(rank):
        slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 77}
        os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
        os.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"

        def fault(model, place):
            if (rank, model.global_step, place) == (1, 3, "step"):
                os.killpg(0, signal.SIGUSR1)

        options = {**ddp(2), "plugins": [SLURMEnvironment()], "default_root_dir": tmp_path}
        return fit(with_workers(), Model(fault=fault), **options)

    assert run_ranks(2, work) == uninterrupted
    assert (tmp_path / "called").read_text() == "requeue 77\n"
    assert_goes_on(tmp_path / "hpc_ckpt_1.ckpt", 4, uninterrupted)


@pytest.mark.parametrize("ckpt_path", [None, "last"])
@pytest.mark.parametrize("names", [("hpc_ckpt_1", "on_exception"), ("on_exception", "hpc_ckpt_1")], ids="-".join)
def test_under_slurm_the_newest_checkpoint_is_resumed(names, ckpt_path, tmp_path, monkeypatch):
    for steps, name in zip((2, 5), names, strict=True):
        fit(max_steps=steps, callbacks=[ModelCheckpoint(tmp_path, name)])
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "train")
    options = {"default_root_dir": tmp_path, "plugins": [LightningEnvironment()]}
    events = fit(checkpoint=ckpt_path, callbacks=[OnExceptionCheckpoint(tmp_path)], **options)[0]
    assert events[0][3] == 5


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("raising", [0, 1])
def test_an_exception_on_one_rank_leaves_a_complete_checkpoint(raising, uninterrupted, tmp_path, monkeypatch):
    monkeypatch.setattr("resumable.lightning.preemption.WAIT_FOR_OTHERS_TO_RAISE", 0.5)

    def fault(rank, step, place):
        if (rank, step, place) == (raising, 5, "step"):
            raise InterruptedError

    assert interrupted(tmp_path, fault)[raising] == ("InterruptedError", 5)
    assert_goes_on(tmp_path / "on_exception.ckpt", 5, uninterrupted)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("crash_at", [5, 25])
def test_the_reported_case(crash_at, tmp_path):
    tokens = [list(range(start, start + 7)) for start in range(0, 7 * 40, 7)]
    datasets.Dataset.from_dict({"tokens": tokens}).save_to_disk(tmp_path / "tokens", num_shards=4)

    def regroup(batch):
        joined = data.flat(batch["tokens"])
        return {"id": [joined[start] for start in range(0, len(joined) - 3, 4)]}

    class Reported(ResumableDataModuleMixin, pl.LightningDataModule):
        def setup(self, stage):
            source = datasets.load_from_disk(tmp_path / "tokens").to_iterable_dataset(num_shards=4)
            source = source.map(regroup, batched=True, remove_columns=["tokens"]).shuffle(seed=42, buffer_size=8)
            self.source = split_dataset_by_node(source, self.trainer.global_rank, self.trainer.world_size)

        def train_dataloader(self):
            dataset = ResumableDataset(self.source)
            return StatefulDataLoader(dataset, batch_size=2, num_workers=2, persistent_workers=True, drop_last=True)

    def fault(rank, step, place):
        if (step, place) == (crash_at, "step"):
            raise InterruptedError

    whole = run_ranks(2, lambda _: fit(Reported(), limit_val_batches=0, **ddp(2)))
    assert len(trained(whole[0][0])) == 32
    assert interrupted(tmp_path, fault, Reported, limit_val_batches=0) == [("InterruptedError", crash_at)] * 2
    assert_goes_on(tmp_path / "on_exception.ckpt", crash_at, whole, Reported, limit_val_batches=0)


class Collective(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        dist.barrier()


class Logging(Model):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("train", loss, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True, batch_size=1)
        return loss

    def configure_callbacks(self):
        return [Collective()]


def run_with_bar(bar, folder, checkpointing, **data):
    def work(_):
        options = {"enable_checkpointing": checkpointing, "default_root_dir": folder, "limit_val_batches": 0}
        model = Logging()
        trainer(callbacks=[bar()], enable_progress_bar=True, **options, **ddp(2)).fit(model, **data)
        return model.current_epoch

    return work


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_the_progress_bar_does_not_deadlock(bar, checkpointing, tmp_path):
    assert run_ranks(2, run_with_bar(bar, tmp_path, checkpointing, datamodule=Data())) == [2, 2]


@pytest.mark.slow
def test_the_progress_bar_deadlocks_without_us(tmp_path):
    loader = DataLoader([{"id": number} for number in range(16)], 4)
    with pytest.raises(TimeoutError):
        run_ranks(2, run_with_bar(TQDMProgressBar, tmp_path, False, train_dataloaders=loader), limit=8)


def test_a_sigterm_under_a_launcher_of_processes_saves_and_ends_the_parent(tmp_path):
    def fault(model, place):
        if (model.global_rank, model.global_step, place) == (1, 2, "step"):
            os.kill(os.getpid(), signal.SIGTERM)

    def work(_):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
            del os.environ[name]
        # This process is itself a fork. In a CUDA build, Lightning refuses it if an earlier test asked for a GPU.
        torch.cuda._is_in_bad_fork = lambda: False
        fit(model=Model(fault=fault), strategy="ddp_fork", devices=2, callbacks=[OnExceptionCheckpoint(tmp_path)])

    assert run_ranks(1, work, limit=40, join=False) == [DIED]
    assert torch.load(tmp_path / "on_exception.ckpt")["resumable"]["global_step"] == 3
