"""A lane: one independent stream of batches or rows, with a cursor that is serialized as text."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from torch.utils.data import default_collate, default_convert

from resumable.errors import DataChangedError, InvalidRowError, ResumableError, require
from resumable.formats.rules import LAST_WITH_LATE_SWITCHES, rules_of
from resumable.order.steps import BadRow, LaneBatch
from resumable.state import codec
from resumable.state.lanes import LaneCursor, read_lane
from resumable.state.layout import Layout
from resumable.state.metrics import totals_of, view_of
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan, Stream, restored
from resumable.streams.context import ROWS_READ_AHEAD_AT_ONCE, TIMEOUT, Consumer, Context, Ending, LaneServices
from resumable.streams.mixing.stream import MixtureCursor
from resumable.streams.reading_list import ReadingList
from resumable.streams.rows import checks
from resumable.streams.rows.bad_rows import BadRowPolicy
from resumable.streams.rows.collation import advice, collate
from resumable.streams.rows.exclusions import Exclusions
from resumable.streams.rows.generated_rows import digests_of, require_same_fields
from resumable.streams.rows.origins import FIELDS, LABEL, BatchOrigins, ShardNames, listed_rows, row_mark
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.sampling import Sampling
from resumable.streams.rows.views import NO_ROWS, Rows
from resumable.streams.steering import Steering
from resumable.support.failures import locate
from resumable.support.garbage import without_garbage_collection

ROWS_AT_ONCE = 64
MOST_CURSORS_PARSED = 64  # lanes times sources


@dataclass(frozen=True)
class PipelineSpec:
    """Everything that a process needs to run any lane of a dataset."""

    plan: Plan
    names: ShardNames
    seed: int
    max_bad_rows: int
    saves_rows: bool
    retry_timeout: float
    exclusions: Exclusions
    verifies: bool = False
    follows_edits: bool = False
    datasets: tuple[Any, ...] = ()  # see `Source.datasets`

    def context(self, layout: Layout, epoch: int, lane: int, lanes: int, ending: Ending) -> Context:
        retrier = Retrier(self.retry_timeout, logs=lane == 0)
        policy = BadRowPolicy(self.max_bad_rows, self.names, retrier)
        sampling = Sampling(self.names.samplers if self.verifies else {}, retrier.another(), epoch)
        services = LaneServices(
            self.names, retrier, policy, self.exclusions, sampling, self.verifies, saves_rows=self.saves_rows
        )
        services.follows_edits = self.follows_edits
        rules = rules_of(layout)
        consumer = Consumer(ending if lanes > 1 and rules.mixtures_end_job_wide else "lane")
        reading = ReadingList(layout, layout.key)
        return Context(self.seed, epoch, lane, lanes, rules, services, reading, consumer, layout.root_path)


@dataclass(frozen=True)
class Batching:
    """How a loader turns a lane's rows into batches."""

    size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    timeout: float = TIMEOUT
    worker_init_fn: Callable[[int], None] | None = None
    is_trained_on: bool = True  # False where the batches are only counted, so that nobody asks for their metrics


def rows_of_lane(plan: Plan, layout: Layout, lane: int, lanes: int) -> int | None:
    """Return how many rows a lane yields in an epoch without changes, or None if only reading can tell."""
    source = (layout.sources or {}).get("")
    if source and source.dealing and source.dealing.lanes == lanes and plan.count(0, 1) is not None:
        start, stop = source.dealing.bounds(source.rows)[lane : lane + 2].tolist()
        return cast(int | None, stop - start)
    return plan.count(lane, lanes)


def reports_totals(layout: Layout, lanes: int) -> bool:
    """Whether each batch includes its lane's totals, which keeps `metrics()` fast in a large job."""
    return lanes > 1 and lanes * len(layout.sources or ()) > MOST_CURSORS_PARSED


