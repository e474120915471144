"""A format of the user's own, read by their function."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from resumable.order.rng import digest
from resumable.sources import generated, names
from resumable.sources.base import Options, Source, SourceSpec, shuffle_settings
from resumable.state.settings import Contents
from resumable.streams.base import Plan
from resumable.streams.profile import name_of_function
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.views import AsStored
from resumable.streams.shards.shard import Chunk, Request, Shard
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded
from resumable.support.text import without_credentials

Read = Callable[[Any, int], Iterable[Any]]


@dataclass(frozen=True)
class CustomShards(SourceSpec):
    shards: Sequence[Any]
    read: Read

    def adapt(self, options: Options) -> Source:
        paths = [names.location(shard) or "" for shard in self.shards]
        are_files = all(paths)
        named = (
            names.names_of_files(paths, options.rules) if are_files else names.describe_all(self.shards, options.rules)
        )
        labels = [name.recorded for name in named]
        entries = [
            Entry(_CustomShard(shard, name, _file(path, name) if are_files else ("", name.recorded), self.read))
            for shard, name, path in zip(self.shards, named, paths, strict=True)
        ]
        sampler = generated.FirstRows(
            (label, partial(self.read, shard, 0)) for label, shard in zip(labels, self.shards, strict=True)
        )
        for entry in entries:
            entry.shard.samplers = (sampler,)
        shuffle = options.shuffle()
        seed = options.seed_or(0)
        plan: Plan = Sharded(entries, shuffle)
        plan = Shuffled(plan, shuffle.buffer, seed) if shuffle else plan
        settings = shuffle_settings(seed, shuffle, Contents(len(labels), "shards", digest(labels)))
        return Source(Decoded(plan, AsStored()), seed, len(entries), settings)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return f"from_shards({len(self.shards)} shards, {name_of_function(self.read)})", {}


def _file(path: str, name: names.ShardName) -> tuple[str, str]:
    """Return the `Shard.file` of a shard that is one string. A URL's query counts only if the shard's name has one."""
    if name.recorded != name.shown or not name.earlier:
        return path, ""
    return without_credentials(path), name.shown.partition("?")[2] if "://" in path else ""


class _CustomShard(Shard):
    maybe_endless = True
    has_files = False
    is_generated = True

    def __init__(self, shard: Any, name: names.ShardName, file: tuple[str, str], read: Read) -> None:
        self._shard = shard
        self._read = read
        self.file = file
        self.name, self.recorded_name, self.earlier_names = name

    def identity(self) -> Any:
        return self.recorded_name

    def read(self, request: Request) -> Iterator[Chunk]:
        first = request.row - request.row % generated.ROWS_AT_ONCE
        return generated.chunks_of(self._rows(first, request), request, first)

    def _rows(self, first: int, request: Request) -> Iterator[Any]:
        """Yield the rows from `first` on.

        This is a generator, so that the call of `read` runs under the seeded RNGs too.
        """
        if not first:
            yield from self._read(self._shard, 0)
            return
        # A reader may use random values as it starts, or for the rows that it skips. Those must not be this chunk's.
        with seeded((*request.key, 0)):
            rows = iter(self._read(self._shard, first - 1))
            next(rows, None)
        yield from rows
