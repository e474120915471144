"""The types that every adapter takes and returns."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, SupportsInt

from resumable.errors import OptionError
from resumable.formats.rules import CURRENT, Rules
from resumable.order.recipes import Recipe
from resumable.order.windows import STRATA, USUAL_OPEN_SHARDS, Shuffle
from resumable.state.settings import Contents, Settings
from resumable.storage.retry import RETRY_TIMEOUT, Retrier
from resumable.streams.base import Plan
from resumable.streams.mixing.mixture import Mixed, Until
from resumable.streams.rows.costs import Cost, cost_name

ShardedBy = Literal["ranks", "workers", "both", "none"]


@dataclass(frozen=True)
class Options:
    """The user's options for a source. None means the source's own setting."""

    shuffle_buffer: int | None = None
    seed: int | None = None
    open_shards: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | None = None
    retry_timeout: float = RETRY_TIMEOUT
    rules: Rules = CURRENT
    sharded_by: ShardedBy | None = None

    def seed_or(self, default: int) -> int:
        return default if self.seed is None else self.seed

    def shuffle(self, buffer: int = 0, seed: int = 0, open_shards: int = USUAL_OPEN_SHARDS) -> Shuffle | None:
        """Return the shuffle to use. The arguments are the source's own settings, which these options override."""
        buffer = buffer if self.shuffle_buffer is None else self.shuffle_buffer
        chosen = self.open_shards is not None or open_shards != USUAL_OPEN_SHARDS
        return Shuffle(buffer, self.seed_or(seed), self.open_shards or open_shards, chosen) if buffer else None

    def retrier(self) -> Retrier:
        """Return a retrier for the requests that are made while the source is being wrapped."""
        return Retrier(self.retry_timeout, logs=True)


class Appended(NamedTuple):
    """The numbers of files and stages that have been appended to a source since some earlier settings."""

    files: int = 0
    stages: int = 0


class OwnEpoch(NamedTuple):
    """The epoch that a wrapped library keeps for one of its datasets."""

    current: SupportsInt  # it follows that dataset's `set_epoch`
    unset: int = 0  # its value until that is called


@dataclass(frozen=True)
class Source:
    """The result of an adapter: a plan, and the description of it that a state records."""

    plan: Plan
    seed: int
    shards: int
    settings: Settings
    stated_ranks: tuple[int, int] | None = None  # the rank and world size that the source was split for
    epochs: tuple[OwnEpoch, ...] = ()
    # Each is called before a pass, and raises if the user has since changed the source in an unsupported way.
    watches: tuple[Callable[[], None], ...] = ()
    doubts: tuple[str, ...] = ()  # why its rows may be wrong: see `refuses_doubtful_rows`
    appended_since: Callable[[Settings], Appended | None] | None = None
    members: Mapping[str, "Source"] = field(default_factory=dict)  # of a mixture with settings for each, by name
    names_seed: bool = False  # if not, a ResumableDataLoader follows the script's seed
    default_seed: int | None = None  # a seed of the source's own, which may differ between ranks and jobs
    datasets: tuple[Any, ...] = ()  # the user's own dataset objects, which expect what torch's loader does for them


class SourceSpec:
    """One of resumable's own sources or steps, as the user described it."""

    def adapt(self, options: Options) -> Source:
        raise NotImplementedError

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        """Return one line for `repr`, and the sources beneath it by their labels."""
        raise NotImplementedError

    def with_leaves(self, change: Callable[[Any], Any]) -> Any:
        """Return the same steps and mixtures, with each innermost source replaced by `change(source)`."""
        return change(self)

    def each_alone(self) -> Iterator[tuple[str | None, Any]]:
        """Yield each mixed source with its name in an `Origin`, and with all the steps above it."""
        yield None, self


def shuffle_settings(seed: int, shuffle: Shuffle | None, source: Contents) -> Settings:
    """Return the settings of a source that supports a shuffle buffer."""
    if not shuffle:
        return Settings(seed, source, 0, 1, False)
    return Settings(seed, source, shuffle.buffer, shuffle.open_shards, not shuffle.strict, STRATA)


def mixed_source(
    members: Mapping[str, Source], recipe: Recipe, until: Until, seed: int, by: Cost | None = None
) -> Source:
    members = {name: members[name] for name in recipe.names}
    settings = Settings(
        seed,
        members={name: member.settings for name, member in members.items()},
        until=until,
        by=cost_name(by) if by else None,
    )
    stated = {member.stated_ranks for member in members.values()} - {None}
    if len(stated) > 1:
        raise OptionError(
            f"The sources of a mixture were split for different ranks: {stated}. "
            "Remove split_dataset_by_node, or give it the same rank and world size for each."
        )
    return Source(
        Mixed({name: member.plan for name, member in members.items()}, recipe, until, by),
        seed,
        sum(member.shards for member in members.values()),
        settings,
        next(iter(stated), None),
        tuple(epoch for member in members.values() for epoch in member.epochs),
        tuple(watch for member in members.values() for watch in member.watches),
        tuple(doubt for member in members.values() for doubt in member.doubts),
        members=members,
        names_seed=any(member.names_seed for member in members.values()),
        datasets=tuple(dataset for member in members.values() for dataset in member.datasets),
    )


def with_leaves(source: Any, change: Callable[[Any], Any]) -> Any:
    return source.with_leaves(change) if isinstance(source, SourceSpec) else change(source)


def each_alone(source: Any) -> Iterator[tuple[str | None, Any]]:
    return source.each_alone() if isinstance(source, SourceSpec) else iter([(None, source)])


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def announce_epoch(targets: Iterable[Any], epoch: int) -> None:
    """Call `set_epoch` on each of the user's datasets or samplers that has this method."""
    for target in targets:
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)
