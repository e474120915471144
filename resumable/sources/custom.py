"""A format of the user's own, read by their function."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from resumable.order.rng import digest
from resumable.sources import generated, names
from resumable.sources.base import Options, Source, SourceSpec, shuffle_settings
from resumable.state.settings import Contents
from resumable.streams.base import Plan
from resumable.streams.profile import name_of_function
from resumable.streams.rows.views import Data, RowDecoder, select
from resumable.streams.shards.shard import Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded

Read = Callable[[Any, int], Iterable[Any]]


@dataclass(frozen=True)
class CustomShards(SourceSpec):
    shards: Sequence[Any]
    read: Read

    def adapt(self, options: Options) -> Source:
        paths = [names.location(shard) or "" for shard in self.shards]
        are_files = all(paths)
        labels, varies = (names.relative(paths), False) if are_files else names.describe_all(self.shards, options.rules)
        files = [(path, "") if are_files else ("", label) for path, label in zip(paths, labels, strict=True)]
        entries = [Entry(_CustomShard(*each, self.read)) for each in zip(self.shards, labels, files, strict=True)]
        sampler = generated.FirstRows(
            (label, partial(self.read, shard, 0)) for label, shard in zip(labels, self.shards, strict=True)
        )
        for entry in entries:
            entry.shard.samplers = (sampler,)
        if varies:
            earlier, _ = names.describe_all(self.shards, options.rules._replace(names_hide_secrets=False))
            for entry, name in zip(entries, earlier, strict=True):
                entry.shard.signed_name = name
        shuffle, seed = options.shuffle(), options.seed_or(0)
        plan: Plan = Sharded(entries, shuffle)
        plan = Shuffled(plan, shuffle.buffer, seed) if shuffle else plan
        settings = shuffle_settings(seed, shuffle, Contents(len(labels), "shards", digest(labels)))
        return Source(
            Decoded(plan, _AsRead()),
            seed,
            len(entries),
            settings,
            depends_on=names.NAME_RULES if varies else frozenset(),
        )

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return f"from_shards({len(self.shards)} shards, {name_of_function(self.read)})", {}


class _CustomShard(Shard):
    maybe_endless = True
    has_files = False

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
