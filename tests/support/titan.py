"""torchtitan's own Trainer on a CPU. Each function runs in a rank's process, whose modules it changes."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.tensor
from torch.distributed.fsdp import FSDPModule

from tests.support import llama


def _attention(self, q_BLNH, k_BLNH, v_BLNH, *, attention_masks, scale=None, enable_gqa=False, **_):
    """Tensor parallelism finds the arguments by their names."""
    heads_first = (each.transpose(1, 2) for each in (q_BLNH, k_BLNH, v_BLNH))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, attention_masks, scale=scale, enable_gqa=enable_gqa).transpose(1, 2)


def _document_mask(self, positions):
    document = (positions == 0).cumsum(1)
    return (document[:, :, None] == document[:, None, :]).tril()[:, None]


def import_for_cpu():
    """It has no support for a CPU, so a few of its parts are replaced. None of them touches the data."""
    import torch._dynamo
    import torch._inductor.compile_fx
    import torch.nn.attention.flex_attention

    names = ("triton", "triton.language")
    sys.modules.update(dict.fromkeys(names, mock.MagicMock()))
    from torchtitan.tools import utils

    device = mock.MagicMock(
        **{"device_count.return_value": 1, "current_device.return_value": 0, "get_device_name.return_value": "cpu"}
    )
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    device.memory_stats.return_value = {}
    utils.device_type, utils.device_module = "cpu", device
    utils.get_local_device = lambda: torch.device("cpu")
    from torchtitan.models.common import attention, decoder

    for name in names:
        del sys.modules[name]
    attention.FlexAttention.forward, decoder.Decoder.get_attention_masks = _attention, _document_mask
    dist.set_timeout = lambda *_, **__: None
    divide = FSDPModule.set_gradient_divide_factor

    def divide_by_sum(self, factor):  # gloo has no other reduction
        divide(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = divide_by_sum


def train(folder, steps=8, die_at=None, tensor_parallel=1, async_mode="disabled"):
    """Runs the example. Returns the batches of this run, and the weights after it."""
    import_for_cpu()
    from torchtitan.config import ConfigManager

    os.chdir(folder)
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    config = ConfigManager().parse_args(["--module", "with_torchtitan", "--config", "llama3_on_text"])
    assets = folder / f"tokenizer-{os.environ['RANK']}"
    assets.mkdir(exist_ok=True)
    llama.tokenizer().backend_tokenizer.save(str(assets / "tokenizer.json"))
    config.hf_assets_path, config.dump_folder = str(assets), str(folder)
    config.model_spec.model.layers = config.model_spec.model.layers[:1]
    config.training.steps, config.training.seq_len, config.training.local_batch_size = steps, 16, 2
    config.training.disable_cuda_graphs, config.training.mixed_precision_param = True, "float32"
    config.parallelism.spmd_backend, config.parallelism.tensor_parallel_degree = "partial_dtensor", tensor_parallel
    config.checkpoint.interval, config.checkpoint.async_mode = 2, async_mode
    config.activation_checkpoint, config.optimizer.implementation, config.debug.seed = None, "for-loop", 0
    trainer, batches = config.build(), []
    generate = trainer.batch_generator

    def recording(loader):
        for inputs, labels in generate(loader):
            if trainer.step == die_at:
                trainer.checkpointer.maybe_wait_for_saving()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            batches.append(inputs["input"].tolist())
            yield inputs, labels

    trainer.batch_generator = recording
    trainer.train()
    trainer.close()
    return batches, [each.full_tensor().double().sum().item() for each in trainer.model_parts[0].parameters()]
