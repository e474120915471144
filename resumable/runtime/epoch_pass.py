"""One pass over the rest of an epoch. It turns the lanes' rounds into this rank's batches."""

import pickle
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from resumable.errors import StateMismatchError
from resumable.formats.rules import rules_of
from resumable.order.steps import LaneBatch, LastStep, Sequencer, any_source_whole, assign_batches, rank_of
from resumable.runtime.checks import in_step
from resumable.runtime.distributed.channel import Channel
from resumable.runtime.distributed.cursor_deltas import CursorDeltas
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.runtime.lane_group import LaneStart, Round, Seconds, Task
from resumable.runtime.running_totals import RunningTotals
from resumable.runtime.workers.messages import to_bytes
from resumable.sources.iterable.checks import require_different_rows
from resumable.sources.iterable.stream import ClassCursor
from resumable.state.lanes import is_extended, read_lane, samples_in
from resumable.state.saved import Position
from resumable.streams.lane import PipelineSpec
from resumable.streams.rows.bad_rows import admit
from resumable.streams.rows.origins import BatchOrigins
from resumable.streams.rows.sampling import remember, require_same_everywhere
from resumable.support.diagnostics import Announcer
from resumable.support.failures import Failure, locate


class Rounds(Protocol):
    def next_round(self) -> Round: ...

    def close(self) -> None: ...


class Step(NamedTuple):
    """This rank's part of one step."""

    batch: Any
    origins: BatchOrigins | None
    rows: list[int]  # of each rank's batch; 0 where it has none, or one that only pads the last step


