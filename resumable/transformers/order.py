"""The shuffle that a stock trainer would give its data, for the sources that have none."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from resumable import sources
from resumable.dataset import ResumableDataset, arguments_of, rebuilt, runtime_of
from resumable.errors import OptionError
from resumable.sources import map_style
from resumable.sources.base import Options, Source, SourceSpec, with_leaves
from resumable.state.settings import Settings

STREAM_BUFFER = 1000  # that of `datasets`, with which TRL shuffles a stream


@dataclass(frozen=True)
class _Shuffled(SourceSpec):
    source: Any
    seed: int

    def adapt(self, options: Options) -> Source:
        shuffling = replace(options, shuffle_buffer=STREAM_BUFFER, seed=options.seed_or(self.seed))
        rules = options.rules
        if rules.follows_trainer_options and not rules.deals_indexed_batches and map_style.is_map_style(self.source):
            adapted = map_style.adapt(self.source, shuffling)  # one permutation of all rows, as a RandomSampler makes
        else:
            adapted = sources.adapt(self.source, options)
            if options.rules.follows_trainer_options and not _is_shuffled(adapted.settings):
                adapted = sources.adapt(self.source, shuffling)
        return adapted

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return f"shuffle(seed={self.seed})", {"": self.source}


def shuffled(dataset: ResumableDataset, tables_seed: int | None, streams_seed: int | None = None) -> ResumableDataset:
    """The dataset with the shuffles that its sources lack. A seed is None where the trainer keeps the order."""
    if (tables_seed, streams_seed) == (None, None) or _is_shuffled(runtime_of(dataset).own_layout.settings):
        return dataset
    arguments, changed = arguments_of(dataset), []

    def shuffle(source: Any) -> Any:
        if (seed := tables_seed if map_style.is_map_style(source) else streams_seed) is None:
            return source
        changed.append(source)
        return _Shuffled(source, seed)

    source = with_leaves(arguments.source, shuffle)
    return rebuilt(dataset, source=source) if changed and arguments.options.shuffle_buffer is None else dataset


def seed_for_tables(args: Any, gives_batches: bool = False) -> int | None:
    """The seed by which a Trainer shuffles a dataset that it can index, or None if it keeps the order."""
    old_strategy = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    strategy = getattr(args, "train_sampling_strategy", old_strategy)
    if strategy not in ("random", "sequential") and not gives_batches:
        raise OptionError(
            f"The sampling strategy {strategy!r} needs every row's length ahead, and cannot be resumed. Leave it out. "
            "To group rows of similar length, wrap batch_by_length(source, max_tokens)."
        )
    if strategy == "sequential":
        return None
    return args.seed if args.data_seed is None else args.data_seed


def _is_shuffled(settings: Settings) -> bool:
    """Whether every source in these settings is shuffled."""
    members = (settings.members or {}).values()
    return bool(settings.shuffle or settings.shuffle_buffer or (members and all(map(_is_shuffled, members))))