class Lane:
    """Runs one lane of a plan from a cursor, and yields its batches or its single rows."""

    def __init__(self, plan: Plan, context: Context, cursor: str, buffers: tuple[bytes, ...]) -> None:
        self._plan = plan
        self._context = context
        start = read_lane(cursor, buffers)
        require(start.into <= ROWS_AT_ONCE, "a lane's rows past its cursor")
        self.rows = start.rows
        self._at = start.at
        self._into = start.into
        self._through = start.through
        self.listed = start.listed
        self._saved_samples = start.samples
        self._last = start.last
        self._last_fields = start.last_fields
        self._steering = context.services.steering = Steering(start.switches)
        self._writer = codec.Writer()
        self.profile = context.services.profile
        self._extended = context.consumer.ending == "extended"
        self._done = start.done and start.extended >= self._extended
        is_counted = context.reading.layout.is_undisturbed
        self._size = (rows_of_lane(plan, context.reading.layout, context.lane, context.lanes) or 0) if is_counted else 0

    def cursor(self) -> tuple[str, tuple[bytes, ...]]:
        return self._writer.write(self._lane_cursor())

    def _lane_cursor(self) -> LaneCursor:
        place = self.rows, self._size, self._at, self._done, self._into, self._extended, self._through, self.listed
        samples = self._context.services.sampling.reported or self._saved_samples
        fields = self._last_fields if self._into else 0
        return LaneCursor(*place, None, self._last, self._steering.switches, samples, fields)

    def validate(self) -> None:
        """Raise unless the cursor fits the plan. No data is read."""
        services = self._context.services
        services.purpose = "validate"
        with services.resources:
            self._plan.open(self._context, self._at)

    def set_queue_rows(self, rows: int) -> None:
        """Set the capacity in rows of the prefetch queue, so that it does not run empty during a read ahead."""
        self._context.services.rows_at_once = min(ROWS_READ_AHEAD_AT_ONCE, max(1, rows // 4))

    def batches(self, batching: Batching) -> Generator[LaneBatch, None, None]:
        """Yield each batch, and then an empty one that marks the lane's end."""
        size = batching.size or 1
        lane = self._context.lane
        services = self._context.services
        sent: tuple[bytes, ...] | None = None
        layout = self._context.reading.layout
        has_totals = batching.is_trained_on and reports_totals(layout, self._context.lanes)
        services.timeout = batching.timeout
        services.worker_init_fn = batching.worker_init_fn
        with services.resources:
            stream = self._restored()
            while True:
                bad_rows: list[BadRow] = []
                count = 0
                batch = None
                origins = None
                if stream and not self._done:
                    count, batch, origins = self._batch(stream, batching, bad_rows)
                    self._done = count < size
                    listed = listed_rows(origins.groups) if origins else 0
                    self.rows += count
                    self.listed += listed
                    count = listed or count
                    self._at = stream.cursor()
                    self._forget_passed_switches()
                    services.retrier.warn()
                cursor, buffers = self.cursor()
                exhausted = self._at.exhausted_sources() if self._at and (self._extended or not count) else ()
                changed = None if buffers == sent else buffers
                totals = totals_of(layout, view_of(layout, self._lane_cursor())).tobytes() if has_totals else b""
                yield LaneBatch(lane, count, cursor, bad_rows, None, exhausted, totals, changed, batch, origins)
                sent = buffers
                if not count:
                    return

    def single_rows(self, report: Callable[[BadRow], None]) -> Generator[Any, None, None]:
        """Yield the rows one at a time, for a loader that does its own batching."""
        services = self._context.services
        services.rows_at_once = ROWS_AT_ONCE  # such a loader queues only a few batches
        with services.resources:
            stream = self._restored()
            if stream and self._plan.traits.loads_late:
                yield from self._rows_as_asked(stream, report)
            while stream and not self._done:
                bad_rows: list[BadRow] = []
                self._at = stream.cursor()
                rows = stream.take(ROWS_AT_ONCE, [] if self._into else bad_rows)
                marks = row_mark(rows.origins).tolist()
                if self._last and marks[self._into - 1 : self._into] != [self._last]:
                    checks.found_other_rows(self._context)
                fields = rows.origins[:, FIELDS].tolist()
                if self._into and self._last_fields and self._into <= len(fields):
                    saved, found = (
                        digests_of(np.array([mark])) for mark in (self._last_fields, fields[self._into - 1])
                    )
                    require_same_fields(saved, found, self._context)
                # A row that may use an RNG or be skipped is decoded alone, so that no interruption can change it.
                stride = 1 if rows.uses_rng or services.bad_rows.limit else ROWS_AT_ONCE
                for start in range(self._into, len(rows), stride):
                    decoded, _ = self._decode(rows[start : start + stride], bad_rows)
                    while bad_rows:
                        report(bad_rows.pop(0))
                    if not decoded:
                        self._last_fields = fields[self._into]
                        self._last = marks[self._into]
                        self._into += 1
                    for row in decoded:
                        self._last_fields = fields[self._into]
                        self._last = marks[self._into]
                        self._into += 1
                        self._through = int(rows.origins[self._into - 1, LABEL]) + 1 if services.exclusions else 0
                        self.rows += 1
                        yield row
                for bad_row in bad_rows:
                    report(bad_row)
                services.retrier.warn()
                self._at = stream.cursor()
                self._into = 0
                self._last = 0
                self._done = len(rows) < ROWS_AT_ONCE

    def _rows_as_asked(self, stream: Stream, report: Callable[[BadRow], None]) -> Generator[Any, None, None]:
        """Yield single rows without reading ahead, so that a resume loads no row twice."""
        while not self._done:
            bad_rows: list[BadRow] = []
            rows = stream.take(1, bad_rows)
            decoded, _ = self._decode(rows, bad_rows)
            for bad_row in bad_rows:
                report(bad_row)
            self._context.services.retrier.warn()
            self._at = stream.cursor()
            self._done = not len(rows)
            self.rows += len(decoded)
            yield from decoded

    def _restored(self) -> Stream | None:
        services = self._context.services
        services.sampling.begin(self._saved_samples, services.follows_edits)
        if services.verifies:
            self._saved_samples = None
        if self._done:
            return None
        try:
            with without_garbage_collection():
                stream = self._plan.open(self._context, self._at)
            stream = restored(stream)
        except DataChangedError:
            if self._context.rules.version > LAST_WITH_LATE_SWITCHES or not self._steering.switches:
                raise
            self._steering.switches = self._steering.switches[:-1]
            stream = restored(self._plan.open(self._context, self._at))
        self._steering.follow(self._context.reading.layout.live_weights)
        return stream

    def _forget_passed_switches(self) -> None:
        if len(self._steering.switches) > 1 and (mixture := MixtureCursor.find(self._at)):
            self._steering.forget_before(mixture.rows)

    def _batch(
        self, stream: Stream, batching: Batching, bad_rows: list[BadRow]
    ) -> tuple[int, Any, BatchOrigins | None]:
        size = batching.size or 1
        least = size if batching.drop_last else 1
        rows = stream.take(size, bad_rows)
        if (count := len(rows)) < least:
            return 0, None, None
        stock = batching.collate is (default_collate if batching.size else default_convert)
        if stock and batching.size and not rows.uses_rng:
            try:
                with self.profile.of("collating"):
                    return count, rows.collate(), rows.batch_origins()
            except Exception as error:
                # The slower way below tells a bad row from rows that cannot be collated.
                if isinstance(error, ResumableError) and not isinstance(error, InvalidRowError):
                    raise
        decoded, kept = self._decode(rows, bad_rows)
        refills = 0
        while len(decoded) < size and len(rows := stream.take(size - len(decoded), bad_rows)):
            refills += 1
            more, rows = self._decode(rows, bad_rows, refills)
            decoded = decoded + more
            kept = Rows.join([kept, rows])
        if len(decoded) < least:
            return 0, None, None
        key = None if stock else (self._context.seed, *self._context.key("collate", self.rows))
        try:
            with self.profile.of("collating"), seeded(key, shows_worker=True):
                if not batching.size:
                    return 1, batching.collate(decoded[0]), kept.batch_origins()
                return len(decoded), (collate if stock else batching.collate)(decoded), kept.batch_origins()
        except Exception as error:
            locate(error, f"while collating {kept.place(self._context.services.names)}")
            if stock and batching.size:
                error.add_note(advice(decoded))
            raise

    def _decode(self, rows: Rows, bad_rows: list[BadRow], attempt: int = 0) -> tuple[list[Any], Rows]:
        """Return the decoded values and their rows. Bad rows are left out of both."""
        context = self._context
        key = None
        if rows.uses_rng:
            key = (context.seed, *context.key("finish", self.rows, self._into, attempt))
        with self.profile.of("decoding"):
            decoded, kept = context.services.bad_rows.run(Rows.decode, rows, key, bad_rows)
        return ([], NO_ROWS) if decoded is None else (decoded, rows if kept is None else rows[kept])
