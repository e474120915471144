"""What is checked before a pass starts."""

import json

from resumable.distributed.channel import Channel
from resumable.distributed.team import Team
from resumable.errors import ResumableError
from resumable.notices import Announcer
from resumable.order.chance import digest
from resumable.order.steps import LastStep
from resumable.state import State, differences
from resumable.streams.lane import Batching

MANY_LANES_A_PROCESS = 4


def require_agreement(
    channel: Channel, state: State, batching: Batching, last_step: LastStep, max_bad_rows: int
) -> None:
    position = state.position
    own = {
        **json.loads(state.settings),
        "lanes": state.lanes,
        "batch_size": batching.size,
        "drop_last": batching.drop_last,
        "last_step": last_step,
        "max_bad_rows": max_bad_rows,
        "epoch": position.epoch,
        "step": position.step,
        "position": digest([position.cursors, position.turn, position.to_skip]),
    }
    first, *others = channel.gather(own, f"the other ranks to start epoch {position.epoch}")
    for rank, theirs in enumerate(others, 1):
        if found := differences(first, theirs, "on rank 0", f"on rank {rank}"):
            raise ResumableError(
                f"The ranks disagree: {found}. Build the same source and loader on every rank, from sorted file "
                "names and with the same seed, and load the same state on each."
            )


def advise_on_lanes(announcer: Announcer, lanes: int, team: Team, workers: int, connected: bool) -> None:
    hosts = workers * (team.world_size if connected else 1)
    if team.world_size > 1 and not connected:
        announcer.warn(
            f"The dataset's {team.world_size} ranks are not a process group that we can reach, so each of "
            "them reads all the data and keeps its share. Start the process group first, or pass group=."
        )
    elif lanes < hosts:
        announcer.warn(
            f"There are {lanes} lanes for {hosts} workers, so some workers idle. Set lanes={hosts}: it "
            "applies from the next epoch, and changes the order."
        )
    elif lanes > MANY_LANES_A_PROCESS * hosts:
        announcer.warn(
            f"{hosts} worker(s) host {lanes} lanes, each with its own buffer and open shards, so memory grows. "
            f"Set lanes={hosts}: it applies from the next epoch, and changes the order."
        )
