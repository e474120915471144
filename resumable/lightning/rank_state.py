"""The state that one rank needs, beside the weights and the data, to continue like the uninterrupted run."""

from collections.abc import Sequence
from typing import Any, TypedDict, cast

import torch

from resumable.lightning.epoch_setup import EpochSetup, SavedSetup
from resumable.lightning.internals import Internals, ValidationState
from resumable.lightning.logs import Sums, logged_metrics, merged_sums, restore_sums, sums_in
from resumable.lightning.metrics import Concatenated, MetricStates, ModuleMetrics
from resumable.order.rng import digest
from resumable.streams.rows.randomness import seed_training
from resumable.support.rng_states import RankRngStates, current_rng_states, plain_rng_states, restore_rng_states
from resumable.support.torch_internals import tree_map


class RankState(TypedDict):
    generators: RankRngStates
    sums: Sums
    logged_last: str | None  # the hook that logged last, by which Lightning decides whether to reset a sum
    metrics: MetricStates
    setup: SavedSetup
    validation: ValidationState
    statistics: list[torch.Tensor]  # of the batch norms; only from before batches that a resume takes again
    loaders: list[Any]  # the state of each train loader that is not a resumable one
    validated: "dict[int, RankState]"  # after each validation among those batches, by the total of batches


class RankRecorder:
    """Captures and restores this rank's state. Capturing is fast, since it happens before each optimizer step."""

    def __init__(self, lightning: Internals) -> None:
        self._lightning = lightning
        self._trainer = lightning.trainer
        self.setup = EpochSetup(lightning)
        self.look_at_module()

    def look_at_module(self) -> None:
        module = self._trainer.lightning_module
        self._metrics = ModuleMetrics(module)
        self._statistics = _statistics_of(module)

    def take(self, loaders: list[Any], with_statistics: bool = False) -> RankState:
        lightning = self._lightning
        return RankState(
            generators=current_rng_states(self._trainer.strategy.root_device),
            sums=sums_in(lightning.train_results),
            logged_last=None if self._trainer.validating else lightning.logged_last,
            metrics=self._metrics.states(omitted=logged_metrics(lightning.validation_results)),
            setup=self.setup.saved(),
            validation=lightning.validation_state(),
            statistics=[torch.cat(group) for group in self._statistics] if with_statistics else [],
            loaders=loaders,
            validated={},
        )

    def own_part(self, by_rank: Sequence[RankState | None]) -> RankState:
        """Return this rank's saved state. If there is none, merge one from the saved states, without RNG states.

        `by_rank` has None for a rank that the checkpoint lacks.
        """
        rank = self._trainer.global_rank
        ranks = self._trainer.world_size
        first = next(filter(None, by_rank))
        if len(by_rank) == ranks and (saved := by_rank[rank]):
            return cast(RankState, saved)
        made: RankState = {**first, "generators": {}, "validated": {}}
        if len(by_rank) != ranks:
            every = [rank_state or first for rank_state in by_rank]
            made["sums"] = merged_sums([rank_state["sums"] for rank_state in every], ranks)
            made["metrics"] = self._metrics.merged([rank_state["metrics"] for rank_state in every], rank, ranks)
        if rank:
            made["sums"] = {key: total for key, total in made["sums"].items() if not total["options"]["rank_zero_only"]}
        return made

    def new_rng_states(self, by_rank: Sequence[RankState | None], data_rank: int) -> RankRngStates:
        """Create RNG states that no rank has used. Ranks that share a model and its data get the same states."""
        saved = next(filter(None, by_rank))["generators"]
        seed_training((digest(saved["cpu"].tolist()), self._lightning.total_batches, data_rank))
        return current_rng_states(self._trainer.strategy.root_device)

    def restore(self, state: RankState) -> None:
        """Restore all but the loaders and what the epoch's start has set up."""
        self.look_at_module()
        self._lightning.restore_validation(state["validation"])
        self._metrics.restore(state["metrics"])
        restore_sums(self._lightning.train_results, state["sums"], self._trainer, self._lightning.overrides)
        self._lightning.resume_logging(state["logged_last"])
        for group, values in zip(self._statistics, state["statistics"], strict=False):
            for view, saved in zip(group, values.split(list(map(len, group))), strict=True):  # type: ignore[no-untyped-call]
                view.copy_(saved)
        self.restore_rng_states(state)

    def restore_rng_states(self, state: RankState) -> None:
        restore_rng_states(state["generators"], self._trainer.strategy.root_device)


def _statistics_of(module: torch.nn.Module) -> list[list[torch.Tensor]]:
    """Return flat views of the batch norms' buffers, in groups that one call can copy."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for norm in module.modules():
        for buffer in norm.buffers(recurse=False) if getattr(norm, "track_running_stats", False) else ():
            groups.setdefault((buffer.dtype, buffer.device), []).append(buffer.detach().view(-1))
    return list(groups.values())


def plain(state: RankState) -> RankState:
    """Convert a rank's state to plain CPU data, for a checkpoint or another rank."""
    validated = {batches: plain(later) for batches, later in state["validated"].items()}
    rest = tree_map(_on_cpu, {name: value for name, value in state.items() if name not in ("generators", "validated")})
    return {**rest, "generators": plain_rng_states(state["generators"]), "validated": validated}  # type: ignore[typeddict-item]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Concatenated):
        return list(map(_on_cpu, value.joined()))
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
