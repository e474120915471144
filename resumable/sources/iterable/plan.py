"""From the user's `IterableDataset` to a plan."""

from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from resumable.sources.base import Options, ShardedBy, Source, shuffle_settings
from resumable.sources.iterable.stream import ClassCursor, ClassStream
from resumable.sources.iterable.workers import LaneWorker, Role, role_of
from resumable.state.cursors import Cursor
from resumable.state.settings import Contents
from resumable.streams.base import Plan, Stream, Traits
from resumable.streams.context import Context
from resumable.streams.rows.views import AsStored
from resumable.streams.shards.shard import Shard
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded


def adapt_class(dataset: Any, options: Options) -> Source:
    shuffle = options.shuffle()
    seed = options.seed_or(0)
    plan: Plan = Iterated(dataset, options.sharded_by, options.seed)
    plan = Shuffled(plan, shuffle.buffer, seed) if shuffle else plan
    settings = shuffle_settings(seed, shuffle, Contents(1, "IterableDataset"))
    return Source(Decoded(plan, AsStored()), seed, 1, settings, datasets=(dataset,))


class _WholeClass(Shard):
    """A placeholder shard that names the class's rows in origins and messages."""

    name = "dataset"
    has_files = False


@dataclass
class Iterated(Plan):
    dataset: Any
    sharded_by: ShardedBy | None  # None is what the training stack assumes
    seed: int | None  # None follows the script's
    shard: Shard = field(default_factory=_WholeClass)
    number: int = 0  # of that shard in the dataset's `ShardNames`
    _persistent: dict[int, LaneWorker] = field(default_factory=dict)  # by lane, in a persistent worker

    @property
    def traits(self) -> Traits:
        has_length = hasattr(self.dataset, "__len__")
        return Traits(maybe_endless=not has_length, iterates_a_class=True, loads_late=True)

    def outline(self) -> list[Any]:
        return ["class"]

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        at = ClassCursor.expect(cursor) or ClassCursor()
        role = role_of(context, self.sharded_by or "both", self.seed)
        return ClassStream(lambda: self._worker(role, context), role, self.number, context, at)

    def _worker(self, role: Role, context: Context) -> LaneWorker:
        def make() -> LaneWorker:
            return LaneWorker(self.dataset, role, context)

        if not (role.is_persistent and get_worker_info()):
            return context.services.resources.shared(id(self), make, lambda _: None)
        if context.lane not in self._persistent:
            self._persistent[context.lane] = make()
        return self._persistent[context.lane]
