"""The checks that run before a pass starts."""

from typing import Any, TypeVar

from resumable.changes.edits import edits_between
from resumable.errors import ResumableError
from resumable.order.recipes import shares_of
from resumable.order.rng import digest
from resumable.order.steps import LastStep
from resumable.runtime.dataset_runtime import DatasetRuntime
from resumable.runtime.distributed.channel import Channel
from resumable.runtime.distributed.group import DataParallelGroup
from resumable.state import codec
from resumable.state.saved import Position
from resumable.state.settings import differences
from resumable.streams.lane import Batching
from resumable.streams.rows.sampling import disagreement
from resumable.support.diagnostics import Announcer

MANY_LANES_A_PROCESS = 4

Message = TypeVar("Message")


def dataset_terms(
    runtime: DatasetRuntime, position: Position, batching: Batching, last_step: LastStep
) -> dict[str, Any]:
    """Return the settings that must be equal on all ranks, under the names that an error message uses."""
    return {
        **runtime.settings,
        "the files on the Hub": digest(runtime.own_layout.hub_files.hex()),
        "batch_size": batching.size,
        "drop_last": batching.drop_last,
        "last_step": last_step,
        "max_bad_rows": runtime.positions.spec_at(position).max_bad_rows,
    }


def require_agreement(
    channel: Channel, runtime: DatasetRuntime, position: Position, terms: dict[str, Any], message: Message
) -> list[Message]:
    """Raise on every rank unless all have the same position and `terms`. Returns each rank's `message`."""
    layout = position.layout.value
    report = {
        **terms,
        "epoch": position.epoch,
        "step": position.step,
        "position": digest([position.cursors, position.next_lane, position.to_skip, layout.rules, layout.generation]),
        "set_weights": layout.live_weights and shares_of(layout.live_weights),
        "the acknowledged steps": position.ahead and codec.write(position.ahead),
    }
    what = f"the other ranks to start epoch {position.epoch}"
    by_rank = in_step(channel.gather((report, runtime.own_layout.settings, message), what))
    first, first_settings, _ = by_rank[0]
    for rank, (theirs, settings, _) in enumerate(by_rank[1:], 1):
        if found := differences(first, theirs, "on rank 0", f"on rank {rank}"):
            raise ResumableError(
                f"The ranks disagree: {found}. Build the same source and loader on every rank, from sorted file "
                "names and with the same seed. Load the same state on each, and give each the same set_weights."
            )
        for source, verdict in edits_between(first_settings, settings) if runtime.verifies else ():
            if not verdict.is_same:
                raise disagreement("ranks", source, verdict.in_words("on rank 0", f"on rank {rank}"))
    return [message for _, _, message in by_rank]


def in_step(messages: list[Message]) -> list[Message]:
    """Return the ranks' messages. Raises if some ranks begin a pass while the others continue theirs."""
    if len(set(map(type, messages))) > 1:
        raise ResumableError(
            "The ranks disagree: some have begun a new pass or called set_weights, and others have not. Make the same "
            "calls on every rank, at the same step."
        )
    return messages


def advise_on_lanes(announcer: Announcer, lanes: int, group: DataParallelGroup, workers: int, connected: bool) -> None:
    hosts = workers * (group.world_size if connected else 1)
    remedy = (
        f'Set lanes={hosts}, which changes the order. With on_change="continue" on the dataset it applies at once, '
        "and else from the next epoch."
    )
    if group.world_size > 1 and not connected:
        announcer.warn(
            f"The dataset's {group.world_size} ranks are not a process group that resumable can reach, so each of "
            "them reads all the data and keeps its share. Start the process group first, or pass group=."
        )
    elif lanes < hosts:
        announcer.warn(f"There are {lanes} lanes for {hosts} workers, so some workers idle. {remedy}")
    elif lanes > MANY_LANES_A_PROCESS * hosts:
        announcer.warn(
            f"{hosts} worker(s) host {lanes} lanes, each with its own buffer and open shards, so memory grows. {remedy}"
        )
