import lightning
import pytest
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from resumable import ResumableDataLoader, ResumableError
from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.training import UNCOUNTED, ddp

pytestmark = pytest.mark.filterwarnings("ignore")


def test_an_unwrapped_loader_resumes_in_a_later_epoch(tmp_path):
    def work(_):
        fabric = lightning.Fabric(accelerator="cpu", **ddp(2))
        fabric.launch()

        def make():
            return fabric.setup_dataloaders(ResumableDataLoader(list(range(20)), 2, shuffle=True))

        loader = make()
        batches = []
        for _ in range(3):
            for batch in loader:
                batches.append(batch.tolist())
                if len(batches) == 7:
                    fabric.save(tmp_path / "state.ckpt", {"loader": loader})
        fresh = make()
        fabric.load(tmp_path / "state.ckpt", {"loader": fresh})
        assert [batch.tolist() for _ in range(2) for batch in fresh] == batches[7:]
        assert batches[:5] != batches[5:10]
        return data.flat(batches[:5])

    assert sorted(data.flat(run_ranks(2, work))) == list(range(20))


def test_a_sharded_save_of_the_loader_is_refused_with_a_recipe_that_works(tmp_path):
    def work(_):
        strategy = ModelParallelStrategy(lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1)
        fabric = lightning.Fabric(accelerator="cpu", **{**ddp(2), "strategy": strategy})
        fabric.launch()
        model = fabric.setup(torch.nn.Linear(2, 2))
        loader, fresh = (fabric.setup_dataloaders(data.loader_over(UNCOUNTED, 2)) for _ in range(2))
        batches = iter(loader)
        next(batches)
        with pytest.raises(ResumableError, match=r"loader\.load_state_dict"):
            fabric.save(tmp_path / "refused", {"model": model, "loader": loader})
        fabric.save(tmp_path / "saved", {"model": model, "loader": loader.state_dict()})
        state = {"model": model, "loader": None}
        fabric.load(tmp_path / "saved", state)
        fresh.load_state_dict(state["loader"])
        assert data.ids(fresh) == data.ids(batches)

    run_ranks(2, work)


def test_options_survive_the_rebuild_that_adds_a_distributed_sampler():
    options = {"seed_steps": True, "auto_ack": False, "sync_timeout": 77, "last_step": "drop"}

    def work(_):
        fabric = lightning.Fabric(accelerator="cpu", **ddp(2))
        fabric.launch()
        loader = fabric.setup_dataloaders(ResumableDataLoader(list(range(20)), 2, shuffle=True, **options))
        next(iter(loader))
        loader.ack()
        return type(loader.sampler).__name__, {name: getattr(loader, name) for name in options}

    assert run_ranks(2, work) == [("DistributedSampler", options)] * 2
