"""What every kind of source is turned into."""

import os
from dataclasses import dataclass
from typing import Any

from resumable.streams.base import Plan
from resumable.streams.sharded import Shuffle

DEFAULT_OPEN_SHARDS = 10


@dataclass(frozen=True)
class Options:
    """The user's choices. None follows the source."""

    shuffle_buffer: int | None = None
    seed: int | None = None
    open_shards: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | None = None

    def seed_or(self, own: int) -> int:
        return own if self.seed is None else self.seed

    def shuffle(self, buffer: int = 0, seed: int = 0, open_shards: int = DEFAULT_OPEN_SHARDS) -> Shuffle | None:
        """The shuffle to use, given the source's own."""
        buffer = buffer if self.shuffle_buffer is None else self.shuffle_buffer
        return (
            Shuffle(buffer, self.seed_or(seed), self.open_shards or open_shards, bool(self.open_shards))
            if buffer
            else None
        )


@dataclass(frozen=True)
class Source:
    plan: Plan
    seed: int
    shards: int
    settings: dict[str, Any]  # all that shapes the order, as plain data: a state must match it
    stated_ranks: tuple[int, int] | None = None  # the rank and world size that the source was split for


def shuffle_settings(seed: int, shuffle: Shuffle | None) -> dict[str, Any]:
    buffer, _, open_shards, strict = shuffle or (0, 0, 1, True)
    return {"seed": seed, "shuffle_buffer": buffer, "open_shards": open_shards if strict else f"about {open_shards}"}
