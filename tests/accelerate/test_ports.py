"""A script's own DataLoader under `prepare`, with `accelerator.prepare` as the oracle."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from resumable import ResumableDataLoader, ResumableDataset, ResumableError
from resumable.accelerate import prepare
from tests.support import torch_programs as programs
from tests.support.data import flat
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = list(range(22))


class Unsharded(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 24

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 24))


LOADERS = {
    "in order": lambda: DataLoader(ROWS, 4),
    "shuffle": lambda: DataLoader(ROWS, 4, shuffle=True),
    "drop_last": lambda: DataLoader(ROWS, 4, drop_last=True),
    "sampler": lambda: DataLoader(ROWS, 4, sampler=programs.ByEpoch(22)),
    "class": lambda: DataLoader(Unsharded(), 4),
}


def script(loader, prepare_loader, folder=None, resume_at=0, **configuration):
    """As Accelerate's examples: the schedule is sized before `prepare`, and a resume starts at `step // len`."""
    torch.manual_seed(0)
    configuration = DataLoaderConfiguration(use_seedable_sampler=True, **configuration)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 3 * len(loader))
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    loader = prepare_loader(accelerator, loader)
    if resume_at:
        accelerator.load_state(folder / str(resume_at))
    steps = []
    for _ in range(resume_at // len(loader), 3):
        for batch in loader:
            steps.append((batch.tolist(), scheduler.get_last_lr()[0], accelerator.gather_for_metrics(batch).tolist()))
            optimizer.step()
            scheduler.step()
            if folder and not resume_at:
                accelerator.save_state(folder / str(len(steps)))
                accelerator.wait_for_everyone()
    return steps


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("options", [{}, pytest.param({"split_batches": True}, marks=pytest.mark.slow)], ids=str)
def test_a_ported_script_trains_as_stock_and_resumes_at_every_step(name, options, tmp_path):
    def work(_):
        steps = script(LOADERS[name](), prepare, tmp_path, **options)
        assert steps == script(LOADERS[name](), Accelerator.prepare, **options)
        for step in range(1, len(steps)):
            assert script(LOADERS[name](), prepare, tmp_path, step, **options) == steps[step:], step

    run_ranks(2, work, join=False)


def test_a_schedule_from_the_length_of_one_rank_is_refused_and_a_plain_loader_is_right():
    def work(_):
        with pytest.raises(ResumableError, match="before prepare"):
            script(ResumableDataLoader(ResumableDataset(range(24)), 4), prepare)
        stock = script(DataLoader(range(24), 4), Accelerator.prepare)
        assert script(DataLoader(ResumableDataset(range(24)), 4), prepare) == stock
        assert script(ResumableDataLoader(range(24), 4), prepare) == stock

    run_ranks(2, work, join=False)


def test_set_epoch_can_name_the_saved_epoch_and_skipping_is_refused(tmp_path):
    def work(_):
        accelerator = Accelerator(cpu=True)
        loader = prepare(accelerator, DataLoader(ROWS, 11))
        for _ in loader:
            accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert loader.epoch == 1
        loader.set_epoch(0)
        assert list(loader) == []
        with pytest.raises(ResumableError, match="Delete that call"):
            accelerator.skip_first_batches(loader, 1)

    run_ranks(1, work, join=False)


def test_a_stock_checkpoint_follows_on_change(tmp_path):
    def work(_):
        Accelerator(cpu=True).save_state(tmp_path / "stock")
        accelerator = Accelerator(cpu=True)
        prepare(accelerator, DataLoader(ResumableDataset(ROWS), 4))
        with pytest.raises(ResumableError, match='on_change="restart"'):
            accelerator.load_state(tmp_path / "stock")
        accelerator = Accelerator(cpu=True)
        loader = prepare(accelerator, DataLoader(ResumableDataset(ROWS, on_change="restart"), 4))
        accelerator.load_state(tmp_path / "stock")
        assert next(iter(loader)).tolist() == ROWS[:4]
        accelerator.save_state(tmp_path / "own")
        list(loader)
        accelerator.load_state(tmp_path / "own")
        assert next(iter(loader)).tolist() == ROWS[4:8]

    run_ranks(1, work, join=False)


def test_rank_0_may_save_alone_with_saved_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("resumable.runtime.control.SECONDS_FOR_OTHERS_TO_SAVE", 0.3)

    def work(rank):
        accelerator = Accelerator(cpu=True)
        source = programs.datasets.Dataset.from_dict({"id": ROWS}).to_iterable_dataset(2).shuffle(seed=0, buffer_size=5)
        loader = prepare(accelerator, DataLoader(ResumableDataset(source, snapshot="rows"), 2))
        batches = []
        for batch in loader:
            batches.append(batch["id"].tolist())
            if len(batches) == 2 and rank == 0:
                accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert flat(batch["id"].tolist() for batch in loader) == flat(batches[2:])

    run_ranks(2, work, join=False)
