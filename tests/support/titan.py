"""torchtitan's own Trainer on a CPU. Each function runs in a rank's process, whose modules it changes."""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.tensor
from torch.distributed.fsdp import FSDPModule

from tests.support import llama


def _attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, enable_gqa=False, **_):
    document = torch.searchsorted(attention_metadata.cu_seq_q, torch.arange(len(q_THK)), right=True)
    mask = (document[:, None] == document).tril()
    heads_first = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)


def import_for_cpu():
    """It has no support for a CPU, so a few of its parts are replaced. None of them touches the data."""
    import torchtitan_recipes.tests.models.llama3  # noqa: F401
    from torchtitan.models.common.attention import attention
    from torchtitan.tools import utils

    device = mock.MagicMock(
        **{"device_count.return_value": 1, "current_device.return_value": 0, "get_device_name.return_value": "cpu"}
    )
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    device.memory_stats.return_value = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan.") and "device_type" in vars(module):
            module.device_type = "cpu"
        if name.startswith("torchtitan.") and "device_module" in vars(module):
            module.device_module = device
    utils.get_local_device = lambda: torch.device("cpu")
    attention.VarlenInnerAttention.forward = _attention
    dist.set_timeout = lambda *_, **__: None
    divide = FSDPModule.set_gradient_divide_factor

    def divide_by_sum(self, factor):  # gloo has no other reduction
        divide(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = divide_by_sum


def train(folder, steps=8, die_at=None, tensor_parallel=1, async_mode="disabled"):
    """Runs the example. Returns the batches of this run, and the weights after it."""
    import_for_cpu()
    os.chdir(folder)
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    config = import_module("with_torchtitan").llama3_on_text(16)
    assets = folder / f"tokenizer-{os.environ['RANK']}"
    assets.mkdir(exist_ok=True)
    llama.tokenizer().backend_tokenizer.save(str(assets / "tokenizer.json"))
    config.hf_assets_path, config.dump_folder = str(assets), str(folder)
    config.model.layers = config.model.layers[:1]
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = steps, 32
    config.training.disable_cuda_graphs, config.training.mixed_precision_param = True, "float32"
    config.parallelism.tensor_parallel_degree = tensor_parallel
    config.checkpointer.interval, config.checkpointer.async_mode = 2, async_mode
    config.activation_remat, config.debug.seed = None, 0
    trainer, batches = config.build(), []
    generate, engine = trainer.microbatch_generator, trainer.engine

    def recording(loader):
        for batch in generate(loader):
            if engine.num_completed_steps + 1 == die_at:
                engine.checkpointer.maybe_wait_for_saving()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            batches.append(batch.input.tolist())
            yield batch

    trainer.microbatch_generator = recording
    trainer.train()
    trainer.close()
    return batches, [each.full_tensor().double().sum().item() for each in engine.model_parts[0].parameters()]
