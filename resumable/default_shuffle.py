"""The default shuffle that a training stack adds to the unshuffled sources of a `ResumableDataset`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from resumable import sources
from resumable.dataset import ResumableDataset, arguments_of, rebuilt, runtime_of
from resumable.formats.rules import Rules
from resumable.reading import following
from resumable.sources import map_style
from resumable.sources.base import Options, Source, SourceSpec, with_leaves
from resumable.state.settings import Settings
from resumable.streams.base import Plan
from resumable.streams.packing.packers import Packed
from resumable.streams.stages.stateful import Stateful
from resumable.transforms.pipeline import OwnStep, Pipeline, spec_of

STREAM_BUFFER = 1000  # that of `datasets`, with which TRL shuffles a stream


@dataclass(frozen=True)
class _Shuffled(SourceSpec):
    source: Any
    seed: int | None  # None follows the script's
    applies: Callable[[Rules], bool]  # a resumed run keeps the order of the format in which it began

    def adapt(self, options: Options) -> Source:
        if not self.applies(options.rules):
            return sources.adapt(self.source, options)
        seed = self.seed if options.seed is None else options.seed
        shuffling = replace(options, shuffle_buffer=STREAM_BUFFER, seed=seed)
        if not options.rules.deals_indexed_batches and map_style.is_map_style(self.source):
            return map_style.adapt(self.source, shuffling)  # one permutation of all rows, as a RandomSampler makes
        adapted = sources.adapt(self.source, options)
        return adapted if _is_shuffled(adapted.settings) else sources.adapt(self.source, shuffling)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return "shuffle" if self.seed is None else f"shuffle(seed={self.seed})", {"": self.source}


def shuffled_for_trainer(
    dataset: ResumableDataset, tables_seed: int | None, streams_seed: int | None = None
) -> ResumableDataset:
    """Shuffle the dataset as a Hugging Face Trainer would. A seed of None keeps the order."""

    def shuffle(source: Any, must_keep_order: bool) -> Any:
        seed = tables_seed if map_style.is_map_style(source) else streams_seed
        applies = _only_in_format_4 if must_keep_order else _since_format_4
        return source if seed is None else _Shuffled(source, seed, applies)

    return _with_shuffles(dataset, shuffle)


def shuffled_for_lightning(dataset: ResumableDataset) -> ResumableDataset:
    """Return the dataset with each indexed source permuted by the script's seed."""

    def shuffle(source: Any, must_keep_order: bool) -> Any:
        is_kept = must_keep_order or not map_style.is_map_style(source)
        return source if is_kept else _Shuffled(source, None, _since_format_5)

    return _with_shuffles(dataset, shuffle)


def _with_shuffles(dataset: ResumableDataset, shuffle: Callable[[Any, bool], Any]) -> ResumableDataset:
    if _is_shuffled(runtime_of(dataset).own_layout.settings):
        return dataset
    arguments = arguments_of(dataset)
    ordered = _sources_that_keep_their_order(arguments.source)
    is_changed = False

    def change(source: Any) -> Any:
        nonlocal is_changed
        changed = source if isinstance(source, _Shuffled) else shuffle(source, any(source is kept for kept in ordered))
        is_changed |= changed is not source
        return changed

    source = with_leaves(arguments.source, change)
    if not is_changed or arguments.options.shuffle_buffer is not None:
        return dataset
    return following(rebuilt(dataset, source=source), dataset)


def _sources_that_keep_their_order(source: Any) -> list[Any]:
    """Return the sources beneath a stage that joins neighboring rows, which a shuffle would corrupt."""
    spec = spec_of(source) if isinstance(source, Pipeline) else source
    plan = spec.plan_over(Plan(), 0) if isinstance(spec, OwnStep) else None
    found: list[Any] = []
    if isinstance(plan, Stateful) or (isinstance(plan, Packed) and not plan.separate):
        with_leaves(spec, found.append)
    elif isinstance(spec, SourceSpec):
        for inner in spec.describe()[1].values():
            found += _sources_that_keep_their_order(inner)
    return found


def _since_format_4(rules: Rules) -> bool:
    return rules.follows_trainer_options


def _since_format_5(rules: Rules) -> bool:
    return rules.shuffles_as_stock


def _only_in_format_4(rules: Rules) -> bool:
    return rules.follows_trainer_options and not rules.shuffles_as_stock


def _is_shuffled(settings: Settings) -> bool:
    """Whether every source in these settings is shuffled."""
    members = (settings.members or {}).values()
    return bool(settings.shuffle or settings.shuffle_buffer or (members and all(map(_is_shuffled, members))))
