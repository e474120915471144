"""What a loader keeps between passes: its channel to the other ranks, and its workers."""

import os
from typing import Any, NamedTuple

from resumable import notices
from resumable.distributed.channel import Channel
from resumable.distributed.team import Team
from resumable.engine.checks import advise_on_lanes, require_agreement
from resumable.engine.epoch_pass import EpochPass
from resumable.engine.host import Assignment, Host, Start
from resumable.engine.workers import Workers
from resumable.errors import ResumableError
from resumable.order.steps import LastStep, Position, host_of
from resumable.state import State
from resumable.streams.lane import Batching, Recipe

SMALLER = 'Use a smaller shuffle_buffer, fewer lanes, or snapshot="positions".'


class Setup(NamedTuple):
    recipe: Recipe
    batching: Batching
    last_step: LastStep
    worker_options: dict[str, Any]


class Runner:
    def __init__(self, sync_timeout: float, announcer: notices.Announcer) -> None:
        self._timeout, self._announcer = sync_timeout, announcer
        self._channel: Channel | None = None
        self._rounds: Host | Workers | None = None
        self._persistent = False
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._timeout, self._announcer)

    def start(self, state: State, team: Team, setup: Setup) -> EpochPass:
        self.stop()
        recipe, batching, last_step, options = setup
        position, lanes = state.position, state.lanes
        channel = self._channel_to(team)
        if channel:
            require_agreement(channel, state, batching, last_step, recipe.max_bad_rows)
        advise_on_lanes(self._announcer, lanes, team, max(1, options["num_workers"]), bool(channel))
        starts = [
            Start(lane, position.cursors[lane], position.buffers[lane]) if position.cursors else Start(lane, "", ())
            for lane in range(lanes)
            if not channel or host_of(lane, team.world_size) == team.rank
        ]
        assignment = Assignment(position.epoch, lanes, starts)
        self._persistent, self._pid = options["persistent_workers"], os.getpid()
        collector = notices.Collector()
        with collector:
            if not options["num_workers"]:
                self._rounds = Host(recipe, batching, assignment)
            else:
                self._rounds = self._rounds or Workers(recipe, batching, options)
                assert isinstance(self._rounds, Workers)
                self._rounds.start(assignment)
        self._announcer.show(collector.drain())
        return EpochPass(position, lanes, self._rounds, team, channel, last_step, recipe.max_bad_rows, self._announcer)

    def stop(self, persistent_too: bool = False) -> None:
        # A forked worker may collect its copy of a loader, and must not stop the parent's lanes.
        if self._rounds and (persistent_too or not self._persistent) and self._pid == os.getpid():
            rounds, self._rounds = self._rounds, None
            rounds.close()

    def with_all_buffers(self, position: Position, team: Team, max_bytes: int) -> Position:
        channel = self._channel_to(team)
        if not channel:
            return position
        own = dict(list(enumerate(position.buffers))[team.rank :: team.world_size])
        size = sum(len(buffer) for buffers in own.values() for buffer in buffers)
        what = "the other ranks to call gather_state_dict()"
        steps, sizes = zip(*channel.gather(((position.epoch, position.step), size), what), strict=True)
        if len(set(steps)) > 1:
            raise ResumableError(f"Call gather_state_dict() at the same epoch and step on all ranks, not at {steps}.")
        if sum(sizes) > max_bytes:
            raise TooManyRowsError(
                f"The buffered rows of all ranks take {sum(sizes):,} bytes, over max_bytes={max_bytes:,}. {SMALLER}"
            )
        gathered = {lane: buffers for theirs in channel.gather(own, what) for lane, buffers in theirs.items()}
        return position._replace(buffers=tuple(gathered[lane] for lane in range(len(position.buffers))))

    def _channel_to(self, team: Team) -> Channel | None:
        if len(team.members) < 2:
            return None
        if not self._channel or self._channel.broken or self._channel.team != team:
            self._channel = Channel(team, self._timeout, "loader")
        return self._channel


class TooManyRowsError(ResumableError):
    """The buffers of all ranks are too large to gather."""
