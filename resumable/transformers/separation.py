"""Asking a model whether it keeps packed documents apart: change one document, and watch the next one's outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from resumable.accelerate import ulysses_ranks
from resumable.errors import OptionError
from resumable.streams.packing.packers import SOURCE_IDS
from resumable.transformers.bounds import Bounds
from resumable.transformers.packed import Collator

TOKENS = 4  # in each of a row's three documents
TRIALS = 6  # in half precision, a faint leak shows in only some
# Changes relative to the size of the outputs. Experts round differently when other tokens are routed to them.
LEAST_LEAK, MOST_FLOAT32_ROUNDING, MOST_ROUNDING = 1e-6, 1e-4, 0.05
_WAY_THROUGH = "For plain joined text, use pack(..., separate=False). To keep documents apart, use batch_by_length."


class Separation:
    """Gives each batch its bounds. It asks the model at the first one, when the trainer has made that ready to run."""

    def __init__(self, trainer: Any, collator: Collator) -> None:
        self._trainer, self._collator = trainer, collator

    def __call__(self, batch: Any) -> Any:
        return self._bounds(batch)

    @cached_property
    def _bounds(self) -> Bounds:
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        asked = Bounds.asked_for(model, trainer.data_collator)
        if _splits_rows(trainer.accelerator, model):
            return asked.by_positions()
        leaked, failure = False, ""
        for bounds in dict.fromkeys([asked, asked.for_kernels(), asked.by_positions()]):
            try:
                if not self._leaks(bounds):
                    return bounds
                leaked = True
            except Exception as error:
                failure = failure or f" Given their bounds, it says: {error}"
        # A model that takes other inputs than tokens, or gives nothing for each token, has only its signature to show.
        if leaked or not asked.are_named:
            raise OptionError(
                f"{type(model).__name__} does not keep the documents of a packed row apart, so each would see those "
                f"before it.{failure} {_WAY_THROUGH}"
            )
        return asked

    def _leaks(self, bounds: Bounds) -> bool:
        with _for_a_trial(self._trainer) as model:
            before = self._middle_outputs(model, bounds, 0, 0)

            def change(first: int, last: int) -> float:
                after = self._middle_outputs(model, bounds, first, last)
                return float((after - before).norm() / (before - before.mean()).norm().clamp(1e-30))

            leaks = [change(trial, 0) for trial in range(1, TRIALS + 1)]
            if max(leaks) <= LEAST_LEAK:
                return False
            has_experts = any("expert" in name for name, _ in model.named_parameters())
            leak = sorted(leaks)[TRIALS // 3] if has_experts else max(leaks)  # rounding comes and goes
            # A causal model cannot see the last document, so what that changes is rounding.
            rounding = max(change(0, trial) for trial in range(1, TRIALS + 1))
            args = self._trainer.args
            is_precise = args.device.type == "cpu" and not (args.bf16 or args.fp16) and _is_float32(model)
            return leak > max(LEAST_LEAK, min(5 * rounding, MOST_FLOAT32_ROUNDING if is_precise else MOST_ROUNDING))

    def _middle_outputs(self, model: Callable[..., Any], bounds: Bounds, first: int, last: int) -> torch.Tensor:
        """The model's outputs for the middle one of three documents, in two rows.

        `first` varies the first document of each row, and `last` the very last one.
        """
        inputs = bounds(self._collator([_row(first, 0), _row(first, last)]))
        inputs = {name: value for name, value in inputs.items() if name != SOURCE_IDS}
        if hasattr(self._trainer.model, "config"):  # given labels, a fused loss would return no logits
            inputs.pop("labels", None)
        outputs = model(**self._trainer._prepare_input(inputs))
        values = outputs.values() if isinstance(outputs, Mapping) else outputs if type(outputs) is tuple else [outputs]
        shape = inputs["input_ids"].shape
        by_token = next(each for each in values if getattr(each, "shape", ())[:2] == shape)
        return by_token.reshape(2, -1, *by_token.shape[2:])[:, TOKENS : 2 * TOKENS].float()


def _row(first: int, last: int) -> dict[str, torch.Tensor]:
    tokens = torch.cat([(torch.arange(TOKENS) + shift) % 7 + 1 for shift in (first, 0, last)])
    return {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(TOKENS).repeat(3)}


def _is_float32(model: torch.nn.Module) -> bool:
    return all(parameter.dtype == torch.float32 for parameter in model.parameters())


def _splits_rows(accelerator: Any, model: Any) -> bool:
    """Whether each rank gets a part of each row, so that no rank can ask the model alone."""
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
    """The model without dropout. No draw is used up, and nothing is compiled for the trial's shape."""
    model, device = trainer.model_wrapped, trainer.args.device
    model = model.module if isinstance(model, DataParallel | DistributedDataParallel) else model
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), forked_generators(device), torch.compiler.set_stance("force_eager"):
            yield model
    finally:
        for module, mode in modes.items():
            module.training = mode


def forked_generators(device: torch.device, enabled: bool = True) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=enabled)
