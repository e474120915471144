"""ZeRO-2 over gloo. DeepSpeed is imported in the ranks alone, since it changes torch."""

import os

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint

from resumable import ResumableDataLoader, ResumableDataset, ResumableError
from resumable.accelerate import prepare
from resumable.transformers import ResumableTrainer
from tests.support import causal, training
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")

ZERO = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}


def on(ranks, work):
    def with_deepspeed(rank):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        assert PartialState(cpu=True).num_processes == ranks  # without a GPU, Accelerate would see one
        return work(deepspeed)

    return run_ranks(ranks, with_deepspeed, limit=200, join=False)


def test_the_position_travels_in_client_state(tmp_path):
    def work(deepspeed, resumes):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        config = {**ZERO, "train_micro_batch_size_per_gpu": 2}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
        loader, batches = ResumableDataLoader(ResumableDataset(range(40), shuffle_buffer=8), 2), []
        if resumes:
            loader.load_state_dict(engine.load_checkpoint(tmp_path)[1]["data"])
        for batch in loader:
            engine.backward((engine(batch[:, None].float()) - 3).square().mean())
            engine.step()
            batches.append(batch.tolist())
            if loader.step == 4:
                engine.save_checkpoint(tmp_path, client_state={"data": loader.state_dict()})
        return batches, model.weight.item()

    whole = on(2, lambda deepspeed: work(deepspeed, False))
    assert on(2, lambda deepspeed: work(deepspeed, True)) == [(batches[4:], weight) for batches, weight in whole]


def test_the_trainer_resumes_under_zero(tmp_path):
    config = {**ZERO, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    options = {"max_steps": 8, "gradient_accumulation_steps": 2, "deepspeed": config, "optim": "adamw_torch"}
    options |= {"source": causal.UNCOUNTED, "use_cpu": False}
    whole = on(2, lambda _: causal.train(tmp_path, **options))
    resumed = on(2, lambda _: causal.train(tmp_path, checkpoint=tmp_path / "checkpoint-3", **options))
    assert (tmp_path / "checkpoint-3" / "global_step3").is_dir()
    assert resumed == [(steps[3:], weights) for steps, weights in whole]


def loader():
    return ResumableDataLoader(ResumableDataset(range(12)), 3)


def accelerator_with(**config):
    config = {**ZERO, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 1, **config}
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))


def test_prepare_fills_in_an_auto_batch_size():
    def work(_):
        accelerator, model = accelerator_with(), torch.nn.Linear(1, 1)
        prepare(accelerator, loader())
        engine, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        return engine.train_batch_size()

    assert on(2, work) == [6, 6]


def test_automatic_tensor_parallelism_needs_a_group():
    def work(_):
        with pytest.raises(ResumableError, match="some ranks need the same batches"):
            prepare(accelerator_with(tensor_parallel={"autotp_size": 2}), loader())

    on(2, work)


def test_sequence_parallel_ranks_pool_different_batches():
    def work(_):
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

        accelerator, rows = accelerator_with(), [torch.full([2], number) for number in range(4)]
        accelerator.state.parallelism_config = ParallelismConfig(sp_backend="deepspeed", sp_size=2)
        rows = [dict.fromkeys(["input_ids", "position_ids", "labels"], row) for row in rows]
        prepared = prepare(accelerator, ResumableDataLoader(ResumableDataset(rows), 1))
        pooled = UlyssesSPDataLoaderAdapter(
            prepared, accelerator.process_index, torch.distributed.group.WORLD, 2, "cpu"
        )
        return sorted(batch["input_ids"].item() for batch in pooled)

    assert on(2, work) == [[0, 1, 2, 3]] * 2


def test_the_trainer_refuses_a_step_that_ends_among_pooled_batches(tmp_path):
    class Pooling(ResumableTrainer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.accelerator.state.parallelism_config = ParallelismConfig(sp_backend="deepspeed", sp_size=2)

    def work(_):
        with pytest.raises(ResumableError, match="gradient_accumulation_steps a multiple of 2"):
            causal.train(tmp_path, kind=Pooling, max_steps=2, gradient_accumulation_steps=3)

    on(2, work)


def test_lightning_resumes_under_zero(tmp_path):
    from lightning.pytorch.strategies import DeepSpeedStrategy

    class OnTheCpu(DeepSpeedStrategy):
        """Lightning allows DeepSpeed only on a GPU."""

        def setup_environment(self):
            super(DeepSpeedStrategy, self).setup_environment()

        @property
        def root_device(self):
            return torch.device("cpu", 0)  # DeepSpeed needs an index

        def setup_distributed(self):
            self.set_world_ranks()

    def run(**options):
        strategy = OnTheCpu(config={**ZERO, "train_micro_batch_size_per_gpu": 4})
        model = training.Model()
        model.weight.data = model.weight.data.float()
        return training.fit(model=model, **{**training.ddp(2), "strategy": strategy}, **options)

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    whole = on(2, lambda _: run(callbacks=[saver]))
    resumed = on(2, lambda _: run(checkpoint=tmp_path / "step=3.ckpt"))
    assert resumed == [(events[3:], *end) for events, *end in whole]
