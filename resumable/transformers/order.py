"""The order in which a Trainer's arguments ask for the rows of a `ResumableDataset`."""

from typing import Any

from resumable.errors import OptionError

PLAIN_STRATEGIES = ("random", "sequential")


def strategy_of(args: Any) -> str:
    old_strategy = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    return getattr(args, "train_sampling_strategy", old_strategy)


def seed_for_tables(args: Any, yields_batches: bool = False) -> int | None:
    """Return the seed with which a Trainer shuffles an indexed dataset, or None if it keeps the order."""
    strategy = strategy_of(args)
    if strategy not in PLAIN_STRATEGIES and not yields_batches:
        raise OptionError(
            f"The sampling strategy {strategy!r} needs a dataset that a sampler can index. Pass the dataset without "
            "the ResumableDataset, or group a stream's rows with batch_by_length(source, max_tokens)."
        )
    if strategy == "sequential":
        return None
    seed: int = args.seed if args.data_seed is None else args.data_seed
    return seed
