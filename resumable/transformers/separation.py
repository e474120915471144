"""Testing whether a model keeps packed documents apart.

If it does, the gradient of one document's outputs with respect to the other documents' embeddings is exactly 0.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from resumable.accelerate import ulysses_ranks
from resumable.errors import OptionError
from resumable.streams.packing.packers import SOURCE_IDS
from resumable.support.diagnostics import Announcer
from resumable.transformers.bounds import Bounds
from resumable.transformers.packed import Collator

TOKENS = 4  # in each of a row's three documents
_WAY_THROUGH = "For plain joined text, use pack(..., separate=False). To keep documents apart, use batch_by_length."


class Separation:
    """Adds document boundaries to each batch. It tests the model at the first batch, when the model is ready to run."""

    def __init__(self, trainer: Any, collator: Collator) -> None:
        self._trainer = trainer
        self._collator = collator

    def __call__(self, batch: Any) -> Any:
        return self._bounds(batch)

    @cached_property
    def _bounds(self) -> Bounds:
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        asked = Bounds.asked_for(model, trainer.data_collator)
        if _splits_rows(trainer.accelerator, model):
            return asked.by_positions()
        leaked = False
        failure = "its weights are sharded" if _is_sharded(trainer) else ""
        for bounds in () if failure else dict.fromkeys([asked, asked.for_kernels(), asked.by_positions()]):
            try:
                if not self._leaks(bounds):
                    return bounds
                leaked = True
            except Exception as error:
                failure = failure or f"{type(error).__name__}: {error}"
        name = type(model).__name__
        # If the test cannot run, only the signature of `forward` shows whether the model can see the bounds.
        if leaked or not asked.are_named:
            cause = f" Passing it their bounds failed ({failure})." if failure else ""
            raise OptionError(
                f"{name} does not keep the documents of a packed row apart, so each would attend to the others.{cause} "
                f"{_WAY_THROUGH}"
            )
        Announcer().warn(
            f"Whether {name} keeps packed documents apart could not be tested ({failure}). It gets their positions, "
            "and is trusted to use them."
        )
        return asked

    def _leaks(self, bounds: Bounds) -> bool:
        """Whether the middle one of three documents depends on any other, in a batch of two rows."""
        inputs = bounds(self._collator([_row(), _row()]))
        inputs = {name: value for name, value in inputs.items() if name != SOURCE_IDS}
        if hasattr(self._trainer.model, "config"):  # with labels, a fused loss would return no logits
            inputs.pop("labels", None)
        inputs = self._trainer._prepare_input(inputs)
        rows, length = inputs["input_ids"].shape
        with _for_a_trial(self._trainer) as model, _watching_embeddings(model, inputs["input_ids"]) as embeddings:
            outputs = model(**inputs)
            values = (
                outputs.values() if isinstance(outputs, Mapping) else outputs if type(outputs) is tuple else [outputs]
            )
            by_token = next(value for value in values if _has_each_token(value, rows, length))
            # Prompt tuning puts tokens of its own in front.
            middle = by_token[:, -length:].reshape(6, TOKENS, -1)[4].float()
            weights = torch.arange(1, middle.numel() + 1, device=middle.device).view_as(middle).sin()
            gradients = torch.autograd.grad((middle * weights).sum(), embeddings)
        by_document = torch.stack([gradient.reshape(6, -1).ne(0).any(1) for gradient in gradients]).any(0).tolist()
        if not by_document[4] or not all(gradient.isfinite().all() for gradient in gradients):
            raise ValueError("no usable gradient reaches the embeddings")
        return sum(by_document) > 1


def _row() -> dict[str, torch.Tensor]:
    tokens = torch.arange(3 * TOKENS) % 7 + 1
    return {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(TOKENS).repeat(3)}


def _has_each_token(value: Any, rows: int, length: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == rows and value.shape[1] >= length


def _is_sharded(trainer: Any) -> bool:
    """Whether FSDP or ZeRO-3 is on. They hook into each backward pass, and expect it to be a training step's."""
    plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
    return bool(trainer.is_fsdp_enabled or (plugin and plugin.zero_stage == 3))


@contextmanager
def _watching_embeddings(model: torch.nn.Module, tokens: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Collect the embeddings of these tokens, as the leaves of the graph."""
    leaves: list[torch.Tensor] = []

    def as_leaf(module: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        if not inputs or not torch.equal(inputs[0].flatten().to(tokens), tokens.flatten()):
            return output
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(as_leaf))
        yield leaves


def _splits_rows(accelerator: Any, model: Any) -> bool:
    """Whether each rank gets only a part of each row, so that no rank can run the model alone."""
    parallelism = getattr(accelerator.state, "parallelism_config", None)
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None) or ""
    if getattr(parallelism, "cp_enabled", False) or (ulysses_ranks(accelerator) > 1 and "flash" not in attention):
        raise OptionError(
            "Context parallelism, and sequence parallelism without flash attention, drop the mask that keeps packed "
            f"documents apart. {_WAY_THROUGH}"
        )
    return ulysses_ranks(accelerator) > 1


@contextmanager
def _for_a_trial(trainer: Any) -> Iterator[Any]:
    """Provide the model in eval mode. The RNG states are preserved, and nothing is compiled for the test's shape."""
    model = trainer.model_wrapped
    device = trainer.args.device
    model = model.module if isinstance(model, DataParallel | DistributedDataParallel) else model
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.enable_grad(), forked_rngs(device), torch.compiler.set_stance("force_eager"):
            yield model
    finally:
        for module, mode in modes.items():
            module.training = mode


def forked_rngs(device: torch.device, enabled: bool = True) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=enabled)
