import os
import random
from itertools import count, islice
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import GradientAccumulationPlugin
from torch.utils.data import DataLoader

from resumable import ResumableDataset, ResumableError
from resumable.__main__ import main
from resumable.accelerate import prepare
from tests.support import data
from tests.support.data import advanced, flat, ids, loader_over, resumed
from tests.support.ranks import run_ranks
from tests.support.training import ddp

SOURCE = data.numbers(60, 3).filter(lambda row: row["id"] % 7).shuffle(seed=0, buffer_size=8)
ROWS = [number for number in range(60) if number % 7]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sync_with_dataloader", [True, False])
def test_a_state_from_after_any_batch_resumes_to_the_same_weights(sync_with_dataloader, tmp_path, capsys):
    def train(folder=None):
        torch.manual_seed(0)
        plugin = GradientAccumulationPlugin(3, sync_with_dataloader=sync_with_dataloader)
        accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
        model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        loader, synced, saves = prepare(accelerator, loader_over(SOURCE)), [], count(1)
        torch.manual_seed(accelerator.process_index)
        if folder:
            accelerator.load_state(folder)
        while loader.epoch < 2:
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch["id"][:, None] / 60).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                synced += [(loader.epoch, loader.step)] * accelerator.sync_gradients
                if not folder:
                    accelerator.save_state(tmp_path / str(next(saves)))
                    accelerator.wait_for_everyone()
        return synced, [each.tolist() for each in model.parameters()]

    def work(_):
        synced, weights = train()
        by_epoch = [(epoch, step) for epoch in (0, 1) for step in (3, 6, 7)]
        assert synced == (by_epoch if sync_with_dataloader else [(0, 3), (0, 6), (1, 2), (1, 5)])
        for batches in range(1, 12):
            later = [(epoch, step) for epoch, step in synced if 7 * epoch + step > batches]
            assert train(tmp_path / str(batches)) == (later, weights), batches

    run_ranks(2, work, join=False)
    assert main(["inspect", str(tmp_path / "5")]) == 0
    assert "epoch 0, step 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"split_batches": True}, 32), ({"even_batches": False}, 24), ({"non_blocking": True}, 32)],
    ids=str,
)
def test_the_ranks_get_batches_of_the_sizes_that_accelerate_gives(options, rows):
    def work(_):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        stock = accelerator.prepare(DataLoader(range(rows), 8))
        ours = prepare(accelerator, loader_over(range(rows), 8, lanes=None if rows == 32 else 1))
        return [[batch.tolist() for batch in loader] for loader in (stock, ours)]

    stock, ours = zip(*run_ranks(2, work, join=False), strict=True)
    assert [list(map(len, batches)) for batches in ours] == [list(map(len, batches)) for batches in stock]
    assert sorted(flat(flat(ours))) == list(range(rows))


def test_nothing_is_pinned_on_mps_and_every_gpu_is_seeded(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch, "get_device_module", lambda: module)
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)
    module = mock.Mock()
    assert len(list(loader_over(range(8), pin_memory=True, seed_steps=True))) == module.manual_seed_all.call_count == 2


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 2), (3, 0)])
def test_metrics_gather_each_row_once(ranks, workers):
    def work(_):
        accelerator, tensors, texts = Accelerator(cpu=True), [], []
        for batch in prepare(accelerator, DataLoader(ResumableDataset(SOURCE), 4, num_workers=workers)):
            tensors += accelerator.gather_for_metrics({"ids": batch["id"]})["ids"].tolist()
            texts += accelerator.gather_for_metrics(batch["text"])
        assert texts == [f"row {number}" for number in tensors]
        plain = accelerator.prepare(DataLoader(range(7), 2))
        assert flat(accelerator.gather_for_metrics(batch).tolist() for batch in plain) == list(range(7))
        return sorted(tensors)

    assert run_ranks(ranks, work, join=False) == [ROWS] * ranks


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"dispatch_batches": False}, {"use_stateful_dataloader": True}], ids=str)
def test_a_bare_prepare_names_the_call_to_use(options, workers):
    def work(_):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        with pytest.raises(ResumableError, match=r"resumable\.accelerate\.prepare"):
            list(accelerator.prepare(loader_over(SOURCE, num_workers=workers)))

    run_ranks(2, work, join=False)


def test_fabric_does_not_divide_the_data_again_and_keeps_the_seeds():
    def work(_):
        fabric = lightning.Fabric(accelerator="cpu", **ddp(2))
        fabric.launch()
        plain = fabric.setup_dataloaders(DataLoader(ResumableDataset(SOURCE), 4))
        ours = fabric.setup_dataloaders(loader_over(SOURCE, seed_steps=True))
        assert [draws() for _ in ours] == [draws() for _ in loader_over(SOURCE, seed_steps=True)]
        return flat(ids(plain))

    assert sorted(flat(run_ranks(2, work, join=False))) == ROWS


def draws(device="cpu"):
    return random.random(), np.random.rand(), torch.rand((), device=device).item()


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_seeded_steps_differ_by_epoch_step_and_rank_and_repeat_after_a_resume(device):
    def work(_):
        def make():
            return loader_over(SOURCE, seed_steps=True)

        loader = make()
        whole = [draws(device) for _ in range(2) for _ in loader]
        assert [draws(device) for _ in islice(resumed(make(), advanced(make(), 3).state_dict()), 2)] == whole[3:5]
        return flat(whole)

    values = flat(run_ranks(2, work))
    assert len(set(values)) == len(values) == 2 * 2 * 7 * 3


@needs_gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned_and_reach_the_gpu_beside_nccl(workers):
    def work(rank):
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl")
        assert all(batch["id"].is_pinned() for batch in loader_over(SOURCE, pin_memory=True, num_workers=workers))
        accelerator = Accelerator()
        gathered = [accelerator.gather_for_metrics(batch["id"]) for batch in prepare(accelerator, loader_over(SOURCE))]
        assert all(each.is_cuda for each in gathered)
        return sorted(torch.cat(gathered).tolist())

    assert run_ranks(min(2, torch.cuda.device_count()), work, join=False)[0] == ROWS


@needs_gpu
def test_workers_start_under_a_default_device():
    def work(_):
        torch.set_default_device("cuda")
        return sorted(flat(ids(loader_over(SOURCE, num_workers=1))))

    assert run_ranks(1, work, join=False) == [ROWS]
