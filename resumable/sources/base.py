"""What every kind of source is turned into."""

import os
from dataclasses import dataclass
from typing import Any

from resumable.order.windows import STRATA, USUAL_OPEN_SHARDS, Shuffle
from resumable.streams.base import Plan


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

    def shuffle(self, buffer: int = 0, seed: int = 0, open_shards: int = USUAL_OPEN_SHARDS) -> Shuffle | None:
        """The shuffle to use, given the source's own."""
        buffer = buffer if self.shuffle_buffer is None else self.shuffle_buffer
        chosen = self.open_shards is not None or open_shards != USUAL_OPEN_SHARDS
        return Shuffle(buffer, self.seed_or(seed), self.open_shards or open_shards, chosen) if buffer else None


@dataclass(frozen=True)
class Source:
    plan: Plan
    seed: int
    shards: int
    settings: dict[str, Any]  # all that shapes the order, as plain data: a state must match it
    stated_ranks: tuple[int, int] | None = None  # the rank and world size that the source was split for


def shuffle_settings(seed: int, shuffle: Shuffle | None) -> dict[str, Any]:
    if not shuffle:
        return {"seed": seed, "shuffle_buffer": 0, "open_shards": 1}
    open_shards = shuffle.open_shards if shuffle.strict else f"about {shuffle.open_shards}"
    return {"seed": seed, "shuffle_buffer": shuffle.buffer, "open_shards": open_shards, "strata": STRATA}
