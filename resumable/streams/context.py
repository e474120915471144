"""What a stream knows of its lane, and of the streams around it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar, cast

from resumable.formats.rules import Rules
from resumable.order.rng import Key
from resumable.storage.retry import Retrier
from resumable.streams.profile import Profile
from resumable.streams.reading_list import ReadingList
from resumable.streams.rows.bad_rows import BadRowPolicy
from resumable.streams.rows.exclusions import Exclusions
from resumable.streams.rows.origins import ShardNames
from resumable.streams.rows.sampling import Sampling
from resumable.streams.rows.verdicts import Verdicts
from resumable.streams.steering import Steering

ROWS_READ_AHEAD_AT_ONCE = 512
TIMEOUT = 1800.0

# What happens when a mixture with until="first" runs out of a source in one lane:
#   "lane"      the lane ends
#   "warn"      the same, with a warning, as the source may have rows left in other lanes
#   "job"       the lane ends, and its cursor says which source it was
#   "extended"  the lane continues with its other sources, and its cursor says which have run out
Ending = Literal["lane", "warn", "job", "extended"]

# Why streams are opened:
#   "read"      to yield rows
#   "validate"  to check that a cursor fits; nothing is read
#   "survey"    to learn how far they had read; those that have finished are kept, and asked too
Purpose = Literal["read", "validate", "survey"]

Resource = TypeVar("Resource")


class Resources(ExitStack):
    """Threads and open files that several streams of a lane use. They are closed when the lane is."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[object, Any] = {}

    def shared(self, key: object, make: Callable[[], Resource], close: Callable[[Resource], object]) -> Resource:
        """Return the one resource under this key, which is made on first use."""
        if key not in self._made:
            self._made[key] = make()
            self.callback(close, self._made[key])
        return cast(Resource, self._made[key])


@dataclass
class LaneServices:
    """What all the streams of one lane share."""

    names: ShardNames
    retrier: Retrier
    bad_rows: BadRowPolicy
    exclusions: Exclusions
    sampling: Sampling
    verifies: bool  # see `verify=`
    timeout: float = TIMEOUT  # the seconds to wait for a call on another thread
    profile: Profile = field(default_factory=Profile)
    steering: Steering = field(default_factory=Steering)
    saves_rows: bool = False  # for `snapshot="rows"`
    worker_init_fn: Callable[[int], None] | None = None
    is_only_lane: bool = True  # of its process
    follows_edits: bool = False  # for `on_change="continue"`
    purpose: Purpose = "read"
    resources: Resources = field(default_factory=Resources)
    rows_at_once: int = ROWS_READ_AHEAD_AT_ONCE  # the most that a window reads ahead in one go; it moves no row

    @property
    def reads(self) -> bool:
        return self.purpose != "validate"


class Consumer(NamedTuple):
    """What a stream needs to know of the streams that read from it."""

    ending: Ending = "lane"
    in_mixture: bool = False
    in_window: bool = False  # a shuffle buffer checks and saves all that lies beneath it
    runs: tuple[int, bool] = (1, False)  # how many neighbouring rows a stage batches, and whether it drops a rest
    verdicts: Verdicts | None = None  # where the nearest stream that buffers rows collects them


class Context(NamedTuple):
    """All that a plan needs to open a stream in one lane."""

    seed: int
    epoch: int
    lane: int
    lanes: int
    rules: Rules
    services: LaneServices
    reading: ReadingList
    consumer: Consumer = Consumer()
    # These two tell the random keys of a lane's streams apart.
    path: Key = ()
    repetitions: tuple[int, ...] = ()  # the number of each enclosing repeat

    @property
    def assignment(self) -> int:
        """The number of the lane whose pieces this stream reads.

        Each repetition takes the next lane's pieces, so that the rows of a small share are not repeated more often.
        """
        return (self.lane + sum(self.repetitions)) % self.lanes

    @property
    def verifies(self) -> bool:
        """Whether to refuse rows that differ from the state. That needs digests which leave out varying fields."""
        return self.services.verifies and (self.rules.digests_stable_fields or not self.services.sampling.varying())

    def key(self, *parts: int | str) -> Key:
        """Return a random key for this stream in this lane and epoch. The caller puts a seed before it."""
        return (self.epoch, self.lane, *self.reading.key, *self.path, *self.repetitions, *parts)

    def inside(self, *parts: int | str) -> "Context":
        """Return the context of an inner stream, whose random keys must differ from this one's."""
        return self._replace(path=(*self.path, *parts))

    def at(self, step: int | str) -> "Context":
        """Return the context of one part or member, which has its own pieces to read."""
        return self._replace(reading=self.reading.at(step))

    def repeated(self, number: int) -> "Context":
        return self._replace(repetitions=(*self.repetitions, number))

    def consumed(self, **changes: Any) -> "Context":
        """Return this context with other values in some fields of its `Consumer`."""
        return self._replace(consumer=self.consumer._replace(**changes))

    def apart(self, purpose: Purpose) -> "Context":
        """Return the context of a second stream beside the lane's own. The caller closes its `resources`."""
        services = self.services
        retrier = services.retrier.another()
        policy = services.bad_rows.another(retrier)
        services = replace(
            services, retrier=retrier, bad_rows=policy, saves_rows=False, purpose=purpose, resources=Resources()
        )
        return self._replace(services=services)

    def nested(self) -> "Context":
        """Return the context of a stream that ends before its lane does. The lanes cannot agree on such an end."""
        return self if self.consumer.ending == "lane" else self.consumed(ending="warn")
