"""A loader over a sampler: its positions, and how they fit the ranks of a resumed job."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from resumable.errors import DataChangedError, StateMismatchError
from resumable.order.dealing import Division
from resumable.order.rng import seed_from
from resumable.order.steps import LastStep
from resumable.runtime.control import PassSettings
from resumable.runtime.distributed.group import DataParallelGroup, whole_job
from resumable.runtime.epoch_pass import Rounds
from resumable.runtime.lane_group import Task
from resumable.runtime.sampled import samplers
from resumable.runtime.sampled.fetching import BatchLoader
from resumable.runtime.sampled.indices import IndexPass, PassPlan, SamplerCursor
from resumable.runtime.sampled.rounds import SampledLane
from resumable.runtime.sampled.samplers import IndexOrder, is_distributed
from resumable.runtime.sampled.workers import FetchingPool
from resumable.runtime.torch_control import TorchControl
from resumable.sources.base import Options, Source, SourceSpec, length_of
from resumable.sources.map_style import Indices, stored_samples
from resumable.state import codec
from resumable.state.lanes import LaneCursor, read_lane
from resumable.state.samples import Sample, compare
from resumable.state.saved import Position, State
from resumable.state.settings import Contents, Settings
from resumable.state.torch_layouts import RankData, SamplerLayout
from resumable.storage.retry import Retrier
from resumable.streams.rows.sampling import require_same_rows
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.support.diagnostics import Collector

_lone_loaders = Counter[int]()  # how many loaders have read alone in this process, by the seed of its RNG


@dataclass(frozen=True)
class SampledSource(SourceSpec):
    """A placeholder for a dataset that a sampler indexes. Its plan is never opened."""

    dataset: Any

    def adapt(self, options: Options) -> Source:
        seed = options.seed_or(0)
        settings = Settings(seed, Contents(1, "dataset with a sampler"))
        return Source(Sharded([Entry(Indices(0, None, ""))]), seed, 1, settings, datasets=(self.dataset,))

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return type(self.dataset).__name__, {}


class SampledControl(TorchControl):
    _plan: PassPlan
    _indices: IndexPass | None = None  # of the latest pass
    _pool: FetchingPool | None = None
    _sampler_layout = SamplerLayout()  # at the start of that pass
    _passes_run = 0  # over the sampler object
    _lone_number: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_indices": None, "_pool": None}

    @property
    def dataset(self) -> Any:
        return self.runtime.builds.fresh.spec.datasets[0]

    @property
    def group(self) -> DataParallelGroup:
        """The data-parallel ranks. A sequential loader reads alone, since scripts often run one on rank 0 only."""
        group = super().group
        is_alone = not self.is_saved_by_trainer and self.stack.division.kind == "none" and self._is_sequential
        return DataParallelGroup() if is_alone or not group.members else group

    def index_order(self) -> IndexOrder:
        """Describe the samplers as they are now, since a script may change them between epochs."""
        return IndexOrder.of(self.options)

    @property
    def _reads_a_round_ahead(self) -> bool:
        return self._plan.order.is_torchs

    @cached_property
    def _is_sequential(self) -> bool:
        return self.index_order().is_sequential

    @cached_property
    def _samples(self) -> tuple[Sample, ...]:
        return stored_samples(self.dataset) if self.runtime.verifies else ()

    # Lengths

    def state(self, position: Position) -> State:
        return super().state(position)._replace(lanes=len(position.cursors) or self.group.world_size)

    def epoch_steps(self, drop_last: bool, last_step: LastStep) -> int:
        plan = self._planned(self.current_position())
        return plan.steps(len(plan.order.sampler))

    def steps_left(self, drop_last: bool, last_step: LastStep) -> int:
        position = self.current_position()
        plan = self._planned(position)
        consumed = max((cursor.units for cursor in _sampler_cursors(position)), default=0)
        return max(
            0, plan.steps(max(0, len(plan.order.sampler) - consumed)) - position.to_skip // self.group.world_size
        )

    # Positions

    def start_of(self, epoch: int) -> Position:
        layout = self._sampler_layout
        has_generator = any(rank.sampler_state for rank in layout.ranks)
        if self._indices and self._indices.units_read != 0 and (has_generator or not self._plan.order.is_torchs):
            units = self._indices.units_read if self._plan.reshuffle_seed is None else None
            layout = layout._replace(passes=samplers.with_pass(layout.passes, self._plan.epoch, units))
        return super().start_of(epoch).with_layout(sampler=layout)

    def set_epoch(self, epoch: int) -> None:
        loaded = self._loaded
        if loaded and loaded.cursors and epoch > max(loaded.epoch, self._fetched_epoch) and not self._indices:
            self._catch_up(loaded)
        super().set_epoch(epoch)

    def _catch_up(self, position: Position) -> None:
        """Advance the sampler as far as the saved run had when it left this position's pass."""
        self._plan = self._planned(position)._replace(verifies=False)
        if self._plan.order.is_shuffle or is_distributed(self.index_order().sampler):
            return
        lane = read_lane(position.cursors[self.group.rank % len(position.cursors)])
        self._indices = IndexPass(self._plan, lane, 0)
        self._passes_run += 1
        with Collector():
            self._indices.open()
            for _ in range(self.options.num_workers * (self.options.prefetch_factor or 0)):  # as torch reads ahead
                self._indices.next_batch()

    def _completed(self, position: Position) -> Position:
        """Between two passes, also save any change that the script has since made to a stateful sampler."""
        position = super()._completed(position)
        layout = position.layout.value.sampler or SamplerLayout()
        is_begun = position.cursors or (self._begun and position.layout is self._begun[1])
        if is_begun or len(layout.ranks) > 1 or not (state := samplers.saved_state(self.index_order())):
            return position
        if not layout.ranks and self.group.world_size > 1:  # the other ranks' samplers may differ
            return position
        return position.with_layout(sampler=self._with_states(layout, (RankData(sampler_state=state),)))

    def _with_states(self, layout: SamplerLayout, ranks: tuple[RankData, ...]) -> SamplerLayout:
        """Record the samplers' states in place of their earlier passes.

        `restore_between_passes` needs the last pass.
        """
        if not any(rank.sampler_state for rank in ranks):
            return layout._replace(ranks=ranks)
        passes = tuple(samplers.each_pass(layout.passes[-1:])[-1:]) if self.index_order().is_stateful else ()
        return layout._replace(ranks=ranks, passes=passes, passes_before_state=len(passes))

    def _accepted(self, state: State, may_lack_rows: bool) -> Position:
        position = state.position
        layout = position.layout.value
        saved = layout.sampler or SamplerLayout()
        try:
            self._require_same_data(position, saved)
        except StateMismatchError as error:
            if self.runtime.on_change != "restart":
                raise
            return self.runtime.positions.restart(position, getattr(error, "cause", str(error)))
        if saved.lone_reader:
            saver, self._lone_number = saved.lone_reader
            if saver != whole_job().rank:
                position = position.with_layout(seed=self._lone_seed(), rank_seeds=(self._lone_seed(),))
        # Now, since the script may go on to call the sampler's `set_epoch`.
        self._restore_sampler(position, saved)
        self._sampler_layout = saved
        self._indices = None
        return position

    def _restore_sampler(self, position: Position, saved: SamplerLayout) -> None:
        """Restore the sampler to its state before the position's pass."""
        order = self.index_order()
        state = self._own_data(saved).sampler_state
        seed = self._planned(position).seed
        passes = samplers.each_pass(saved.passes)
        if not state:
            samplers.run_again(order.sampler, passes[self._passes_run :], seed)
            self._passes_run = max(self._passes_run, len(passes))
            return
        before = saved.passes_before_state
        if not any(cursor.state for cursor in _sampler_cursors(position)):
            samplers.run_again(order.sampler, passes[:before], seed)
        samplers.restore_between_passes(order, state, passes[before].first_epoch if passes[before:] else position.epoch)
        samplers.run_again(order.sampler, passes[before:], seed)

    def _require_same_data(self, position: Position, saved: SamplerLayout) -> None:
        if (kind := position.layout.value.settings.source) != self.runtime.own_layout.settings.source:
            raise StateMismatchError(
                f"The state is of a ResumableDataset that was read without a sampler ({kind}). Build the loader as it "
                'was, or wrap the dataset with on_change="restart" to restart the data.'
            )
        is_others = saved.lone_reader and saved.lone_reader[0] != whole_job().rank
        if not position.cursors or is_others or not self.runtime.verifies:
            return
        data = self._own_data(saved)
        if data.rows not in (None, rows := length_of(self.dataset)):
            raise DataChangedError("the dataset", f"It had {data.rows} rows, and has {rows} now.")
        with self.runtime.announcer.collecting():
            for old, new in zip(data.samples, self._samples, strict=False):
                require_same_rows("the dataset", compare(old, new), accepts_edits=False)

    def _own_data(self, layout: SamplerLayout) -> RankData:
        return layout.ranks[self.group.rank % len(layout.ranks)] if layout.ranks else RankData()

    def _script_seed(self) -> int:
        seed = super()._script_seed()
        return self._lone_seed() if self._is_sequential and self.group.world_size < super().group.world_size else seed

    def _lone_seed(self) -> int:
        """Derive this rank's seed. A state contains only the seed of the rank that saved it."""
        initial = self.options.generator.initial_seed() if self.options.generator else torch.initial_seed()
        if self._lone_number is None:
            self._lone_number = _lone_loaders[initial]
            _lone_loaders[initial] += 1
        return seed_from((initial, self._lone_number))

    def _epoch_listeners(self) -> list[Any]:
        sampler = self.index_order().sampler
        return [self.dataset, sampler, getattr(sampler, "sampler", None)]

    # A pass

    def _planned(self, position: Position) -> PassPlan:
        group = self.group
        layout = position.layout.value
        order, division = self.index_order().for_whole_job(group)
        reshuffle_seed = None if division else self.stack.reshuffle_seed
        if position.cursors and layout.sampler:
            reshuffle_seed = layout.sampler.reshuffle_seed
        if order.batch_size and self.batch_size != self.options.batch_size:  # a stack has split it among the ranks
            order = order._replace(batch_size=self.batch_size)
        division = division or (self.stack.division if group.world_size > 1 else Division())
        is_divided = division.kind != "none"
        rank, ranks = group[:2] if is_divided else (0, 1)
        seed = layout.seed_of_rank(0 if is_divided else group.rank) + self.runtime.builds.fresh.spec.seed
        return PassPlan(order, division, rank, ranks, seed, position.epoch, reshuffle_seed, self.runtime.verifies)

    def _prepare_pass(self, settings: PassSettings) -> tuple[Position, int]:
        position = self._position
        saved = position.layout.value.sampler or SamplerLayout()
        order = self.index_order()
        if position.cursors:
            state = self._own_data(saved).sampler_state
            samplers.restore_between_passes(order, state, position.epoch)
        else:
            state = samplers.saved_state(order)
        rank_data = RankData(length_of(self.dataset), self._samples, state)
        position, by_rank = self._agreed({"last_step": settings.last_step}, rank_data)
        plan = self._plan = self._planned(position)
        if order.is_shuffle and not position.cursors and not self.is_saved_by_trainer and not self.options.generator:
            self._random_seed()  # as torch's RandomSampler does
        self._sampler_layout = self._with_states(
            saved, tuple(by_rank if len(set(by_rank)) > 1 else by_rank[:1])
        )._replace(
            is_divided=plan.division.kind != "none",
            reshuffle_seed=plan.reshuffle_seed,
            lone_reader=None if self._lone_number is None else (whole_job().rank, self._lone_number),
        )
        self._log_resume(position)
        position = self._on_these_ranks(position, saved, plan)
        return position.with_layout(sampler=self._sampler_layout), self.group.world_size

    def _on_these_ranks(self, position: Position, saved: SamplerLayout, plan: PassPlan) -> Position:
        """Convert the position so that it has one cursor for each rank of this job."""
        before = len(position.cursors)
        now = self.group.world_size
        is_divided = plan.division.kind != "none"
        if not before or (before == now and (now == 1 or saved.is_divided == is_divided)):
            return position
        was_one_sequence = before == 1 or saved.is_divided
        is_known = plan.order.is_shuffle or plan.order.is_sequential
        if not (was_one_sequence and (now == 1 or is_divided)) and not (
            is_known and not saved.is_divided and not is_divided
        ):
            raise StateMismatchError(
                f"The state was saved in the middle of an epoch on {before} rank(s), and each rank's "
                f"{type(plan.order.sampler).__name__} is its own, so {now} cannot continue it. Resume on {before}, or "
                "from the end of an epoch. shuffle=True and DistributedSampler resume on any number of ranks."
            )
        cursors = _sampler_cursors(position)
        furthest = max(cursors, key=lambda cursor: cursor.units)
        if len(position.layout.value.rank_seeds) > 1 and not saved.is_divided:  # each rank has its own permutation
            furthest = furthest.replace(digest=0)
        lane = codec.write(LaneCursor(furthest.units // plan.ranks, at=furthest))
        return position._replace(cursors=(lane,) * now, buffers=((),) * now, next_lane=0)

    def _start_lanes(self, task: Task) -> Rounds:
        assert self._settings
        plan = self._plan
        (start,) = task.starts
        length = length_of(plan.order.sampler) if plan.order.batch_size else None
        self._indices = IndexPass(plan, read_lane(start.cursor), -(-(length or 0) // plan.ranks))
        self._passes_run += 1
        lane = SampledLane(start.lane, self._indices, plan.order.collates_lists)
        spec = self.runtime.builds.fresh.spec
        collate = self._settings.batching.collate
        retrier = Retrier(spec.retry_timeout, logs=True)
        fetcher = BatchLoader(self.dataset, collate, plan.order.collates_lists, bool(spec.max_bad_rows), retrier)
        if not self._settings.worker_options["num_workers"]:
            lane.load_here(fetcher)
        else:
            # A persistent worker's copy misses the script's calls of `set_epoch`, and a resumed job's would not.
            is_persistent = self._settings.worker_options["persistent_workers"]
            with self.runtime.announcer.collecting():
                self._pool = self._pool or FetchingPool(fetcher, self._worker_options())
                lane.load_in(self._pool, task.epoch if is_persistent else None, plan.order.is_torchs)
        self._running = lane
        return lane

    def _stop_lanes(self) -> None:
        super()._stop_lanes()
        if self.is_in_own_process:
            self._pool = None


def _sampler_cursors(position: Position) -> list[SamplerCursor]:
    return [SamplerCursor.expect(read_lane(lane).at) or SamplerCursor() for lane in position.cursors]
