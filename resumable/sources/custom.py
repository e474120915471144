"""The public way to add a format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from resumable.errors import OptionError
from resumable.order.rng import digest
from resumable.sources import generated, names
from resumable.sources.base import Options, Source, SourceSpec, shuffle_settings
from resumable.state.settings import Contents
from resumable.streams.base import Plan
from resumable.streams.rows.decoding import Decoded
from resumable.streams.rows.views import Data, RowDecoder, select
from resumable.streams.shards.shard import Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled

Read = Callable[[Any, int], Iterable[Any]]


@dataclass(frozen=True)
class CustomShards(SourceSpec):
    shards: Sequence[Any]
    read: Read

    def adapt(self, options: Options) -> Source:
        paths = [names.location(shard) or "" for shard in self.shards]
        labels, varies = (
            (names.relative(paths), False) if all(paths) else names.describe_all(self.shards, options.rules)
        )
        files = [(path, "") if all(paths) else ("", label) for path, label in zip(paths, labels, strict=True)]
        entries = [Entry(_CustomShard(*each, self.read)) for each in zip(self.shards, labels, files, strict=True)]
        shuffle, seed = options.shuffle(), options.seed_or(0)
        plan: Plan = Sharded(entries, shuffle)
        plan = Shuffled(plan, shuffle.buffer, seed) if shuffle else plan
        settings = shuffle_settings(seed, shuffle, Contents(len(labels), "shards", digest(labels)))
        return Source(
            Decoded(plan, _AsRead()),
            seed,
            len(entries),
            settings,
            depends_on=frozenset(["names_keep_folders"] if varies else []),
        )


def from_shards(shards: Iterable[Any], read: Read) -> CustomShards:
    """A source from your own shards and reader. Wrap the result in a `ResumableDataset`, which can shuffle it.

    Args:
        shards: Paths, URLs or other plain values, the same on every rank. A state knows them by these names.
        read: `read(shard, start)` yields that shard's rows from row number `start` on, the same ones each time.
            A resume is as quick as its way of getting to `start`.

    >>> from resumable import ResumableDataset
    >>> def read(word, start):
    ...     yield from word[start:]
    >>> "".join(ResumableDataset(from_shards(["exact", "ly"], read)))
    'exactly'
    """
    if isinstance(shards, str | bytes | set | frozenset) or not isinstance(shards, Iterable):
        raise OptionError(f"shards must be a list in a fixed order, such as sorted paths, not {type(shards).__name__}.")
    if not callable(read):
        raise OptionError(f"read must be a function of (shard, start) that yields rows, not {read!r}.")
    if not (shards := list(shards)):
        raise OptionError("shards is empty. Check the pattern or folder that it was listed from.")
    return CustomShards(shards, read)


class _CustomShard(Shard):
    maybe_endless = True

    def __init__(self, shard: Any, name: str, file: tuple[str, str], read: Read) -> None:
        self._shard, self.name, self.file, self._read = shard, name, file, read

    def read(self, request: Request) -> Iterator[Chunk]:
        first = request.row - request.row % generated.ROWS_AT_ONCE
        return generated.chunks_of(self._rows(first), request, first)

    def _rows(self, first: int) -> Iterator[Any]:
        yield from self._read(self._shard, first)  # lazily, so that the call itself is seeded too


class _AsRead(RowDecoder):
    keeps_values = True

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        return select(data, index)