class EpochPass:
    """Plans an epoch's steps from the lanes' reports. Without a channel, this process runs every lane.

    Invariant: all ranks start the same collectives in the same order, since they plan from the same reports.

    A mixture with until="first" first runs until each lane has exhausted its share of some source. If no source is
    exhausted in all lanes by then, every lane is *extended*: it continues with its other sources until one is.
    """

    def __init__(
        self,
        position: Position,
        lanes: int,
        spec: PipelineSpec,
        start_lanes: Callable[[Task], Rounds],
        group: DataParallelGroup,
        channel: Channel | None,
        last_step: LastStep,
        announcer: Announcer,
        seconds: Seconds,
        totals: RunningTotals,
        reads_a_round_ahead: bool = True,
    ) -> None:
        self._reads_a_round_ahead = reads_a_round_ahead
        self._seconds = seconds
        self._totals = totals
        self.position = position
        self._lanes = lanes
        self._spec = spec
        self._start_lanes = start_lanes
        self._group = group
        self._channel = channel
        self._last_step = last_step
        self._announcer = announcer
        self._pending: Callable[[], Round] | None = None
        self._first_round = True
        self._deltas = CursorDeltas()
        # A batch may be one row, and one row proves nothing.
        self._rounds_to_compare = 2 if spec.verifies and spec.plan.traits.iterates_a_class and lanes > 1 else 0
        self.weight_requests = 0  # this rank's, to report: see `WeightRequests`
        self.agreed_weight_requests = 0  # those that every rank has reported
        job_wide = rules_of(position.layout.value).mixtures_end_job_wide
        self._may_extend = job_wide and lanes > 1 and spec.plan.traits.ends_with_first_source
        extended = self._may_extend and any(map(is_extended, position.cursors))
        exhausted = [read_lane(cursor).exhausted_sources() for cursor in position.cursors] if extended else None
        self._sequencer = Sequencer(lanes, position.next_lane, exhausted)
        saved = zip(position.cursors or ("",) * lanes, position.buffers or ((),) * lanes, strict=True)
        self._start([LaneStart(lane, *start) for lane, start in enumerate(saved)], extended)

    @property
    def waiting_batches(self) -> int:
        return self._sequencer.batches

    def has_next(self) -> bool:
        """Whether the job has another step, or an error to raise instead. This yields no batch."""
        sequencer = self._sequencer
        size = self._group.world_size
        while self._fill() and self.position.to_skip:
            skipped = self._step(min(size, self.position.to_skip))
            self.position = self.position._replace(to_skip=self.position.to_skip - len(skipped))
        if self.position.to_skip and not sequencer.failed:  # the epoch's end stops a skip
            self.position = self.position._replace(to_skip=0)
        return sequencer.failed or sequencer.batches >= (size if self._last_step == "drop" else 1)

    def next_step(self) -> Step | None:
        more = self.has_next()
        batches = self._step(self._group.world_size)
        return self._own_part(batches) if more else None

    def _start(self, starts: list[LaneStart], extended: bool) -> None:
        rank, size, _ = self._group
        hosted = [start for start in starts if not self._channel or rank_of(start.lane, size) == rank]
        layout = self.position.layout.value
        epoch = self.position.epoch
        self._may_extend = self._may_extend and not extended
        task = Task(layout, epoch, self._lanes, "extended" if extended else "job", hosted)
        self._rounds = self._start_lanes(
            task._replace(sampling_lane=rank, has_other_ranks=True) if self._channel else task
        )

    def _extend(self) -> bool:
        sequencer = self._sequencer
        if not self._may_extend or sequencer.failed:
            return False
        ends = [sequencer.ends[lane] for lane in range(self._lanes)]
        exhausted = [end.exhausted for end in ends]
        if any_source_whole(exhausted):
            return False
        sequencer.restart(0, exhausted)
        self._start([LaneStart(end.lane, end.cursor) for end in ends], extended=True)
        return True

    def _fill(self) -> int:
        sequencer = self._sequencer
        channel = self._channel
        while sequencer.batches < self._group.world_size and (not sequencer.ended or self._extend()):
            batches, notices, _, requests, _ = (
                (self._pending or self._start_exchange(channel))() if channel else self._own_round()
            )
            self.agreed_weight_requests = requests
            if self._first_round:
                batches = self._checked(batches)
                self._first_round = False
            if self._rounds_to_compare:
                self._rounds_to_compare -= 1
                self._require_sharding(batches)
            sequencer.add_round(batches)
            if notices:
                self._announcer.show(notices)
            # A round ahead, so that the training step hides the exchange.
            self._pending = None
            if channel and self._reads_a_round_ahead and not sequencer.ended:
                self._pending = self._start_exchange(channel)
        return sequencer.batches

    def _checked(self, first_round: list[LaneBatch]) -> list[LaneBatch]:
        """Return the first round, or only its state mismatches if it has any.

        A pass over changed data must not yield a batch, whichever lane detects the change.
        """
        refused = [
            batch for batch in first_round if batch.failure and isinstance(batch.failure.error, StateMismatchError)
        ]
        if not refused and self._spec.verifies and self._spec.names.samplers:
            in_order = sorted(first_round, key=attrgetter("lane"))
            by_lane = {batch.lane: samples for batch in in_order if (samples := samples_in(batch.cursor))}
            require_same_everywhere(by_lane)
            for samples in by_lane.values():
                remember(self._spec.names.samplers, samples)
        return refused or first_round

    def _require_sharding(self, batches: list[LaneBatch]) -> None:
        roots = {batch.lane: read_lane(batch.cursor).at for batch in batches}
        first_rows = {
            lane: [cursor.first for cursor in root.walk() if isinstance(cursor, ClassCursor)]
            for lane, root in roots.items()
            if root
        }
        class_lanes = self.position.layout.value.class_lanes
        require_different_rows(first_rows, class_lanes.ranks if class_lanes else 1)

    def _own_round(self) -> Round:
        try:
            local = self._rounds.next_round()
            if local.seconds:
                self._seconds.add(local.seconds)
            return local
        except Exception as error:  # a worker died or timed out: the other ranks must hear of it
            return Round([LaneBatch(self._group.rank, 0, "", failure=Failure(error))], [])

    def _start_exchange(self, channel: Channel) -> Callable[[], Round]:
        rank = self._group.rank
        local = self._own_round()
        local = local._replace(weight_requests=self.weight_requests)
        report = local._replace(batches=[batch.report() for batch in local.batches], seconds=None)
        what = f"the other ranks' batches after step {self.position.step} of epoch {self.position.epoch}"
        finish = channel.start_gather(self._deltas.packed(report), what)

        def joined() -> Round:
            reports = enumerate(in_step(finish()))
            return Round.join([local if other == rank else self._deltas.unpacked(theirs) for other, theirs in reports])

        return joined

    def _step(self, count: int) -> list[LaneBatch]:
        """Advance by `count` batches. After an error, the position stays before them."""
        batches = self._sequencer.pop(count)
        position = self.position
        for batch in batches:
            for bad_row in batch.bad_rows:
                position = admit(bad_row, position, self._spec.max_bad_rows, self._announcer.warn)
            if batch.failure:
                if self._channel:
                    batch.failure.error.add_note(f"Raised on rank {rank_of(batch.lane, self._group.world_size)}.")
                raise batch.failure.error
        if batches:
            self.position = position.after(batches, self._lanes)
            if batches[0].totals:
                self._totals.record(position.layout, batches)
        return [batch for batch in batches if batch.rows]

    def _own_part(self, batches: list[LaneBatch]) -> Step | None:
        rank, size, _ = self._group
        if size == 1:
            return Step(batches[0].batch, batches[0].origins, [batches[0].rows])
        lanes = [batch.lane for batch in batches]
        real = assign_batches(lanes, size, pad=False)
        rows = [0 if place is None else batches[place].rows for place in real]
        taken = assign_batches(lanes, size, pad=True) if self._last_step == "pad" and len(lanes) < size else real
        given = {other: batches[place] for other, place in enumerate(taken) if place is not None}
        if self._channel:
            hosts = {other: rank_of(batch.lane, size) for other, batch in given.items()}
            outgoing = {other: _packed(given[other]) for other, host in hosts.items() if host == rank != other}
            sender = None if hosts.get(rank, rank) == rank else hosts[rank]
            if outgoing or sender is not None:
                what = f"a batch to change ranks at step {self.position.step} of epoch {self.position.epoch}"
                if arrived := self._channel.trade(outgoing, sender, what):
                    batch, origins = pickle.loads(arrived)
                    return Step(batch, origins, rows)
        return Step(given[rank].batch, given[rank].origins, rows) if rank in given else None


def _packed(batch: LaneBatch) -> bytes:
    try:
        return to_bytes((batch.batch, batch.origins))
    except Exception as error:
        locate(error, "in a batch for another rank: collate_fn must return what pickle can store")
        raise
