"""What every kind of source is turned into."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resumable.errors import OptionError
from resumable.order.quota import WEIGHT_STEPS, whole_weights
from resumable.order.rules import CURRENT, Rules
from resumable.order.windows import STRATA, USUAL_OPEN_SHARDS, Shuffle
from resumable.state.layout import step_into
from resumable.storage.retry import RETRY_TIMEOUT, Retrier
from resumable.streams.base import Plan
from resumable.streams.mixture import Mixed, Until


@dataclass(frozen=True)
class Options:
    """The user's choices. None follows the source."""

    shuffle_buffer: int | None = None
    seed: int | None = None
    open_shards: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | None = None
    retry_timeout: float = RETRY_TIMEOUT
    rules: Rules = CURRENT

    def seed_or(self, own: int) -> int:
        return own if self.seed is None else self.seed

    def shuffle(self, buffer: int = 0, seed: int = 0, open_shards: int = USUAL_OPEN_SHARDS) -> Shuffle | None:
        """The shuffle to use, given the source's own."""
        buffer = buffer if self.shuffle_buffer is None else self.shuffle_buffer
        chosen = self.open_shards is not None or open_shards != USUAL_OPEN_SHARDS
        return Shuffle(buffer, self.seed_or(seed), self.open_shards or open_shards, chosen) if buffer else None

    def retrier(self) -> Retrier:
        """For what is read while the source is wrapped."""
        return Retrier(self.retry_timeout, logs=True)


class Appended(NamedTuple):
    """How a source has grown since a state of format 1, which knows only digests of whole lists."""

    files: int = 0
    stages: int = 0


@dataclass(frozen=True)
class Source:
    plan: Plan
    seed: int
    shards: int
    settings: dict[str, Any]  # all that shapes the order, as plain data: a state must match it
    stated_ranks: tuple[int, int] | None = None  # the rank and world size that the source was split for
    warnings: tuple[str, ...] = ()
    # Each is called with the epoch before a pass, and warns or raises if the user has since steered the source.
    watches: tuple[Callable[[int], None], ...] = ()
    differs_in_format_1: bool = False  # whether the old rules give another plan or other settings
    appended_since: Callable[[Mapping[str, Any]], Appended | None] | None = None
    members: Mapping[str, "Source"] = field(default_factory=dict)  # of a mixture with settings for each, by key


class SourceSpec:
    """What our own functions return for `ResumableDataset` to wrap."""

    def adapt(self, options: Options) -> Source:
        raise NotImplementedError


def shuffle_settings(seed: int, shuffle: Shuffle | None) -> dict[str, Any]:
    if not shuffle:
        return {"seed": seed, "shuffle_buffer": 0, "open_shards": 1}
    open_shards = shuffle.open_shards if shuffle.strict else f"about {shuffle.open_shards}"
    return {"seed": seed, "shuffle_buffer": shuffle.buffer, "open_shards": open_shards, "strata": STRATA}


def mixed_source(
    members: Mapping[str, Source], weights: Mapping[str, float], until: Until, seed: int, by: str | None = None
) -> Source:
    whole = whole_weights(weights)
    shares = {name: whole.get(name, 0) / WEIGHT_STEPS for name in sorted(weights)}
    settings: dict[str, Any] = {"seed": seed, "weights": shares, "until": until, **({"by": by} if by else {})}
    for name in whole:
        settings |= {f"{key} of {name}": value for key, value in members[name].settings.items()}
    stated = {member.stated_ranks for member in members.values()} - {None}
    if len(stated) > 1:
        raise OptionError(
            f"The sources of a mixture were split for different ranks: {stated}. "
            "Remove split_dataset_by_node, or give it the same rank and world size for each."
        )
    return Source(
        Mixed({name: members[name].plan for name in whole}, whole, until, by),
        seed,
        sum(member.shards for member in members.values()),
        settings,
        next(iter(stated), None),
        tuple(warning for member in members.values() for warning in member.warnings),
        tuple(watch for member in members.values() for watch in member.watches),
        any(member.differs_in_format_1 for member in members.values()),
        members={step_into("", name): member for name, member in members.items()},
    )
